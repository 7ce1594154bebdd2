"""A host's copy of a checkpoint, which its remote workers fill together and patch from one version to the next."""

import fcntl
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterable

import numpy as np

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.errors import ProtocolError, VerificationError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import digest
from checkpoint_engine.transports.zmq.messages import MirrorRef, Place
from checkpoint_engine.transports.zmq.segments import open_at

_F_OFD_SETLK = 37  # Such a lock belongs to an open file, not to a process, so it also works between threads.


def here() -> Place:
    return Place(host=host_id(), process=Process.current())


def piece_offsets(layout: BlockLayout) -> Ints:
    """Where each piece lies in a mirror, and then where the last one ends."""
    return np.concatenate([[0], aligned(layout.nbytes).cumsum()])


class Mirror:
    """A sparse memfd with room for every cell of one layout. It lasts while any worker has it open.

    After the cells comes a stamp for each block: the digest of its bytes, and the serial of the delivery that they
    belong to. That is 0 for a block never written, and negative during a write. A block and its stamp are changed only
    under the lock of its batch, and never for an older serial, so a worker that wakes from a freeze harms nobody.
    Last comes, for each batch, the time at which the holder of its lock last showed that it is not frozen.
    """

    def __init__(self, cells: BlockLayout, fd: int | None = None, born: float | None = None) -> None:
        """Open the mirror behind `fd`, or else create one, which holds no memory until a block is written."""
        self.cells = cells
        self.fd = host.new_memfd("checkpoint-engine-mirror") if fd is None else fd
        weakref.finalize(self, os.close, self.fd)
        key = host.file_key(self.fd)
        self.ref = MirrorRef(holder=here(), fd=self.fd, key=key, cells=cells.key, born=born or time.monotonic())
        offsets, count = piece_offsets(cells), len(cells.block_piece)
        stamps_end = int(offsets[-1]) + 16 * count
        os.ftruncate(self.fd, nbytes := stamps_end + 8 * (int(cells.block_batch.max()) + 1))
        self.memory = host.as_tensor(mmap.mmap(self.fd, nbytes))
        self.handle = Handle(key=key, nbytes=nbytes)
        self._bytes = self.memory.numpy()
        self._offsets = offsets[cells.block_piece] + cells.block_offset
        self.digests, serials = self._bytes[offsets[-1] : stamps_end].view(np.uint64).reshape(2, count)
        self.serials = serials.view(np.int64)
        self._touched = self._bytes[stamps_end:].view(np.float64)

    def or_older(self, others: Iterable[MirrorRef]) -> "Mirror":
        """The oldest mirror that can be opened, which may be this one. `others` has the oldest first."""
        for ref in (ref for ref in others if ref.cells == self.cells.key):
            if ref.key == self.ref.key:
                break
            if (fd := open_at(ref.holder.process, ref.fd, ref.key, os.O_RDWR)) is not None:
                return Mirror(self.cells, fd, ref.born)
        return self

    def block(self, block: int) -> Bytes:
        offset = self._offsets.item(block)
        return self._bytes[offset : offset + self.cells.block_bytes.item(block)]

    def require_room(self, blocks: Ints) -> None:
        host.require_available(int(self.cells.block_bytes[blocks][self.serials[blocks] == 0].sum()))

    def stale(self, blocks: Ints, serial: int) -> Ints:
        """Those of these blocks that this delivery has yet to write."""
        if (abs(self.serials[blocks]) > serial).any():
            raise ProtocolError("a later update has begun on this host")
        return blocks.compress(self.serials[blocks] != serial)

    def verify(self, blocks: Ints, waiter: Waiter) -> None:
        """Hash the blocks again: they may have come long ago. One that fails is fetched whole next time."""
        for block in blocks.tolist():
            if digest(self.block(block)) != self.digests[block]:
                self.serials[block] = -abs(self.serials[block])
                name = self.cells.name_of(block)
                raise VerificationError(f"the bytes of {name!r} differ from their owner's, and were not loaded")
            waiter.progress()

    def try_lock(self, batch: int) -> bool:
        try:
            self._set_lock(fcntl.F_WRLCK, batch, 1)
        except (BlockingIOError, PermissionError):
            return False
        self.touch(batch)
        return True

    def touch(self, batch: int) -> None:
        """The holder of a batch's lock calls this as long as it works or waits."""
        self._touched[batch] = time.monotonic()

    def untouched_s(self, batch: int) -> float:
        return time.monotonic() - float(self._touched[batch])

    def unlock(self, batch: int) -> None:
        self._set_lock(fcntl.F_UNLCK, batch, 1)

    def unlock_all(self) -> None:
        self._set_lock(fcntl.F_UNLCK, 0, 0)

    def _set_lock(self, kind: int, start: int, length: int) -> None:
        fcntl.fcntl(self.fd, _F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
