"""The service's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from checkpoint_engine.update.report import Report

_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """One service's counters. `checkpoints` is asked for their number at each scrape."""

    def __init__(self, checkpoints: Callable[[], float]) -> None:
        self._registry = registry = CollectorRegistry()
        name = "checkpoint_engine_{}".format
        self._calls = Counter(name("calls"), "Calls, by how they ended", ["call", "outcome"], registry=registry)
        self._seconds = Histogram(
            name("call_seconds"), "Time of calls", ["call"], registry=registry, buckets=_BUCKETS_S
        )
        self._delivered = Counter(name("delivered_bytes"), "Bytes given to the job's workers", registry=registry)
        self._network = Counter(name("network_bytes"), "Bytes received by ranks and remote workers", registry=registry)
        self._stages = Gauge(name("last_stage_seconds"), "Stages of the last update", ["stage"], registry=registry)
        self._updated = Gauge(name("last_update_timestamp_seconds"), "End of the last good update", registry=registry)
        Gauge(name("checkpoints"), "Checkpoints that this rank knows", registry=registry).set_function(checkpoints)

    def called(self, call: str, outcome: str, seconds: float) -> None:
        self._calls.labels(call, outcome).inc()
        self._seconds.labels(call).observe(seconds)

    def updated(self, report: Report) -> None:
        self._delivered.inc(report.delivered_bytes)
        self._network.inc(report.network_bytes)
        self._updated.set_to_current_time()
        self._stages.clear()
        for stage, seconds in report.stages.items():
            self._stages.labels(stage).set(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
