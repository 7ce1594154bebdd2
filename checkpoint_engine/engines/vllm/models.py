"""The loader of a vLLM worker, which divides a checkpoint's tensors between the model and its draft model."""

from collections.abc import Iterator, Set
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.coverage import cast_to_float16
from checkpoint_engine.engines.tracing.dry_run import Offered, offered_of
from checkpoint_engine.engines.tracing.replay import parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, demands_of
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding, Vocabulary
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
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""
_COPIES_OF_A_LAYER = 3  # vLLM's own estimate of the memory that staging and repacking a layer take.


class _Model(NamedTuple):
    module: Module
    reloader: Reloader
    state: ModelState
    shared: Set[Module]  # The layers that this model shares with the main one, which loads them.


class _LayoutTraces(NamedTuple):
    """What a worker caches for one layout."""

    traces: list[CheckedTrace]  # One for each model.
    head: HeadFromEmbedding  # Fills the main model's own head from a tied trainer's embedding.
    choice: Choice


class Models:
    """One update of a worker's models. With `draft_only`, the main model is left as it is."""

    def __init__(self, worker: Any, draft: Module | None, draft_only: bool = False) -> None:
        config, device, model = worker.vllm_config, worker.device, worker.model_runner.get_model()

        def entry(module: Module, model_config: Any, shared: Set[Module], load_config: Any = None) -> _Model:
            state = ModelState.of(module, config, device, load_config)
            return _Model(module, Reloader(module, model_config, device), state, shared)

        self._worker, self._config, self._sleep = worker, config, Sleep.of(worker)
        self._target = None if draft_only else entry(model, config.model_config, set())
        self._models = [self._target] if self._target else []
        self._draft_shares_checkpoint = False  # True in multi-token prediction, for example.
        if draft is not None:
            draft_config = config.speculative_config.draft_model_config
            load_config = getattr(config.speculative_config, "draft_load_config", None)
            self._models.append(entry(draft, draft_config, set(model.modules()) & set(draft.modules()), load_config))
            self._draft_shares_checkpoint = draft_config.model == config.model_config.model
        self._collectives, self._placements = CollectiveLayers({}), Placements(worker.model_runner)
        self._reloads: list[Reload] = []
        self._adapter: AdapterUpdate | None = None  # Set if the checkpoint is a LoRA adapter.

    def _require_awake(self) -> None:
        if self._sleep.asleep:
            raise UsageError("the engine is asleep, and its weights have no memory: wake it, or pass wake=True")

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        """Which of these tensors the models need in FP8."""
        self._require_awake()
        config = self._config.model_config
        found = (survey(m.reloader, config, offered) for m, offered in self._tensors_by_model(catalogue, selected))
        return Needs(fp8=tuple(chain.from_iterable(found)))

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, with nothing written, unless the checkpoint fits."""
        self._require_awake()
        if self._target and (adapter := adapter_in(catalogue.names)) is not None:
            base = self._target.module
            self._target.state.require_real(base, list(dict(base.named_parameters())), self._sleep.discarded)
            self._adapter = AdapterUpdate(self._worker, adapter)
            return self._adapter.choose(catalogue, selected)
        for model in self._models:
            model.reloader.require_reloadable()
        forms = (parameter_forms(model.reloader.layers) for model in self._models)
        key = wire.digest(catalogue.key, *forms, "all" if selected is None else selected.tobytes())
        traced: _LayoutTraces = self._models[0].state.traces.get(key, lambda: self._trace(catalogue, selected))
        self._models[0].reloader.head = traced.head
        self._collectives = CollectiveLayers(self._collective_layers())
        self._reloads = []
        for model, found in zip(self._models, traced.traces, strict=True):
            if len(catalogue):
                self._require_real(model, found)
            self._placements.plan(model.reloader.layers, found, is_subset=selected is not None)
            model.reloader.collectives = self._collectives
            self._reloads.append(Reload(model.reloader, found.trace, model.state.replayer, model.shared))
        return traced.choice

    def _require_real(self, model: _Model, found: CheckedTrace) -> None:
        discarded = self._sleep.discarded
        if model is self._target:
            model.state.require_real(model.module, found.missing, discarded, found.unfilled_buffers)
        elif model.state.dummy or discarded:
            borrowed = {parameter.data_ptr() for parameter in self._worker.model_runner.get_model().parameters()}
            own = {name for name, parameter in model.module.named_parameters() if parameter.data_ptr() not in borrowed}
            missing = [name for name in found.missing if name in own]
            if lost := model.state.unreal(model.module, missing, discarded, found.unfilled_buffers, DRAFT):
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
            if (layer := model.reloader.layers[path]) not in model.shared and may_compare(layer)
        }

    def _tensors_by_model(self, catalogue: Catalogue, selected: Ints | None) -> Iterator[tuple[_Model, list[Offered]]]:
        """Each model, and its tensors under the names that its loader knows."""
        offered = offered_of(catalogue, selected)
        main = [tensor for tensor in offered if not tensor.name.startswith(DRAFT)]
        drafts = [t._replace(name=t.name.removeprefix(DRAFT)) for t in offered if t.name.startswith(DRAFT)]
        for model in self._models:
            from_main = model is self._target or (self._draft_shares_checkpoint and not drafts)
            yield model, main if from_main else drafts

    def _trace(self, catalogue: Catalogue, selected: Ints | None) -> _LayoutTraces:
        first, settings = self._models[0], self._config.model_config
        vocabulary = Vocabulary(first.reloader.layers if self._target else {}, catalogue, not_its_own=(DRAFT,))
        first.reloader.head = vocabulary.head_to_fill()
        traces, recordings, float16 = [], [], []
        for model, offered in self._tensors_by_model(catalogue, selected):
            found, recording = trace_loader(model.reloader, offered, None if model is self._target else model.shared)
            traces.append(found)
            recordings.append(recording)
            float16 += cast_to_float16(model.module, recording, offered)
        want, in_fragments = demands_of(catalogue, [found.trace for found in traces])
        needs = Needs(
            holds_layers=True,
            takes_any=len(want.tensor) > 0,
            float16=mask_of(float16),
            reserve_bytes=_COPIES_OF_A_LAYER * max(model.reloader.largest_layer_bytes for model in self._models),
        )
        if self._target:
            of_target = {
                "is_engine": True,
                "missing": tuple(traces[0].missing) if selected is None else (),
                "fills_all": traces[0].fills_all(selected is not None) if needs.takes_any else None,
                "tied": vocabulary.tied(recordings[0], settings.hf_text_config) if _computes_logits(settings) else (),
                "differences": catalogue.config.differences(settings.hf_config),
            }
            needs = needs.model_copy(update=of_target)
        return _LayoutTraces(traces, first.reloader.head, Choice(want, needs, in_fragments))

    def load(self, bucket: Bucket) -> None:
        if self._adapter:
            self._adapter.load(bucket.weights())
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
