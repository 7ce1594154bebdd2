"""Compile a table of strided copies into a copy program: as few copies as move the same elements.

A program names its source and target tensors by number, and holds no tensor and no address. So it stays right for as
long as those tensors keep their strides and dtypes, wherever they move.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import group_starts

RING = -1
"""Used in place of a segment's number for bytes that lie in the ring."""

Bases = Mapping[int, Tensor] | Sequence[Tensor]
"""The tensors that a program reads or writes, by number."""


class Strided(NamedTuple):
    """Where a view's elements lie in a tensor, as the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor, base_offset: int = 0) -> "Strided":
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()) - base_offset)

    @classmethod
    def of_bytes(cls, offset_bytes: int, size: Sequence[int], stride: Sequence[int]) -> "Strided":
        """A box within a tensor of bytes. The last of its strides is the size of an element."""
        return cls((*size, stride[-1]), (*stride, 1), offset_bytes)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def cut(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Copy(NamedTuple):
    """One instruction of a program."""

    source: int
    read: Strided
    target: int
    write: Strided


def views(program: Iterable[Copy], sources: Bases, targets: Bases) -> Iterator[tuple[Tensor, Tensor]]:
    """The target and the source of each copy, as views of this step's tensors."""
    return ((write.cut(targets[target]), read.cut(sources[source])) for source, read, target, write in program)


