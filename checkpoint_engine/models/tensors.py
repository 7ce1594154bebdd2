"""`model_tensors`: unwrap a trainer's module, merge its adapters, drop tied weights, and undo transformers' changes."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.adapters import Marked, MergeMark, ending
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.models import rules
from checkpoint_engine.models.conversions import Conversion, Convert
from checkpoint_engine.models.marking import merged_sample
from checkpoint_engine.models.megatron.chunks import are_chunks, is_bridge, refuse_bare_chunks
from checkpoint_engine.models.megatron.model import MegatronModel
from checkpoint_engine.models.merging import Merger
from checkpoint_engine.models.shadows import StandIns, child_path
from checkpoint_engine.models.unwrapping import Unwrapper, without
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory.computed import evaluated
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.sources.shards import Piece, is_sharded, shards_of

_KEYS = "_tied_weights_keys"  # Patterns of the names that transformers leaves out of files, if they are tied.
_traces: WeakKeyDictionary[Module, tuple[object, list[ref[Any]], Conversion]] = WeakKeyDictionary()


def model_tensors(
    model: Module | Sequence[Module], *, exclude: str | Iterable[str] = (), convert: Convert | Any = None
) -> "ModelTensors":
    """A module's tensors as `(name, tensor)` pairs, under the names and shapes of its checkpoint files.

    Wrappers leave no trace in the names, adapters are merged, and tied weights come once. The module does not change,
    and most tensors are views of its own. Of a sharded module each rank gets `Piece`s: none, one or several for a name.
    All its ranks must then read the pairs to their end together, since adapters' factors are gathered on the way.

    Args:
        exclude: Modules or tensors to leave out, such as a value head, by their names in the unwrapped model.
        convert: A function from the unwrapped model's state dict, as whole tensors, to the checkpoint's tensors. It
            takes the place of transformers' rules. It is traced once, so a change to a Python value is not seen.
            Or it is an `AutoBridge` of Megatron-Bridge, and `model` is this rank's list of Megatron's chunks.
    """
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    if is_bridge(convert):
        if not are_chunks(chunks := [model] if isinstance(model, Module) else model):
            raise UsageError(f"an AutoBridge converts Megatron's list of model chunks, not a {type(model).__name__}")
        return ModelTensors(list(chunks), excluded, convert)
    refuse_bare_chunks(model)
    if not isinstance(model, Module):
        raise UsageError(f"model_tensors takes a torch.nn.Module, not a {type(model).__name__}")
    if not (convert is None or callable(convert)):
        raise UsageError(f"convert must be a function of a state dict or an AutoBridge, not a {type(convert).__name__}")
    return ModelTensors(model, excluded, convert)


class ModelTensors(Iterator[tuple[str, Tensor | Piece]], Marked):
    """What `model_tensors` returns. Until a pair has been taken, `publish` reads the module itself in its place."""

    def __init__(self, model: Module | list[Module], exclude: list[str], convert: Convert | Any) -> None:
        self.model, self.exclude, self.convert = model, exclude, convert
        self._pairs: Iterator[tuple[str, Tensor | Piece]] | None = None

    @property
    def begun(self) -> bool:
        return self._pairs is not None

    def __next__(self) -> tuple[str, Tensor | Piece]:
        self._pairs = self._pairs or self._read()
        return next(self._pairs)

    def _read(self) -> Iterator[tuple[str, Tensor | Piece]]:
        merged: MergedModel | MegatronModel
        if isinstance(self.model, Module):
            merged = MergedModel(self.model, self.exclude, self.convert)
        else:
            merged = MegatronModel(self.model, self.convert, self.exclude)
        yield from _evaluated(merged.pairs())
        self.mark, self.config = merged.mark(), merged.config


def _evaluated(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor | Piece]]:
    for name, value in pairs:
        if isinstance(value, Stack):
            for names, piece in value.pieces():
                for entry, tensor in zip(names, evaluated(piece.tensor), strict=True):
                    whole = isinstance(value.value, Tensor)
                    yield entry, tensor if whole else Piece(tensor, piece.offset[1:], piece.full_shape[1:])
        elif is_sharded(value):
            for piece in shards_of(name, value).pieces:
                yield name, Piece(evaluated(piece.tensor).detach(), piece.offset, piece.full_shape)
        elif isinstance(value, Tensor):
            yield name, evaluated(value)


class MergedModel:
    """A trainer's module as checkpoint tensors.

    The constructor is not collective, and raises for what cannot be sent.
    """

    def __init__(
        self,
        model: Module,
        exclude: list[str],
        convert: Convert | None = None,
        keep_unknown_ties: bool = False,
        ranks: int | None = None,
    ) -> None:
        """With `keep_unknown_ties`, a tied weight is dropped only where transformers says that files lack it.
        `ranks` is the size of the server that is to publish it."""
        self._stand_ins = stand_ins = StandIns()
        unwrapper, merger = Unwrapper(stand_ins, ranks), Merger(stand_ins)
        unwrapped = unwrapper.unwrap(model)
        self._model = without(merger.merge(unwrapped), exclude)
        self._merges = merger.merges
        self._state = _state_of(self._model)
        self._tied = _tied(self._model, keep_unknown_ties)
        # A user's function is given the whole state dict, and itself drops what the checkpoint lacks.
        has_rules = convert is None
        skipped = {*self._tied, *(getattr(self._model, "_keys_to_ignore_on_save", None) or ())} if has_rules else ()
        tensors = {n: v for n, v in self._state.items() if n not in skipped and isinstance(v, Tensor)}
        self._others = [(n, v) for n, v in self._state.items() if has_rules and not (n in skipped or n in tensors)]
        parts = _identity(convert)
        signature = list(map(id, parts)), self._tied, [(n, t.size(), t.dtype) for n, t in tensors.items()]
        known, living, conversion = _traces.pop(model, (None, [], None))
        if conversion is None or known != signature or any(p() is None for p in living) or not conversion.is_reusable:
            conversion = (
                rules.conversion_of(self._model, tensors) if has_rules else Conversion(convert, tensors, self._tied)
            )
        if conversion.is_reusable:
            # A function may refer to its model, which a cache must not keep. One with no weak references is not cached.
            with suppress(TypeError):
                _traces[model] = signature, list(map(ref, parts)), conversion
        self._conversion = conversion
        self.gathers_among = 0  # How many ranks must read `pairs` together, if it makes collective calls.
        if self._merges or conversion.gathers:
            parameters: Iterable[Any] = unwrapped.parameters()
            meshes = {(p.device_mesh, p.placements): p for p in parameters if hasattr(p, "device_mesh")}
            self.gathers_among = max([unwrapper.spread, *(Weight.of("", p).spread for p in meshes.values())])

    def pairs(self) -> Iterator[tuple[str, Any]]:
        """Tensors, shards, stacks and other state. Merged weights are `Computed`. Collective, as `model_tensors` is."""
        state, stand_ins = self._state, self._stand_ins

        def value(name: str) -> Any:
            return stand_ins.weight(name, state[name]).value if state[name] in stand_ins else state[name]

        yield from self._conversion.pairs(value, lambda n: stand_ins.weight(n, state[n]))
        yield from self._others

    def mark(self) -> MergeMark | None:
        """None unless adapters have changed the weights. Collective."""
        if (sample := merged_sample(self._merges, self._stand_ins)) is None:
            return None
        own = {ending(child_path(m.path, name)) for m in self._merges for name, _ in m.result.named_parameters()}
        converted = (stored for stored in self._conversion.stored if stored.names != stored.sources)
        others = {ending(stored.names[0]) for stored in converted if not own.isdisjoint(map(ending, stored.sources))}
        return MergeMark(merged=tuple(own | others), sample=sample)

    def stored_names(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Map each name that only the module has to the checkpoint's tensors that are made from it."""
        made: dict[str, list[str]] = {}
        for stored in self._conversion.stored:
            for source in stored.sources:
                made.setdefault(source, []).extend(stored.names)
        own = set(names) - {name for stored in self._conversion.stored for name in stored.names}
        return {name: found for name in own if (found := made.get(self._tied.get(name, name)))}

    @property
    def config(self) -> ModelConfig:
        """The model's config. Whether the head is tied is read from the parameters, since the config may be stale."""

        def is_embedding(name: str) -> bool:
            return isinstance(self._model.get_submodule(name.rpartition(".")[0]), Embedding)

        ties_head = any(is_embedding(kept) and not is_embedding(dropped) for dropped, kept in self._tied.items())
        return ModelConfig.of(getattr(self._model, "config", None), ties_head)


