"""A worker's main model and its draft models: which of a checkpoint's tensors each gets, and what they need in all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.coverage import cast_to_float16
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, offered_of
from checkpoint_engine.engines.tracing.trace import CheckedTrace, demands_of
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding, Vocabulary
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.transports.needs import Choice, Needs

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""


class ServedModel(Protocol):
    """One of a worker's models, as its engine loads it."""

    head: HeadFromEmbedding

    @property
    def model(self) -> Module: ...

    @property
    def layers(self) -> Mapping[str, Module]: ...

    @property
    def forms(self) -> str:
        """A key for all that a trace assumes of the model."""

    @property
    def holds_layers(self) -> bool:
        """As in `Needs`."""

    @property
    def reserve_bytes(self) -> int:
        """As in `Needs`."""

    def trace(self, offered: Sequence[Offered]) -> tuple[CheckedTrace, Recording | None]:
        """Raises, with nothing written, unless the tensors fit. There is no recording if the loader is untraceable."""

    def survey(self, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
        """Those of the tensors that the model needs in FP8."""


class LayoutTraces(NamedTuple):
    """What a worker caches for one layout."""

    traces: list[CheckedTrace]  # One for each model, the main one's first.
    head: HeadFromEmbedding  # Fills the main model's own head from a tied trainer's embedding.
    choice: Choice


@dataclass(frozen=True)
class ServedModels:
    main: ServedModel | None  # None if an update is for the draft model alone.
    drafts: Sequence[ServedModel]
    drafts_share_checkpoint: bool  # True in multi-token prediction, for example.
    config: Any  # The main model's config from transformers, and the part of it that is the language model's.
    text_config: Any
    computes_logits: bool

    @property
    def _all(self) -> list[ServedModel]:
        return [*([self.main] if self.main else []), *self.drafts]

    def survey(self, catalogue: Catalogue, selected: Ints | None) -> Needs:
        found = (model.survey(offered) for model, offered in self._tensors_by_model(catalogue, selected))
        return Needs(fp8=tuple(chain.from_iterable(found)))

    def traced(self, catalogue: Catalogue, selected: Ints | None, cache: Recent[str, LayoutTraces]) -> LayoutTraces:
        """Raises, with nothing written, unless the checkpoint fits."""
        forms = (model.forms for model in self._all)
        key = wire.digest(catalogue.key, *forms, "all" if selected is None else selected.tobytes())
        traced = cache.get(key, lambda: self._trace(catalogue, selected))
        self._all[0].head = traced.head
        return traced

    def _tensors_by_model(
        self, catalogue: Catalogue, selected: Ints | None
    ) -> Iterator[tuple[ServedModel, list[Offered]]]:
        """Each model, and its tensors under the names that its loader knows."""
        offered = offered_of(catalogue, selected)
        main = [tensor for tensor in offered if not tensor.name.startswith(DRAFT)]
        drafts = [t._replace(name=t.name.removeprefix(DRAFT)) for t in offered if t.name.startswith(DRAFT)]
        for model in self._all:
            from_main = model is self.main or (self.drafts_share_checkpoint and not drafts)
            yield model, main if from_main else drafts

    def _trace(self, catalogue: Catalogue, selected: Ints | None) -> LayoutTraces:
        vocabulary = Vocabulary(self.main.layers if self.main else {}, catalogue, not_its_own=(DRAFT,))
        head = self._all[0].head = vocabulary.head_to_fill()
        traces, recordings, float16 = [], [], []
        for model, offered in self._tensors_by_model(catalogue, selected):
            found, recording = model.trace(offered)
            traces.append(found)
            recordings.append(recording)
            float16 += cast_to_float16(model.model, recording, offered)
        want, in_fragments = demands_of(catalogue, [found.trace for found in traces])
        needs = Needs(
            holds_layers=any(model.holds_layers for model in self._all),
            takes_any=len(want.tensor) > 0,
            float16=mask_of(float16),
            reserve_bytes=max(model.reserve_bytes for model in self._all),
        )
        if self.main:
            of_main = {
                "is_engine": True,
                "missing": tuple(traces[0].missing) if selected is None else (),
                "fills_all": traces[0].fills_all(selected is not None) if needs.takes_any else None,
                "tied": vocabulary.tied(recordings[0], self.text_config) if self.computes_logits else (),
                "differences": catalogue.config.differences(self.config),
            }
            needs = needs.model_copy(update=of_main)
        return LayoutTraces(traces, head, Choice(want, needs, in_fragments))
