"""One collective call. Waiting through it gives a wait a deadline, and ends it at any rank's failure."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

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
"""The party that this rank waits for, and the text of the error if the wait times out."""
Awaited = Callable[[], str]
"""Names who is waited for, in the log of a slow call."""

_PARTIES: dict[Party, Awaited] = {"worker": lambda: "a worker", "req_func": lambda: "the request that calls a worker"}


def _nobody() -> str:
    return ""


def _other_ranks() -> str:
    return "the other ranks"


class Watcher(Protocol):
    """An object that a call polls while it waits. Its methods raise `Fault` to fail the call."""

    def listen(self) -> None:
        """Take any input. Called whenever a wait wakes and is not yet over."""

    def tick(self) -> None:
        """Called about ten times a second."""


class Aborted(Exception):
    """The call has failed elsewhere."""


class WorkerSide(Protocol):
    """The hooks by which a failed call learns the state of this rank's workers, and tells them of the failure."""

    def worker_state(self) -> WorkerState | None:
        """The state of this rank's workers, or None if it has none."""

    def failed(self, verdict: Verdict, stuck: "list[Future[Any]]") -> Verdict:
        """Tell this rank's workers that the call has failed. Returns the verdict with a state for every worker."""


class Shared(Generic[M]):
    """A message that travels with the call's next round, so that it needs no round of its own."""

    def __init__(self, message: M, take_round: Callable[[], None]) -> None:
        self.message = message
        self.bodies: list[str] | None = None
        self._take_round = take_round
        self._replies: list[M] = []

    @property  # Before Python 3.12, a `cached_property` would hold one lock for the rounds of all threads.
    def replies(self) -> list[M]:
        """Every rank's message, in rank order. If no round has been taken since it was shared, this takes one."""
        if self.bodies is None:
            self._take_round()
        self._replies = self._replies or [wire.decode(type(self.message), body) for body in self.bodies or ()]
        return self._replies


