"""All that the worker's side uses of vLLM's insides, and so all that differs between its releases."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


class Reloader:
    """The reload of releases that have no layerwise one: load in place, and process the whole model at the end."""

    layerwise = False

    def __init__(self, model: Module, model_config: Any, device: torch.device) -> None:
        self._model, self._model_config, self._device = model, model_config, device

    @staticmethod
    def of(model: Module, model_config: Any, device: torch.device) -> "Reloader":
        try:
            return LayerwiseReloader(model, model_config, device)
        except ImportError:
            return Reloader(model, model_config, device)

    def stand_ins(self, layer: Module) -> dict[str, Tensor]:
        """New tensors on the meta device for a layer's own, in the checkpoint's form."""
        return {name: _with_data(live, live.data.to("meta")) for name, live in layer.named_parameters(recurse=False)}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        with _no_completeness_check():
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
        from vllm.model_executor.model_loader.reload import layerwise, sanitize

        super().__init__(model, model_config, device)
        self._layerwise, self._sanitize = layerwise, sanitize
        self._begun = _SomeLayers(model, [])
        self._processed: set[Module] = set()
        self._expert_kernels: list[tuple[Any, object]] = []

    def stand_ins(self, layer: Module) -> dict[str, Tensor]:
        parameters, buffers = self._layerwise.get_layerwise_info(layer).restore_metadata
        made = {}
        for name, kept in (parameters | buffers).items():
            fresh = _with_data(kept, torch.empty_strided(kept.shape, kept.stride(), dtype=kept.dtype, device="meta"))
            if hasattr(fresh, "weight_loader"):  # An earlier reload has left its wrapper on it.
                fresh.weight_loader = self._layerwise._get_original_loader(fresh)
            made[name] = self._sanitize.restore_layer_refs(fresh, layer)
        return made

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        before = getattr(self._model, "_do_torchao_reload", False)
        vars(self._model)["_do_torchao_reload"] = False  # Or `load_weights` would start a reload of its own.
        try:
            return super().load_weights(weights)
        finally:
            vars(self._model)["_do_torchao_reload"] = before

    def is_attention(self, layer: Module) -> bool:
        deferred: Callable[[Module], bool] = self._layerwise.is_deferred_attention_layer
        return deferred(layer)

    def begin(self, layers: Iterable[Module]) -> None:
        """Attention layers are always among them, since they derive tensors from other layers' weights."""
        chosen = set(layers)
        listed = [layer for layer in self._model.modules() if layer in chosen or self.is_attention(layer)]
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
        return [info for info in infos if info.can_load()]

    def process(self, layer: Module, tensors: Mapping[str, Tensor]) -> None:
        for name, data in tensors.items():
            setattr(layer, name, _with_data(getattr(layer, name), data))
        self._layerwise._layerwise_process(layer, self._layerwise.get_layerwise_info(layer))
        self._processed.add(layer)

    def finish(self) -> None:
        self._layerwise.finalize_layerwise_reload(self._begun, self._model_config)
        self._repack_tied_heads()
        for method, kernel in self._expert_kernels:
            if method.moe_kernel is None:  # Its layer was not loaded.
                method.moe_kernel = kernel

    def abandon(self) -> None:
        """Unfinished layers get their old parameters back: on the meta device, they would kill the engine."""
        for info in self.records():
            info.loaded_weights.clear()
            info.load_numel = info.load_numel_total = 0
        self.finish()

    def _repack_tied_heads(self) -> None:
        """A CPU kernel has a packed copy of the head, which is not remade when only the embedding was loaded."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

        for layer in self._model.modules():
            head = isinstance(layer, ParallelLMHead) and layer not in self._processed
            if head and isinstance(method := layer.quant_method, UnquantizedEmbeddingMethod):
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


def _no_completeness_check() -> AbstractContextManager[object]:
    """Draft models otherwise demand all their layers in each call."""
    try:
        from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check
    except ImportError:
        return nullcontext()
    context: AbstractContextManager[object] = disable_mtp_completeness_check()
    return context
