"""One rank speaks to each engine, and tells the others the outcome."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from checkpoint_engine.api import HttpError
from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError
from checkpoint_engine.fleet.engine import Engine, Status

Action = Callable[[str, Engine], Status | None]
Troubles = dict[str, str]
"""By engine, what went wrong."""


class Answers(wire.Message):
    statuses: dict[str, Status]
    troubles: Troubles
    absent: list[str]  # Those troubles that may only mean "not up yet".
    overdue: bool = False  # Whether the time to wait for those is over, by any rank's clock.


class Speakers:
    """Which rank speaks to each engine, and this rank's clients."""

    def __init__(self) -> None:
        self.rank_of: dict[str, int] = {}
        self.own: dict[str, Engine] = {}
        self._latest: dict[str, Future[Any]] = {}

    def ask(self, call: Call, labels: Iterable[str], action: Action, patience: Deadline | None = None) -> Answers:
        """Collective. Act on these engines, all at once."""
        own = [label for label in labels if self.rank_of[label] == call.rank]
        futures = {label: self.start(label, partial(action, label, self.own[label])) for label in own}
        for future in futures.values():
            future.add_done_callback(call.wake)
        wait(call, lambda: all(future.done() for future in futures.values()), call.timeout_s)
        statuses, troubles, absent = {}, {}, []
        for label, future in futures.items():
            error = future.exception() if future.done() else NoAnswerError(timed_out("no answer", call.timeout_s))
            if error is not None:
                troubles[label] = str(error) if isinstance(error, RemoteError | UsageError) else repr(error)
                if isinstance(error, NoAnswerError) or (isinstance(error, HttpError) and error.status >= 500):
                    absent.append(label)
            elif status := future.result():
                statuses[label] = status
        overdue = bool(patience and patience.expired)
        replies = call.exchange(Answers(statuses=statuses, troubles=troubles, absent=absent, overdue=overdue))
        return Answers(
            statuses={label: status for reply in replies for label, status in reply.statuses.items()},
            troubles={label: trouble for reply in replies for label, trouble in reply.troubles.items()},
            absent=[label for reply in replies for label in reply.absent],
            overdue=any(reply.overdue for reply in replies),
        )

    def start(self, label: str, work: Callable[[], Any]) -> "Future[Any]":
        """After the last work on this engine, even if that was given up on, so that its steps stay in order."""
        earlier = self._latest.get(label)

        def run() -> Any:
            if earlier:
                earlier.exception()
            return work()

        self._latest[label] = Background("engine-request", run).future
        return self._latest[label]


def wait(call: Call, ready: Callable[[], bool], seconds: float) -> None:
    """Until `ready` or for so long. The other ranks keep waiting too."""
    deadline = Deadline(seconds)

    def over() -> bool:
        call.progress()
        return ready() or deadline.expired

    call.wait(over)
