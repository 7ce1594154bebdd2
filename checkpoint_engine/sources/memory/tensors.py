"""Tensors in memory as the source of a checkpoint: which of them a rank holds, and where each will lie."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, count, pairwise, repeat
from math import prod
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from checkpoint_engine.base import wire
from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import MAX_TENSORS, Holdings
from checkpoint_engine.layout.shares import Dealer
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.kinds import kind_of
from checkpoint_engine.sources.memory.aliases import GivenTensors
from checkpoint_engine.sources.memory.computed import Computed, evaluated, inputs_of
from checkpoint_engine.sources.memory.forms import Form, Forms
from checkpoint_engine.sources.memory.stacks import Stack, entries, runs
from checkpoint_engine.sources.memory.subclasses import is_wrapper, require_readable
from checkpoint_engine.sources.memory.writes import WriteGuard, await_writes
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Piece, Replicas, Shards, is_sharded, shards_of

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_HIGH_ADDRESS = 1 << 40  # A lower `data_ptr` may be just an offset into a freed storage.
_LONGEST_VECTOR = 1 << 20
_DESCRIBE = attrgetter("dtype", "shape", "device")


class _KnownForm(NamedTuple):
    """What the source has worked out for one distinct form."""

    number: int
    kind_number: int
    piece_room_bytes: int


class ReplicatedPiece(NamedTuple):
    """A piece that is served by a replica other than the first. Both replicas hash their copies, which must match."""

    name: str
    start: tuple[int, ...]
    tensor: Tensor
    dtype: torch.dtype  # The delivered one.
    on_first_replica: bool


class TensorSource:
    """A caller's tensors, as the first rows of a rank's holdings. Placing them reads none of their bytes.

    Each piece gets an offset in the arena, whether or not it is ever copied there. A `Stack` is one tensor here, and
    many rows of the holdings. Copy programs are kept by the tensors' `forms`, which every source reads anew.
    """

    def __init__(self, holdings: Holdings, options: Options, everyone: Replicas) -> None:
        self.holdings = holdings
        self._options = options
        self._everyone = everyone if options.replicated and everyone.holders > 1 else None
        self._known: dict[object, _KnownForm] = {}
        self._distinct_forms: list[Form] = []
        self._dealers: dict[object, Dealer] = {}
        self._replicated: list[tuple[str, int]] = []
        # DTensors are watched as well as their shards, since a write to one does not bump its shard's version counter.
        self._dtensors: list[tuple[str, Tensor]] = []
        self._form_numbers = array("q")
        # The tensors that are placed and not yet dropped. `names` and `_form_numbers` have one entry for each.
        self.tensors: list[Tensor] = []
        self.names: list[str] = []  # A stack goes by the name of its first entry.
        self.guard = WriteGuard()
        self.given = GivenTensors()  # This and the next hold tensors until `forget_given`.
        self.to_compare: list[ReplicatedPiece] = []
        self.left_to_others: list[str] = []
        self.outline: nesting.Outline = {}
        self.nbytes = 0

    def place_all(self, tensors: Mapping[str, Any]) -> None:
        items: Iterable[tuple[str, Any]] = tensors.items()
        if self._everyone is not None and all(type(name) is str for name in tensors):
            # All ranks must divide the tensors alike, whatever their dicts' order.
            items = sorted(items, key=itemgetter(0))
        elif self._options.rename is None and not callable(self._options.dtype):
            items = () if self._place_in_bulk(list(tensors), list(tensors.values())) else items
        self.place(items)

    def _place_in_bulk(self, names: list[str], tensors: list[Any]) -> bool:
        """Place plain tensors without a Python loop over them. False, with none placed, unless all are plain."""
        if not (set(map(type, tensors)) <= set(PLAIN_TENSORS) and set(map(type, names)) <= {str}):
            return False
        first_alike: dict[object, int] = {}
        try:
            strides = repeat(None) if all(map(Tensor.is_contiguous, tensors)) else map(Tensor.stride, tensors)
            keys = zip(map(_DESCRIBE, tensors), strides, strict=False)
            examples = np.fromiter(map(first_alike.setdefault, keys, count()), np.int64, len(tensors))
        except RuntimeError:  # A sparse or nested tensor, which `place` refuses by name.
            return False
        known = np.zeros((len(tensors), 3), np.int64)
        for row in first_alike.values():
            known[row] = self._form_of(names[row], tensors[row])
        numbers, kinds, rooms = known[examples].T
        self.holdings.extend(names, kinds.tolist(), (self.nbytes + np.cumsum(rooms) - rooms).tolist())
        self.nbytes += int(rooms.sum())
        self._form_numbers.frombytes(numbers.tobytes())
        self.tensors += tensors
        self.names += names
        self.given.add_whole(names, tensors)
        return True

    def place(self, items: Iterable[tuple[str, Any]]) -> None:
        options, everyone = self._options, self._everyone
        for name, value in items:
            if not isinstance(name, str):
                raise SourceError(f"a tensor's name must be a string, not {name!r}")
            if isinstance(value, Stack):
                self._place_stack(value)
                continue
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
            known = self._form_of(name, value)
            self.given.add_whole([name], [value])
            if everyone is not None:
                kind = self._distinct_forms[known.number].kind
                self._replicated.append((name, kind.nbytes))
                keeper = self._keeper(everyone, name, kind.shape, kind.nbytes)
                self._compare(everyone, keeper, name, kind.start, value)
                if keeper != everyone.position:
                    self.left_to_others.append(name)
                    continue
            self._add(name, value, known)
        if len(self.holdings.names) > MAX_TENSORS:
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
        for piece in pieces:
            self.given.add_piece(name, piece)
        # A scalar has no empty region, so every replica keeps it.
        if replicas is not None and first.full_shape:
            keeper = self._keeper(replicas, name, first.full_shape, prod(first.full_shape))
            for piece in pieces:
                self._compare(replicas, keeper, name, piece.offset, piece.tensor)
            if keeper != replicas.position:
                # An empty piece declares the tensor, so that a gap shows if the replica that holds it is absent.
                pieces = [Piece.nothing(first.tensor.dtype, first.full_shape, first.tensor.device)]
        for piece in pieces:
            self._add(name, piece.tensor, self._form_of(name, piece.tensor, piece.offset, piece.full_shape))

    def _place_stack(self, stack: Stack) -> None:
        """Runs of entries that `rename=` keeps and `dtype=` treats alike stay stacked."""
        options, everyone = self._options, None if isinstance(stack.value, Shards) else self._everyone
        replicas = (stack.value.replicas if isinstance(stack.value, Shards) else everyone) or Replicas(0, 1)
        for given, piece in stack.pieces():
            names: Sequence[Any] = given if options.rename is None else list(map(options.final_name, given))
            dtype, shape = piece.tensor.dtype, piece.full_shape[1:]
            # Bytes with `replicated=True` and elements for shards, as for single tensors.
            weight = prod(shape) * (dtype.itemsize if everyone else 1)
            casts: Iterable[torch.dtype | None] = repeat(dtype, len(names))
            if options.rename is not None or callable(options.dtype):
                casts = [None if name is None else options.final_dtype(name, dtype) for name in names]
            for rows in (rows for cast, rows in runs(casts) if cast is not None):
                if everyone is not None:
                    self._replicated.append((wire.digest("\0".join(names[rows])), prod(shape)))
                for keeper, share in self._shares(replicas, names, rows, shape, weight):
                    if keeper:
                        self._compare(
                            replicas, keeper, names[share.start], piece.offset[1:], entries(piece.tensor, share)
                        )
                    if keeper == replicas.position or not (shape or everyone):
                        self._add_stack(names[share], entries(piece.tensor, share), piece.offset[1:], shape)
                    elif everyone is not None:
                        self.left_to_others += names[share]
                    else:  # As for a single tensor, the entries that are another replica's turn are only declared.
                        zeros = (0,) * len(shape)
                        nothing = torch.empty((len(names[share]), *zeros), dtype=dtype, device=piece.tensor.device)
                        self._add_stack(names[share], nothing, zeros, shape)

    def _shares(
        self, replicas: Replicas, names: Sequence[str], rows: slice, shape: tuple[int, ...], weight: int
    ) -> Iterator[tuple[int, slice]]:
        """Divide some entries of a stack into runs. Yields the replica that keeps each."""
        length = rows.stop - rows.start
        shares = min(length, replicas.holders)
        edges = [rows.start + length * share // shares for share in range(shares + 1)]
        keepers = [self._keeper(replicas, names[low], shape, weight * (high - low)) for low, high in pairwise(edges)]
        yield from ((keeper, slice(edges[run.start], edges[run.stop])) for keeper, run in runs(keepers))

    def _keeper(self, replicas: Replicas, name: str, shape: tuple[int, ...], weight: int) -> int:
        """The position of the replica that keeps a tensor.

        Norms, biases and counters are small, and often drift apart between replicas. So they all come from the first.
        """
        if replicas.holders == 1 or (len(shape) < 2 and prod(shape) <= _LONGEST_VECTOR):
            return 0
        if replicas.family not in self._dealers:
            self._dealers[replicas.family] = Dealer(replicas.holders)
        return self._dealers[replicas.family].deal(name, weight)

    def _compare(self, replicas: Replicas, keeper: int, name: str, start: tuple[int, ...], tensor: Tensor) -> None:
        """Have a piece hashed, if a later replica keeps it and this rank is that replica or the first."""
        if keeper and replicas.position in (0, keeper):
            _require_dense(name, tensor)
            dtype = self._options.final_dtype(name, tensor.dtype)
            self.to_compare.append(ReplicatedPiece(name, start, tensor, dtype, replicas.position == 0))

    def _form_of(
        self,
        name: str,
        tensor: Tensor,
        start: tuple[int, ...] | None = None,
        full_shape: tuple[int, ...] | None = None,
        stacked: bool = False,
    ) -> _KnownForm:
        """Raises for a tensor that cannot be read. Without `start` and `full_shape`, the tensor is whole."""
        _require_dense(name, tensor)
        if indirect := type(tensor) not in PLAIN_TENSORS and (is_wrapper(tensor) or has_torch_function([tensor])):
            require_readable(name, tensor)
        dtype, shape, device = described = _DESCRIBE(tensor)
        delivered = dtype if self._options.dtype is None else self._options.final_dtype(name, dtype)
        reading = None if indirect else tensor.stride(), indirect and type(tensor) is Computed
        key = (described, reading, delivered, start, full_shape, stacked)
        if (known := self._known.get(key)) is None:
            size = shape[1:] if stacked else shape
            kind = kind_of(name, delivered, size if full_shape is None else full_shape, start or [0] * len(size), size)
            known = _KnownForm(len(self._distinct_forms), self.holdings.number(kind), aligned(kind.nbytes))
            self._known[key] = known
            self._distinct_forms.append(Form(kind, shape[0] if stacked else None, dtype, device, *reading))
        return known

    def _add(self, name: str, tensor: Tensor, known: _KnownForm) -> None:
        self.holdings.add(name, known.kind_number, 0, self.nbytes)
        self.nbytes += known.piece_room_bytes
        self._hold(name, tensor, known)

    def _add_stack(self, names: Sequence[str], tensor: Tensor, start: tuple[int, ...], shape: tuple[int, ...]) -> None:
        known = self._form_of(names[0], tensor, start, shape, stacked=True)
        *offsets, self.nbytes = accumulate(repeat(known.piece_room_bytes, len(names)), initial=self.nbytes)
        self.holdings.extend(names, repeat(known.kind_number, len(names)), offsets)
        self._hold(names[0], tensor, known)

    def _hold(self, name: str, tensor: Tensor, known: _KnownForm) -> None:
        self.tensors.append(tensor)
        self.names.append(name)
        self._form_numbers.append(known.number)

    @property
    def forms(self) -> Forms:
        return Forms(tuple(self._distinct_forms), self._form_numbers.tobytes())

    @property
    def devices(self) -> set[torch.device]:
        return {form.device for form in self._distinct_forms}

    @property
    def is_on_host(self) -> bool:
        return all(device.type == "cpu" for device in self.devices)

    def held(self) -> Iterator[tuple[Form, Tensor]]:
        """Each tensor that has not been dropped, with its form."""
        return zip(map(self._distinct_forms.__getitem__, self._form_numbers), self.tensors, strict=True)

    def forget_given(self) -> None:
        """Hold no tensor but those that are yet to be copied."""
        self.given, self.to_compare = GivenTensors(), []

    def drop_tensors(self) -> None:
        self.tensors, self.names, self._form_numbers, self._dtensors = [], [], array("q"), []

    def watch(self, guard: WriteGuard) -> None:
        """From now until they have been read, the tensors must not change. Raises if one has no data.

        They are detached, so that they keep their memory and their forms even if a parameter is moved.
        """
        self.readable(range(len(self.tensors)))
        guard.sample(*self.inputs())
        if any(form.strides is None for form in self._distinct_forms):
            self.tensors = [tensor if type(tensor) is Computed else tensor.detach() for tensor in self.tensors]
        else:
            self.tensors = list(map(Tensor.detach, self.tensors))
        guard.watch(*self.inputs())
        guard.watch([name for name, _ in self._dtensors], [dtensor for _, dtensor in self._dtensors])
        self.guard = guard

    def inputs(self) -> tuple[list[str], list[Tensor]]:
        """The tensors whose memory is read, each with the name that it is read for."""
        if not any(form.is_computed for form in self._distinct_forms):
            return self.names, self.tensors
        inputs = list(map(inputs_of, self.tensors))
        return [name for name, own in zip(self.names, inputs, strict=True) for _ in own], list(chain(*inputs))

    def readable(self, numbers: Sequence[int]) -> list[Tensor]:
        """The tensors with these numbers. Raises if the storage of one has been freed."""
        tensors = list(map(self.tensors.__getitem__, numbers))
        require_all_data(map(self.names.__getitem__, numbers), tensors)
        return tensors

    def bytes_outside(self, device: torch.device) -> int:
        """The arena bytes of the tensors that lie on another kind of device."""
        outside = [form.room_bytes * (form.device.type != device.type) for form in self._distinct_forms]
        return int(self.forms.column(outside).sum())

    def move_to(self, device: torch.device) -> None:
        """Copy the tensors that lie on another kind of device to this one, already cast."""
        if all(held.type == device.type for held in self.devices):
            return
        moved: dict[int, Form] = {}
        for row, (form, tensor) in enumerate(self.held()):
            if form.device.type != device.type:
                values = torch.empty(form.shape, dtype=form.delivered_dtype, device=form.device)
                self.tensors[row] = copy = values.copy_(evaluated(tensor)).to(device)
                moved[self._form_numbers[row]] = Form(form.kind, form.entries, copy.dtype, device, copy.stride())
        self._distinct_forms = [moved.get(number, form) for number, form in enumerate(self._distinct_forms)]

    def await_writes(self) -> None:
        """Make the tensors safe to read from other threads and streams."""
        await_writes(self.devices)

    @property
    def replicated_digest(self) -> str | None:
        """With `replicated=True`, a digest of the tensors' names and sizes, which must be equal on all ranks."""
        return None if self._everyone is None else wire.digest(ascii(self._replicated))


def require_all_data(names: Iterable[str], tensors: Sequence[Tensor]) -> None:
    """As `require_data`, with no loop in Python if all are plain and have their memory."""
    all_plain = set(map(type, tensors)) <= set(PLAIN_TENSORS)
    if not all_plain or min(map(Tensor.data_ptr, tensors), default=0) < _HIGH_ADDRESS:
        for name, tensor in zip(names, tensors, strict=True):
            require_data(name, tensor)


def require_data(name: str, tensor: Tensor) -> None:
    """Raises if the storage of a tensor, or of one that it is computed from, has been freed."""
    for given in inputs_of(tensor):
        address = given.data_ptr() if type(given) in PLAIN_TENSORS and not given.is_meta else _HIGH_ADDRESS
        if address < _HIGH_ADDRESS and given.numel() and address == given.storage_offset() * given.itemsize:
            raise SourceError(f"tensor {name!r} has no data: its storage has been freed")


def _require_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise SourceError(f"tensor {name!r} is on the meta device, so it has no data")
    if tensor.is_nested or tensor.layout is not torch.strided:
        layout = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise SourceError(f"tensor {name!r} is {layout}; make it dense first")
