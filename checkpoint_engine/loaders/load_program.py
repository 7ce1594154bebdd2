"""The copy program that writes delivered regions, whole or in fragments, into a worker's own tensors."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import matches, padded, region_labels
from checkpoint_engine.layout.copies import Bases, Copies, Copy, Strided, compile_copies
from checkpoint_engine.layout.regions import Region, dense_strides
from checkpoint_engine.transports.buckets import Bucket, Selection, Views
from checkpoint_engine.transports.read_back import Write


class Move(NamedTuple):
    """One plain copy, from a wanted region of a checkpoint's tensor into one of a worker's tensors."""

    tensor: int
    region: Region
    view: Strided  # What is read, within a dense copy of the region.
    target: int
    into: Strided
    bits: torch.dtype  # What the region's bytes are read as.
    cast: torch.dtype | None = None  # A dtype that the values are rounded to on the way.


class _SourceMemory(NamedTuple):
    memory: int
    dtype: int
    cast: torch.dtype | None


class _Step(NamedTuple):
    """What a program does with one bucket."""

    copies: dict[int, list[Copy]]  # The copies of each group, in ascending order of groups.
    finished: set[int]  # The groups that get nothing from later buckets.
    handed: Selection


class _Compiled(NamedTuple):
    sources: list[_SourceMemory]
    steps: list[_Step]


class LoadProgram:
    """A worker's moves, compiled once for each table of buckets. It holds none of the worker's tensors.

    Args:
        groups: For each target, the number of a group. A group's copies can be run apart from the others'.
        handed: The tensors that are not moved, but given to the worker's loader as they are.
    """

    def __init__(self, moves: Sequence[Move], groups: Sequence[int], handed: Sequence[int]) -> None:
        # Copies run in any order, so of two moves to the same elements only the later is kept.
        self._moves = list({(move.target, move.into): move for move in moves}.values())
        self._groups, self._handed = np.array(groups, np.int64), np.array(handed, np.int64)
        self._compiled: Recent[str, _Compiled] = Recent()
        self._lock = threading.Lock()  # Workers on several threads of one process may share a program.

    @cached_property
    def assembled(self) -> set[int]:
        """The tensors whose regions cannot be taken in fragments."""
        irregular = (move.tensor for move in self._moves if _axes(move.view, move.region.size) is None)
        return {*self._handed.tolist(), *irregular}

    def step(self, bucket: Bucket) -> _Step:
        return self._for(bucket.views).steps[bucket.number]

    def pairs(self, bucket: Bucket, copies: list[Copy], targets: Bases) -> Iterator[tuple[Tensor, Tensor]]:
        """The target and the source of each of these copies of the bucket's step."""
        for target, view, cast in self.writes(bucket, copies, targets):
            yield target, view if cast is None else view.to(cast)

    def writes(self, bucket: Bucket, copies: list[Copy], targets: Bases) -> Iterator[Write]:
        sources = self._for(bucket.views).sources
        for source, read, target, write in copies:
            memory, dtype, cast = sources[source]
            yield write.cut(targets[target]), read.cut(bucket.memories[memory][dtype]), cast

    def _for(self, views: Views) -> _Compiled:
        with self._lock:
            return self._compiled.get(views.key, lambda: self._compile(views))

    def _compile(self, views: Views) -> _Compiled:
        table, group_count = views.table, int(self._groups.max(initial=0)) + 1
        handed = np.flatnonzero(np.isin(table.tensor, self._handed))
        of_buckets = np.split(handed, np.searchsorted(handed, table.bounds[1:-1]))[: len(table.bounds) - 1]
        steps, sources = [_Step({}, set(), views.select(rows)) for rows in of_buckets], list[_SourceMemory]()
        if self._moves:
            copies, sources = _copies(self._moves, views)
            batch = copies.batch * group_count + self._groups[copies.target]
            last_buckets = {}
            for number, program in sorted(compile_copies(replace(copies, batch=batch)).items()):
                bucket, group = divmod(number, group_count)
                steps[bucket].copies[group], last_buckets[group] = program, bucket
            for group, bucket in last_buckets.items():
                steps[bucket].finished.add(group)
        return _Compiled(sources, steps)


