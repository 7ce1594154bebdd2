"""Fast copies to a remote worker's GPU: it pins the pages that it reads, or copies through a pinned buffer."""

import mmap
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.devices.tensors import flat_range
from checkpoint_engine.layout.boxes import Boxes, aligned

_MOST_RANGES = 1024  # Each costs a call to the driver, and splits every copy that crosses its ends.
_SPARE_SHARE, _SPARE_BYTES = 0.05, 1 << 16  # What may be pinned beyond the bytes that are read.
_BUFFER_BYTES, _PART_BYTES = 32 << 20, 4 << 20


def pages_to_pin(read: Boxes) -> Ints | None:
    """The start and end of each range of pages in which these boxes of one segment lie.

    None if the ranges are too many, or hold much else, as those of a rank's own tensors do if columns are read.
    """
    order = np.argsort(read.offset)
    last_byte = read.offset + ((read.size - 1) * read.stride).sum(1) + read.stride[:, -1] - 1
    low = read.offset[order] & -mmap.PAGESIZE
    high = np.maximum.accumulate((last_byte[order] & -mmap.PAGESIZE) + mmap.PAGESIZE)
    apart = low[1:] > high[:-1]
    ranges = np.column_stack([low[np.append(True, apart)], high[np.append(apart, True)]])
    allowed_bytes = read.nbytes.sum() * (1 + _SPARE_SHARE) + _SPARE_BYTES
    return ranges if len(ranges) <= _MOST_RANGES and np.diff(ranges).sum() <= allowed_bytes else None


class Pins:
    """The pinned ranges of one mapping."""

    def __init__(self, device: Device, memory: Tensor) -> None:
        self._device, self._memory = device, memory
        self._ranges = np.empty((0, 2), np.int64)
        self._unpins: list[Callable[[], None]] = []

    def cover(self, ranges: Ints, progress: Callable[[], None]) -> None:
        """Pin these ranges in place of the present ones, unless those include them."""
        within = np.searchsorted(self._ranges[:, 0], ranges[:, 0], "right")
        if (ranges[:, 1] <= np.append(0, self._ranges[:, 1])[within]).all():
            return
        self.release()
        for low, high in ranges.tolist():
            self._unpins.append(self._device.pin(self._memory[low:high]))
            progress()
        self._ranges = ranges

    def release(self) -> None:
        self._ranges = self._ranges[:0]
        while self._unpins:
            self._unpins.pop()()


class UploadBuffer:
    """A little pinned memory, through which all that is not pinned goes. The host fills it while the GPU empties it."""

    def __init__(self, device: Device) -> None:
        self._memory = host.as_tensor(mmap.mmap(-1, _BUFFER_BYTES))
        self.close = device.pin(self._memory)

    def copy_all(self, stream: Stream, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`Stream.copy_all` for tensors of bytes. The stream must finish before this is called again."""
        used = 0
        for target, source in pairs:
            for low in range(0, source.numel(), _PART_BYTES):
                high = min(low + _PART_BYTES, source.numel())
                for into, part in zip(flat_range(target, low, high), flat_range(source, low, high), strict=True):
                    if used + part.numel() > len(self._memory):
                        stream.finish()
                        used = 0
                    stream.copy(into, self._memory[used : used + part.numel()].view(part.shape).copy_(part))
                    used += aligned(part.numel())
