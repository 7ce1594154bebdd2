"""One collective call. Waiting through it gives a wait a deadline, and ends it at any rank's failure."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import M
from checkpoint_engine.cluster.control import Control
from checkpoint_engine.cluster.messages import Beat, Offer, Status, Verdict
from checkpoint_engine.cluster.referee import GONE, SILENT, SYMPTOMS, VERDICT_S
from checkpoint_engine.errors import Failure, Fault, Party, WorkerState

_DEFAULTS = Settings.model_validate({})

T = TypeVar("T")
Blame = tuple[Party, str]
"""Who is waited for on this rank's side, and what they will have failed to do."""


class Watcher(Protocol):
    """Something else to attend to while waiting. Its methods raise `Fault` to fail the call."""

    def listen(self) -> None:
        """Take any input. Called whenever a wait wakes and is not yet over."""

    def tick(self) -> None:
        """Called about ten times a second."""


class Aborted(Exception):
    """The call has failed elsewhere."""


class _Vote(wire.Message):
    again: bool


class Call:
    """One rank's side of a collective call: a series of rounds, in each of which all ranks hear from all.

    `Cluster.call` makes one. All ranks take the same rounds (`exchange`, `barrier`). In between, a rank waits with
    `wait` or `result`, and calls `progress` during long work: these attend to the referee and to the watchers. Set
    `step` to what a failure should name. Only `wake` may be called from other threads.
    """

    def __init__(self, control: Control, number: int, verb: str) -> None:
        self._control = control
        self.rank = control.rank
        self.members = control.members
        self.wake = control.wake  # Has a wait look at its condition again.
        self.sleep = control.sleep  # For so many seconds at most: until `wake`, or input from the referee.
        self.settings = _DEFAULTS
        self.timeout_s = _DEFAULTS.timeout_seconds
        self.step = "begin"
        self._watchers: list[Watcher] = []
        self._rounds_offered = 0
        self._rounds_closed = 0
        self._number = number
        self._verb = verb
        self._progressed = False
        self._next_tick = time.monotonic() + TICK_S
        self._hub_missed = 0
        control.forget_before(number)

    def exchange(self, message: M) -> list[M]:
        """Every rank's message, in rank order."""
        self._offer(message)
        self.wait(self.round_closed)
        return [reply for reply in self._take_round(type(message)) if reply is not None]

    def barrier(self) -> None:
        self.exchange(wire.Message())

    def finish_or_repeat(self, finished: Callable[[], bool], repeat: Callable[[], bool], blame: Blame) -> bool:
        """A round that ends when all ranks are `finished`, or as soon as any wants to `repeat`. True in that case."""
        self.wait(lambda: finished() or repeat() or self.round_closed(), blame)
        if not repeat():
            self._offer(_Vote(again=False))
            self.wait(lambda: self.round_closed() or repeat())
        if not self.round_closed():
            self._offer(_Vote(again=True), decisive=True)
            self.wait(self.round_closed)
        return any(vote.again for vote in self._take_round(_Vote) if vote)

    def next_round(self) -> Callable[[], bool]:
        """A function that tells, after a failure, whether other ranks may have got past the round that comes next."""
        number = self._rounds_closed
        return lambda: self._rounds_offered > number

    def watch(self, watcher: Watcher) -> None:
        """For the rest of the call."""
        self._watchers.append(watcher)

    @contextmanager
    def woken_by(self, source: Any) -> Iterator[None]:
        """Within the block, waits look again when this ZeroMQ socket or file descriptor has input."""
        self._control.poller.register(source, zmq.POLLIN)
        try:
            yield
        finally:
            self._control.poller.unregister(source)

    @property
    def job_progress(self) -> int:
        """Grows while any rank gets anywhere."""
        return self._control.progress

    def _offer(self, message: wire.Message, decisive: bool = False) -> None:
        self._rounds_offered = self._rounds_closed + 1
        topic, body = f"{self._verb} ({type(message).__name__.lstrip('_')})", message.model_dump_json()
        self._control.link.send(
            Offer(call=self._number, round=self._rounds_closed, topic=topic, body=body, decisive=decisive)
        )

    def round_closed(self) -> bool:
        """Whether the next round is over, as it is at once when a rank wants to repeat."""
        return (self._number, self._rounds_closed) in self._control.results

    def _take_round(self, expected: type[M]) -> list[M | None]:
        result = self._control.results.pop((self._number, self._rounds_closed))
        self._rounds_closed += 1
        return [None if body is None else wire.decode(expected, body) for body in result.bodies]

    def result(self, future: "Future[T]") -> T:
        """Wait for work that depends on other ranks."""
        future.add_done_callback(self._control.wake)
        self.wait(future.done)
        return future.result()

    def wait(self, ready: Callable[[], Any], blame: Blame | None = None) -> None:
        """Without `blame`, the wait is for other ranks, and lasts while any of them gets anywhere."""
        deadline, progress = Deadline(self.timeout_s), self._control.progress
        while True:
            self._control.listen()
            for watcher in () if ready() else self._watchers:
                watcher.listen()
            if ready():
                self._progressed |= blame is not None
                return
            if blame is None and progress != self._control.progress:
                progress = self._control.progress
                deadline.renew()
            # Ranks that wait for this one time out at about the moment that it does, and may be first.
            abort, expired = self._control.aborts.get(self._number), deadline.expired
            if blame and (expired or (abort and abort.stalled and deadline.waited_s > self.timeout_s / 2)):
                raise Fault(Failure(self.rank, blame[0], "timeout", self.step, timed_out(blame[1], self.timeout_s)))
            self._check()
            if expired:
                cause = timed_out("the other ranks made no progress", self.timeout_s)
                raise Fault(Failure(self.rank, "rank", "stalled", self.step, cause))
            self._control.sleep(min(deadline.left_s, max(0.0, self._next_tick - time.monotonic())))

    def progress(self, amount: int = 1) -> None:
        """Call often during long work: it keeps the other ranks waiting, and raises if they have failed."""
        self._progressed |= amount > 0
        if time.monotonic() >= self._next_tick:
            self._control.listen()
            self._check()

    def _check(self) -> None:
        if self._number in self._control.aborts or self._hub_missed > 1:
            raise Aborted
        if time.monotonic() >= self._next_tick:
            self._tick()
            for watcher in self._watchers:
                watcher.tick()

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + TICK_S
        dead = self._control.dead_neighbours()
        # Rank 0's last words may still be on their way, so its death counts from the next tick.
        self._hub_missed += self._control.link.lost or 0 in dead
        self._control.link.send(Beat(call=self._number, progressed=self._progressed, dead=dead))
        self._progressed = False

    def fail(self, error: BaseException, worker: WorkerState | None) -> Verdict:
        """For `Cluster` alone. Tell the other ranks, and return the verdict; without a referee, this rank's own."""
        failure = None
        if isinstance(error, Fault):
            failure = error.failure
        elif not isinstance(error, Aborted):
            failure = Failure.caught(error, self.rank, "rank", self.step)
        self._control.link.send(Status(call=self._number, step=self.step, failure=failure, worker=worker))
        # Rank 0 gets the full timeout to answer, unless that has run out already or the user is waiting to quit.
        impatient = not isinstance(error, Exception) or (failure is not None and failure.kind in ("stalled", "timeout"))
        deadline = Deadline(VERDICT_S + (0 if impatient else self.timeout_s))
        while True:
            self._control.listen()
            if verdict := self._control.verdicts.get(self._number):
                while self.round_closed():
                    self._take_round(wire.Message)
                self._rounds_offered = self._rounds_closed  # Any other was not closed, and now never will be.
                return verdict
            # A referee that has answered will rule when it has heard the other ranks.
            overdue = deadline.waited_s > deadline.seconds + VERDICT_S * (self._number in self._control.aborts)
            if self._hub_missed > 1 or overdue:
                break
            if time.monotonic() >= self._next_tick:
                self._tick()
                for watcher in self._watchers:
                    with suppress(Exception):  # Keeps the worker waiting. The first failure is the one that counts.
                        watcher.tick()
            self._control.sleep(TICK_S / 2)
        dead = self._hub_missed > 0
        failures = [Failure(0, "rank", "died" if dead else "timeout", self.step, GONE if dead else SILENT)]
        if failure and failure.kind not in SYMPTOMS:
            failures.append(failure)
        workers = {self.rank: worker} if worker else {}
        return Verdict(
            call=self._number, failures=tuple(failures), workers=workers, fatal=dead, absent=() if dead else (0,)
        )
