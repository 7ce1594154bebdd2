"""The loader of an SGLang worker, for its model and its draft models."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch.nn import Module

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.served_models import DRAFT, LayoutTraces, ServedModels
from checkpoint_engine.engines.sglang.model_state import ModelState
from checkpoint_engine.engines.sglang.reloader import Reloader
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs


class Models:
    """One update of a worker's models. `updater` is the scheduler's `weight_updater`."""

    def __init__(self, updater: Any, state_of: Callable[[Any], ModelState], traces: Recent[str, LayoutTraces]) -> None:
        main, *drafts = runners = [runner for _, runner in updater._select_runners()]
        self._states, self._traces = [state_of(runner) for runner in runners], traces
        self._device = torch.device(main.device)
        self._vocabulary = _DraftVocabulary(updater.draft_worker, main.model)
        self._reloaders = [Reloader(main, None)]
        for draft in drafts:
            shared = _shared_layers(draft.model, main.model) | self._vocabulary.copied_layers
            self._reloaders.append(Reloader(draft, shared))
        settings, parallel = main.model_config, get_parallel()
        self._served = ServedModels(
            main=self._reloaders[0],
            drafts=self._reloaders[1:],
            drafts_share_checkpoint=all(draft.model_config.model_path == settings.model_path for draft in drafts),
            config=settings.hf_config,
            text_config=settings.hf_text_config,
            computes_logits=settings.is_generation and parallel.pp_rank == parallel.pp_size - 1,
        )

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        return self._served.survey(catalogue, selected)

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, with nothing written, unless the checkpoint fits."""
        traced = self._served.traced(catalogue, selected, self._traces)
        if len(catalogue):
            self._require_real([None if selected is not None and not t.is_checked else t for t in traced.traces])
        for reloader, found in zip(self._reloaders, traced.traces, strict=True):
            reloader.begin(found.trace)
        return traced.choice

    def _require_real(self, left_out: list[CheckedTrace | None]) -> None:
        if lost := self._states[0].unreal(left_out[0]):
            raise MismatchError(f"{lost}. Send all tensors. If no checkpoint has these, start the engine from files")
        for state, found in zip(self._states[1:], left_out[1:], strict=True):
            if lost := state.unreal(found, DRAFT):
                raise MismatchError(
                    f"the draft model's {lost}. Send its tensors too, with {DRAFT!r} before their names; or start it "
                    "from files, with --speculative-draft-load-format auto"
                )

    def load(self, bucket: Bucket) -> None:
        self._reloaders[0].load(bucket)
        for draft in self._reloaders[1:]:
            with self._device:  # EAGLE-3's loader adds a new tensor to `d2t`, which it expects on the default device.
                draft.load(bucket)

    def finish(self) -> None:
        for reloader in self._reloaders:
            reloader.finish()
        self._vocabulary.refresh()
        for state in self._states:
            state.note_update()

    def close(self) -> None:
        for reloader in self._reloaders:
            reloader.abandon()


def _shared_layers(draft: Module, main: Module) -> set[Module]:
    """The draft model's layers that use the main model's memory, as its embedding and head often do."""
    memory = {parameter.data_ptr() for parameter in main.parameters() if parameter.numel()}
    return {layer for layer in draft.modules() if any(p.data_ptr() in memory for p in layer.parameters(recurse=False))}


class _DraftVocabulary:
    """An EAGLE draft model may propose only some tokens, whose ids SGLang copies to the device as it starts.

    EAGLE-3 has those ids among its tensors. Otherwise they come from `--speculative-token-map`, and the draft model's
    head is a copy of those rows of the main model's.
    """

    def __init__(self, speculative_worker: Any, main: Any) -> None:
        worker: Any = getattr(speculative_worker, "draft_worker", speculative_worker)
        self._main, self._ids = main, getattr(worker, "hot_token_id", None)
        self.copied_layers: set[Any] = set()
        if self._ids is not None:
            self._draft = worker.draft_runner.model
            self.copied_layers = set() if worker.speculative_algorithm.is_eagle3() else {self._draft.lm_head}

    def refresh(self) -> None:
        for head in self.copied_layers:
            head.weight.data.copy_(self._main.get_embed_and_head()[1].data[self._ids])
        if self._ids is not None and not self.copied_layers:
            self._ids.copy_(self._draft.hot_token_id)
