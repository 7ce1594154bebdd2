"""Find the tensors of a bucket that vLLM has kept. They lie in the ring, which the next bucket overwrites."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import wraps
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.transports.buckets import Weights


class RetainedTensors:
    """Watches the two places where vLLM keeps a tensor, so that only the layers that a bucket reached are searched.

    Layerwise reload keeps the arguments of a layer's weight loaders until the layer is complete. And a module's own
    `load_weights` may keep a tensor in an attribute, for example until its scale arrives.
    """

    def __init__(self, layers: Iterable[Module], infos: Iterable[Any], reached: Collection[Module]) -> None:
        """`infos` are layerwise reload's records of the layers. The loader may give `reached` layers new parameters."""
        self._reached = reached
        self._calls: list[tuple[Any, Any]] = []
        self._modules: set[Module] = set()
        self._replaced: list[tuple[Module, Any]] = []
        for info in infos:
            info.loaded_weights = _ReportingList(info, self._calls)
        for layer in layers:
            if callable(load_weights := getattr(layer, "load_weights", None)):
                self._replaced.append((layer, vars(layer).get("load_weights")))
                vars(layer)["load_weights"] = self._reporting(layer, load_weights)

    def _reporting(self, layer: Module, load_weights: Callable[..., object]) -> Callable[..., object]:
        @wraps(load_weights)
        def reporting(*args: object, **kwargs: object) -> object:
            self._modules.add(layer)
            return load_weights(*args, **kwargs)

        return reporting

    def clone_views_of(self, weights: Weights) -> None:
        """After `load_weights`: replace each view of these tensors that is still kept with a copy."""
        borrowed = {tensor.untyped_storage().data_ptr() for _, tensor in weights}
        kept = [call.arguments for info, call in self._calls if info.loaded_weights]
        for tensor in _tensors_in([*kept, *map(vars, [*self._modules, *self._reached])]):
            if tensor.untyped_storage().data_ptr() in borrowed:
                tensor.data = tensor.clone()
        self._calls.clear()
        self._modules.clear()

    def close(self) -> None:
        for layer, own in self._replaced:
            del vars(layer)["load_weights"]
            if own is not None:
                vars(layer)["load_weights"] = own
        self._replaced.clear()


class _ReportingList(list[Any]):
    """Replaces a layer's `loaded_weights` and reports each append, until vLLM resets it for the complete layer."""

    def __init__(self, info: Any, calls: list[tuple[Any, Any]]) -> None:
        super().__init__(info.loaded_weights)
        self._info, self._calls = info, calls

    def append(self, item: Any) -> None:
        super().append(item)
        self._calls.append((self._info, item[1]))


def _tensors_in(value: object, depth: int = 5) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if type(value) in PLAIN_TENSORS and value.layout == torch.strided and value.numel() and not value.is_meta:
            yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)