@dataclass(frozen=True)
class Copies:
    """A row for each strided copy, in units of elements. No two copies of a batch may write the same element."""

    batch: Ints  # The copies of a batch run together, in any order.
    size: Ints
    source: Ints
    read_at: Ints
    read_stride: Ints
    target: Ints
    write_at: Ints
    write_stride: Ints

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, rows: Any) -> "Copies":
        return Copies(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def joined(cls, tables: Sequence["Copies"]) -> "Copies":
        """The rows of all these tables, whose numbers of dimensions may differ."""
        width = max(table.size.shape[1] for table in tables)

        def widened(column: Ints) -> Ints:
            return column if column.ndim == 1 else _in_front(np.ones((len(column), width - column.shape[1])), column)

        return cls(*(np.concatenate([widened(getattr(t, column.name)) for t in tables]) for column in fields(cls)))


def compile_copies(copies: Copies, padding: Ints | None = None) -> dict[int, list[Copy]]:
    """The program of each batch that copies anything.

    Runs that follow each other on both sides become one run. Then copies of one shape at even distances become one
    copy with a dimension more, again and again: a layer's experts, and then those of all ranks.

    Args:
        padding: For each row, how many elements after it may be copied too, if that joins it to the next run.
    """
    filled = copies.size.all(1)
    if not filled.any():
        return {}
    copies = _join_runs(_simplified(copies.take(filled)), 0 if padding is None else padding[filled])
    count = 0
    while count != len(copies):
        count, copies = len(copies), _simplified(_stack_evenly_spaced(copies))
    return _instructions(copies)


def _in_front(first: Any, rest: Ints) -> Ints:
    return np.column_stack([first, rest]).astype(np.int64, copy=False)


def _simplified(copies: Copies) -> Copies:
    """The same copies in the fewest dimensions, with the target's largest stride first. Unused dimensions lead."""
    size, read, write = _sorted_dimensions(copies.size, copies.read_stride, copies.write_stride)
    for dim in range(1, size.shape[1]):
        runs_on = (read[:, dim - 1] == read[:, dim] * size[:, dim]) & (
            write[:, dim - 1] == write[:, dim] * size[:, dim]
        )
        size[runs_on, dim] *= size[runs_on, dim - 1]
        size[runs_on, dim - 1] = 1
    size, read, write = _sorted_dimensions(size, read, write)
    used = slice(-max(1, int((size > 1).sum(1).max())), None)
    size, read, write = size[:, used], read[:, used], write[:, used]
    return Copies(copies.batch, size, copies.source, copies.read_at, read, copies.target, copies.write_at, write)


def _sorted_dimensions(size: Ints, read: Ints, write: Ints) -> tuple[Ints, Ints, Ints]:
    """A dimension of length 1 gets strides of 1, so that equal copies have equal rows."""
    order = np.argsort(np.where(size == 1, np.iinfo(np.int64).min, -write), 1, kind="stable")
    size, read, write = (np.take_along_axis(column, order, 1) for column in (size, read, write))
    return size, np.where(size == 1, 1, read), np.where(size == 1, 1, write)


def _join_runs(copies: Copies, padding: Ints | int) -> Copies:
    order = np.lexsort((copies.write_at, copies.source, copies.target, copies.batch))
    copies, padding = copies.take(order), np.broadcast_to(padding, len(order))[order]
    length, advance = copies.size[:, -1], np.diff(copies.write_at)
    is_run = (copies.size.prod(1) == length) & (copies.read_stride[:, -1] == 1) & (copies.write_stride[:, -1] == 1)
    gap = advance - length[:-1]
    follows = np.append(False, is_run[1:] & is_run[:-1] & (np.diff(copies.read_at) == advance))
    follows[1:] &= (gap >= 0) & (gap <= padding[:-1])
    follows[group_starts(copies.batch, copies.target, copies.source)] = False
    firsts = np.flatnonzero(~follows)
    lasts = np.append(firsts[1:], len(copies)) - 1
    joined = copies.take(firsts)
    joined.size[:, -1] = copies.write_at[lasts] + length[lasts] - joined.write_at
    return joined


def _stack_evenly_spaced(copies: Copies) -> Copies:
    keys = (copies.batch, copies.source, copies.target, *copies.size.T, *copies.read_stride.T, *copies.write_stride.T)
    order = np.lexsort((copies.write_at, *keys))
    copies = copies.take(order)
    # A row can be stacked on the one before it if the two are alike, and no stride would be negative.
    read_gap, write_gap = np.diff(copies.read_at, prepend=0), np.diff(copies.write_at, prepend=0)
    can_follow = (read_gap >= 0) & (write_gap > 0)
    can_follow[group_starts(*(key[order] for key in keys))] = False
    firsts = np.flatnonzero(~_choose_stacks(can_follow, read_gap, write_gap))
    counts, seconds = np.diff(firsts, append=len(copies)), np.minimum(firsts + 1, len(copies) - 1)
    first = copies.take(firsts)
    read, write = _in_front(read_gap[seconds], first.read_stride), _in_front(write_gap[seconds], first.write_stride)
    size = _in_front(counts, first.size)
    return Copies(first.batch, size, first.source, first.read_at, read, first.target, first.write_at, write)


def _choose_stacks(can_follow: Any, read_gap: Ints, write_gap: Ints) -> Any:
    """For each row, whether it goes in one stack with the row before it. All gaps within a stack are equal.

    Series of three or more evenly spaced rows are chosen first, and the rows that are left pair up. With rows at 0, 50,
    60, 70, 71 and 99, the stacks are (0), (50, 60, 70) and (71, 99).
    """

    def previous(flags: Any) -> Any:
        return np.append(False, flags[:-1])

    def following(flags: Any) -> Any:
        return np.append(flags[1:], False)

    same_gap = (np.diff(read_gap, prepend=0) == 0) & (np.diff(write_gap, prepend=0) == 0)
    repeats = can_follow & previous(can_follow) & same_gap
    in_series = repeats | following(repeats)
    chosen = in_series & (repeats | ~previous(in_series))  # Of two series that meet at a row, the earlier one keeps it.
    free, row = can_follow & ~(chosen | previous(chosen) | following(chosen)), np.arange(len(can_follow))
    position_among_free = row - np.maximum.accumulate(np.where(free, 0, row))
    return chosen | (position_among_free % 2 == 1)


def _instructions(copies: Copies) -> dict[int, list[Copy]]:
    copies = copies.take(np.lexsort((copies.write_at, copies.target, copies.batch)))
    first_dims = np.minimum((copies.size == 1).sum(1), copies.size.shape[1] - 1).tolist()
    programs: dict[int, list[Copy]] = {}
    rows = zip(first_dims, *(getattr(copies, column.name).tolist() for column in fields(copies)), strict=True)
    for dim, batch, size, source, read_at, read_stride, target, write_at, write_stride in rows:
        shape = tuple(size[dim:])
        read, write = (
            Strided(shape, tuple(read_stride[dim:]), read_at),
            Strided(shape, tuple(write_stride[dim:]), write_at),
        )
        programs.setdefault(batch, []).append(Copy(source, read, target, write))
    return programs