class Call:
    """One rank's side of a collective call: a series of rounds, in each of which all ranks hear from all.

    `Cluster.call` makes one. All ranks take the same rounds (`exchange`, `barrier`). In between, a rank waits with
    `wait` or `result`, and calls `progress` during long work: these attend to the referee and to the watchers. Set
    `step` to what a failure should name, and `headline` to how its error should start. Only `wake` may be called from
    other threads.
    """

    def __init__(self, control: Control, number: int, verb: str, headline: str) -> None:
        self._control = control
        self.rank = control.rank
        self.members = control.members
        self.wake = control.wake  # Has a wait look at its condition again.
        self.sleep = control.sleep  # For so many seconds at most: until `wake`, or input from the referee.
        self.settings = _DEFAULTS
        self.timeout_s = _DEFAULTS.timeout_seconds
        self.step = "begin"
        self.awaited: Awaited = _nobody  # During a wait. The narrator's thread calls it.
        self.headline = headline
        self.workers: WorkerSide | None = None
        self._watchers: list[Watcher] = []
        self._shared: list[Shared[Any]] = []
        self._rounds_offered = 0
        self._rounds_closed = 0
        self._number = number
        self.verb = verb
        self._progressed = False
        self._next_tick = time.monotonic() + TICK_S
        self._hub_missed = 0
        control.forget_before(number)

    def share(self, message: M) -> Shared[M]:
        """Send a message with the next round. All ranks must share the same kinds of message, in the same order."""
        self._shared.append(shared := Shared(message, self._exchange_shared))
        return shared

    def exchange(self, message: M) -> list[M]:
        """Take a round. Returns every rank's message, in rank order."""
        return self.share(message).replies

    def barrier(self) -> None:
        self.exchange(wire.Message())

    def _exchange_shared(self) -> None:
        self.begin_round()
        self.wait(self.round_closed, awaited=_other_ranks)
        self.end_round()

    def begin_round(self) -> None:
        """Offer the shared messages, and do not wait. Nothing may be shared until `end_round` has returned True."""
        self._offer(self._shared)

    def end_round(self) -> bool:
        """Whether the round of `begin_round` has closed. If so, its messages now have their replies."""
        self._control.listen()
        if closed := self.round_closed():
            self._distribute(self._take_round())
        return closed

    def _distribute(self, of_ranks: list[str | None]) -> None:
        shared, self._shared = self._shared, []
        by_rank = [(body or "").split("\n") for body in of_ranks]
        for position, one in enumerate(shared):
            one.bodies = [bodies[position] for bodies in by_rank]

    def exchange_unless(self, cut_short: Callable[[], bool], message: M) -> list[M] | None:
        """Take a round that any rank can end at once, without waiting for the others' messages. None if one did.

        A rank ends the round when `cut_short` holds, before or after it has offered its message. A rank that has yet
        to enter the round can tell from `round_closed` that it has been ended.
        """
        own = self.share(message)
        if not cut_short():
            self._offer(self._shared)
            self.wait(lambda: self.round_closed() or cut_short(), awaited=_other_ranks)
        if not self.round_closed():
            self._offer(self._shared, decisive=True)
            self.wait(self.round_closed)
        if not all(bodies := self._take_round()):
            self._shared.remove(own)  # The other shared messages wait for the next round.
            return None
        self._distribute(bodies)
        return own.replies

    def next_round(self) -> Callable[[], bool]:
        """A function that tells, after a failure, whether other ranks may have got past the round that comes next."""
        number = self._rounds_closed
        return lambda: self._rounds_offered > number

    def watch(self, watcher: Watcher) -> None:
        """Poll a watcher during waits, until `unwatch` or the end of the call."""
        self._watchers.append(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers = [other for other in self._watchers if other is not watcher]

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
        """A counter that grows whenever any rank makes progress."""
        return self._control.progress

    def _offer(self, shared: list[Shared[Any]], decisive: bool = False) -> None:
        self._rounds_offered = self._rounds_closed + 1
        topic = f"{self.verb} ({', '.join(type(one.message).__name__.lstrip('_') for one in shared)})"
        body = "" if decisive else "\n".join(one.message.model_dump_json() for one in shared)
        self._control.link.send(
            Offer(call=self._number, round=self._rounds_closed, topic=topic, body=body, decisive=decisive)
        )

    def round_closed(self) -> bool:
        """Whether the next round is over, as it is at once when a rank cuts it short."""
        return (self._number, self._rounds_closed) in self._control.results

    def _take_round(self) -> list[str | None]:
        bodies = self._control.results[self._number, self._rounds_closed].bodies
        self._rounds_closed += 1
        del self._control.results[self._number, self._rounds_closed - 1]
        return bodies

    def result(self, future: "Future[T]") -> T:
        """Wait for work that depends on other ranks."""
        future.add_done_callback(self._control.wake)
        self.wait(future.done)
        return future.result()

    def wait(
        self,
        ready: Callable[[], Any],
        blame: Blame | None = None,
        patient: bool = False,
        awaited: Awaited | None = None,
    ) -> None:
        """Wait until `ready`. After the call's timeout, the party in `blame` is reported as the cause.

        A wait without `blame` is for other ranks. It lasts while any of them makes progress, as does a `patient` one.
        """
        outer, self.awaited = self.awaited, awaited or _PARTIES.get(blame[0] if blame else "rank", _nobody)
        try:
            self._wait(ready, blame, patient)
        finally:
            self.awaited = outer

    def _wait(self, ready: Callable[[], Any], blame: Blame | None, patient: bool) -> None:
        deadline, progress = Deadline(self.timeout_s), self._control.progress
        while True:
            self._control.listen()
            for watcher in () if ready() else self._watchers:
                watcher.listen()
            if ready():
                self._progressed |= blame is not None
                return
            if (blame is None or patient) and progress != self._control.progress:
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

    def wait_in_progress(self, ready: Callable[[], Any], awaited: Awaited | None = None) -> None:
        """Wait until `ready`, and keep the other ranks waiting meanwhile. `ready` must have a deadline of its own."""

        def over() -> bool:
            self.progress()
            return bool(ready())

        self.wait(over, awaited=awaited)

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
        # Rank 0's last messages may still be on their way, so its death counts from the next tick.
        self._hub_missed += self._control.link.lost or 0 in dead
        self._control.link.send(Beat(call=self._number, progressed=self._progressed, dead=dead))
        self._progressed = False

    def fail(self, error: BaseException, worker: WorkerState | None) -> Verdict:
        """Report a failure to the referee, and return its verdict.

        If the referee does not answer, this rank makes its own verdict. Only `Cluster` calls this.
        """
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
                    self._take_round()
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
