"""Fill a module or a state dict in place, so that it ends as after `load_state_dict`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.layout.regions import Region, dense_strides
from checkpoint_engine.layout.wants import Want, fragment_mask
from checkpoint_engine.loaders.load_program import LoadProgram, Move
from checkpoint_engine.loaders.target import ModuleTarget, StateDictTarget, same_values, tensors_of
from checkpoint_engine.loaders.ties import Ties, identity
from checkpoint_engine.sources.memory.subclasses import is_wrapper
from checkpoint_engine.sources.shards import Shards
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs

COMPILED_BYTES = 1 << 20
"""Tensors from this size on are written by a copy program. For smaller ones, describing the copy costs too much."""

_Write = tuple[str, Tensor, Tensor]  # A name, its place in the target, and the new value.
_STALE = (
    ". If the model has no use for them, as with the stale buffers of older checkpoints, pass strict=False to "
    "receive_into, or drop them with rename= when you publish or register"
)


class Filler:
    """The loader of `receive_into`. It asks for just the regions that the target holds."""

    def __init__(self, target: torch.nn.Module | Mapping[str, Any], strict: bool) -> None:
        if not isinstance(target, torch.nn.Module | Mapping):
            raise UsageError(f"weights go into a module or a state dict, not a {type(target).__name__}")
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._given = target
        self._strict = strict
        self._target = StateDictTarget({})
        self._ties = Ties(())
        self._whole: dict[str, Tensor] = {}
        self._parts: dict[str, dict[Region, list[Tensor]]] = {}
        self._takes_dense: dict[object, bool] = {}  # Whether each form of wrapper subclass accepts a plain tensor.
        self._program = LoadProgram([], [], [])
        self._places: list[Tensor] = []  # The program's targets.
        self._place_names: list[str] = []
        self._in_float16: list[int] = []  # The tensors that are cast to float16 here.
        self._unloadable: set[str] = set()
        # Regions of unloadable entries yet to come. Writes are held back until all have come unchanged.
        self._checks_due = 0
        self._held_back: list[_Write] = []

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, before anything is written, unless the checkpoint fits."""
        given = self._given
        target = self._target = ModuleTarget(given) if isinstance(given, torch.nn.Module) else StateDictTarget(given)
        unfit = []
        names, shapes, codes = catalogue.names, catalogue.shapes, catalogue.dtype.tolist()
        for number in range(len(names)) if selected is None else selected.tolist():
            name, shape, dtype = names[number], shapes[number], dtypes.TORCH.get(codes[number])
            if (entry := target.entry_for(name, shape, dtype)) is None:
                self.unexpected.append(name)
            elif mismatch := self._take(name, entry, shape, dtype):
                unfit.append(f"{name!r} {mismatch}")
            elif dtype is not torch.float16 and _is_float16(entry):
                self._in_float16.append(number)
        taken = [*self._whole, *self._parts]
        if selected is None and (absent := [name for name in target.entries if name not in catalogue.index]):
            filled = {_identity(target.entries[name]) for name in taken}
            self.missing = [name for name in absent if _identity(target.entries[name]) not in filled]
        values = target.values if selected is None else []
        self._refuse(unfit, values)
        self.missing += values

        shards = [(name, place) for name in self._parts for place in tensors_of(target.entries[name])]
        self._ties = Ties([*self._whole.items(), *shards])
        self._unloadable = target.unloadable(taken)
        self._checks_due = sum(len(self._regions_of(name)) for name in self._unloadable)
        needs = Needs(missing=tuple(self.missing), tied=self._tied_pairs(catalogue), float16=mask_of(self._in_float16))
        in_fragments = fragment_mask(catalogue, self._compile(catalogue, taken).assembled)
        if not (self._parts or self.unexpected):
            return Choice(None, needs, in_fragments)
        regions = ((catalogue.index[name], region) for name in taken for region in self._regions_of(name))
        return Choice(Want.of_regions(catalogue, regions), needs, in_fragments)

    def _regions_of(self, name: str) -> Mapping[Region, list[Tensor]]:
        """The regions that the target holds of a tensor, each with the places where it does."""
        return (
            self._parts[name] if name in self._parts else {Region.whole(self._whole[name].shape): [self._whole[name]]}
        )

    def _compile(self, catalogue: Catalogue, taken: list[str]) -> LoadProgram:
        """Large plain tensors are written by a copy program. The others, and all that need checks, go one by one."""
        numbers, moves = catalogue.find(taken), []
        large = numbers[catalogue.nbytes[numbers] >= COMPILED_BYTES].tolist() if not self._unloadable else []
        for number in large:
            name, dtype = catalogue.names[number], dtypes.TORCH[int(catalogue.dtype[number])]
            held = [(region, place) for region, places in self._regions_of(name).items() for place in places]
            if name not in self._ties.names and all(type(place) in PLAIN_TENSORS for _, place in held):
                for region, place in ((region, place) for region, place in held if region.numel):
                    view, into = (
                        Strided(region.size, dense_strides(region.size), 0),
                        Strided(region.size, place.stride(), 0),
                    )
                    moves.append(Move(number, region, view, len(self._places), into, dtype))
                    self._places.append(place.detach())
                    self._place_names.append(name)
        handed = np.setdiff1d(numbers, [move.tensor for move in moves])
        self._program = _load_program(catalogue.key, tuple(moves), handed.tobytes())
        return self._program

    def _tied_pairs(self, catalogue: Catalogue) -> tuple[tuple[str, str], ...]:
        """The tied names that ranks can compare beforehand: one entry under two names, delivered in one dtype."""
        first: dict[object, str] = {}
        pairs = []
        for name in sorted(self._ties.names):
            entry, number = self._target.entries[name], catalogue.index[name]
            offsets = tuple(piece.offset for piece in entry.pieces) if isinstance(entry, Shards) else ()
            key = (_identity(entry), offsets, catalogue.shapes[number], int(catalogue.dtype[number]))
            if (other := first.setdefault(key, name)) != name:
                pairs.append((other, name))
        return tuple(pairs)

    def _refuse(self, unfit: list[str], values: list[str]) -> None:
        problems = [f"cannot take {name_some(unfit)}"] if unfit else []
        if self._strict and self.missing:
            problems.append(f"missing from the checkpoint: {_some(self.missing)}")
        if self._strict and values:
            problems.append(
                f"an update carries only tensors, so it cannot set {_some(values)}: keep such state in tensors, "
                "or pass strict=False to receive_into to leave it as it is"
            )
        if self._strict and self.unexpected:
            # With other mismatches, unexpected tensors are probably misnamed or scales, and must not be dropped.
            advice = "" if unfit or self.missing else _STALE
            problems.append(f"unexpected in the checkpoint: {_some(self.unexpected)}{advice}")
        if problems:
            raise MismatchError("; ".join(problems))

    def _take(self, name: str, entry: Tensor | Shards, shape: tuple[int, ...], dtype: torch.dtype | None) -> str | None:
        if not isinstance(entry, Shards):
            if type(entry) not in PLAIN_TENSORS and torch.nn.parameter.is_lazy(entry):
                return "(not initialised here: run the module once)"
            self._whole[name] = entry
            return self._mismatch(entry, tuple(entry.shape), shape, dtype)
        held = self._parts[name] = {}
        for piece in entry.pieces:
            if mismatch := self._mismatch(piece.tensor, piece.full_shape, shape, dtype):
                return mismatch
            held.setdefault(Region(piece.offset, tuple(piece.tensor.shape)), []).append(piece.tensor)
        return None

    def _mismatch(
        self, held: Tensor, full_shape: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> str | None:
        if full_shape != shape:
            return f"(shape {list(shape)} in the checkpoint, {list(full_shape)} here)"
        if held.dtype != dtype and not all(d and dtypes.is_wide(d) for d in (held.dtype, dtype)):
            return f"({dtype} in the checkpoint, {held.dtype} here)"
        if held.is_meta:
            return "(on the meta device here, so it can hold no data)"
        if held.layout is not torch.strided:
            return "(sparse here)"
        if not is_wrapper(held):
            freed = held.data_ptr() == held.storage_offset() * held.itemsize and held.numel()
            return "(its storage has been freed here)" if freed else None
        if (form := (type(held), held.dtype, held.shape, dtype)) not in self._takes_dense:
            self._takes_dense[form] = _takes_dense(held, dtype)
        if not self._takes_dense[form]:
            return f"(a {type(held).__name__} here, which takes no plain tensor: fill a plain model, then quantise it)"
        return None

    def run(self, bucket: Bucket) -> None:
        step = self._program.step(bucket)
        weights, starts, writes = bucket.weights(step.handed), bucket.starts(step.handed), list[_Write]()
        for row, (name, tensor) in enumerate(weights):
            if (place := self._whole.get(name)) is not None:
                writes.append((name, place, tensor))
            else:
                region = Region(tuple(starts[row, : tensor.ndim].tolist()), tensor.shape)
                writes += [(name, place, tensor) for place in self._parts[name][region]]
        if self._checks_due:
            self._checks_due -= sum(name in self._unloadable for name, _ in weights)
            writes = self._after_checks(writes)
        # Inference mode may write to any tensor, also one that was made in it or that requires grad.
        with torch.inference_mode():
            pairs = [
                pair for copies in step.copies.values() for pair in self._program.pairs(bucket, copies, self._places)
            ]
            if bucket.read_back:
                names = [self._place_names[copy.target] for copies in step.copies.values() for copy in copies]
                moved = [(name, *pair) for name, pair in zip(names, pairs, strict=True)]
                plain = (write for write in (*moved, *writes) if type(write[1]) in PLAIN_TENSORS)
                bucket.read_back.expect((name, (place, values, None)) for name, place, values in plain)
            for name, place, tensor in writes:
                if name in self._ties.names:
                    self._ties.write(name, place, tensor)
                elif tensor.is_cpu or type(place) not in PLAIN_TENSORS:  # A list of copies gains only on a GPU.
                    place.copy_(tensor)
                else:
                    pairs.append((place, tensor))
            bucket.copy(pairs)
        if bucket.is_last:
            if bucket.read_back:  # The module's own hooks may change its tensors.
                bucket.read_back.check()
            self._target.load({*self._whole, *self._parts})

    def _after_checks(self, writes: list[_Write]) -> list[_Write]:
        """The writes that may go ahead. An entry that the module cannot load must come unchanged."""
        if changed := [name for name, place, new in writes if name in self._unloadable and not same_values(place, new)]:
            raise MismatchError(
                f"cannot take {_some(changed)}: the module's state_dict gives a copy, which its load_state_dict does "
                "not read. Nothing was written. Build the module anew from this checkpoint"
            )
        if self._checks_due:
            self._held_back += [(name, place, new.to("cpu", copy=True)) for name, place, new in writes]
            return []
        earlier, self._held_back = self._held_back, []
        return earlier + writes


@lru_cache(4)
def _load_program(layout: str, moves: tuple[Move, ...], handed: bytes) -> LoadProgram:
    """The moves are read from the target at each update, so a target that has changed gets another program."""
    return LoadProgram(moves, [0] * len(moves), np.frombuffer(handed, np.int64).tolist())


def _some(names: list[str]) -> str:
    return name_some(list(map(repr, names)))


def _is_float16(entry: Tensor | Shards) -> bool:
    if isinstance(entry, Shards):
        return any(piece.tensor.dtype is torch.float16 for piece in entry.pieces)
    return entry.dtype is torch.float16


def _identity(entry: Tensor | Shards) -> object:
    """A key that is equal for tied weights."""
    return tuple(map(identity, tensors_of(entry)))


def _takes_dense(wrapper: Tensor, dtype: torch.dtype | None) -> bool:
    """Whether a wrapper subclass can copy from a plain tensor. This is found by trying it on a clone."""
    try:
        with torch.inference_mode():
            wrapper.clone().copy_(torch.zeros(wrapper.shape, dtype=dtype, device=wrapper.device))
    except Exception:
        return False
    return True
