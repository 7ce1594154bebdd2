"""Screen a caller's tensors where they lie. A copy program packs the small ones, so that one kernel serves many."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.screening import CACHED_BYTES, HostScreen, Screen, can_be_nan
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.layout.boxes import group_starts
from checkpoint_engine.sources.memory.computed import values_by_tile
from checkpoint_engine.sources.memory.forms import Form, Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram, Reads
from checkpoint_engine.sources.memory.tensors import TensorSource

_GPU_BATCH_BYTES = 32 << 20
_FEWEST_IN_BATCH = 8  # A tensor is screened alone unless so many of its size fit a batch.


class _Batch(NamedTuple):
    """Small tensors of one device and one delivered dtype, and where each lies once they are packed."""

    form: Form  # That of the first.
    tensors: Ints
    offset_bytes: Ints
    room_bytes: Ints


class _Program(NamedTuple):
    alone: list[int]
    batches: list[_Batch]
    packing: ReadProgram


def _batch_bytes(form: Form) -> int:
    return 2 * CACHED_BYTES if form.device.type == "cpu" else _GPU_BATCH_BYTES


@lru_cache(4)
def _compile(forms: Forms) -> _Program:
    distinct = forms.distinct
    screened = forms.column([can_be_nan(form.delivered_dtype) and form.room_bytes > 0 for form in distinct])
    small = forms.column([form.room_bytes * _FEWEST_IN_BATCH <= _batch_bytes(form) for form in distinct])
    group = forms.column(np.unique([f"{form.device} {form.kind.dtype}" for form in distinct], return_inverse=True)[1])
    rows = np.flatnonzero(screened & small)
    rows = rows[np.argsort(group[rows], kind="stable")]
    room = np.diff(forms.offsets)[rows]
    offset = np.cumsum(room) - room
    firsts = group_starts(group[rows], offset // forms.column(list(map(_batch_bytes, distinct)))[rows])
    batch = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(rows)))
    offset -= offset[firsts][batch]
    columns = zip(*(np.split(column, firsts)[1:] for column in (rows, offset, room)), strict=True)
    batches = [_Batch(distinct[forms.numbers[tensors[0]]], tensors, *places) for tensors, *places in columns]
    packing = ReadProgram(forms, Reads.of_tensors(forms, rows, batch, offset))
    return _Program(np.flatnonzero(screened & ~small).tolist(), batches, packing)


@torch.no_grad()
def suspect_tensors(source: TensorSource, stream: Stream, progress: Progress) -> list[int]:
    """The numbers of the source's tensors that may have a NaN, an infinity or a value too large for float16."""
    if not source.tensors:
        return []
    forms = source.forms
    alone, batches, packing = _compile(forms)

    def packed(number: int) -> Tensor:
        form, _, offsets, rooms = batches[number]
        memory = torch.zeros(int(offsets[-1] + rooms[-1]), dtype=torch.uint8, device=form.device)
        packing.run(number, source, Typed(memory), stream)
        return memory

    of_tensors, of_batches = Screen(), Screen()
    with stream.current():
        for number, tensor in zip(alone, source.readable(alone), strict=True):
            form = forms.distinct[forms.numbers[number]]
            for values in [tensor] if form.strides and tensor.is_contiguous() else values_by_tile(tensor):
                of_tensors.add(number, values, form.delivered_dtype)
                progress(values.nbytes)
        for number, batch in enumerate(batches):
            of_batches.add(number, packed(number).view(dtype := batch.form.delivered_dtype), dtype)
            progress(1)
        found: list[int] = of_tensors.suspects().tolist()
        for number in of_batches.suspects().tolist():
            form, tensors, offsets, rooms = batches[number]
            within = HostScreen(packed(number).cpu(), np.full(len(tensors), form.kind.dtype), offsets, rooms)
            found += tensors[within.suspects(progress)].tolist()
    return sorted(found)
