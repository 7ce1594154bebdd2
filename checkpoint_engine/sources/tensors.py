"""Tensors in memory as the source of a checkpoint: which of them a rank holds, and where each will lie."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import ALIGN_BYTES, Boxes, row_major
from checkpoint_engine.layout.holdings import MAX_TENSORS, Holdings, Kind
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.shares import Dealer
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.computed import Computed, evaluated, inputs_of
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Piece, Replicas, is_sharded, shards_of
from checkpoint_engine.sources.stored import kind_of
from checkpoint_engine.sources.subclasses import require_readable
from checkpoint_engine.sources.writes import WriteGuard, await_writes

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_HIGH_ADDRESS = 1 << 40  # Above any offset into a storage, and so not one counted from a null pointer.


class Location(NamedTuple):
    """A region of one of a source's tensors, and the dtype and shape in which it is delivered."""

    row: int
    within: Region | None  # None for all of it.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Of a dense tensor of that shape.


class TensorSource:
    """A caller's tensors, as the first rows of a rank's holdings. Placing them reads none of their bytes.

    Each gets an offset in the arena, whether or not it is ever copied there. The loops run once for each tensor, and
    are written for models with a great many.
    """

    def __init__(self, holdings: Holdings, options: Options, everyone: Replicas) -> None:
        self._holdings = holdings
        self._options = options
        self._everyone = everyone if options.replicated and everyone.holders > 1 else None
        self._kinds: dict[object, tuple[int, int]] = {}
        self._dealers: dict[object, Dealer] = {}
        self._replicated: list[tuple[str, int]] = []
        self._first_row = 0  # Of `tensors` in the holdings.
        self._dtensors: list[tuple[str, Tensor]] = []  # A write to one does not count as a write to its shard.
        self.guard = WriteGuard()
        self.tensors: list[Tensor] = []  # Placed, and not yet let go.
        self.left_to_others: list[str] = []
        self.outline: nesting.Outline = {}
        self.nbytes = 0

    def place_all(self, tensors: Mapping[str, Any]) -> None:
        items: Iterable[tuple[str, Any]] = tensors.items()
        if self._everyone is not None and all(type(name) is str for name in tensors):
            items = sorted(items, key=itemgetter(0))  # Ranks must take turns alike, whatever their dicts' order.
        self.place(items)

    def place(self, items: Iterable[tuple[str, Any]]) -> None:
        options, kinds, everyone = self._options, self._kinds, self._everyone
        casts = options.dtype is not None
        for name, value in items:
            if not isinstance(name, str):
                raise SourceError(f"a tensor's name must be a string, not {name!r}")
            plain = type(value) in PLAIN_TENSORS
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
            if not plain:
                require_readable(name, value)
            key = (options.final_dtype(name, value.dtype) if casts else value.dtype, value.shape)
            known = kinds.get(key) or self._new_kind(key, name, value, None)
            if everyone is not None:
                self._replicated.append((name, known[1]))
                if not self._my_turn(everyone, name, known[1]):
                    self.left_to_others.append(name)
                    continue
            self._add(name, value, known)
        if len(self._holdings.names) > MAX_TENSORS:
            raise SourceError(f"the checkpoint has more tensors than the limit of {MAX_TENSORS:,}")

    def _place_nested(self, name: str, value: Any) -> str | None:
        self.place([(name, value)])
        return self._options.final_name(name)

    def _place_shards(self, name: str, value: Any) -> None:
        pieces, replicas = shards_of(name, value)
        if not pieces:
            return
        if hasattr(value, "device_mesh"):
            self._dtensors.append((name, value))
        first = pieces[0]
        # A scalar has no empty region, so every replica keeps it.
        if replicas is not None and first.full_shape and not self._my_turn(replicas, name, prod(first.full_shape)):
            # Hold nothing, but declare the tensor: if the replica that is due is absent, the gap shows.
            pieces = [Piece.nothing(first.tensor.dtype, first.full_shape, first.tensor.device)]
        for piece in pieces:
            tensor = piece.tensor
            if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
                _refuse(name, tensor)
            require_readable(name, tensor)
            key = (self._options.final_dtype(name, tensor.dtype), tensor.shape, piece.offset, piece.full_shape)
            self._add(name, tensor, self._kinds.get(key) or self._new_kind(key, name, tensor, piece))

    def _my_turn(self, replicas: Replicas, name: str, weight: int) -> bool:
        if replicas.holders == 1:
            return True
        if replicas.family not in self._dealers:
            self._dealers[replicas.family] = Dealer(replicas.holders)
        return self._dealers[replicas.family].deal(name, weight) == replicas.position

    def _new_kind(self, key: tuple[Any, ...], name: str, tensor: Tensor, piece: Piece | None) -> tuple[int, int]:
        """A kind's number and size in bytes. `key` starts with its dtype."""
        shape, start = (tensor.shape, [0] * tensor.ndim) if piece is None else (piece.full_shape, piece.offset)
        kind = kind_of(name, key[0], shape, start, tensor.shape)
        known = self._kinds[key] = (self._holdings.number(kind), kind.nbytes)
        return known

    def _add(self, name: str, tensor: Tensor, known: tuple[int, int]) -> None:
        offset = self.nbytes
        self._holdings.add(name, known[0], 0, offset)
        self.nbytes = offset + ((known[1] + ALIGN_BYTES - 1) & -ALIGN_BYTES)
        self.tensors.append(tensor)

    def rows(self) -> Iterator[tuple[str, Kind, int, Tensor]]:
        """The name, kind, offset and tensor of each row that has not been let go."""
        holdings, rows = self._holdings, slice(self._first_row, self._first_row + len(self.tensors))
        kinds = map(list(holdings.kinds).__getitem__, holdings.kind[rows])
        return zip(holdings.names[rows], kinds, holdings.offset[rows], self.tensors, strict=True)

    def let_go(self) -> None:
        self._first_row += len(self.tensors)
        self.tensors, self._dtensors = [], []

    def any_on(self, device: torch.device) -> bool:
        return any(tensor.device.type == device.type for tensor in self.tensors)

    def watch(self, guard: WriteGuard) -> None:
        """From now until they have been read, the tensors must not change. Raises if one has no data."""
        read = [(name, given) for name, _, _, tensor in self.rows() for given in inputs_of(tensor)]
        for name, tensor in read:
            address_of(name, tensor)
        self.guard = guard
        guard.watch([*read, *self._dtensors])

    def borrow(self) -> None:
        """Make the tensors safe to read from other threads and streams."""
        # Detached, their memory stays if a parameter is moved.
        self.tensors = [tensor if type(tensor) is Computed else tensor.detach() for tensor in self.tensors]
        await_writes(self.tensors)

    def locate(self, boxes: Boxes) -> list[Location]:
        """Where these non-empty boxes of this rank lie in its tensors. The same for every source of one layout."""
        holdings, kinds = self._holdings, list(self._holdings.kinds)
        rows = np.searchsorted(holdings.offset[: len(self.tensors)], boxes.offset, "right") - 1
        found = []
        columns = (rows, boxes.start, boxes.size, row_major(boxes.size, np.ones_like(rows)))
        for row, start, size, strides in zip(*(column.tolist() for column in columns), strict=True):
            kind, within = kinds[holdings.kind[row]], None
            ndim = len(kind.size)  # Boxes are padded with dimensions.
            if prod(size) != prod(kind.size):
                within = Region(tuple(start[:ndim]), tuple(size[:ndim])).relative_to(Region(kind.start, kind.size))
            found.append(Location(row, within, dtypes.TORCH[kind.dtype], tuple(size[:ndim]), tuple(strides[:ndim])))
        return found

    def region(self, location: Location) -> Tensor:
        """A region of a borrowed tensor, not yet cast. A view, unless it has to be computed."""
        tensor = self.tensors[location.row]
        address_of(self._holdings.names[location.row], tensor)
        return evaluated(tensor, location.within)

    def regions(self, boxes: Boxes) -> Iterator[Tensor]:
        """Each box as it is delivered."""
        return (self.region(location).to(location.dtype) for location in self.locate(boxes))

    @property
    def replicated_digest(self) -> str | None:
        """Of the tensors that all ranks are said to have."""
        return None if self._everyone is None else wire.digest(ascii(self._replicated))


def address_of(name: str, tensor: Tensor) -> int:
    """Where a tensor's data starts; 0 for a subclass or an empty tensor. Raises if its storage has been freed."""
    if type(tensor) not in PLAIN_TENSORS:
        for given in tensor.inputs if isinstance(tensor, Computed) else ():
            address_of(name, given)
        return 0
    address = tensor.data_ptr()
    if address < _HIGH_ADDRESS and tensor.numel() and address == tensor.storage_offset() * tensor.itemsize:
        raise SourceError(f"tensor {name!r} has no data: its storage has been freed")
    return address


def _refuse(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise SourceError(f"tensor {name!r} is on the meta device, so it has no data")
    layout = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
    raise SourceError(f"tensor {name!r} is {layout}; make it dense first")
