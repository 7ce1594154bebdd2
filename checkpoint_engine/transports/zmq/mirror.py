"""A host's copy of a checkpoint, which its remote workers fill together and patch from one version to the next."""

import fcntl
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.transports.zmq.messages import MirrorRef, Place

_F_OFD_SETLK = 37  # Such a lock belongs to an open file, not to a process, so it also works between threads.


def here() -> Place:
    return Place(host=host_id(), process=Process.current())


def holds(process: Process, fd: int, key: str) -> bool:
    """Whether another process can be seen to have this memory open."""
    with suppress(OSError):
        return process.visible and host.file_key(f"/proc/{process.pid}/fd/{fd}") == key
    return False


def open_at(process: Process, fd: int, key: str, flags: int) -> int | None:
    """A descriptor for another process's memory, or None if that is out of reach or gone."""
    with suppress(OSError):
        # Look first: the number may by now be that of a device or a pipe, which opening would disturb.
        if holds(process, fd, key):
            if host.file_key(opened := os.open(f"/proc/{process.pid}/fd/{fd}", flags)) == key:
                return opened
            os.close(opened)  # The number was reused in between.
    return None


def piece_offsets(layout: BlockLayout) -> Ints:
    """Where each piece lies in a mirror, and then where the last one ends."""
    return np.concatenate([[0], aligned(layout.nbytes).cumsum()])


class Mirror:
    """A sparse memfd with room for every piece of one layout. It lasts while any worker has it open.

    After the pieces comes a stamp for each block: the digest of its bytes, and the serial of the delivery that they
    belong to. That is 0 for a block never written, and negative during a write. A block and its stamp are changed only
    under the lock of its batch, and never for an older serial, so a worker that wakes from a freeze harms nobody.
    """

    def __init__(self, fd: int | None = None, born: float | None = None) -> None:
        """A new and empty one, unless given a descriptor."""
        self.fd = host.new_memfd("checkpoint-engine-mirror") if fd is None else fd
        weakref.finalize(self, os.close, self.fd)
        self.ref = MirrorRef(holder=here(), fd=self.fd, key=host.file_key(self.fd), born=born or time.monotonic())
        self.memory = host.NO_BYTES

    def or_older(self, others: Iterable[MirrorRef]) -> "Mirror":
        """The oldest mirror that can be opened, which may be this one. `others` has the oldest first."""
        for ref in others:
            if ref.key == self.ref.key:
                break
            if (fd := open_at(ref.holder.process, ref.fd, ref.key, os.O_RDWR)) is not None:
                return Mirror(fd, ref.born)
        return self

    def lay_out(self, layout: BlockLayout) -> None:
        """Give the mirror its size. This must come before any of the methods below."""
        if len(self.memory):
            return
        offsets, count = piece_offsets(layout), len(layout.block_piece)
        os.ftruncate(self.fd, nbytes := int(offsets[-1]) + 16 * count)
        self.memory = host.as_tensor(mmap.mmap(self.fd, nbytes))
        self.handle = Handle(key=self.ref.key, nbytes=nbytes)
        self._layout, self._bytes = layout, self.memory.numpy()
        self._offsets = offsets[layout.block_piece] + layout.block_offset
        self.digests, serials = self._bytes[offsets[-1] :].view(np.uint64).reshape(2, count)
        self.serials = serials.view(np.int64)

    def block(self, block: int) -> Bytes:
        offset = self._offsets.item(block)
        return self._bytes[offset : offset + self._layout.block_bytes.item(block)]

    def require_room(self, blocks: Ints | slice) -> None:
        host.require_available(int(self._layout.block_bytes[blocks][self.serials[blocks] == 0].sum()))

    def stale(self, blocks: Ints, serial: int) -> Ints:
        """Those of these blocks that this delivery has yet to write."""
        if (abs(self.serials[blocks]) > serial).any():
            raise ProtocolError("a later update has begun on this host")
        return blocks.compress(self.serials[blocks] != serial)

    def try_lock(self, batch: int) -> bool:
        try:
            self._set_lock(fcntl.F_WRLCK, batch, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, batch: int) -> None:
        self._set_lock(fcntl.F_UNLCK, batch, 1)

    def unlock_all(self) -> None:
        self._set_lock(fcntl.F_UNLCK, 0, 0)

    def _set_lock(self, kind: int, start: int, length: int) -> None:
        fcntl.fcntl(self.fd, _F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
