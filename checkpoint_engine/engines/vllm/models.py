"""The loader of a vLLM worker, for its model and its draft model."""

from collections.abc import Sequence, Set
from typing import Any

from torch.nn import Module

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.served_models import DRAFT, ServedModels
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording
from checkpoint_engine.engines.tracing.replay import COPIES_OF_A_LAYER, parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.engines.vllm.adapters import AdapterUpdate
from checkpoint_engine.engines.vllm.collectives import CollectiveLayers
from checkpoint_engine.engines.vllm.fp8 import survey
from checkpoint_engine.engines.vllm.loader_trace import trace_loader
from checkpoint_engine.engines.vllm.model_state import ModelState
from checkpoint_engine.engines.vllm.releases.lifecycle import Sleep
from checkpoint_engine.engines.vllm.releases.load_balancing import Placements
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader, is_tested_release
from checkpoint_engine.engines.vllm.reload import Reload
from checkpoint_engine.errors import MismatchError, UsageError
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs


class _Model(Reloader):
    """A `ServedModel`. For a draft model, `shared` has the layers that belong to the main model, which loads them."""

    holds_layers = True

    def __init__(self, worker: Any, model: Module, settings: Any, shared: Set[Module] | None, load_config: Any) -> None:
        super().__init__(model, settings, worker.device)
        self.state, self.shared = ModelState.of(model, worker.vllm_config, worker.device, load_config), shared

    @property
    def forms(self) -> str:
        return parameter_forms(self.layers)

    @property
    def reserve_bytes(self) -> int:
        return COPIES_OF_A_LAYER * self.largest_layer_bytes

    def trace(self, offered: Sequence[Offered]) -> tuple[CheckedTrace, Recording | None]:
        return trace_loader(self, offered, self.shared)

    def survey(self, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
        return survey(self, self._model_config, offered)


class Models:
    """One update of a worker's models. With `draft_only`, the main model is left as it is."""

    def __init__(self, worker: Any, draft: Module | None, draft_only: bool = False) -> None:
        config, model = worker.vllm_config, worker.model_runner.get_model()
        settings, drafts, shares_checkpoint = config.model_config, [], False
        self._worker, self._config, self._sleep = worker, config, Sleep.of(worker)
        self._target = None if draft_only else _Model(worker, model, settings, None, None)
        if draft is not None:
            draft_settings = config.speculative_config.draft_model_config
            load_config = getattr(config.speculative_config, "draft_load_config", None)
            drafts = [_Model(worker, draft, draft_settings, set(model.modules()) & set(draft.modules()), load_config)]
            shares_checkpoint = draft_settings.model == settings.model
        self._models = [self._target, *drafts] if self._target else drafts
        configs = settings.hf_config, settings.hf_text_config
        self._served = ServedModels(self._target, drafts, shares_checkpoint, *configs, _computes_logits(settings))
        self._collectives, self._placements = CollectiveLayers({}), Placements(worker.model_runner)
        self._reloads: list[Reload] = []
        self._adapter: AdapterUpdate | None = None  # Set if the checkpoint is a LoRA adapter.

    def _require_awake(self) -> None:
        if self._sleep.asleep:
            raise UsageError("the engine is asleep, and its weights have no memory: wake it, or pass wake=True")

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        """Which of these tensors the models need in FP8."""
        self._require_awake()
        return self._served.survey(catalogue, selected)

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, with nothing written, unless the checkpoint fits."""
        self._require_awake()
        if self._target and (adapter := adapter_in(catalogue.names)) is not None:
            base = self._target.model
            self._target.state.require_real(base, list(dict(base.named_parameters())), self._sleep.discarded)
            self._adapter = AdapterUpdate(self._worker, adapter, catalogue, selected)
            return Choice(None, Needs(is_engine=True))
        for model in self._models:
            model.require_reloadable()
        traced = self._served.traced(catalogue, selected, self._models[0].state.traces)
        self._collectives = CollectiveLayers(self._collective_layers())
        self._reloads = []
        for model, found in zip(self._models, traced.traces, strict=True):
            if len(catalogue):
                self._require_real(model, found)
            self._placements.plan(model.layers, found, is_subset=selected is not None)
            model.collectives = self._collectives
            self._reloads.append(Reload(model, found.trace, model.state.replayer, model.shared or set()))
        return traced.choice

    def _require_real(self, model: _Model, found: CheckedTrace) -> None:
        discarded = self._sleep.discarded
        if model is self._target:
            model.state.require_real(model.model, found.missing, discarded, found.unfilled_buffers)
        elif model.state.dummy or discarded:
            borrowed = {parameter.data_ptr() for parameter in self._worker.model_runner.get_model().parameters()}
            own = {name for name, parameter in model.model.named_parameters() if parameter.data_ptr() not in borrowed}
            missing = [name for name in found.missing if name in own]
            if lost := model.state.unreal(model.model, missing, discarded, found.unfilled_buffers, DRAFT):
                raise MismatchError(
                    f"the draft model's {lost}. Send its tensors too, with {DRAFT!r} before their names; or start "
                    """it from files, as by "draft_load_config": {"load_format": "auto"} in the speculative config, """
                    "and with --sleep-preserve-parameter-names 'draft.*' if it is to sleep"
                )

    def _collective_layers(self) -> dict[Module, str]:
        """The layers that may compare their scales with other workers' as they are processed."""
        parallel = self._config.parallel_config
        if parallel.world_size == 1 and getattr(parallel, "data_parallel_size", 1) == 1:
            return {}
        is_known, experts_move = is_tested_release(), getattr(parallel, "enable_eplb", False)

        def may_compare(layer: Any) -> bool:
            if getattr(getattr(layer, "moe_config", None), "use_ep", False):  # A worker has whole experts.
                return experts_move or not is_known
            # A method that uses the meta device quantises the layer itself.
            return not is_known or bool(getattr(type(layer.quant_method), "uses_meta_device", False))

        return {
            layer: path if model is self._target else DRAFT + path
            for model in self._models
            for path in model.state.quantised
            if (layer := model.layers[path]) not in (model.shared or ()) and may_compare(layer)
        }

    def load(self, bucket: Bucket) -> None:
        if self._adapter:
            self._adapter.incoming.load(bucket.weights())
        self._collectives.waiter = bucket.waiter
        for reload in self._reloads:
            reload.load(bucket)
        self._collectives.after(bucket)

    def finish(self) -> None:
        if self._adapter:
            self._adapter.finish()
            return
        for reload in self._reloads:
            reload.end_loading()
        self._collectives.flush()
        for reload in self._reloads:
            reload.finish()
        self._placements.reset(self._collectives.waiter)
        # All weights are real now: `choose` refuses an update that would leave any that are not.
        for model in self._models:
            model.state.dummy = False
        if self._target:
            self._sleep.discarded = False

    def abandon(self) -> None:
        for reload in self._reloads:
            reload.abandon()


def _computes_logits(model_config: Any) -> bool:
    from vllm.distributed import get_pp_group

    return bool(model_config.runner_type == "generate" and get_pp_group().is_last_rank)
