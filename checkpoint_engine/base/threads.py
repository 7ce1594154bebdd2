"""Daemon threads that leave their outcomes in futures."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")

_IDLE_S = 2.0


class Background(threading.Thread, Generic[T]):
    """A thread that starts at once, runs `work`, and leaves its result or its error in `future`.

    It is a daemon, unlike an executor's threads: one that is stuck in a driver, a request or a user's function must
    not keep the process from exiting.
    """

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        super().__init__(name=f"checkpoint-engine-{name}", daemon=True)
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = work
        self.start()

    def run(self) -> None:
        _resolve(self.future, self._work)
        del self._work  # It may refer to memory that must be free to go.


def _resolve(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class ThreadPool:
    """Starts every job at once: on a thread that is idle, or else on a new one. A thread that stays idle ends.

    One thread at a time may call its methods.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)  # Counts the waiting threads that no job has been promised to.
        self._threads: list[Background[None]] = []

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if not self._idle.acquire(blocking=False):
            self._threads = [*filter(Background.is_alive, self._threads), Background(self._name, self._serve)]
        self._jobs.put(partial(_resolve, future, work))
        return future

    def close(self, wait_s: float) -> None:
        """End each thread after its job."""
        for _ in self._threads:
            self._jobs.put(None)
        while self._threads:
            self._threads.pop().join(wait_s)

    def _serve(self) -> None:
        while True:
            try:
                if (job := self._jobs.get(timeout=_IDLE_S)) is None:
                    return
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            job()
            del job  # It may refer to memory that must be free to go.
            self._idle.release()


def start_loop(name: str, loop: Callable[[], None]) -> Background[None]:
    """A `Background` whose future nobody reads, so that its error is logged."""

    def report(ended: Future[None]) -> None:
        if error := ended.exception():
            logger.error("the thread %r has failed", name, exc_info=error)

    thread = Background(name, loop)
    thread.future.add_done_callback(report)
    return thread


def in_background() -> bool:
    """Whether the calling thread is a `Background`."""
    return isinstance(threading.current_thread(), Background)
