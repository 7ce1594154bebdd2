"""Rectangular regions of tensors, as columns.

Shapes of different lengths share an array by padding at the end: sizes with ones, starts with zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from checkpoint_engine.base.wire import Ints

ALIGN_BYTES = 64
"""Tensors start at multiples of this in a ring, and in the segments that a server fills itself."""

Size = TypeVar("Size", int, Ints)


def aligned(nbytes: Size) -> Size:
    return (nbytes + (ALIGN_BYTES - 1)) & -ALIGN_BYTES


def padded(rows: Sequence[Sequence[int]], width: int, fill: int) -> Ints:
    return np.array([(*row, *[fill] * (width - len(row))) for row in rows], np.int64).reshape(-1, width)


def row_major(size: Ints, itemsize: Ints) -> Ints:
    """Strides in bytes of dense boxes."""
    stride = np.empty_like(size)
    stride[:, -1] = itemsize
    for dim in range(size.shape[1] - 2, -1, -1):
        stride[:, dim] = stride[:, dim + 1] * size[:, dim + 1]
    return stride


def is_dense(size: Ints, stride: Ints) -> Any:
    """Whether each non-empty box is one run of bytes."""
    return ((size - 1) * stride).sum(1) == (size.prod(1) - 1) * stride[:, -1]


def group_starts(*keys: Ints) -> Ints:
    """The index of the first row of each group of equal keys. The rows must be sorted by those keys."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)


def row_hashes(*columns: Ints) -> "np.typing.NDArray[np.uint64]":
    """A 64-bit hash of each row, mixed well enough that sums of them tell sets of rows apart."""
    hashes = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        hashes += column.astype(np.uint64)
        for _ in range(2):
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
    return hashes


def region_labels(tensor: Ints, start: Ints, size: Ints) -> Ints:
    """A number for each region of a tensor, which any process can work out from the region alone."""
    return row_hashes(tensor, *start.T, *size.T).view(np.int64)


def matches(keys: Ints, ascending: Ints) -> tuple[Ints, Ints]:
    """The positions of all pairs of equal entries, in the order of `keys`."""
    return spans(np.searchsorted(ascending, keys), np.searchsorted(ascending, keys, "right"))


def spans(low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """For every row, each number from its `low` up to its `high`. Returns the rows and the numbers."""
    counts = high - low
    rows = np.repeat(np.arange(len(low)), counts)
    return rows, np.arange(len(rows)) + (low - (np.cumsum(counts) - counts))[rows]


def append(totals: Ints, group: Ints, nbytes: Ints) -> Ints:
    """Allocate each aligned size at the end of its group and return the offsets. `totals` is updated in place."""
    order = np.argsort(group, kind="stable")
    group, room = group[order], aligned(nbytes)[order]
    before = np.cumsum(room) - room
    offsets = np.empty_like(before)
    offsets[order] = totals[group] + before - before[np.searchsorted(group, group)]
    np.add.at(totals, group, room)
    return offsets


@dataclass(frozen=True)
class Boxes:
    """Regions of tensors, and where their bytes lie."""

    tensor: Ints
    owner: Ints
    segment: Ints
    offset: Ints  # Of the first element in the segment, in bytes.
    start: Ints  # In the whole tensor, in elements.
    size: Ints
    stride: Ints  # In bytes. The last is always the item size.

    def __len__(self) -> int:
        return len(self.tensor)

    @property
    def nbytes(self) -> Ints:
        nbytes: Ints = self.size.prod(1) * self.stride[:, -1]
        return nbytes

    def take(self, rows: Any) -> "Boxes":
        return Boxes(*(getattr(self, column.name)[rows] for column in fields(self)))

    def clip(self, start: Ints, size: Ints) -> "Boxes":
        """Each box cut down to the region in the same row. It is empty where they do not meet."""
        low = np.maximum(self.start, start)
        high = np.minimum(self.start + self.size, start + size)
        offset = self.offset + ((low - self.start) * self.stride).sum(1)
        return replace(self, offset=offset, start=low, size=np.maximum(high - low, 0))
