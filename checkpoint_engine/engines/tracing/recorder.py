"""Watch a loader at the level of torch's operators, and let none of its writes happen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoint_engine.layout.copies import Strided

_aten = torch.ops.aten
_ZEROING = (_aten.fill_.Scalar, _aten.zero_.default)
_MAKING_ZEROS = (_aten.zeros_like.default, _aten.zeros.default, _aten.new_zeros.default)
_OVERWRITING = (_aten.copy_.default, *_ZEROING)
_DUPLICATING = (_aten.clone.default, _aten._to_copy.default)


class ParameterName(NamedTuple):
    """One of a model's parameters or buffers."""

    layer: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.layer}.{self.attribute}".removeprefix(".")


class TracedInput(NamedTuple):
    """What a storage stands for: a checkpoint's tensor, its bits read as `bits`, and then perhaps cast."""

    tensor: int
    bits: torch.dtype
    cast: torch.dtype | None = None


class RecordedCopy(NamedTuple):
    source: TracedInput
    view: Strided
    target: ParameterName
    into: Strided


class NeedsValues(Exception):
    """The loader asked for a value of a tensor that has none."""


class Recorder(TorchDispatchMode):
    """Records the plain copies from a checkpoint's tensors into a model's, and notes whatever else touches either.

    Both are known by their storages, so views of them need no tracking. A checkpoint's tensors are on the meta device;
    a model's may be there or real.
    """

    def __init__(self, targets: Mapping[ParameterName, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[RecordedCopy] = []
        self.zeroed: list[tuple[ParameterName, Strided]] = []
        # The views that were written, by any operator.
        self.written: defaultdict[ParameterName, set[Strided]] = defaultdict(set)
        self.computed_from: set[int] = set()  # Tensors that were used in other ways than a plain copy.
        self.computed_layers: set[str] = set()  # Layers whose tensors were used in other ways than a plain copy.
        self.asked_layers: set[str] = set()  # Those of them whose device the loader has asked for.
        self.combined: set[frozenset[int]] = set()  # Tensors that go into one result.
        self.reads_of_arguments: Counter[tuple[int, Strided, str]] = Counter()  # See `loader_call`.
        # For each layer, the tensors that went to its loaders or into its writes. None is a value of unknown origin.
        self.sources_of: defaultdict[str, set[int | None]] = defaultdict(set)
        # Tensors that were joined with others, each with the dtype of the result and the parameter it was copied to.
        self.joined: set[tuple[int, torch.dtype, ParameterName]] = set()
        # The layers whose stand-ins were used outside their parameters' own loaders, and those that were read there.
        self.reached_directly: set[str] = set()
        self.computed_directly: set[str] = set()
        self._in_loader = False
        self.has_values = False  # Whether the loader's current tensor has made-up values.
        self._targets = targets
        self._target_of = {tensor.untyped_storage(): target for target, tensor in targets.items() if tensor.numel()}
        self._sources: WeakKeyDictionary[UntypedStorage, TracedInput] = WeakKeyDictionary()
        # For each operator's result, the checkpoint's tensors that went into it.
        self._inputs: WeakKeyDictionary[UntypedStorage, frozenset[int]] = WeakKeyDictionary()
        self._temporaries: WeakSet[UntypedStorage] = WeakSet()
        self._zeros: WeakSet[UntypedStorage] = WeakSet()  # The temporaries that hold nothing else.

    def stand_in(self, tensor: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What the loader is given for a checkpoint's tensor."""
        made = torch.empty(shape, dtype=dtype, device="meta")
        self._sources[made.untyped_storage()] = TracedInput(tensor, dtype)
        return made

    def made_up(self, tensor: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What a loader that needs values is given for a checkpoint's tensor."""
        made = torch.ones((), device="cpu").to(dtype).expand(shape)
        self._inputs[made.untyped_storage()] = frozenset([tensor])
        return made

    def still_held(self) -> set[int]:
        """The checkpoint's tensors that something still refers to."""
        return {source.tensor for source in self._sources.values()}

    @contextmanager
    def loader_call(self, layer: str, argument: object) -> Iterator[None]:
        """Around a call of a parameter's own loader: counts how much it copies of the view that it is given."""
        source, first = self._source_of(argument), len(self.copies)
        self.sources_of[layer].update(self._origins_of([argument]))
        was_in_loader, self._in_loader = self._in_loader, True
        try:
            yield
        finally:
            self._in_loader = was_in_loader
        if source is not None and isinstance(argument, Tensor):
            read = sum(view.numel for view in {copy.view for copy in self.copies[first:]})
            self.reads_of_arguments[source.tensor, Strided.of(argument), layer] += read

    def _origins_of(self, values: Iterable[object]) -> Iterable[int | None]:
        found: set[int] = set()
        for storage in (value.untyped_storage() for value in values if isinstance(value, Tensor)):
            found.update([source.tensor] if (source := self._sources.get(storage)) else self._inputs.get(storage, ()))
        return found or [None]

    def asked_for_device(self, tensor: Tensor) -> None:
        """The loader may treat this tensor otherwise when it is real, so its part in the load cannot be replayed."""
        storage = tensor.untyped_storage()
        if target := self._target_of.get(storage):
            self.computed_layers.add(target.layer)
            self.asked_layers.add(target.layer)
            self._reached(target)
        elif source := self._sources.get(storage):
            self.computed_from.add(source.tensor)

    def _reached(self, target: ParameterName, computed: bool = False) -> None:
        if not self._in_loader and self._targets[target].is_meta:
            self.reached_directly.add(target.layer)
            if computed:
                self.computed_directly.add(target.layer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func is _aten.copy_.default and self._record_copy(args[0], args[1]):
            return args[0]
        if func in _DUPLICATING and (duplicate := self._duplicate(args[0], kwargs.get("dtype"))) is not None:
            return duplicate
        if func in _MAKING_ZEROS and not self.has_values:
            made = func(*args, **kwargs)
            self._zeros.add(made.untyped_storage())
            self._temporaries.add(made.untyped_storage())
            return made
        if self._only_zeroes(func, args) and (place := self._place_of(args[0])):
            # A replay zeroes before it copies, which would be the wrong order here.
            if place[1] in self.written[place[0]]:
                self.computed_layers.add(place[0].layer)
            self.zeroed.append(place)
            self.written[place[0]].add(place[1])
            self._reached(place[0])
            return args[0]
        return self._compute(func, args, kwargs)

    def _only_zeroes(self, func: Any, args: Sequence[Any]) -> bool:
        if func is _aten.copy_.default:
            return isinstance(args[1], Tensor) and args[1].untyped_storage() in self._zeros
        return func in _ZEROING and not (self.has_values or any(args[1:]))

    def _record_copy(self, into: Tensor, view: object) -> bool:
        if not isinstance(view, Tensor):
            return False
        if into.shape != view.shape:
            view = view.expand(into.shape)  # Raises if the real copy would.
        if not into.numel():
            return True
        source, place = self._source_of(view), self._place_of(into)
        if source is None or place is None:
            return False
        self.copies.append(RecordedCopy(source, Strided.of(view), *place))
        self.written[place[0]].add(place[1])
        self.sources_of[place[0].layer].add(source.tensor)
        self._reached(place[0])
        return True

    def _duplicate(self, view: Tensor, dtype: torch.dtype | None) -> Tensor | None:
        """A clone or a cast stands for the same elements. It keeps the view's strides, so that they can be found."""
        source, dtype = self._source_of(view), dtype or view.dtype
        if source is None or (source.cast is not None and dtype != source.cast):
            return None
        whole = torch.empty(view.untyped_storage().nbytes() // view.itemsize, dtype=dtype, device="meta")
        self._sources[whole.untyped_storage()] = source if dtype == view.dtype else source._replace(cast=dtype)
        return Strided.of(view).cut(whole)

    def _source_of(self, view: object) -> TracedInput | None:
        """The checkpoint's tensor that a view reads. None also if the view splits its bits, or flips sign or phase."""
        if not isinstance(view, Tensor) or (source := self._sources.get(view.untyped_storage())) is None:
            return None
        if view.is_conj() or view.is_neg():
            return None
        if view.dtype == (source.cast or source.bits):
            return source
        same_size = source.cast is None and view.itemsize == source.bits.itemsize
        return source._replace(bits=view.dtype) if same_size else None

    def _place_of(self, view: Tensor) -> tuple[ParameterName, Strided] | None:
        target = self._target_of.get(view.untyped_storage())
        if target is None or view.dtype != self._targets[target].dtype:
            return None
        return target, Strided.of(view, int(self._targets[target].storage_offset()))

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Handle an operator that is no plain copy. It runs unless it would write to memory from before the trace."""
        if func.namespace.lstrip("_").startswith("c10d"):  # The other workers' dry runs may never come to it.
            raise NeedsValues("the loader runs a collective")
        given, inputs = _tensors(args, kwargs), frozenset[int]()
        for tensor in given:
            inputs |= self._inputs.get(tensor.untyped_storage(), frozenset())
            if (source := self._sources.get(tensor.untyped_storage())) is not None:
                inputs |= {source.tensor}
            elif (target := self._target_of.get(tensor.untyped_storage())) and _is_weight(self._targets[target]):
                self.computed_layers.add(target.layer)
                self._reached(target, computed=not (func in _OVERWRITING and tensor is args[0]))
        self.computed_from |= inputs
        if len(inputs) > 1:
            self.combined.add(inputs)
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            raise NeedsValues
        changed = _tensors([pick(args, kwargs) for pick in _written_arguments(func)])
        for tensor in changed:
            self._zeros.discard(tensor.untyped_storage())
            if target := self._target_of.get(tensor.untyped_storage()):
                self.computed_layers.add(target.layer)
                place = self._place_of(tensor)
                self.written[target].add(place[1] if place else _rescaled(tensor, self._targets[target]))
                if inputs or not self._in_loader:
                    self.sources_of[target.layer].update(inputs or [None])
                if func is _aten.copy_.default and len(inputs) > 1:
                    self.joined.update((number, args[1].dtype, target) for number in inputs)
        if any(not tensor.is_meta and tensor.untyped_storage() not in self._temporaries for tensor in changed):
            return changed[0] if len(func._schema.returns) == 1 else tuple(changed) or None
        result = func(*args, **kwargs)
        old = [tensor.untyped_storage() for tensor in given]
        for made in _tensors(result):
            if inputs and made.untyped_storage() not in self._target_of:
                self._inputs[made.untyped_storage()] = inputs
            if not made.is_meta and made.untyped_storage() not in old:
                self._temporaries.add(made.untyped_storage())
        return result


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_weight(tensor: Tensor) -> bool:
    """False for a buffer with real memory, which is a table that the loader may look things up in."""
    return tensor.is_meta or isinstance(tensor, torch.nn.Parameter)


def _rescaled(view: Tensor, base: Tensor) -> Strided:
    """As many of the base's elements as a view of another dtype covers."""
    return Strided((view.nbytes // base.itemsize,), (1,), int(view.storage_offset()) * view.itemsize // base.itemsize)


@cache
def _written_arguments(func: Any) -> list[Callable[[Sequence[Any], Mapping[str, Any]], object]]:
    def picker(position: int, name: str) -> Callable[[Sequence[Any], Mapping[str, Any]], object]:
        return lambda args, kwargs: args[position] if position < len(args) else kwargs.get(name)

    arguments = enumerate(func._schema.arguments)
    return [picker(position, a.name) for position, a in arguments if a.alias_info and a.alias_info.is_write]
