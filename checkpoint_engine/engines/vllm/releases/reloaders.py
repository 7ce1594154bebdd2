"""Reload some layers of a vLLM model, in the way of its release."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.vllm.releases.lifecycle import optional

_HOOK = "process_weights_after_loading"
_hooked: WeakSet[Module] = WeakSet()  # Models whose `load_weights` ends by calling their own such method.


class Reloader:
    """The reload of releases before 0.16: load in place, and process the whole model at the end."""

    layerwise = False
    reloads_attention = True  # Its scales.

    def __init__(self, model: Module, model_config: Any, device: torch.device) -> None:
        self._model, self._model_config, self._device = model, model_config, device
        self.layers = dict(model.named_modules())  # A reloader serves one update, and walking a large model is slow.

    @staticmethod
    def of(model: Module, model_config: Any, device: torch.device) -> "Reloader":
        try:
            return LayerwiseReloader(model, model_config, device)
        except ImportError:
            return Reloader(model, model_config, device)

    def require_reloadable(self) -> None:
        """Some layers know that they cannot be."""
        for layer in self._layers_with("validate_weight_reload"):
            layer.validate_weight_reload()

    def _layers_with(self, method: str) -> list[Any]:
        return [layer for layer in self.layers.values() if hasattr(type(layer), method)]

    def stand_ins(self, layer: Module) -> Mapping[str, Tensor | None]:
        """New tensors on the meta device for a layer's own, in the checkpoint's form."""
        return {name: _with_data(live, live.data.to("meta")) for name, live in layer.named_parameters(recurse=False)}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        with _only_a_part():
            return self._model.load_weights(weights)  # type: ignore[operator]

    def is_attention(self, layer: Module) -> bool:
        """Whether a layer's parameters are scales that checkpoints may lack, and it is processed after all others."""
        return hasattr(layer, "kv_cache")

    def begin(self, layers: Iterable[Module]) -> None:
        """Make these layers ready for `process` or `load_weights`."""

    def records(self) -> list[Any]:
        """Where the layers that have begun keep the arguments of their loaders."""
        return []

    def process(self, layer: Module, tensors: Mapping[str, Tensor]) -> None:
        """Repack a layer's new tensors as at start-up, into the memory that the kernels know."""
        raise NotImplementedError

    def finish(self) -> None:
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        process_weights_after_loading(self._model, self._model_config, self._device)

    def abandon(self) -> None:
        """Leave the model able to run, whatever its weights."""


