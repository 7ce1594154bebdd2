"""The loader of a vLLM worker, which divides a checkpoint's tensors between the model and its draft model."""

from collections.abc import Iterator, Set
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.dry_run import Offered, offered_of
from checkpoint_engine.engines.tracing.replay import parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, demands_of
from checkpoint_engine.engines.vllm.adapters import AdapterUpdate
from checkpoint_engine.engines.vllm.fp8 import survey
from checkpoint_engine.engines.vllm.loader_trace import trace_loader
from checkpoint_engine.engines.vllm.model_state import ModelState
from checkpoint_engine.engines.vllm.releases.lifecycle import Sleep
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.engines.vllm.reload import Reload
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""


class _Model(NamedTuple):
    module: Module
    reloader: Reloader
    state: ModelState
    shared: Set[Module]  # The layers that this model shares with the main one, which loads them.


class _LayoutTraces(NamedTuple):
    """What a worker caches for one layout."""

    traces: list[CheckedTrace]  # One for each model.
    want: Want
    in_fragments: bytes


class Models:
    """One update of a worker's models. With `draft_only`, the main model is left as it is."""

    def __init__(self, worker: Any, draft: Module | None, draft_only: bool = False) -> None:
        config, device, model = worker.vllm_config, worker.device, worker.model_runner.get_model()

        def entry(module: Module, model_config: Any, shared: Set[Module]) -> _Model:
            return _Model(module, Reloader(module, model_config, device), ModelState.of(module, config, device), shared)

        self._worker, self._config, self._sleep = worker, config, Sleep.of(worker)
        self._target = None if draft_only else entry(model, config.model_config, set())
        self._models = [self._target] if self._target else []
        self._draft_shares_checkpoint = False  # True in multi-token prediction, for example.
        if draft is not None:
            draft_config = config.speculative_config.draft_model_config
            self._models.append(entry(draft, draft_config, set(model.modules()).intersection(draft.modules())))
            self._draft_shares_checkpoint = draft_config.model == config.model_config.model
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
        self._reloads = [
            Reload(model.reloader, found.trace, model.state.replayer, model.shared)
            for model, found in zip(self._models, traced.traces, strict=True)
        ]
        missing = traced.traces[0].missing if self._target else []
        takes_any = len(traced.want.tensor) > 0
        if self._target and len(catalogue):
            self._target.state.require_real(self._target.module, missing, self._sleep.discarded)
        needs = Needs(
            holds_layers=True,
            is_engine=self._target is not None,
            takes_any=takes_any,
            missing=tuple(missing) if selected is None else (),
            fills_all=traced.traces[0].fills_all(selected is not None) if self._target and takes_any else None,
        )
        return Choice(traced.want, needs, traced.in_fragments)

    def _tensors_by_model(self, catalogue: Catalogue, selected: Ints | None) -> Iterator[tuple[_Model, list[Offered]]]:
        """Each model, and its tensors under the names that its loader knows."""
        offered = offered_of(catalogue, selected)
        main = [tensor for tensor in offered if not tensor.name.startswith(DRAFT)]
        drafts = [t._replace(name=t.name.removeprefix(DRAFT)) for t in offered if t.name.startswith(DRAFT)]
        for model in self._models:
            from_main = model is self._target or (self._draft_shares_checkpoint and not drafts)
            yield model, main if from_main else drafts

    def _trace(self, catalogue: Catalogue, selected: Ints | None) -> _LayoutTraces:
        traces = []
        for model, offered in self._tensors_by_model(catalogue, selected):
            shared = None if model is self._target else model.shared
            traces.append(trace_loader(model.reloader, self._config, offered, shared))
        return _LayoutTraces(traces, *demands_of(catalogue, [found.trace for found in traces]))

    def load(self, bucket: Bucket) -> None:
        if self._adapter:
            self._adapter.load(bucket.weights())
        for reload in self._reloads:
            reload.load(bucket)

    def finish(self) -> None:
        if self._adapter:
            self._adapter.finish()
            return
        for reload in self._reloads:
            reload.finish()
        if self._target:
            # All weights are real now: `choose` refuses an update that would leave any that are not.
            self._target.state.dummy = self._sleep.discarded = False

    def abandon(self) -> None:
        for reload in self._reloads:
            reload.abandon()
