"""The copy program that reads a source's tensors: into the ring, into an arena, or to be hashed.

It casts them and makes them dense on the way. It is compiled from the tensors' forms alone, so it serves every later
source that has the same forms.

A *batch* is the copies that one call runs, such as those of one step. A tensor is *indirect* if it has no memory to
take views of: it is computed, or of a tensor subclass. Its values are first put in a temporary tensor. A *phase* is the
part of a batch that reads one temporary, or else the source's own tensors.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import Boxes, aligned, group_starts, padded, row_major, spans
from checkpoint_engine.layout.copies import Copies, Copy, Strided, compile_copies, views
from checkpoint_engine.layout.regions import Region, dense_strides
from checkpoint_engine.sources.memory.computed import Computed, copied_out, read, tile_elements, tiles
from checkpoint_engine.sources.memory.forms import Form, Forms
from checkpoint_engine.sources.memory.tensors import TensorSource

_TINY_BYTES = 1 << 16  # Below this, `torch.stack` copies a tensor in less time than it takes to make a view of it.
_FEWEST_STACKED = 8
_HASHED_AT_ONCE_BYTES = 32 << 20


class Reads(NamedTuple):
    """Regions of a source's tensors, and where each goes. The first dimension counts a stack's entries, or is 1."""

    batch: Ints
    tensor: Ints
    start: Ints
    size: Ints
    write_at: Ints  # This and `write_stride` count elements of the delivered dtype.
    write_stride: Ints

    def take(self, rows: Ints) -> "Reads":
        return Reads(*(column[rows] for column in self))

    @classmethod
    def of_boxes(cls, forms: Forms, boxes: Boxes, batch: Ints, offset_bytes: Ints) -> "Reads":
        """Non-empty boxes of this rank's pieces, each to be written densely at its offset."""
        tensor, width = np.searchsorted(forms.offsets, boxes.offset, "right") - 1, boxes.size.shape[1]
        entry_bytes = forms.column([aligned(form.kind.nbytes) for form in forms.distinct])[tensor]
        piece_start = forms.column(padded([form.kind.start for form in forms.distinct], width, 0))[tensor]
        start = np.column_stack([(boxes.offset - forms.offsets[tensor]) // entry_bytes, boxes.start - piece_start])
        size = np.column_stack([np.ones_like(tensor), boxes.size])
        return cls(batch, tensor, start, size, offset_bytes // boxes.stride[:, -1], row_major(size, size[:, 0]))

    @classmethod
    def of_tensors(cls, forms: Forms, tensor: Ints, batch: Ints, offset_bytes: Ints) -> "Reads":
        """Whole tensors, each to be written at its offset as it lies in an arena."""
        width = 1 + max(len(form.kind.size) for form in forms.distinct)
        size = _per_form(forms, width, lambda form: form.shape)[tensor]
        stride = _per_form(forms, width, lambda form: form.in_arena(0).strides)[tensor]
        itemsize = forms.column([form.delivered_dtype.itemsize for form in forms.distinct])[tensor]
        return cls(batch, tensor, np.zeros_like(size), size, offset_bytes // itemsize, stride)


class _Temporary(NamedTuple):
    """A dense tensor that is made only to be copied from: one tile of a computed tensor, or tiny tensors stacked."""

    tensors: list[int]
    tile: Region | None


class _Phase(NamedTuple):
    temporary: _Temporary | None  # None if the copies read the source's own tensors.
    copies: list[Copy]


class ReadProgram:
    """For each batch, the copies from a source's tensors into memory. Their targets are numbered by dtype."""

    def __init__(self, forms: Forms, reads: Reads) -> None:
        self._phases: dict[int, list[_Phase]] = {}
        if not len(reads.tensor):
            return
        # A phase is numbered by its batch at first. Each temporary gets a later number, and its reads move there.
        batches = int(reads.batch.max()) + 1
        phases: list[tuple[int, _Temporary | None]] = [(batch, None) for batch in range(batches)]
        indirect = forms.column([form.strides is None for form in forms.distinct])[reads.tensor]
        tables = [_from_memory(forms, reads.take(np.flatnonzero(~indirect)), phases)]
        for number in np.unique(forms.numbers[reads.tensor[indirect]]).tolist():
            alike = reads.take(np.flatnonzero(forms.numbers[reads.tensor] == number))
            tables.append(_from_tiles(forms.distinct[number], alike, phases))
        for phase, copies in compile_copies(Copies.joined(tables)).items():
            batch, temporary = phases[phase]
            self._phases.setdefault(batch, []).append(_Phase(temporary, copies))

    def run(self, batch: int, source: TensorSource, memory: Typed, stream: Stream) -> None:
        """Queue a batch's copies on the stream."""
        # Temporaries are allocated on the copies' stream, so their memory is not reused too early.
        with torch.no_grad(), stream.current():
            for temporary, copies in self._phases.get(batch, ()):
                if temporary is None:
                    source.readable([copy.source for copy in copies])
                sources = source.tensors if temporary is None else [_materialise(temporary, source)]
                stream.copy_all(views(copies, sources, memory))


def _materialise(temporary: _Temporary, source: TensorSource) -> Tensor:
    tensors = source.readable(temporary.tensors)
    if temporary.tile is None:
        with torch.autocast(tensors[0].device.type, enabled=False):
            return torch.stack(tensors).contiguous()
    (tensor,) = tensors
    if isinstance(tensor, Computed):
        return read(tensor, temporary.tile).contiguous()
    return copied_out(tensor)


def _per_form(forms: Forms, width: int, values: Callable[[Form], tuple[int, ...]]) -> Ints:
    """For each tensor, a value for each of its dimensions, as a row of `Reads` has them."""
    column: Ints = forms.column(padded([_as_stack(form, values(form), 1) for form in forms.distinct], width, 1))
    return column


def _as_stack(form: Form, values: tuple[int, ...], first: int) -> tuple[int, ...]:
    return (first, *values) if form.entries is None else values


def _from_memory(forms: Forms, reads: Reads, phases: list[tuple[int, _Temporary | None]]) -> Copies:
    """The copies of tensors that lie in memory. Many tiny ones of one form are stacked first, and then merge."""
    width, form = reads.size.shape[1], forms.numbers[reads.tensor]
    stride = _per_form(forms, width, lambda form: form.strides or ())[reads.tensor]
    phase, source, base_at = reads.batch.copy(), reads.tensor.copy(), np.zeros_like(reads.tensor)
    tiny = np.array([form.room_bytes < _TINY_BYTES and dtypes.is_wide(form.dtype) for form in forms.distinct])
    rows = np.flatnonzero(tiny[form])
    rows = rows[np.lexsort((form[rows], reads.batch[rows]))]
    for alike in np.split(rows, group_starts(reads.batch[rows], form[rows]))[1:]:
        members, position = np.unique(reads.tensor[alike], return_inverse=True)
        if len(members) >= _FEWEST_STACKED:
            shared, batch = forms.distinct[form[alike[0]]], int(reads.batch[alike[0]])
            apart, *strides = dense_strides((len(members), *shared.shape))
            most = max(_FEWEST_STACKED, tile_elements(shared.device) // max(1, apart))  # Each stack fits the cache.
            stride[alike] = padded([_as_stack(shared, tuple(strides), 1)], width, 1)
            phase[alike], source[alike], base_at[alike] = len(phases) + position // most, 0, position % most * apart
            phases += [
                (batch, _Temporary(members[low : low + most].tolist(), None)) for low in range(0, len(members), most)
            ]
    target = np.array([form.kind.dtype for form in forms.distinct])[form]
    read_at = base_at + (reads.start * stride).sum(1)
    return Copies(phase, reads.size, source, read_at, stride, target, reads.write_at, reads.write_stride)


def _from_tiles(form: Form, reads: Reads, phases: list[tuple[int, _Temporary | None]]) -> Copies:
    """The copies of tensors of one form that have no memory to read. A tile is made once for all reads of a batch."""
    width = reads.size.shape[1]
    regions = list(tiles(form)) if form.is_computed else [Region.whole(form.shape)]
    tile_start = padded([_as_stack(form, region.start, 0) for region in regions], width, 0)
    tile_size = padded([_as_stack(form, region.size, 1) for region in regions], width, 1)
    # Tiles follow each other in row-major order, so a read meets only those from its first element's to its last's.
    flat = np.array(dense_strides(padded([_as_stack(form, form.shape, 1)], width, 1)[0].tolist()))
    ends = (
        np.searchsorted(tile_start @ flat, at @ flat, "right") for at in (reads.start, reads.start + reads.size - 1)
    )
    row, tile = spans(next(ends) - 1, next(ends))
    low = np.maximum(reads.start[row], tile_start[tile])
    size = np.minimum((reads.start + reads.size)[row], (tile_start + tile_size)[tile]) - low
    met = (size > 0).all(1)
    reads, tile, low, size = reads.take(row[met]), tile[met], low[met], size[met]

    made, phase = np.unique(np.column_stack([reads.batch, reads.tensor, tile]), axis=0, return_inverse=True)
    phase = phase.reshape(-1) + len(phases)
    phases += [(batch, _Temporary([tensor], regions[number])) for batch, tensor, number in made.tolist()]
    stride = row_major(tile_size[tile], np.ones_like(tile))
    read_at = ((low - tile_start[tile]) * stride).sum(1)
    write_at = reads.write_at + ((low - reads.start) * reads.write_stride).sum(1)
    target = np.full(len(tile), form.kind.dtype)
    return Copies(phase, size, np.zeros_like(tile), read_at, stride, target, write_at, reads.write_stride)


def delivered_regions(source: TensorSource, boxes: Boxes, stream: Stream) -> Iterator[Tensor]:
    """Each of these non-empty boxes of the rank's pieces, with the values and the dtype in which it is delivered."""
    if not len(boxes):
        return
    forms, nothing = source.forms, np.zeros(len(boxes), np.int64)
    reads = Reads.of_boxes(forms, boxes, nothing, nothing)
    # Boxes of tensors without memory are copied to a buffer, a batch at a time. The others are views.
    indirect = forms.column([form.strides is None for form in forms.distinct])[reads.tensor]
    end = np.cumsum(room := aligned(boxes.nbytes) * indirect)
    reads = reads._replace(batch=(end - room) // _HASHED_AT_ONCE_BYTES)
    firsts = group_starts(reads.batch)
    offset = end - room - np.repeat((end - room)[firsts], np.diff(firsts, append=len(boxes)))
    program = ReadProgram(forms, reads._replace(write_at=offset // boxes.stride[:, -1]).take(np.flatnonzero(indirect)))

    @lru_cache(1)
    def buffer(batch: int, device: torch.device) -> Tensor:
        memory = torch.empty(int((offset + room)[reads.batch == batch].max()), dtype=torch.uint8, device=device)
        program.run(batch, source, Typed(memory), stream)
        stream.finish()
        return memory

    stride = _per_form(forms, reads.size.shape[1], lambda form: form.strides or ())[reads.tensor]
    columns = (reads.batch, reads.tensor, reads.size, stride, (reads.start * stride).sum(1), offset, boxes.nbytes)
    for batch, tensor, size, strides, read_at, at, nbytes in zip(*(c.tolist() for c in columns), strict=True):
        form = forms.distinct[forms.numbers[tensor]]
        if form.strides is None:
            yield buffer(batch, form.device)[at : at + nbytes]
        else:
            yield Strided(tuple(size), tuple(strides), read_at).cut(*source.readable([tensor])).to(form.delivered_dtype)
