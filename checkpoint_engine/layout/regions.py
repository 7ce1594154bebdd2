"""Regions of tensors, one at a time, and their bytes as arrays."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from checkpoint_engine.layout.tiling import Region

BLOCK_BYTES = 4 << 20

Bytes = NDArray[np.uint8]


class Part(NamedTuple):
    """A region in memory. `data` has the region's shape, and one more dimension for the bytes of an element."""

    region: Region
    data: Bytes

    @classmethod
    def of(cls, region: Region, memory: Any, offset_bytes: int = 0, stride: Sequence[int] | None = None) -> "Part":
        """Without `stride`, the region fills `memory`."""
        if stride is None:
            return cls(region, np.frombuffer(memory, np.uint8).reshape(*region.size, -1))
        strides = (*stride[: len(region.size)], 1)
        return cls(region, np.ndarray((*region.size, stride[-1]), np.uint8, memory, offset_bytes, strides))

    def within(self, region: Region) -> Bytes:
        """A view of a region that this one contains."""
        spans = zip(relative(region.start, self.region), region.size, strict=True)
        return self.data[tuple(slice(low, low + count) for low, count in spans)]

    def dense(self, region: Region) -> Bytes:
        """Its bytes in row-major order: a view if they lie so."""
        return np.ascontiguousarray(self.within(region)).reshape(-1)


def whole(shape: Sequence[int]) -> Region:
    return Region((0,) * len(shape), tuple(shape))


def relative(start: Sequence[int], outer: Region) -> tuple[int, ...]:
    return tuple(low - origin for low, origin in zip(start, outer.start, strict=True))


def common(one: Region, other: Region) -> Region | None:
    start = tuple(map(max, one.start, other.start))
    size = tuple(min(a + m, b + n) - low for a, m, b, n, low in zip(*one, *other, start, strict=True))
    return Region(start, size) if all(count > 0 for count in size) else None


def blocks(region: Region, itemsize: int) -> Iterator[Region]:
    """Cut into regions of at most `BLOCK_BYTES`, in row-major order."""
    start, size = region
    if prod(size) * itemsize <= BLOCK_BYTES:
        yield from [region] * all(size)
        return
    dim = next(dim for dim in range(len(size)) if prod(size[dim + 1 :]) * itemsize <= BLOCK_BYTES)
    step, end = BLOCK_BYTES // (prod(size[dim + 1 :]) * itemsize), start[dim] + size[dim]
    for outer in product(*(range(low, low + count) for low, count in zip(start[:dim], size, strict=False))):
        for low in range(start[dim], end, step):
            yield Region((*outer, low, *start[dim + 1 :]), (*[1] * dim, min(step, end - low), *size[dim + 1 :]))


def runs(region: Region, shape: Sequence[int], itemsize: int) -> tuple[list[int], int]:
    """Where in a dense tensor each run of the region's bytes starts, and how long they all are."""
    offsets, stride, nbytes = [0], itemsize, itemsize
    for low, count, length in reversed(list(zip(*region, shape, strict=True))):
        if nbytes == stride:
            offsets, nbytes = [low * stride], count * stride
        else:
            offsets = [index * stride + offset for index in range(low, low + count) for offset in offsets]
        stride *= length
    return offsets, nbytes
