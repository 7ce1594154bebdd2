"""Copy a caller's tensors into an arena."""

import ctypes
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.screening import CACHED_BYTES, HostScreen
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.layout.boxes import aligned, group_starts
from checkpoint_engine.sources.memory.computed import Computed, read, tiles
from checkpoint_engine.sources.memory.forms import Form, Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram, Reads
from checkpoint_engine.sources.memory.tensors import TensorSource, require_data

BLOCK_BYTES = 64 << 20
"""Larger tensors on a GPU are copied in blocks of rows, to bound what a cast allocates and how long a copy lasts."""
_SMALL_BYTES = 4 << 20  # Below this, a copy from a GPU to the host takes hardly longer than starting it does.
_TINY_BYTES = 1 << 20  # Below this, making a view to copy into adds noticeably to the copy.


class _Window(NamedTuple):
    """A range of the arena: neighbouring small tensors of one device, or else a single tensor."""

    first: int
    low_bytes: int
    high_bytes: int
    compiled: bool


@lru_cache(4)
def _compile(forms: Forms) -> tuple[list[_Window], ReadProgram]:
    """The windows of the arena, and a program with a batch for each window of small tensors."""
    numbers, offsets = np.arange(len(forms.numbers)), forms.offsets
    small = forms.column([form.strides is not None and form.room_bytes < _SMALL_BYTES for form in forms.distinct])
    device = forms.column(np.unique([str(form.device) for form in forms.distinct], return_inverse=True)[1])
    firsts = group_starts(np.where(small, -1, numbers), device, offsets[:-1] // (BLOCK_BYTES // 2))
    counts = np.diff(firsts, append=len(numbers))
    window = np.repeat(np.arange(len(firsts)), counts)
    edges = pairwise(offsets[np.append(firsts, len(numbers))].tolist())
    windows = [
        _Window(first, *edge, count > 1) for first, edge, count in zip(firsts.tolist(), edges, counts, strict=True)
    ]
    rows = np.flatnonzero(counts[window] > 1)
    return windows, ReadProgram(
        forms, Reads.of_tensors(forms, rows, window[rows], (offsets[:-1] - offsets[firsts][window])[rows])
    )


def copy_tensors(
    source: TensorSource, memory: Tensor, stream: Stream, progress: Progress, screen: HostScreen | None = None
) -> None:
    """Copy all of a source's tensors to their offsets in `memory`. They have arrived when it returns.

    A `screen` of that memory is advanced behind the copies, while their bytes are in the cache. It needs a source on
    the host, whose copies are done at once.
    """
    if not source.tensors:
        return
    forms, arena = source.forms, Typed(memory)
    windows, program = _compile(forms)
    try:
        for batch, (first, low, high, compiled) in enumerate(windows):
            form = forms.distinct[forms.numbers[first]]
            if not compiled:
                for nbytes in _copy_alone(form, source.readable([first])[0], low, arena, stream, screen is not None):
                    low += nbytes
                    if screen:
                        screen.advance(low)
                    progress(nbytes)
                continue
            if form.device == memory.device:
                program.run(batch, source, Typed(memory[low:high]), stream)
            else:  # The tensors are packed on their GPU, so that one copy takes them all to the host.
                with stream.current():
                    packed = torch.empty(high - low, dtype=torch.uint8, device=form.device)
                    program.run(batch, source, Typed(packed), stream)
                    stream.copy(memory[low:high], packed)
                    del packed
            if screen:
                screen.advance(high)
            progress(high - low)
    finally:
        stream.finish()


def copy_latest(source: TensorSource, low_bytes: int, memory: Tensor, stream: Stream, progress: Progress) -> None:
    """Copy the few tensors that an iterator has just given, which lie in `memory` from `low_bytes` on.

    No program is compiled for so few, so this runs once for each of a model's tensors.
    """
    try:
        for name, (form, tensor) in zip(source.names, source.held(), strict=True):
            require_data(name, tensor)
            if (nbytes := tensor.nbytes) < _TINY_BYTES and _is_delivered_as_it_lies(form, tensor):
                ctypes.memmove(memory.data_ptr() + low_bytes, tensor.data_ptr(), nbytes)
                low_bytes += aligned(nbytes)
            else:
                for copied_bytes in _copy_alone(form, tensor, low_bytes, Typed(memory), stream):
                    progress(copied_bytes)
                low_bytes += form.room_bytes
    finally:
        stream.finish()


def _is_delivered_as_it_lies(form: Form, tensor: Tensor) -> bool:
    plain = form.strides is not None and form.entries is None and form.dtype is form.delivered_dtype
    return plain and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _has_long_runs(form: Form, tensor: Tensor) -> bool:
    """Whether each of the tensor's pieces is one run of bytes, and long enough to be worth a call of its own."""
    if form.strides is None or form.kind.nbytes < CACHED_BYTES // 2:
        return False
    return _is_delivered_as_it_lies(form._replace(entries=None), tensor if form.entries is None else tensor[0])


def _copy_alone(
    form: Form, tensor: Tensor, offset_bytes: int, arena: Typed, stream: Stream, within_cache: bool = False
) -> Iterator[int]:
    """Copy a tensor a block at a time, in the arena's order. Yields the bytes of each block once it is queued.

    With `within_cache`, blocks of host memory are small enough to be read again from the cache.
    """
    if not (nbytes := tensor.nbytes):
        return
    target = form.in_arena(offset_bytes).cut(arena[form.kind.dtype])
    if isinstance(tensor, Computed):
        for tile in tiles(tensor):
            with torch.no_grad(), stream.current():
                stream.copy(target[tile.slices], read(tensor, tile))
            yield tile.numel * target.itemsize
        return
    # With more threads than one, torch's own copy is faster, since it divides the tensor among them.
    if within_cache and torch.get_num_threads() == 1 and _has_long_runs(form, tensor):
        for target_piece, piece in [(target, tensor)] if form.entries is None else zip(target, tensor, strict=True):
            into, address, piece_bytes = target_piece.data_ptr(), piece.data_ptr(), piece.nbytes
            for low in range(0, piece_bytes, CACHED_BYTES):
                ctypes.memmove(into + low, address + low, length := min(CACHED_BYTES, piece_bytes - low))
                yield length
        return
    blocks = [(target, tensor)]
    if nbytes > BLOCK_BYTES and tensor.device != target.device and form.strides is not None:
        rows = max(1, len(tensor) * BLOCK_BYTES // nbytes)
        blocks = list(zip(target.split(rows), tensor.detach().split(rows), strict=True))
    for block_target, block in blocks:
        with torch.no_grad():
            stream.copy(block_target, block)
        yield block_target.nbytes
