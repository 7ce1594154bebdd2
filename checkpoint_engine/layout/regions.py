"""Arithmetic on one rectangular region of a tensor. `boxes.py` has the same for whole columns of them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 4 << 20

Bytes = NDArray[np.uint8]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a row-major tensor, in elements."""
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Region(NamedTuple):
    """`size` elements from `start` on, in each dimension of a tensor."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def between(cls, start: Iterable[int], stop: Iterable[int]) -> "Region":
        start = tuple(start)
        return cls(start, tuple(high - low for low, high in zip(start, stop, strict=True)))

    @classmethod
    def around(cls, regions: Sequence["Region"]) -> "Region":
        """The smallest region that contains all of these."""
        starts, stops = zip(*(r.start for r in regions), strict=True), zip(*(r.stop for r in regions), strict=True)
        return cls.between(map(min, starts), map(max, stops))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{low}:{high}" for low, high in zip(self.start, self.stop, strict=True)) + "]"

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(low + count for low, count in zip(self.start, self.size, strict=True))

    @property
    def numel(self) -> int:
        return prod(self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def relative_to(self, outer: "Region") -> "Region":
        """The same elements, counted from the start of `outer`."""
        return Region(tuple(low - origin for low, origin in zip(self.start, outer.start, strict=True)), self.size)

    def intersection(self, other: "Region") -> "Region | None":
        """None if they share no element."""
        if self == other:
            return self if all(self.size) else None
        shared = Region.between(map(max, self.start, other.start), map(min, self.stop, other.stop))
        return shared if all(count > 0 for count in shared.size) else None

    def contains(self, other: "Region") -> bool:
        """False for an empty `other`."""
        return self.intersection(other) == other

    def without(self, hole: "Region") -> Iterator["Region"]:
        """Disjoint regions that cover all of this region except `hole`."""
        if (cut := self.intersection(hole)) is None:
            yield self
            return
        for dim in range(len(self.size)):
            for low, high in (self.start[dim], cut.start[dim]), (cut.stop[dim], self.stop[dim]):
                if low < high:
                    start = (*cut.start[:dim], low, *self.start[dim + 1 :])
                    yield Region(start, (*cut.size[:dim], high - low, *self.size[dim + 1 :]))

    def blocks(self, itemsize: int, most_bytes: int | None = None) -> Iterator["Region"]:
        """Cut into regions of at most so many bytes, by default `BLOCK_BYTES`, in row-major order."""
        (start, size), most = self, most_bytes or BLOCK_BYTES
        if self.numel * itemsize <= most:
            yield from [self] * all(size)
            return
        dim = next(dim for dim in range(len(size)) if prod(size[dim + 1 :]) * itemsize <= most)
        step, end = most // (prod(size[dim + 1 :]) * itemsize), start[dim] + size[dim]
        for outer in product(*map(range, start[:dim], self.stop)):
            for low in range(start[dim], end, step):
                yield Region((*outer, low, *start[dim + 1 :]), (*[1] * dim, min(step, end - low), *size[dim + 1 :]))

    def runs(self, shape: Sequence[int], itemsize: int) -> tuple[list[int], int]:
        """Where in a dense tensor each run of the region's bytes starts, and how long they all are."""
        offsets, stride, nbytes = [0], itemsize, itemsize
        for low, count, length in reversed(list(zip(self.start, self.size, shape, strict=True))):
            if nbytes == stride:
                offsets, nbytes = [low * stride], count * stride
            else:
                offsets = [index * stride + offset for index in range(low, low + count) for offset in offsets]
            stride *= length
        return offsets, nbytes


class RegionView(NamedTuple):
    """The memory that holds a region. `data` has the region's shape, and one more dimension for an element's bytes."""

    region: Region
    data: Bytes

    @classmethod
    def of(
        cls, region: Region, memory: Any, offset_bytes: int = 0, stride: Sequence[int] | None = None
    ) -> "RegionView":
        """Without `stride`, the region fills `memory`."""
        if stride is None:
            return cls(region, np.frombuffer(memory, np.uint8).reshape(*region.size, -1))
        strides = (*stride[: len(region.size)], 1)
        return cls(region, np.ndarray((*region.size, stride[-1]), np.uint8, memory, offset_bytes, strides))

    @property
    def itemsize(self) -> int:
        return int(self.data.shape[-1])

    def within(self, region: Region) -> Bytes:
        """A view of a region that this one contains."""
        return self.data if region == self.region else self.data[region.relative_to(self.region).slices]

    def dense(self, region: Region) -> Bytes:
        """The bytes of `region` in row-major order. They are copied only if they are not contiguous."""
        return np.ascontiguousarray(self.within(region)).reshape(-1)
