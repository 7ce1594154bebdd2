"""The loader of a vLLM worker: it deals a checkpoint's tensors to the model and its draft model."""

from collections.abc import Iterator, Set
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery.messages import Needs
from checkpoint_engine.delivery.worker.receiver import Choice
from checkpoint_engine.delivery.worker.views import Weights
from checkpoint_engine.engines.tracing.dry_run import Offered, offered_of
from checkpoint_engine.engines.tracing.replay import regions_of
from checkpoint_engine.engines.tracing.trace import Study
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

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""


class _Model(NamedTuple):
    module: Module
    reloader: Reloader
    state: ModelState
    shared: Set[Module]  # Layers that it leaves to another.


class _Studied(NamedTuple):
    """All that depends only on a layout."""

    studies: list[tuple[str, Study]]  # For each model: the prefix of its tensors' names, and its dry run.
    want: Want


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
        self._reloads: list[tuple[str, Reload]] = []
        self._adapter: AdapterUpdate | None = None  # If the checkpoint is one.

    def _require_awake(self) -> None:
        if self._sleep.asleep:
            raise UsageError("the engine is asleep, and its weights have no memory: wake it, or pass wake=True")

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        """Which of these tensors the models need in FP8."""
        self._require_awake()
        method = str(self._config.model_config.quantization)
        found = (survey(m.module, m.reloader, method, offered) for m, _, offered in self._dealt(catalogue, selected))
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
        key = wire.digest(catalogue.key, str(len(self._models)), "all" if selected is None else selected.tobytes())
        studied: _Studied = self._models[0].state.studies.get(key, lambda: self._study(catalogue, selected))
        self._reloads = [
            (prefix, Reload(model.module, model.reloader, found.trace, model.state.replayer, model.shared))
            for model, (prefix, found) in zip(self._models, studied.studies, strict=True)
        ]
        missing = studied.studies[0][1].missing if self._target else []
        takes_any = len(studied.want.tensor) > 0
        if self._target and len(catalogue):
            self._target.state.require_real(self._target.module, missing, self._sleep.discarded)
        needs = Needs(
            holds_layers=self._models[0].reloader.layerwise,
            is_engine=self._target is not None,
            takes_any=takes_any,
            missing=tuple(missing) if selected is None else (),
        )
        return Choice(studied.want, needs)

    def _dealt(self, catalogue: Catalogue, selected: Ints | None) -> Iterator[tuple[_Model, str, list[Offered]]]:
        """Each model, the prefix of its tensors' names, and those tensors."""
        offered = offered_of(catalogue, selected)
        main = [tensor for tensor in offered if not tensor.name.startswith(DRAFT)]
        drafts = [t._replace(name=t.name.removeprefix(DRAFT)) for t in offered if t.name.startswith(DRAFT)]
        for model in self._models:
            from_main = model is self._target or (self._draft_shares_checkpoint and not drafts)
            yield (model, "", main) if from_main else (model, DRAFT, drafts)

    def _study(self, catalogue: Catalogue, selected: Ints | None) -> _Studied:
        studies = []
        for model, prefix, offered in self._dealt(catalogue, selected):
            shared = None if model is self._target else model.shared
            studies.append((prefix, study(model.module, model.reloader, self._config, offered, shared)))
        return _Studied(studies, Want.of_regions(catalogue, (r for _, found in studies for r in found.trace.regions)))

    def load(self, weights: Weights, starts: Ints) -> None:
        if self._adapter:
            self._adapter.load(weights)
            return
        regions = regions_of(weights, starts)
        for prefix, reload in self._reloads:
            own = (row for row in regions if row[0].startswith(DRAFT) == bool(prefix))
            reload.load([(name.removeprefix(prefix), region, tensor) for name, region, tensor in own])

    def finish(self) -> None:
        if self._adapter:
            self._adapter.finish()
            return
        for _, reload in self._reloads:
            reload.finish()
        if self._target:
            self._target.state.dummy = self._sleep.discarded = False  # Or `choose` would have refused.

    def abandon(self) -> None:
        for _, reload in self._reloads:
            reload.abandon()
