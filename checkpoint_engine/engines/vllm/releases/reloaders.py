"""Reload some layers of a vLLM model, through the layerwise reload of its release."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.contract import release_numbers
from checkpoint_engine.engines.tracing.replay import alike, on_meta, own_tensors, with_data
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding
from checkpoint_engine.engines.vllm import contract
from checkpoint_engine.engines.vllm.collectives import CollectiveLayers
from checkpoint_engine.engines.vllm.releases.lifecycle import optional

_RELOAD = "vllm.model_executor.model_loader.reload"
_HOOK = "process_weights_after_loading"
_hooked: WeakSet[Module] = WeakSet()  # The models whose `load_weights` ends by calling their own `_HOOK`.


def is_tested_release() -> bool:
    """Whether this release of vLLM is a tested one. Replaying a loader relies on vLLM's internals."""
    return release_numbers(import_module("vllm").__version__) <= contract.NEWEST_TESTED


class Reloader:
    """One update's use of vLLM's layerwise reload, on one model.

    Layerwise reload puts a layer's parameters on the meta device and collects its tensors. When it has them all, it
    processes them as at start-up and copies the result into the memory that the kernels use.
    """

    stock_loaders = tuple(
        f"vllm.{module}."
        for module in (
            *("model_executor.layers.linear", "model_executor.layers.vocab_parallel_embedding"),
            *("model_executor.layers.fused_moe.layer", "model_executor.layers.fused_moe.routed_experts"),
            *("model_executor.parameter", "model_executor.model_loader.weight_utils", "model_executor.utils"),
        )
    )

    def __init__(self, model: Module, model_config: Any, device: torch.device) -> None:
        self.head = HeadFromEmbedding()
        self.collectives = CollectiveLayers({})
        self.model, self._model_config, self._device = model, model_config, device
        self.layers = dict(model.named_modules())  # Listed once, since walking a large model is slow.
        self._layerwise: Any = import_module(f"{_RELOAD}.layerwise")
        self._sanitize: Any = import_module(f"{_RELOAD}.sanitize")
        self._never_on_meta = import_module(f"{_RELOAD}.meta").SKIP_TENSORS
        self._begun = _SomeLayers(model, [])
        self._processed: set[Module] = set()
        self._in_memory: list[Module] = []
        self._expert_kernels: list[tuple[Any, object]] = []

    def require_reloadable(self) -> None:
        """Raises if a layer declares that it cannot be reloaded."""
        for layer in self._layers_with("validate_weight_reload"):
            layer.validate_weight_reload()

    def _layers_with(self, method: str) -> list[Any]:
        return [layer for layer in self.layers.values() if hasattr(type(layer), method)]

    def stand_ins(self, layer: Module) -> Mapping[str, Tensor | None]:
        """New tensors on the meta device for a layer's own, in the checkpoint's form. None hides a parameter."""
        parameters, buffers = self._layerwise.get_layerwise_info(layer).restore_metadata
        # Processing may have added parameters, such as scales, which a loader must not see.
        derived = (name for name, _ in layer.named_parameters(recurse=False) if name not in self._never_on_meta)
        made: dict[str, Tensor | None] = dict.fromkeys(derived if parameters else ())
        for tensor in (*parameters.values(), *buffers.values(), *layer.parameters(recurse=False)):
            _name_loader(tensor)
        for name, kept in (parameters | buffers).items():
            fresh = on_meta(kept)
            fresh.weight_loader = self._layerwise._get_original_loader(fresh)  # A reload leaves its wrapper there.
            made[name] = self._sanitize.restore_layer_refs(fresh, layer)
        return made

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        with ExitStack() as stack:
            # With that flag set, `load_weights` would start a reload of its own.
            stack.enter_context(_replaced(self.model, "_do_torchao_reload", False))
            for model in self._models_with_hook:  # The hook would find layers on the meta device. `finish` calls it.
                stack.enter_context(_replaced(model, _HOOK, partial(_hooked.add, model)))
            stack.enter_context(_only_a_part())
            stack.enter_context(self._processing_through(self.collectives.submit))
            return self.model.load_weights(self.head(weights))  # type: ignore[operator]

    def _processing_through(self, gate: Callable[[Module, Callable[[], None]], None]) -> AbstractContextManager[None]:
        """Within the block, vLLM hands the processing of a complete layer to `gate`."""
        if not self.collectives:
            return nullcontext()
        process = self._layerwise._layerwise_process
        return _replaced(self._layerwise, process.__name__, lambda *args: gate(args[0], partial(process, *args)))

    @cached_property
    def _models_with_hook(self) -> list[Any]:
        models = (layer for layer in self._layers_with(_HOOK) if hasattr(type(layer), "load_weights"))
        return [model for model in models if not hasattr(model, "quant_method")]

    @property
    def largest_layer_bytes(self) -> int:
        """The size of the model's largest layer in the checkpoint's form, in which layers are staged."""
        metadata = (self._layerwise.get_layerwise_info(layer).restore_metadata for layer in self.layers.values())
        return max(sum(tensor.nbytes for held in both for tensor in held.values()) for both in metadata)

    def is_attention(self, layer: Module) -> bool:
        """Whether a layer's parameters are scales that checkpoints may lack, and it is processed after all others."""
        if deferred := getattr(self._layerwise, "is_deferred_attention_layer", None):
            return bool(deferred(layer))
        return isinstance(layer, self._layerwise.Attention | self._layerwise.MLAAttention)

    def begin(self, layers: Iterable[Module]) -> None:
        """Make these layers ready for `process` or `load_weights`.

        Attention layers are always added, since they derive tensors from other layers' weights.
        """
        chosen = set(layers)
        listed = [layer for layer in self.layers.values() if layer in chosen or self.is_attention(layer)]
        self._begun = _SomeLayers(self.model, listed)
        self._layerwise.initialize_layerwise_reload(self._begun)
        # On the CPU, experts are packed only when their kernel is made, and vLLM would keep the one it has.
        for layer in listed if self._device.type == "cpu" else ():
            method: Any = getattr(layer, "quant_method", None)
            if getattr(method, "moe_kernel", None) is not None:
                self._expert_kernels.append((method, method.moe_kernel))
                method.moe_kernel = None

    def put_in_memory(self, layers: Iterable[Module]) -> None:
        """Let the loader find real tensors in these begun layers, as at start-up. `finish` processes them.

        Layerwise reload sees only calls of parameters' own loaders. Other writes would be lost on the meta device.
        """
        for layer in layers:
            if _is_open(info := self._layerwise.get_layerwise_info(layer)) and not self.is_attention(layer):
                live = info.kernel_tensors[0] | info.kernel_tensors[1]
                for name, tensor in own_tensors(layer).items():
                    if tensor.is_meta:
                        fits = alike(live.get(name), tensor)
                        data = live[name].data if fits else torch.zeros_like(tensor.data, device=self._device)
                        setattr(layer, name, with_data(tensor, data))
                    getattr(layer, name).weight_loader = self._layerwise._get_original_loader(tensor)
                self._in_memory.append(layer)

    def records(self) -> list[Any]:
        """vLLM's records of the layers being reloaded, in which it keeps the arguments of their loaders."""
        infos = map(self._layerwise.get_layerwise_info, self._begun.modules())
        return [info for info in infos if _is_open(info)]

    def process(self, layer: Module, tensors: Mapping[str, Tensor]) -> None:
        """Repack a layer's new tensors as at start-up, into the memory that the kernels use."""
        if not _is_open(info := self._layerwise.get_layerwise_info(layer)):
            return  # The layer opts out of layerwise reload, and was loaded in place.
        for name, data in tensors.items():
            setattr(layer, name, with_data(getattr(layer, name), data))

        def run() -> None:
            # The layer already has its memory, which some releases' `materialize_layer` would replace.
            with _replaced(self._layerwise, "materialize_layer", lambda *args: None):
                self._layerwise._layerwise_process(layer, info)
            self._processed.add(layer)

        self.collectives.submit(layer, run)

    def process_those_in_memory(self) -> None:
        for layer in self._in_memory:
            self.process(layer, {})

    def finish(self) -> None:
        with self._processing_through(self.collectives.run):
            self._layerwise.finalize_layerwise_reload(self._begun, self._model_config)
        # Releases that have `finalize_model_weights` call the models' hooks themselves.
        if not hasattr(self._layerwise, "finalize_model_weights"):
            for model in filter(_hooked.__contains__, self._models_with_hook):
                model.process_weights_after_loading()
        self._repack_heads()
        for method, kernel in self._expert_kernels:
            if method.moe_kernel is None:  # Its layer was not loaded.
                method.moe_kernel = kernel

    def abandon(self) -> None:
        """Give unfinished layers their old parameters back: on the meta device, they would kill the engine."""
        for layer in self._begun.modules():
            if _is_open(info := self._layerwise.get_layerwise_info(layer)):
                info.loaded_weights.clear()
                info.load_numel = 0
                if not self.is_attention(layer):
                    self._layerwise._place_kernel_tensors(layer, info)
                    info.reset()
        self.finish()

    def _repack_heads(self) -> None:
        """Remake a CPU kernel's packed copy of the head. vLLM does not if the head is tied, or was loaded in place."""
        from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

        for layer in self.layers.values() if self._device.type == "cpu" else ():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, UnquantizedEmbeddingMethod) and layer not in self._processed:
                method.process_weights_after_loading(layer)


class _SomeLayers:
    """Stands for the model where vLLM walks its modules, so that a reload costs nothing for the other layers."""

    def __init__(self, model: Module, layers: list[Module]) -> None:
        self.model, self._layers = model, layers

    def modules(self) -> Iterator[Module]:
        return iter(self._layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def _name_loader(tensor: Tensor) -> None:
    """Layerwise reload reads the `__name__` of every loader, which a `functools.partial` lacks."""
    if not hasattr(loader := getattr(tensor, "weight_loader", len), "__name__"):
        loader.__name__ = type(loader).__name__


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
        return _replaced(import_module(f"{_RELOAD}.lifecycle"), "_weight_update_active", True)
    context = optional("model_executor.model_loader.mtp_validation", "disable_mtp_completeness_check") or nullcontext
    return context()
