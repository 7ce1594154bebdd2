"""An SGLang model, made fit for its loader: in a dry run, or in an update."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from checkpoint_engine.engines.sglang.built import built_of
from checkpoint_engine.engines.sglang.staged import StagedLayer, all_installed
from checkpoint_engine.engines.tracing.effects import replaced_on_this_thread
from checkpoint_engine.engines.tracing.recorder import NeedsValues
from checkpoint_engine.engines.tracing.replay import on_meta
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding

_ABOUT_SHAPES = re.compile(r"shape|size|length|dimension|out of (range|bounds)", re.IGNORECASE)
_ABOUT_MEMORY = re.compile(r"meta|device|storage", re.IGNORECASE)
_CACHED_PARAMETERS = "_cached_params_dict"  # A few loaders list the parameters only once, and would miss staged ones.
_DISCARD = "discard_pending_weight_halves"
_MOST_IN_HAND = 8  # The tensors that a loader's local variables may still refer to.
_META = torch.device("meta")


class LoadableModel:
    """A model as its loader knows it: with no LoRA wrappers, and without the layers that it has `shared`.

    Attributes:
        layers: By the names that they have without wrappers.
        staged: The records of the layers that are loaded beside their live tensors, and then processed.
        unpaired: Tensors that the latest dry run kept for a partner that never came, and would drop.
        gathers: Whether the loader of that run collected its tensors, and did not take one after another.
    """

    stock_loaders = tuple(
        f"sglang.srt.{module}."
        for module in (
            *("layers.linear", "layers.parameter", "layers.vocab_parallel_embedding", "layers.utils"),
            *("layers.moe.fused_moe_triton.layer", "model_loader.weight_utils", "model_loader.utils"),
        )
    )

    def __init__(self, model: Module, shared: Set[Module]) -> None:
        self.model, self.head = model, HeadFromEmbedding()
        self.layers = dict(model.named_modules())
        wrappers = {layer for layer in self.layers.values() if "base_layer" in layer._modules and _is_lora(layer)}
        parents = self.layers.values() if wrappers else ()
        self._wrapped = [(p, name, child) for p in parents for name, child in p._modules.items() if child in wrappers]
        if wrappers:
            with self._unwrapped():
                self.layers = dict(model.named_modules())
        self.shared = {name for name, layer in self.layers.items() if layer in shared}
        records = ((name, built_of(layer)) for name, layer in self.layers.items() if layer not in shared)
        self.staged = {name: built for name, built in records if built and built.needs_staging}
        self.unpaired: list[str] = []
        self.gathers = False
        # The stand-ins for the coming run, by the live parameter's id, so that tied parameters stay tied.
        self._made: dict[int, Tensor] = {}

    @contextmanager
    def _unwrapped(self) -> Iterator[None]:
        for parent, name, wrapper in self._wrapped:
            parent._modules[name] = wrapper._modules["base_layer"]
        try:
            yield
        finally:
            for parent, name, wrapper in self._wrapped:
                parent._modules[name] = wrapper

    @contextmanager
    def for_loader(self, staged: Iterable[StagedLayer]) -> Iterator[None]:
        """Within the block, the model's loader may run, and finds these layers in place of the live ones."""
        with self._unwrapped(), all_installed(staged), _ignoring_weights([self.layers[n] for n in self.shared]):
            try:
                vars(self.model).pop(_CACHED_PARAMETERS, None)
                yield
            finally:
                vars(self.model).pop(_CACHED_PARAMETERS, None)

    def as_built(self) -> AbstractContextManager[None]:
        """Dry runs belong within this block."""
        return self.for_loader(StagedLayer(name, built, _META, {}) for name, built in self.staged.items())

    def stand_ins(self, layer: Module) -> dict[str, Tensor]:
        own = {name: live for name, live in layer._parameters.items() if live is not None}
        return {name: self._made.setdefault(id(live), on_meta(live)) for name, live in own.items()}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The loader's call in a dry run."""
        self._made = {}
        # The loader then starts a new store of pending halves, and leaves the live model's alone.
        self.discard_halves()
        try:
            with _pools_inline():
                self.model.load_weights(self.head(self._watched(weights)))  # type: ignore[operator]
        except Exception as error:
            if _would_recur(error):
                raise
            raise NeedsValues(repr(error)) from error
        self.unpaired = self.discard_halves()

    def _watched(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        held = WeakValueDictionary[str, Tensor]()
        for name, tensor in weights:
            held[name] = tensor
            yield name, tensor
        self.gathers = len(held) > _MOST_IN_HAND

    def discard_halves(self) -> list[str]:
        """Drop the tensors that the loader keeps until it can fuse them with others. Returns their names."""
        holders: Iterator[Any] = (layer for layer in self.layers.values() if hasattr(type(layer), _DISCARD))
        return [name for holder in holders for name in getattr(holder, _DISCARD)()]


def _is_lora(layer: Module) -> bool:
    return any(kind.__name__ == "BaseLayerWithLoRA" for kind in type(layer).__mro__)


@contextmanager
def _ignoring_weights(layers: list[Module]) -> Iterator[None]:
    """Give these layers' parameters loaders that do nothing. The parameters themselves are another model's too."""
    held = [(layer, dict(layer._parameters)) for layer in layers]
    for layer in layers:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            alias = layer._parameters[name] = Parameter(parameter.data, requires_grad=False)
            vars(alias).update(vars(parameter), weight_loader=lambda *args, **kwargs: None)
    try:
        yield
    finally:
        for layer, parameters in held:
            layer._parameters.update(parameters)


def _would_recur(error: Exception) -> bool:
    """Whether an error is plainly about a name or a shape. Any other may come from the dry run's lack of memory."""
    if isinstance(error, KeyError):
        return True
    text = f"{error} {traceback.extract_tb(error.__traceback__)[-1].line}"  # A bare assert has only its line.
    plain = type(error) in (AssertionError, IndexError, RuntimeError, ValueError)
    return plain and bool(_ABOUT_SHAPES.search(text)) and not _ABOUT_MEMORY.search(text)


@contextmanager
def _pools_inline() -> Iterator[None]:
    """Run thread pools' work on this thread. A dry run could neither see nor stop a loader's writes on another."""

    def submit(pool: ThreadPoolExecutor, work: Callable[..., object], /, *args: Any, **kwargs: Any) -> "Future[object]":
        done: Future[object] = Future()
        done.set_result(work(*args, **kwargs))
        return done

    with replaced_on_this_thread(ThreadPoolExecutor, "submit", submit):
        yield
