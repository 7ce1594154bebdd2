"""What each rank did in an update, and the report that all ranks make from that."""

import time

from pydantic import Field

from checkpoint_engine.base import wire
from checkpoint_engine.base.spans import Span
from checkpoint_engine.errors import Failure
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.update.report import DELIVERY_STAGES, Report, WorkerReport

_MAX_SHARED_SPANS = 32_768  # Of all ranks together. Beyond it, a rank's trace has only its own spans.


class Outcome(wire.Message):
    """One rank's figures for all loads of one update."""

    workers: list[WorkerReport] = Field(default_factory=list)
    network_bytes: int = 0
    ring_bytes: int = 0
    stages: dict[str, float] = dict.fromkeys(DELIVERY_STAGES, 0.0)
    spans: list[Span] = Field(default_factory=list)  # By the wall clock.
    lost: dict[str, Failure] = Field(default_factory=dict)

    def with_load(
        self, workers: list[WorkerReport], network_bytes: int, ring_bytes: int, spans: list[Span]
    ) -> "Outcome":
        """Add one load, whose spans are by `time.perf_counter`."""
        stages, shift = dict(self.stages), time.time() - time.perf_counter()
        for span in spans:
            if span.stage != "load":
                stages[span.stage] += span.end - span.start
        stages["load"] += max((worker.load_seconds for worker in workers), default=0)
        return Outcome(
            workers=self.workers + workers,
            network_bytes=self.network_bytes + network_bytes,
            ring_bytes=max(self.ring_bytes, ring_bytes),
            stages=stages,
            spans=self.spans + [Span(stage, step, start + shift, end + shift) for stage, step, start, end in spans],
        )

    def to_share(self, ranks: int, lost: dict[str, Failure]) -> "Outcome":
        spans = self.spans if len(self.spans) * ranks <= _MAX_SHARED_SPANS else []
        return self.model_copy(update={"spans": spans, "lost": lost})


def report_of(manifest: Manifest, label: str, route: str, seconds: float, by_rank: list[Outcome]) -> Report:
    workers = tuple(worker for outcome in by_rank for worker in outcome.workers)
    return Report(
        name=manifest.name,
        version=label,
        route=route,
        seconds=seconds,
        pause_seconds=seconds,
        total_bytes=manifest.layout.catalogue.total_bytes,
        delivered_bytes=sum(worker.delivered_bytes for worker in workers),
        network_bytes=sum(outcome.network_bytes for outcome in by_rank),
        ring_bytes=max(outcome.ring_bytes for outcome in by_rank),
        stages={stage: max(outcome.stages[stage] for outcome in by_rank) for stage in DELIVERY_STAGES},
        workers=workers,
        spans={rank: outcome.spans for rank, outcome in enumerate(by_rank)},
        checkpoint_id=manifest.id,
    )