@lru_cache(4096)
def _axes(view: Strided, size: tuple[int, ...]) -> tuple[int, ...] | None:
    """For each dimension of a view, the dimension of the region that it runs along, or -1 if its length is 1.

    None if the view is no box within the region, as when it flattens, repeats or skips elements.
    """
    strides = dense_strides(size)
    free = {stride: dim for dim, stride in enumerate(strides) if size[dim] > 1}
    axes = []
    for count, stride in zip(view.shape, view.strides, strict=True):
        axes.append(axis := free.pop(stride, -1) if count > 1 else -1)
        if count > 1 and (axis < 0 or view.offset // stride % size[axis] + count > size[axis]):
            return None
    return tuple(axes)


def _copies(moves: Sequence[Move], views: Views) -> tuple[Copies, list[_SourceMemory]]:
    """A copy for each move and each row of the table that has some of what it reads. Its batch is the row's bucket."""
    table, width = views.table, views.table.size.shape[1]
    forms: dict[tuple[Region, Strided, tuple[int, ...]], int] = {}
    form = np.array([forms.setdefault((move.region, move.view, move.into.strides), len(forms)) for move in moves])
    conversions: dict[tuple[torch.dtype, torch.dtype | None], int] = {}
    conversion = np.array([conversions.setdefault((move.bits, move.cast), len(conversions)) for move in moves])
    tensor, target, write_at = np.array([(move.tensor, move.target, move.into.offset) for move in moves]).T

    def column(values: list[tuple[int, ...]], fill: int, width: int = width) -> Ints:
        per_move: Ints = padded(values, width, fill)[form]
        return per_move

    region_start, region_size = column([r.start for r, _, _ in forms], 0), column([r.size for r, _, _ in forms], 1)
    order = np.argsort(table.region, kind="stable")
    move, row = matches(region_labels(tensor, region_start, region_size), table.region[order])
    row = order[row]

    # A move that reads a box takes its share of each fragment. Any other is given its region in one piece.
    axes = [_axes(view, region.size) for region, view, _ in forms]
    boxes = [
        _box(*key, of_form) if of_form is not None else (*key[0], ()) for key, of_form in zip(forms, axes, strict=True)
    ]
    start, size, write_stride = (column([box[i] for box in boxes], fill)[move] for i, fill in enumerate((0, 1, 0)))
    low = np.maximum(start, table.start[row])
    size = np.maximum(np.minimum(start + size, (table.start + table.size)[row]) - low, 0)
    itemsize = views.catalogue.itemsize[table.tensor[row]]
    read_stride = table.stride[row] // itemsize[:, None]
    read_at = table.offset[row] // itemsize + ((low - table.start[row]) * read_stride).sum(1)
    found, source = np.unique(table.memory[row] * len(conversions) + conversion[move], return_inverse=True)
    write_at = write_at[move] + ((low - start) * write_stride).sum(1)
    clipped = Copies(table.bucket[row], size, source, read_at, read_stride, target[move], write_at, write_stride)

    is_box, view_width = (
        np.array([of_form is not None for of_form in axes])[form[move]],
        max(len(v.shape) for _, v, _ in forms) or 1,
    )
    others, of_others = clipped.take(~is_box), move[~is_box]
    others = replace(
        others,
        size=column([view.shape for _, view, _ in forms], 1, view_width)[of_others],
        read_at=others.read_at + np.array([view.offset for _, view, _ in forms])[form[of_others]],
        read_stride=column([view.strides for _, view, _ in forms], 1, view_width)[of_others],
        write_stride=column([strides for _, _, strides in forms], 1, view_width)[of_others],
    )
    copies, moved = Copies.joined([clipped.take(is_box), others]), np.concatenate([move[is_box], of_others])
    arrived = np.bincount(moved, copies.size.prod(1), len(moves))
    if len(lacking := np.unique(tensor[arrived != np.array([view.numel for _, view, _ in forms])[form]])):
        names = name_some([views.catalogue.names[number] for number in lacking.tolist()])
        raise ProtocolError(f"regions of {names} were asked for, and the table of buckets lacks them")
    listed = [(dtypes.CODE[bits], cast) for bits, cast in conversions]
    return copies, [
        _SourceMemory(memory, *listed[number]) for memory, number in (divmod(n, len(listed)) for n in found.tolist())
    ]


def _box(
    region: Region, view: Strided, into_strides: tuple[int, ...], axes: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The start and size of the box that a view reads of the whole tensor, and the target's strides along that box."""
    dims = zip(region.start, dense_strides(region.size), region.size, strict=True)
    start = tuple(low + view.offset // stride % length for low, stride, length in dims)
    size, strides = [1] * len(start), [0] * len(start)
    for axis, count, stride in zip(axes, view.shape, into_strides, strict=True):
        if axis >= 0:
            size[axis], strides[axis] = count, stride
    return start, tuple(size), tuple(strides)
