"""Adds to a report the stages that run before and after the delivery, such as registering and gathering."""

import time
from dataclasses import replace

from checkpoint_engine.update.report import Report


class Stopwatch:
    """Times the stages of a call that lie outside its delivery."""

    def __init__(self) -> None:
        self._start = self._last = time.perf_counter()
        self._stages: dict[str, float] = {}

    def lap(self, stage: str | None) -> "Stopwatch":
        """Count the time since the last lap for this stage, or for none."""
        last, self._last = self._last, time.perf_counter()
        if stage is not None:
            self._stages[stage] = self._stages.get(stage, 0.0) + self._last - last
        return self

    def added_to(self, report: Report) -> Report:
        return replace(report, seconds=time.perf_counter() - self._start, stages={**self._stages, **report.stages})