def _identity(convert: Convert | None) -> list[object]:
    """The objects that make a function the same one as before. A bound method is a new object at each lookup."""
    if inspect.ismethod(convert):
        return [convert.__self__, convert.__func__]
    return [] if convert is None else [convert]


def _state_of(model: Module) -> dict[str, Any]:
    """The model's state dict. DTensors are not detached, since that would take longer than all other work on them."""
    if type(model).state_dict is not Module.state_dict or "state_dict" in vars(model):
        return model.state_dict()
    with torch.no_grad():
        state = model.state_dict(keep_vars=True)
    return {name: v.detach() if isinstance(v, Tensor) and not is_sharded(v) else v for name, v in state.items()}


def _tied(model: Module, keep_unknown: bool) -> dict[str, str]:
    """Map each name of a tied parameter that is dropped to the name that is kept."""
    holders: dict[int, list[tuple[bool, str]]] = {}
    declared: list[str] = []
    for path, module in model.named_modules(remove_duplicate=False):
        declared += [child_path(path, key) for key in vars(module).get(_KEYS, getattr(type(module), _KEYS, ())) or ()]
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders.setdefault(id(parameter), []).append((isinstance(module, Embedding), child_path(path, name)))
    dropped: dict[str, str] = {}
    for listed in (listed for listed in holders.values() if len(listed) > 1):
        known = {name for _, name in listed if any(re.search(pattern, name) for pattern in declared)}
        kept = min(listed, key=lambda holder: (holder[1] in known, not holder[0]))[1]
        dropped |= {name: kept for _, name in listed if name != kept and (name in known or not keep_unknown)}
    return dropped
