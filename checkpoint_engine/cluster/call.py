"""One collective call. All its waits go through here, so that each has a deadline and ends at any failure."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import M
from checkpoint_engine.cluster.control import Control
from checkpoint_engine.cluster.messages import Beat, Offer, Status, Verdict
from checkpoint_engine.cluster.referee import GONE, SILENT, VERDICT_S
from checkpoint_engine.errors import Failure, Fault, Party, WorkerState

_DEFAULTS = Settings.model_validate({})

T = TypeVar("T")
Blame = tuple[Party, str]
"""Who is waited for on this rank's side, and what they will have failed to do."""


class Watcher(Protocol):
    """Something else to attend to while waiting. Its methods raise `Fault` to fail the call."""

    def listen(self) -> None: ...

    def tick(self) -> None: ...


class Aborted(Exception):
    """The call has failed elsewhere."""


class Call:
    def __init__(self, control: Control, number: int, verb: str) -> None:
        self.control = control
        self.rank = control.rank
        self.settings = _DEFAULTS
        self.timeout_s = _DEFAULTS.timeout_seconds
        self.step = "begin"
        self.watchers: list[Watcher] = []
        self.rounds_offered = 0
        self.rounds_closed = 0
        self._number = number
        self._verb = verb
        self._progressed = False
        self._next_tick = time.monotonic() + TICK_S
        self._hub_missed = 0
        control.forget_before(number)

    def exchange(self, message: M) -> list[M]:
        """Every rank's message, in rank order."""
        self.offer(message)
        self.wait(self.round_closed)
        return [reply for reply in self.take_round(type(message)) if reply is not None]

    def barrier(self) -> None:
        self.exchange(wire.Message())

    def offer(self, message: wire.Message, decisive: bool = False) -> None:
        self.rounds_offered = self.rounds_closed + 1
        topic, body = f"{self._verb} ({type(message).__name__.lstrip('_')})", message.model_dump_json()
        self.control.link.send(
            Offer(call=self._number, round=self.rounds_closed, topic=topic, body=body, decisive=decisive)
        )

    def round_closed(self) -> bool:
        return (self._number, self.rounds_closed) in self.control.results

    def take_round(self, expected: type[M]) -> list[M | None]:
        result = self.control.results.pop((self._number, self.rounds_closed))
        self.rounds_closed += 1
        return [None if body is None else wire.decode(expected, body) for body in result.bodies]

    def result(self, future: "Future[T]") -> T:
        """Wait for work that depends on other ranks."""
        future.add_done_callback(self.control.wake)
        self.wait(future.done)
        return future.result()

    def wait(self, ready: Callable[[], Any], blame: Blame | None = None) -> None:
        """Without `blame`, the wait is for other ranks, and lasts while any of them gets anywhere."""
        deadline, progress = Deadline(self.timeout_s), self.control.progress
        while True:
            self.control.listen()
            for watcher in () if ready() else self.watchers:
                watcher.listen()
            if ready():
                self._progressed |= blame is not None
                return
            if blame is None and progress != self.control.progress:
                progress = self.control.progress
                deadline.renew()
            # Ranks that wait for this one time out at about the moment that it does, and may be first.
            abort, expired = self.control.aborts.get(self._number), deadline.expired
            if blame and (expired or (abort and abort.stalled and deadline.waited_s > self.timeout_s / 2)):
                raise Fault(Failure(self.rank, blame[0], "timeout", self.step, timed_out(blame[1], self.timeout_s)))
            self._check()
            if expired:
                cause = timed_out("the other ranks made no progress", self.timeout_s)
                raise Fault(Failure(self.rank, "rank", "stalled", self.step, cause))
            self.control.sleep(min(deadline.left_s, max(0.0, self._next_tick - time.monotonic())))

    def progress(self, amount: int = 1) -> None:
        """Call often during long work: it keeps the other ranks waiting, and raises if they have failed."""
        self._progressed |= amount > 0
        if time.monotonic() >= self._next_tick:
            self.control.listen()
            self._check()

    def _check(self) -> None:
        if self._number in self.control.aborts or self._hub_missed > 1:
            raise Aborted
        if time.monotonic() >= self._next_tick:
            self._tick()
            for watcher in self.watchers:
                watcher.tick()

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + TICK_S
        dead = self.control.dead_neighbours()
        # Rank 0's last words may still be on their way, so its death counts from the next tick.
        self._hub_missed += self.control.link.lost or 0 in dead
        self.control.link.send(Beat(call=self._number, progressed=self._progressed, dead=dead))
        self._progressed = False

    def fail(self, error: BaseException, worker: WorkerState | None) -> Verdict:
        """Tell the other ranks, and learn what they have to tell."""
        failure = None
        if isinstance(error, Fault):
            failure = error.failure
        elif not isinstance(error, Aborted):
            failure = Failure.caught(error, self.rank, "rank", self.step)
        self.control.link.send(Status(call=self._number, step=self.step, failure=failure, worker=worker))
        # Rank 0 gets the full timeout to answer, unless that has run out already or the user is waiting to quit.
        impatient = not isinstance(error, Exception) or (failure is not None and failure.kind in ("stalled", "timeout"))
        deadline = Deadline(VERDICT_S + (0 if impatient else self.timeout_s))
        while True:
            self.control.listen()
            if verdict := self.control.verdicts.get(self._number):
                while self.round_closed():
                    self.take_round(wire.Message)
                self.rounds_offered = self.rounds_closed  # Any other was not closed, and now never will be.
                return verdict
            # A referee that has answered will rule when its inquest ends.
            overdue = deadline.waited_s > deadline.seconds + VERDICT_S * (self._number in self.control.aborts)
            if self._hub_missed > 1 or overdue:
                break
            if time.monotonic() >= self._next_tick:
                self._tick()
                for watcher in self.watchers:
                    with suppress(Exception):  # Keeps the worker waiting. The first failure is the one that counts.
                        watcher.tick()
            self.control.sleep(TICK_S / 2)
        if self._hub_missed:
            failures = [Failure(0, "rank", "died", self.step, GONE)]
        else:
            failures = [Failure(0, "rank", "timeout", self.step, SILENT)]
        if failure and failure.kind not in ("network", "stalled"):
            failures.append(failure)
        workers = {self.rank: worker} if worker else {}
        return Verdict(call=self._number, failures=tuple(failures), workers=workers, fatal=True)
