"""A PEFT model as `merge_and_unload` would leave it, in a shadow. Nothing is computed until a weight is asked for."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.models import lora
from checkpoint_engine.models.marking import Merge
from checkpoint_engine.models.shadows import Prefetcher, StandIns, changed_children, child_path, shadow
from checkpoint_engine.models.unwrapping import loaded_class
from checkpoint_engine.models.weight import Weight, gather
from checkpoint_engine.sources.memory.subclasses import is_quantised


def is_peft_layer(module: Module) -> bool:
    return isinstance(module, loaded_class("peft.tuners.tuners_utils", "BaseTunerLayer"))


def is_peft_wrapper(module: Module) -> bool:
    """Whether a module is PEFT's wrapper around one of `modules_to_save`, or around trainable tokens."""
    return isinstance(module, loaded_class("peft.utils.other", "AuxiliaryTrainingWrapper"))


def adapters_in_use(layer: Any, path: str) -> list[str]:
    """The adapters that a PEFT layer's forward pass adds to its base layer as that now is."""
    if layer.merged and layer.disable_adapters:
        raise SourceError(f"the adapters of {path!r} are disabled, but still merged into its weight: unmerge them")
    if layer.merged or layer.disable_adapters:
        return []
    holders = [getattr(layer, name) for name in layer.adapter_layer_names]
    return [adapter for adapter in layer.active_adapters if any(adapter in holder for holder in holders)]


class Merger:
    """Replaces each of PEFT's layers by its base layer, with stand-ins for the merged weights."""

    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        self._factors = Prefetcher(stand_ins)
        self.merges: list[Merge] = []  # The layers whose weights are no longer the base model's.

    def merge(self, module: Any, path: str = "") -> Module:
        module = shadow(module, changed_children(module, path, self.merge))
        if is_peft_wrapper(module):
            return self._in_use(module, path)
        if not is_peft_layer(module):
            return module  # type: ignore[no-any-return]
        base: Module = module.base_layer
        if not (adapters := adapters_in_use(module, path)):
            self.merges += [Merge(path, base, module, tuple(module.merged_adapters))] * module.merged
            return base
        _require_plain(base, path)
        if (attribute := lora.adapted_attribute(module, adapters)) is not None:
            self._factors.expect(path, (tensor for adapter in adapters for tensor in lora.tensors_of(module, adapter)))
            made = {attribute: partial(self._merged_on_shards, module, attribute, adapters, path)}
        else:
            results = cache(partial(self._merged_by_peft, module, adapters, path))
            made = {name: partial(_take, results, name) for name in base._parameters}
        # PEFT ties two layers' adapters by giving them the same memory.
        own = frozenset(_memory(p) for name, p in module.named_parameters() if not name.startswith("base_layer."))
        changes = {
            name: self._stand_ins.add((old, own), old.shape, old.dtype, weight)
            for name, weight in made.items()
            if (old := base._parameters[name]) is not None
        }
        self.merges.append(Merge(path.removesuffix(".token_adapter"), shadow(base, changes), module, tuple(adapters)))
        return self.merges[-1].result

    def _in_use(self, wrapper: Any, path: str) -> Module:
        children: dict[str, Any] = wrapper._modules
        chosen: Any = children.get("token_adapter", children.get("original_module"))
        saved = children.get("modules_to_save", ())
        if not wrapper.disable_adapters and (active := [name for name in wrapper.active_adapters if name in saved]):
            chosen = saved[active[0]]
            self.merges.append(Merge(path, chosen))
        return chosen  # type: ignore[no-any-return]

    def _merged_on_shards(self, layer: Module, attribute: str, adapters: list[str], path: str) -> Weight:
        base = self._stand_ins.weight(path, getattr(layer.base_layer, attribute))
        return lora.merged(layer, adapters, base, partial(self._factors.whole, path))

    def _merged_by_peft(self, layer: Module, adapters: list[str], path: str) -> dict[str, Weight]:
        """For any kind of adapter: PEFT merges a whole copy of the layer, and each rank keeps a share of the result."""
        base: Any = layer.base_layer
        olds = {name: self._stand_ins.weight(path, old) for name, old in base._parameters.items() if old is not None}
        whole: Any = _with_tensors(layer, lambda tensor: gather([self._stand_ins.weight(path, tensor)])[0].clone())
        try:
            with torch.no_grad():
                if hasattr(type(whole), "unload_and_optionally_merge_module"):
                    result = whole.unload_and_optionally_merge_module(True, False, adapters)
                else:
                    whole.merge(adapter_names=adapters)
                    result = whole.base_layer
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise SourceError(f"PEFT cannot merge the adapter of {path!r}: {error}") from error
        return {name: old.share_of(getattr(result, name).detach()) for name, old in olds.items()}


def _take(results: Callable[[], dict[str, Weight]], name: str) -> Weight:
    """Pop one merged weight, so that the cache does not keep it alive.

    If a tied weight is asked for twice, the layer is merged again.
    """
    if name not in results():
        results.cache_clear()  # type: ignore[attr-defined]
    return results().pop(name)


def _require_plain(base: Module, path: str) -> None:
    for name, tensor in [*base.named_parameters(recurse=False), *base.named_buffers(recurse=False)]:
        packed = name.endswith("weight") and not is_wide(tensor.dtype)
        if packed or is_quantised(tensor) or hasattr(tensor, "quant_state"):
            raise SourceError(
                f"{child_path(path, name)!r} is quantised, so its adapter cannot be merged into it: "
                "send the adapter alone, with publish(..., adapter=name)"
            )


def _memory(parameter: Tensor) -> object:
    if type(parameter) not in PLAIN_TENSORS:
        return id(parameter)
    return parameter.untyped_storage(), parameter.storage_offset(), parameter.numel()  # ZeRO-2 has all in one storage.


def _with_tensors(module: Module, replace: Callable[[Tensor], Tensor]) -> Module:
    """A copy that shares no container with the module, and has other tensors."""
    made = object.__new__(type(module))
    state = {key: copy(value) if isinstance(value, dict | list | set) else value for key, value in vars(module).items()}
    vars(made).update(state)
    for name, tensor in module._parameters.items():
        made._parameters[name] = None if tensor is None else Parameter(replace(tensor), requires_grad=False)
    for name, buffer in module._buffers.items():
        made._buffers[name] = None if buffer is None else replace(buffer)
    for name, child in module._modules.items():
        made._modules[name] = None if child is None else _with_tensors(child, replace)
    return made
