"""The loader of a vLLM worker: it deals a checkpoint's tensors to the model and its draft model."""

from collections.abc import Iterator, Set
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.dry_run import Offered, offered_of
from checkpoint_engine.engines.tracing.replay import parameter_forms
from checkpoint_engine.engines.tracing.trace import Study, demands_of
from checkpoint_engine.engines.vllm.adapters import AdapterUpdate
from checkpoint_engine.engines.vllm.fp8 import survey
from checkpoint_engine.engines.vllm.releases.lifecycle import Sleep, device_of
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.engines.vllm.reload import Reload
from checkpoint_engine.engines.vllm.study import ModelState, study
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.update.messages import Needs
from checkpoint_engine.update.worker.receiver import Choice

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""


class _Model(NamedTuple):
    module: Module
    reloader: Reloader
    state: ModelState
    shared: Set[Module]  # Layers that it leaves to another.


class _Studied(NamedTuple):
    """All that depends only on a layout."""

    studies: list[Study]  # For each model.
    want: Want
    in_fragments: bytes


class Models:
    """One update of a worker's models. With `draft_only`, the main model is left as it is."""

    def __init__(self, worker: Any, draft: Module | None, draft_only: bool = False) -> None:
        config, device, model = worker.vllm_config, device_of(worker), worker.model_runner.get_model()

        def entry(module: Module, model_config: Any, shared: Set[Module]) -> _Model:
            return _Model(
                module, Reloader.of(module, model_config, device), ModelState.of(module, config, device), shared
            )

        self._worker, self._config, self._sleep = worker, config, Sleep.of(worker)
        self._target = None if draft_only else entry(model, config.model_config, set())
        self._models = [self._target] if self._target else []
        self._draft_shares_checkpoint = False  # As in multi-token prediction.
        if draft is not None:
            draft_config = config.speculative_config.draft_model_config
            self._models.append(entry(draft, draft_config, set(model.modules()).intersection(draft.modules())))
            self._draft_shares_checkpoint = draft_config.model == config.model_config.model
        self._reloads: list[Reload] = []
        self._adapter: AdapterUpdate | None = None  # If the checkpoint is one.

    def _require_awake(self) -> None:
        if self._sleep.asleep:
            raise UsageError("the engine is asleep, and its weights have no memory: wake it, or pass wake=True")

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        """Which of these tensors the models need in FP8."""
        self._require_awake()
        method = str(self._config.model_config.quantization)
        found = (survey(m.module, m.reloader, method, offered) for m, offered in self._dealt(catalogue, selected))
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
        studied: _Studied = self._models[0].state.studies.get(key, lambda: self._study(catalogue, selected))
        self._reloads = [
            Reload(model.reloader, found.trace, model.state.replayer, model.shared)
            for model, found in zip(self._models, studied.studies, strict=True)
        ]
        missing = studied.studies[0].missing if self._target else []
        takes_any = len(studied.want.tensor) > 0
        if self._target and len(catalogue):
            self._target.state.require_real(self._target.module, missing, self._sleep.discarded)
        needs = Needs(
            holds_layers=self._models[0].reloader.layerwise,
            is_engine=self._target is not None,
            takes_any=takes_any,
            missing=tuple(missing) if selected is None else (),
        )
        return Choice(studied.want, needs, studied.in_fragments)

    def _dealt(self, catalogue: Catalogue, selected: Ints | None) -> Iterator[tuple[_Model, list[Offered]]]:
        """Each model, and its tensors under the names that its loader knows."""
        offered = offered_of(catalogue, selected)
        main = [tensor for tensor in offered if not tensor.name.startswith(DRAFT)]
        drafts = [t._replace(name=t.name.removeprefix(DRAFT)) for t in offered if t.name.startswith(DRAFT)]
        for model in self._models:
            from_main = model is self._target or (self._draft_shares_checkpoint and not drafts)
            yield model, main if from_main else drafts

    def _study(self, catalogue: Catalogue, selected: Ints | None) -> _Studied:
        studies = []
        for model, offered in self._dealt(catalogue, selected):
            shared = None if model is self._target else model.shared
            studies.append(study(model.module, model.reloader, self._config, offered, shared))
        return _Studied(studies, *demands_of(catalogue, [found.trace for found in studies]))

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
            self._target.state.dummy = self._sleep.discarded = False  # Or `choose` would have refused.

    def abandon(self) -> None:
        for reload in self._reloads:
            reload.abandon()
