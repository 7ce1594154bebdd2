"""Copy tensors from memory into an arena."""

import ctypes
from collections.abc import Iterable, Mapping
from math import prod
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import ALIGN_BYTES
from checkpoint_engine.layout.holdings import MAX_DIMS, MAX_TENSORS, Holdings, Kind
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.reading import Progress
from checkpoint_engine.sources.shards import Piece, Replicas, is_sharded, shards_of
from checkpoint_engine.store.segments import Arena

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_PLAIN = (Tensor, torch.nn.Parameter)
_HIGH_ADDRESS = 1 << 40  # Above any offset into a storage, and so not one counted from a null pointer.
_SMALL_BYTES = 1 << 16  # Below this, making a view to copy into costs more than the copy.


class Snapshot:
    """`place` gives tensors their offsets and `copy` fills them in, so that memory is asked for once.

    The loops run once for each tensor, and are written for models with a great many.
    """

    def __init__(self, holdings: Holdings, options: Options, everyone: Replicas) -> None:
        self._holdings = holdings
        self._options = options
        self._everyone = everyone if options.replicated and everyone.holders > 1 else None
        self._forms: dict[object, tuple[int, int, torch.dtype]] = {}
        self._burdens: dict[object, list[int]] = {}
        self._replicated: list[tuple[str, int]] = []
        self._pending: list[Tensor] = []
        self._gpus: set[torch.device] = set()
        self.left_to_others: list[str] = []
        self.outline: nesting.Outline = {}
        self.nbytes = 0

    def place_all(self, tensors: Mapping[str, Any]) -> None:
        items: Iterable[tuple[str, Any]] = tensors.items()
        if self._everyone is not None and all(type(name) is str for name in tensors):
            items = sorted(items, key=itemgetter(0))  # Ranks must take turns alike, whatever their dicts' order.
        self.place(items)

    def place(self, items: Iterable[tuple[str, Any]]) -> None:
        options, forms, everyone = self._options, self._forms, self._everyone
        for name, value in items:
            if not isinstance(name, str):
                raise SourceError(f"a tensor's name must be a string, not {name!r}")
            plain = type(value) in _PLAIN
            if not (plain or isinstance(value, Tensor) or is_sharded(value)):
                self.outline[name] = nesting.outline(value, name, self._place_nested)
                continue
            if options.rename is not None:
                if (renamed := options.final_name(name)) is None:
                    continue
                name = renamed
            if not plain and is_sharded(value):
                self._place_shards(name, value)
                continue
            if value.is_meta or value.is_nested or value.layout is not torch.strided:
                _refuse(name, value)
            key = (value.dtype, value.shape)
            form = forms.get(key) or self._new_form(key, name, value, None)
            if everyone is not None:
                self._replicated.append((name, form[1]))
                if not self._my_turn(everyone, form[1]):
                    self.left_to_others.append(name)
                    continue
            self._add(name, value, form)
        if len(self._holdings.names) > MAX_TENSORS:
            raise SourceError(f"the checkpoint has more tensors than the limit of {MAX_TENSORS:,}")

    def _place_nested(self, name: str, value: Any) -> str | None:
        self.place([(name, value)])
        return self._options.final_name(name)

    def _place_shards(self, name: str, value: Any) -> None:
        pieces, replicas = shards_of(name, value)
        if not pieces:
            return
        first = pieces[0]
        # A scalar has no empty region, so every replica keeps it.
        if replicas is not None and first.full_shape and not self._my_turn(replicas, prod(first.full_shape)):
            # Hold nothing, but declare the tensor: if the replica that is due is absent, the gap shows.
            pieces = [Piece.of_chunk(first.tensor.new_empty(0), first.offset, first.full_shape)]
        for piece in pieces:
            tensor = piece.tensor
            if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
                _refuse(name, tensor)
            key = (tensor.dtype, tensor.shape, piece.offset, piece.full_shape)
            self._add(name, tensor, self._forms.get(key) or self._new_form(key, name, tensor, piece))

    def _my_turn(self, replicas: Replicas, weight: int) -> bool:
        burdens = self._burdens.setdefault(replicas.family, [0] * replicas.holders)
        lightest = burdens.index(min(burdens))
        burdens[lightest] += weight + 1
        return lightest == replicas.position

    def _new_form(self, key: object, name: str, tensor: Tensor, piece: Piece | None) -> tuple[int, int, torch.dtype]:
        dtype = dtypes.cast(tensor.dtype, self._options.dtype)
        if dtype not in dtypes.CODE:
            raise SourceError(f"tensor {name!r} has dtype {dtype}, which cannot be delivered")
        if tensor.ndim > MAX_DIMS:
            raise SourceError(f"tensor {name!r} has {tensor.ndim} dimensions; the limit is {MAX_DIMS}")
        kind = Kind.whole(dtypes.CODE[dtype], tuple(tensor.shape))
        if piece is not None:
            kind = kind._replace(shape=piece.full_shape, start=piece.offset)
        form = self._forms[key] = (self._holdings.number(kind), kind.nbytes, dtype)
        return form

    def _add(self, name: str, tensor: Tensor, form: tuple[int, int, torch.dtype]) -> None:
        offset = self.nbytes
        self._holdings.add(name, form[0], 0, offset)
        self.nbytes = offset + ((form[1] + ALIGN_BYTES - 1) & -ALIGN_BYTES)
        self._pending.append(tensor)

    def copy(self, arena: Arena, progress: Progress, wait: bool) -> None:
        """Copy what has been placed. Unless `wait`, copies from a GPU are only complete after `finish`."""
        arena.take(self.nbytes - arena.used_bytes)
        if not wait and self._pending and self._pending[0].is_cuda:
            arena.pin()
        memory, wanted, memmove = arena.memory, self._options.dtype, ctypes.memmove
        base = memory.data_ptr()
        rows = slice(len(self._holdings.names) - len(self._pending), None)
        names, offsets = self._holdings.names[rows], self._holdings.offset[rows]
        with torch.no_grad():
            for name, offset, tensor in zip(names, offsets, self._pending, strict=True):
                if not (nbytes := tensor.nbytes):
                    continue
                plain = type(tensor) in _PLAIN
                address = tensor.data_ptr() if plain else _HIGH_ADDRESS
                if address < _HIGH_ADDRESS and address == tensor.storage_offset() * tensor.itemsize:
                    raise SourceError(f"tensor {name!r} has no data: its storage has been freed")
                if (
                    plain
                    and nbytes < _SMALL_BYTES
                    and (wanted is None or tensor.dtype is wanted)
                    and tensor.is_cpu
                    and tensor.is_contiguous()
                    and not (tensor.is_conj() or tensor.is_neg())
                ):
                    memmove(base + offset, address, nbytes)
                else:
                    self._copy_one(tensor, memory[offset:], wait)
                    progress(nbytes)
        self._pending.clear()

    def _copy_one(self, tensor: Tensor, memory: Tensor, wait: bool) -> None:
        dtype = dtypes.cast(tensor.dtype, self._options.dtype)
        target = memory[: tensor.numel() * dtype.itemsize].view(dtype).view(tensor.shape)
        if dtype is tensor.dtype and dtype.is_floating_point and dtype.itemsize == 1 and type(tensor) in _PLAIN:
            target, tensor = target.view(torch.uint8), tensor.view(torch.uint8)  # Some have no copy kernel.
        # Torch would conjugate or negate on the host without waiting for the bytes to arrive.
        if later := tensor.is_cuda and not (wait or tensor.is_conj() or tensor.is_neg()):
            self._gpus.add(tensor.device)
        target.copy_(tensor, non_blocking=later)

    def finish(self) -> None:
        while self._gpus:
            torch.cuda.current_stream(self._gpus.pop()).synchronize()

    @property
    def replicated_digest(self) -> str | None:
        """Of the tensors that all ranks are said to have."""
        return None if self._everyone is None else wire.digest(ascii(self._replicated))


def _refuse(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise SourceError(f"tensor {name!r} is on the meta device, so it has no data")
    layout = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
    raise SourceError(f"tensor {name!r} is {layout}; make it dense first")
