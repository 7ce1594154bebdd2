"""Threads that fetch on a worker's behalf."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

from checkpoint_engine.base.deadline import TICK_S, Waiter
from checkpoint_engine.base.threads import Background


def crew_size() -> int:
    """How many batches are in flight at once. Some wait for the other side, so it is more than the cores."""
    return min(max(2 * len(os.sched_getaffinity(0)), 4), 8)


class _Dismissed(Exception):
    """Another thread of the crew has failed, or the update has."""


@dataclass
class Crew:
    """The `Waiter` of threads that work together. Only the thread that calls `run` may talk to the worker's rank."""

    timeout_s: float
    _stop: Event
    _on_progress: Callable[[], None] = lambda: None

    def progress(self) -> None:
        if self._stop.is_set():
            raise _Dismissed
        self._on_progress()

    def calling(self, on_progress: Callable[[], None]) -> "Crew":
        return replace(self, _on_progress=on_progress)

    def with_timeout(self, timeout_s: float) -> "Crew":
        return replace(self, timeout_s=min(timeout_s, self.timeout_s))


def run_together(works: Iterable[Callable[[Crew], object]], waiter: Waiter) -> None:
    """Run each on a thread of its own. Raises the first error, and only once all the threads have ended."""
    stop, threads = Event(), list[Background[object]]()
    crew = Crew(waiter.timeout_s, stop)
    try:
        threads.extend(Background("fetch-blocks", partial(work, crew)) for work in works)
        running = {thread.future for thread in threads}
        while running:
            ended, running = wait(running, TICK_S, FIRST_EXCEPTION)
            for future in ended:
                future.result()
            waiter.progress()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
