"""A 64-bit digest in plain torch operations, so that a GPU can check its own memory.

The bytes are padded with zeros to whole blocks. With all arithmetic modulo 2**64, and words as signed 32-bit integers:

    a block's sum = the sum of word[i] * key[i], where key[i] = mix(i + 1) | 1
    the digest    = mix(length + the sum over blocks b of mix(its sum + mix(b + 1)))

Keys are odd and `mix` is a bijection, so a change within one word always shows. It detects faults, not forgeries.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.tensors import flat_range

BLOCK_BYTES = 4096
BATCH_BYTES = 16 << 20  # The products take twice as much again.
MULTIPLIERS = (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93)


def multilinear_digests(
    regions: Iterable[Tensor], progress: Callable[[int], None], device: torch.device, stream: Stream
) -> Ints:
    """The digest of each region, computed on `device`. `stream` must be the current one, and is waited for once."""
    batches, lengths = None, []
    for number, region in enumerate(regions):
        lengths.append(region.nbytes)
        if lengths[-1]:
            batches = batches or _Batches(device, stream, progress)
            batches.add(number, region)
    totals = np.array(lengths, np.int64)
    if batches is not None:
        np.add.at(totals, *batches.finish())
    return _mix(torch.from_numpy(totals)).numpy()


def _mix(values: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        values = values * (multiplier - (1 << 64))  # Torch has only signed arithmetic, which wraps alike.
        values = values ^ ((values >> 32) & 0xFFFFFFFF)
    return values


class _Batches:
    """Packs regions into one buffer, and sums it whenever it is full. So a small region costs only its copy.

    A part is what one batch holds of one region.
    """

    def __init__(self, device: torch.device, stream: Stream, progress: Callable[[int], None]) -> None:
        self._stream = stream
        self._progress = progress
        self._buffer = torch.zeros(BATCH_BYTES, dtype=torch.uint8, device=device)
        self._keys = _mix(torch.arange(1, BLOCK_BYTES // 4 + 1, device=device)) | 1
        self._used_bytes = 0
        self._parts: list[tuple[int, int]] = []  # In this batch: each one's first block in its region, and its blocks.
        self._regions: list[int] = []  # The region's number for every part so far.
        self._sums: list[Tensor] = []  # For each batch, the sums of its parts.

    def add(self, number: int, region: Tensor) -> None:
        low, count, itemsize = 0, region.numel(), region.itemsize
        while low < count:
            if self._used_bytes == BATCH_BYTES:
                self._sum()
                self._buffer.zero_()
            high, offset = min(count, low + (BATCH_BYTES - self._used_bytes) // itemsize), self._used_bytes
            for view in flat_range(region, low, high):
                self._stream.copy(self._buffer[offset : offset + view.nbytes].view(view.dtype).view(view.shape), view)
                offset += view.nbytes
            blocks = -(-(high - low) * itemsize // BLOCK_BYTES)
            self._parts.append((low * itemsize // BLOCK_BYTES, blocks))
            self._regions.append(number)
            self._used_bytes += blocks * BLOCK_BYTES
            low = high

    def _sum(self) -> None:
        first, blocks = np.array(self._parts, np.int64).T
        part_of_block = np.repeat(np.arange(len(blocks)), blocks)
        place = np.arange(len(part_of_block)) + (first + 1 - (blocks.cumsum() - blocks))[part_of_block]
        table = torch.from_numpy(np.stack([part_of_block, place]))
        table[1] = _mix(table[1])
        if self._buffer.is_cuda:  # From pageable memory, the copy would wait for the stream.
            table = table.pin_memory().to(self._buffer.device, non_blocking=True)
        words = self._buffer[: self._used_bytes].view(torch.int32).view(-1, BLOCK_BYTES // 4)
        mixed = _mix((words * self._keys).sum(1) + table[1])
        self._sums.append(mixed.new_zeros(len(blocks)).index_add_(0, table[0], mixed))
        self._progress(self._used_bytes)
        self._used_bytes, self._parts = 0, []

    def finish(self) -> tuple[list[int], Ints]:
        """Each part's region, and its sum."""
        self._sum()
        return self._regions, torch.cat(self._sums).cpu().numpy()
