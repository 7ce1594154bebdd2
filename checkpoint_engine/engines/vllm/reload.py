"""Load buckets into a vLLM model that has already been loaded once."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch.nn import Module

from checkpoint_engine.delivery.worker.views import Weights
from checkpoint_engine.engines.vllm.borrowed import Keepers
from checkpoint_engine.errors import MismatchError, name_some

logger = logging.getLogger(__name__)


class Reload:
    """One update of one model. Nothing changes before the first `load`; after it, `finish` or `abandon` must follow.

    Layerwise reload puts every layer's parameters on the meta device, collects its tensors, and when it has them
    all, processes them as at start-up and copies the result into the memory that the kernels know.
    """

    def __init__(self, model: Module, model_config: Any, device: torch.device, owner: Module | None = None) -> None:
        """Layers that `model` shares with `owner`, as a draft model does its embeddings, are left to the owner."""
        try:
            from vllm.model_executor.model_loader.reload import layerwise
        except ImportError:
            layerwise = None
        self._layerwise: Any = layerwise
        self._model = model
        self._model_config = model_config
        self._device = device
        self._layers = dict(model.named_modules())
        self._shared = set(owner.modules()).intersection(self._layers.values()) if owner else set()
        self._begun = False
        self._keepers: Keepers | None = None
        self._expert_kernels: list[tuple[Any, object]] = []

    @property
    def holds_layers(self) -> bool:
        return self._layerwise is not None

    def load(self, weights: Weights) -> None:
        """The tensors are borrowed: any that vLLM keeps is given memory of its own."""
        if not weights:
            return
        keepers = self._keepers or self._begin()
        with _no_completeness_check(), _ignoring_weights(self._shared):
            self._model.load_weights(weights)  # type: ignore[operator]
        keepers.give_own_memory(weights)

    def _begin(self) -> Keepers:
        self._begun = True
        if self._layerwise:
            self._layerwise.initialize_layerwise_reload(self._model)
            self._drop_expert_kernels()
        self._keepers = Keepers(self._layers.values(), self._unfinished().values())
        return self._keepers

    def refuses(self, name: str) -> bool:
        """Whether the model raises at the sight of this name, before it looks at the tensor or asks for another."""
        tensor, went_on = _Untouchable(), []

        def offer() -> Iterator[tuple[str, object]]:
            yield name, tensor
            went_on.append(True)

        try:
            self._model.load_weights(offer())  # type: ignore[operator]
        except Exception as error:
            return isinstance(error, KeyError | ValueError | AttributeError) and not (tensor.touched or went_on)
        return False

    def finish(self, subset: bool) -> None:
        """`subset`: the update was of some tensors only, so a layer that lacks some has not merely been padded."""
        self._stop_watching()
        if not self._begun:
            return
        if self._layerwise:
            self._check_whole_layers(subset)
            self._finalize()
        else:
            from vllm.model_executor.model_loader.utils import process_weights_after_loading

            process_weights_after_loading(self._model, self._model_config, self._device)
        self._begun = False

    def abandon(self) -> None:
        """Give unfinished layers their old parameters back: on the meta device, they would kill the engine."""
        self._stop_watching()
        if self._begun and self._layerwise:
            for info in self._unfinished().values():
                info.loaded_weights.clear()
                info.load_numel = info.load_numel_total = 0
            self._finalize()
        self._begun = False

    def _stop_watching(self) -> None:
        if self._keepers is not None:
            self._keepers.close()
            self._keepers = None

    def _finalize(self) -> None:
        self._layerwise.finalize_layerwise_reload(self._model, self._model_config)
        self._repack_tied_heads()
        for method, kernel in self._expert_kernels:
            if method.moe_kernel is None:  # Its layer was not loaded.
                method.moe_kernel = kernel

    def _unfinished(self) -> dict[str, Any]:
        if not self._layerwise:
            return {}
        infos = {name: self._layerwise.get_layerwise_info(layer) for name, layer in self._layers.items()}
        return {name: info for name, info in infos.items() if info.can_load()}

    def _check_whole_layers(self, subset: bool) -> None:
        """vLLM would fill what such a layer lacks with uninitialised memory."""
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        short = [
            name
            for name, info in self._unfinished().items()
            if 0 < info.load_numel < info.load_numel_total
            and not isinstance(self._layers[name], Attention | VocabParallelEmbedding)
        ]
        if short and subset:
            raise MismatchError(f"only= must name all of a layer's tensors or none, but splits {name_some(short)}")
        if short:
            logger.warning("unless they are padded, the checkpoint lacks some tensors of %s", name_some(short))

    def _drop_expert_kernels(self) -> None:
        """On the CPU, experts are packed only when their kernel is made, and vLLM would keep the one it has."""
        for layer in self._layers.values() if self._device.type == "cpu" else ():
            method: Any = getattr(layer, "quant_method", None)
            if getattr(method, "moe_kernel", None) is not None:
                self._expert_kernels.append((method, method.moe_kernel))
                method.moe_kernel = None

    def _repack_tied_heads(self) -> None:
        """A CPU kernel has a packed copy of the head, which is not remade when only the embedding was loaded."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

        for layer in self._layers.values():
            if isinstance(layer, ParallelLMHead) and isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
                layer.quant_method.process_weights_after_loading(layer)


class _Untouchable:
    """Stands in for a tensor. Any use of it is noted, and fails."""

    touched = False

    def __getattr__(self, name: str) -> NoReturn:
        self.touched = True
        raise TypeError("this stands in for a tensor")


def _no_completeness_check() -> AbstractContextManager[object]:
    """Draft models otherwise demand all their layers in each call."""
    try:
        from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check
    except ImportError:
        return nullcontext()
    context: AbstractContextManager[object] = disable_mtp_completeness_check()
    return context


@contextmanager
def _ignoring_weights(layers: set[Module]) -> Iterator[None]:
    parameters: list[Any] = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    loaders = [(parameter, getattr(parameter, "weight_loader", None)) for parameter in parameters]
    for parameter in parameters:
        parameter.weight_loader = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for parameter, loader in loaders:
            if loader is not None:
                parameter.weight_loader = loader
            else:
                vars(parameter).pop("weight_loader", None)
