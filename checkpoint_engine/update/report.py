"""What an update did. Every rank gets the same figures, but for the total times, which are its own."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from checkpoint_engine.base.spans import Span, write_trace
from checkpoint_engine.errors import name_some

logger = logging.getLogger(__name__)

DELIVERY_STAGES = ("connect", "open", "copy_in", "network", "assembly", "load", "release", "post_hook")
_STAGES = (
    *("fetch", "register", "snapshot", "queued", "ready", "gather", "dry_run", "scales", "stage", "pause"),
    *DELIVERY_STAGES,
    "resume",
)


@dataclass(frozen=True)
class WorkerReport:
    rank: int
    device_id: str
    version: str  # As the worker tells it.
    verified: bool
    buckets: int
    delivered_bytes: int
    load_seconds: float
    engine: str | None = None  # Of a remote worker. `rank` is then the rank that sent that engine's requests.
    proved_bytes: int = 0  # With `verify=True`: the delivered bytes that it has read back from its own tensors.
    transport: str = ""  # "ring", "mapped", "zmq" or "nixl".


@dataclass(frozen=True)
class Report:
    name: str
    version: str
    route: str
    seconds: float
    total_bytes: int  # Of the checkpoint.
    delivered_bytes: int = 0  # To all workers together.
    network_bytes: int = 0  # Received by all ranks and remote workers together.
    ring_bytes: int = 0  # Of the largest ring.
    pause_seconds: float = 0  # How long workers could not serve: without registering, gathering or fetching.
    stages: dict[str, float] = field(default_factory=dict)  # Seconds, on the slowest rank. Some overlap.
    workers: tuple[WorkerReport, ...] = ()  # A worker that called twice has two rows.
    missing: tuple[str, ...] = ()  # Workers' parameters that got nothing.
    ignored: tuple[str, ...] = ()  # The checkpoint's tensors that no worker took.
    spans: dict[int, list[Span]] = field(default_factory=dict, repr=False, compare=False)  # By rank.
    skipped: tuple[str, ...] = ()  # The engines that `skip_after` left out.
    checkpoint_id: str = field(default="", repr=False, compare=False)  # Lets `save` find a replaced version.

    @property
    def proved_share(self) -> float:
        """The share of the delivered bytes that workers have read back from their own tensors, from 0 to 1."""
        return sum(worker.proved_bytes for worker in self.workers) / (self.delivered_bytes or 1)

    def metrics(self) -> dict[str, float]:
        """The figures as a flat dict, for `wandb.log` or TensorBoard's `add_scalar`.

        Every report has the same keys, and all begin with "checkpoint_engine/". A stage that did not run took 0 s.
        """
        figures = {
            "seconds": self.seconds,
            "pause_seconds": self.pause_seconds,
            "total_bytes": self.total_bytes,
            "delivered_bytes": self.delivered_bytes,
            "network_bytes": self.network_bytes,
            "ring_bytes": self.ring_bytes,
            "proved_share": self.proved_share,
            "workers": len(self.workers),
            "missing_tensors": len(self.missing),
            "ignored_tensors": len(self.ignored),
            "skipped_engines": len(self.skipped),
            **{f"stage_seconds/{stage}": self.stages.get(stage, 0) for stage in _STAGES},
        }
        return {f"checkpoint_engine/{key}": float(value) for key, value in figures.items()}

    @classmethod
    def joined(cls, waves: "Sequence[Report]") -> "Report":
        """Combine the reports of a rolling update's waves, each of which went to different workers."""
        stages = dict.fromkeys(stage for wave in waves for stage in wave.stages)
        return replace(
            waves[0],
            seconds=sum(wave.seconds for wave in waves),
            delivered_bytes=sum(wave.delivered_bytes for wave in waves),
            network_bytes=sum(wave.network_bytes for wave in waves),
            ring_bytes=max(wave.ring_bytes for wave in waves),
            pause_seconds=max(wave.pause_seconds for wave in waves),
            stages={stage: sum(wave.stages.get(stage, 0) for wave in waves) for stage in stages},
            workers=tuple(worker for wave in waves for worker in wave.workers),
            missing=tuple(dict.fromkeys(name for wave in waves for name in wave.missing)),
            ignored=common([wave.ignored for wave in waves]),
            spans={rank: [span for wave in waves for span in wave.spans[rank]] for rank in waves[0].spans},
        )

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace of each stage's work on each bucket, for Perfetto or chrome://tracing."""
        write_trace(path, self.spans)

    def __str__(self) -> str:
        lines = [
            f"{self.name} (version {self.version}): {_size(self.total_bytes)} in {self.seconds:.3f} s, {self.route}",
            f"  delivered {_size(self.delivered_bytes)}, network {_size(self.network_bytes)}, "
            f"ring {_size(self.ring_bytes)}",
            *(f"  {stage:<10} {seconds:8.3f} s" for stage, seconds in self.stages.items()),
            f"  {'paused':<10} {self.pause_seconds:8.3f} s",
        ]
        if any(worker.verified for worker in self.workers):
            lines.append(f"  {'proved':<10} {self.proved_share:8.1%} of the delivered bytes, by reading them back")
        lists = {"missing": self.missing, "ignored": self.ignored, "skipped": self.skipped}
        lines += [f"  {label:<10} {name_some(list(names))}" for label, names in lists.items() if names]
        width = max((len(worker.device_id) for worker in self.workers), default=0) + 1
        if self.workers:
            lines.append(f"  rank  {'device':<{width}} version   buckets  delivered     load  transport  verified")
        lines += [
            f"  {w.rank:>4}  {w.device_id:<{width}} {w.version[:8]:<8} {w.buckets:>8} {_size(w.delivered_bytes):>10}"
            f" {w.load_seconds:6.3f} s  {w.transport:<9}  {'yes' if w.verified else 'no'}"
            for w in self.workers
        ]
        return "\n".join(lines)


def logged(report: Report, rank: int) -> Report:
    """Log a one-line summary on rank 0, and return the report."""
    if rank == 0 and logger.isEnabledFor(logging.INFO):
        checkpoint = f"{report.name!r} (version {report.version}, {_size(report.total_bytes)})"
        if count := len(report.workers):
            transports = " and ".join(sorted({worker.transport for worker in report.workers}))
            skipped = f". Left out: {name_some(list(report.skipped))}" * bool(report.skipped)
            line = "updated %d worker%s to %s over %s in %.2f s, of which %.2f s paused%s"
            logger.info(
                line, count, "s" * (count > 1), checkpoint, transports, report.seconds, report.pause_seconds, skipped
            )
        else:
            logger.info("published %s to no engine in %.2f s", checkpoint, report.seconds)
    return report


def common(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The names that are in all of these lists, in the order of the first."""
    return tuple(filter(set.intersection(*map(set, lists)).__contains__, lists[0])) if lists else ()


def _size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