class LayerwiseReloader(Reloader):
    """Layerwise reload puts a layer's parameters on the meta device and collects its tensors. When it has them all, it
    processes them as at start-up and copies the result into the memory that the kernels know."""

    layerwise = True

    def __init__(self, model: Module, model_config: Any, device: torch.device) -> None:
        layerwise: Any = import_module("vllm.model_executor.model_loader.reload.layerwise")
        sanitize: Any = import_module("vllm.model_executor.model_loader.reload.sanitize")
        super().__init__(model, model_config, device)
        self._layerwise, self._sanitize = layerwise, sanitize
        self._never_on_meta = optional("model_executor.model_loader.reload.meta", "SKIP_TENSORS")
        self.reloads_attention = hasattr(layerwise, "_reload_attention_scales")
        self._begun = _SomeLayers(model, [])
        self._processed: set[Module] = set()
        self._expert_kernels: list[tuple[Any, object]] = []

    def stand_ins(self, layer: Module) -> Mapping[str, Tensor | None]:
        parameters, buffers = self._layerwise.get_layerwise_info(layer).restore_metadata
        derived = (
            name for name, _ in layer.named_parameters(recurse=False) if name not in self._never_on_meta
        )  # As scales may be.
        made: dict[str, Tensor | None] = dict.fromkeys(derived if parameters else ())
        for name, kept in (parameters | buffers).items():
            fresh = _with_data(kept, torch.empty_strided(kept.shape, kept.stride(), dtype=kept.dtype, device="meta"))
            if hasattr(fresh, "weight_loader"):  # An earlier reload has left its wrapper on it.
                fresh.weight_loader = self._layerwise._get_original_loader(fresh)
            made[name] = self._sanitize.restore_layer_refs(fresh, layer)
        return made

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        with ExitStack() as stack:
            stack.enter_context(self._on_device())
            stack.enter_context(_replaced(self._model, "_do_torchao_reload", False))  # Or it starts its own reload.
            for model in self._models_with_hook:  # The hook would find layers on the meta device. `finish` calls it.
                stack.enter_context(_replaced(model, _HOOK, partial(_hooked.add, model)))
            return super().load_weights(weights)

    @cached_property
    def _models_with_hook(self) -> list[Any]:
        models = (layer for layer in self._layers_with(_HOOK) if hasattr(type(layer), "load_weights"))
        return [model for model in models if not hasattr(model, "quant_method")]

    def _on_device(self) -> AbstractContextManager[object]:
        """Before 0.19, layers are remade on torch's default device."""
        knows_device = hasattr(self._layerwise.get_layerwise_info(self._model), "restore_device")
        return nullcontext() if knows_device else self._device

    def is_attention(self, layer: Module) -> bool:
        if deferred := getattr(self._layerwise, "is_deferred_attention_layer", None):
            return bool(deferred(layer))
        return isinstance(layer, self._layerwise.Attention | self._layerwise.MLAAttention)

    def begin(self, layers: Iterable[Module]) -> None:
        """Attention layers are always among them, since they derive tensors from other layers' weights."""
        chosen = set(layers)
        listed = [layer for layer in self.layers.values() if layer in chosen or self.is_attention(layer)]
        self._begun = _SomeLayers(self._model, listed)
        self._layerwise.initialize_layerwise_reload(self._begun)
        # On the CPU, experts are packed only when their kernel is made, and vLLM would keep the one it has.
        for layer in listed if self._device.type == "cpu" else ():
            method: Any = getattr(layer, "quant_method", None)
            if getattr(method, "moe_kernel", None) is not None:
                self._expert_kernels.append((method, method.moe_kernel))
                method.moe_kernel = None

    def records(self) -> list[Any]:
        infos = map(self._layerwise.get_layerwise_info, self._begun.modules())
        return [info for info in infos if _is_open(info)]

    def process(self, layer: Module, tensors: Mapping[str, Tensor]) -> None:
        if not _is_open(info := self._layerwise.get_layerwise_info(layer)):
            return  # It opts out of layerwise reload, and was loaded in place.
        for name, data in tensors.items():
            setattr(layer, name, _with_data(getattr(layer, name), data))
        # The layer has its memory, which some releases would replace.
        with self._on_device(), _replaced(self._layerwise, "materialize_layer", lambda *args: None):
            self._layerwise._layerwise_process(layer, info)
        self._processed.add(layer)

    def finish(self) -> None:
        with self._on_device():
            self._layerwise.finalize_layerwise_reload(self._begun, self._model_config)
        if not hasattr(self._layerwise, "finalize_model_weights"):  # Which calls all hooks.
            for model in filter(_hooked.__contains__, self._models_with_hook):
                model.process_weights_after_loading()
        self._repack_heads()
        for method, kernel in self._expert_kernels:
            if method.moe_kernel is None:  # Its layer was not loaded.
                method.moe_kernel = kernel

    def abandon(self) -> None:
        """Unfinished layers get their old parameters back: on the meta device, they would kill the engine."""
        for layer in self._begun.modules():
            if _is_open(info := self._layerwise.get_layerwise_info(layer)):
                info.loaded_weights.clear()
                info.load_numel = 0
                if not self.is_attention(layer):
                    self._layerwise._place_kernel_tensors(layer, info)
                    info.reset()
        self.finish()

    def _repack_heads(self) -> None:
        """A CPU kernel has a packed copy of the head, which is not remade when it is tied, or was loaded in place."""
        from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

        for layer in self.layers.values() if self._device.type == "cpu" else ():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, UnquantizedEmbeddingMethod) and layer not in self._processed:
                method.process_weights_after_loading(layer)


class _SomeLayers:
    """Stands for the model where vLLM walks its modules, so that a reload costs nothing for the other layers."""

    def __init__(self, model: Module, layers: list[Module]) -> None:
        self._model, self._layers = model, layers

    def modules(self) -> Iterator[Module]:
        return iter(self._layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _with_data(like: Tensor, data: Tensor) -> Any:
    """A tensor of the same class and attributes as `like`."""
    made = Tensor._make_subclass(type(like), data)
    vars(made).update(vars(like))
    return made


def _is_open(info: Any) -> bool:
    """Whether a layer's reload has begun, and not ended."""
    return info.load_numel_total is not None


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _only_a_part() -> AbstractContextManager[object]:
    """Tell loaders that a call has only some of the tensors. Draft models otherwise demand all their layers."""
    if optional("model_executor.model_loader.reload.lifecycle", "weight_update_active"):
        return _replaced(
            import_module("vllm.model_executor.model_loader.reload.lifecycle"), "_weight_update_active", True
        )
    context = optional("model_executor.model_loader.mtp_validation", "disable_mtp_completeness_check") or nullcontext
    return context()
