"""A rank's control requests to engines. All requests to one engine come from one rank, called its speaker."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.http import is_absence
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError, name_some
from checkpoint_engine.fleet.engine import Engine

T = TypeVar("T")

_OVERTAKE_S = 1.0


class Trouble(wire.Message):
    """Why a request failed."""

    text: str
    is_absence: bool  # The failure may only mean that the engine is not up yet.

    @classmethod
    def of(cls, error: BaseException) -> "Trouble":
        text = str(error) if isinstance(error, RemoteError | UsageError) else repr(error)
        return cls(text=text, is_absence=is_absence(error))


class Controls:
    """Runs requests on threads, so that a rank asks all its engines at once and goes on watching for failures."""

    def __init__(self) -> None:
        self.speakers: dict[str, int] = {}  # By engine.
        self.clients: dict[str, Engine] = {}  # Of the engines that this rank was given.
        # Each engine's latest request, and how long the next one waits for it.
        self._latest: dict[str, tuple[Future[Any], float | None] | None] = {}

    def start(self, label: str, work: Callable[[Engine], T], may_be_overtaken: bool = False) -> "Future[T]":
        """Send a request after the engine's previous one has ended, even an abandoned one, so that they stay in order.

        If a server's request `may_be_overtaken`, the next one waits for it only for a moment.
        """
        earlier, engine, future = self._latest.get(label), self.clients[label], Future[T]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    if earlier:
                        wait([earlier[0]], earlier[1])
                    future.set_result(work(engine))
                except BaseException as error:
                    future.set_exception(error)

        # Ctrl-C can strike after the thread has sent its request, so the request is noted before the thread starts.
        try:
            self._latest[label] = future, _OVERTAKE_S if may_be_overtaken and engine.contact else None
            Background("engine-request", run)
        except BaseException:
            if future.cancel():
                self._latest[label] = earlier
            raise
        return future

    def run(
        self, call: Call, labels: Iterable[str], action: Callable[[str, Engine], T], may_be_overtaken: bool = False
    ) -> tuple[dict[str, T], dict[str, Trouble]]:
        """Run `action` on each of these engines, and wait. Returns the results and the failures, by engine."""
        futures = {label: self.start(label, partial(action, label), may_be_overtaken) for label in labels}
        deadline, results, troubles = Deadline(call.timeout_s), {}, {}

        def pending() -> list[str]:
            return [label for label, future in futures.items() if not future.done()]

        for future in futures.values():
            future.add_done_callback(call.wake)
        if futures:
            call.wait_in_progress(lambda: deadline.expired or not pending(), lambda: name_some(pending()))
        for label, future in futures.items():
            if error := future.exception() if future.done() else NoAnswerError(timed_out("no answer", call.timeout_s)):
                troubles[label] = Trouble.of(error)
            else:
                results[label] = future.result()
        return results, troubles
