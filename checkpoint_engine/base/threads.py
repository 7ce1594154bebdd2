"""Daemon threads that leave their outcome in a future."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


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
        try:
            self.future.set_result(self._work())
        except BaseException as error:
            self.future.set_exception(error)
        finally:
            del self._work  # It may refer to memory that must be free to go.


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
