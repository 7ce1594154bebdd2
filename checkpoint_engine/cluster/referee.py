"""Closes rounds and rules on failures, so that all ranks see one outcome of each collective call.

Theory of operation. Ranks number their calls alike, and the rounds within a call. The referee has no sockets and no
clock: it is given each rank's messages and the time, and all that it returns goes to every rank. A call is

    open ──(a Status; Offers on different topics; a Beat after a death; a rank has withdrawn)──▶ aborted ──▶ ruled

- Open: when every rank has made its `Offer` for a round, or one a decisive offer, all get the `Result`. Waiting ranks
  send `Beat`s, and a `Pulse` tells them whether any rank is making progress.
- Aborted: an `Abort` has gone out, and no round of this call or of an earlier one will close. Each rank answers with
  its `Status`.
- Ruled: the `Verdict` goes out when all living ranks have answered, or `VERDICT_S` after the abort.

A verdict lists causes, and leaves out symptoms such as a broken collective. If ranks only waited in vain, it blames
those that have not answered, as `absent`. Absence is not remembered: such a rank finds the verdict when it reaches that
call, fails it as the others did, and meets them in the next. A death is remembered, and makes all verdicts `fatal`.
"""

from dataclasses import dataclass, field
from typing import get_args

from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.cluster.messages import (
    Abort,
    Beat,
    Offer,
    Pulse,
    Result,
    Status,
    ToRank,
    ToReferee,
    Verdict,
    Withdrawal,
)
from checkpoint_engine.errors import Failure, FailureKind

VERDICT_S = 1.0
"""How long an aborted call waits to hear from every rank."""

_VERDICT_AFTER_DEATH_S = 0.5
_LAST_ROUND = 1 << 62
SYMPTOMS = ("network", "stalled")
GONE = "its process exited, or it closed its server (a job that has lost a rank needs new servers)"
SILENT = (
    "it is frozen, cut off, or never reached this call, and the others waited as long as they were allowed "
    "(to wait longer, raise timeout= or PS_TIMEOUT_SECONDS)"
)


@dataclass
class _AbortedCall:
    since: float
    statuses: dict[int, Status] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)  # Those that the referee found itself.


class Referee:
    """The state machine above. Call `hear` for each message, and `rule` now and then while `deliberating`."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._rounds: dict[tuple[int, int], dict[int, Offer]] = {}
        self._closed = (-1, 0)  # The last call and round that take no more offers.
        self._aborted: dict[int, _AbortedCall] = {}
        self._dead: set[int] = set()
        self._withdrawn: dict[int, Withdrawal] = {}
        self._progress = 0
        self._pulsed_at = 0.0

    @property
    def deliberating(self) -> bool:
        """Whether a verdict is still to come."""
        return bool(self._aborted)

    def lose(self, rank: int) -> None:
        """The rank's process or its connection has ended."""
        self._dead.add(rank)

    def hear(self, rank: int, message: ToReferee, now: float) -> list[ToRank]:
        """Take a rank's message. `now` is in seconds, on any clock that does not run backward."""
        if isinstance(message, Withdrawal):
            self._withdrawn[rank] = message
            return []
        if isinstance(message, Offer):
            replies = self._offer(rank, message, now)
        elif isinstance(message, Beat):
            replies = self._beat(message, now)
        else:
            replies = self._status(rank, message, now)
        return replies + self._answer_for_withdrawn(message.call, now) + self.rule(now)

    def rule(self, now: float) -> list[ToRank]:
        """The verdicts that are due."""
        verdicts: list[ToRank] = []
        for call, aborted in list(self._aborted.items()):
            silent = set(range(self._world_size)) - set(aborted.statuses) - self._dead
            died = self._dead or any(s.failure and s.failure.kind == "died" for s in aborted.statuses.values())
            if not silent or now - aborted.since >= (_VERDICT_AFTER_DEATH_S if died else VERDICT_S):
                verdicts.append(self._verdict(call, self._aborted.pop(call), silent))
        return verdicts

    def _offer(self, rank: int, offer: Offer, now: float) -> list[ToRank]:
        key = (offer.call, offer.round)
        if key <= self._closed:
            return []
        offers = self._rounds.setdefault(key, {})
        first_rank, first = next(iter(offers.items()), (rank, offer))
        if first.topic != offer.topic:
            replies = self._abort(offer.call, False, now)
            cause = f"ranks made different calls: it is in {offer.topic}, but rank {first_rank} in {first.topic}"
            self._aborted[offer.call].failures.append(Failure(rank, "rank", "disagreement", "begin", cause))
            return replies
        offers[rank] = offer
        if len(offers) < self._world_size and not offer.decisive:
            return []
        self._close(key)
        bodies = [offers[rank].body if rank in offers else None for rank in range(self._world_size)]
        return [Result(call=offer.call, round=offer.round, bodies=bodies)]

    def _beat(self, beat: Beat, now: float) -> list[ToRank]:
        self._progress += beat.progressed
        self._dead.update(beat.dead)
        if self._dead:
            return self._abort(beat.call, False, now)
        if now - self._pulsed_at < TICK_S / 2:
            return []
        self._pulsed_at = now
        return [Pulse(progress=self._progress)]  # Sending it also shows who can no longer be reached.

    def _status(self, rank: int, status: Status, now: float) -> list[ToRank]:
        replies = self._abort(status.call, status.failure is not None and status.failure.kind == "stalled", now)
        if aborted := self._aborted.get(status.call):
            aborted.statuses[rank] = status
        return replies

    def _answer_for_withdrawn(self, call: int, now: float) -> list[ToRank]:
        replies: list[ToRank] = []
        for rank, withdrawal in self._withdrawn.items():
            if call <= withdrawal.call:
                replies += self._abort(call, False, now)
                if aborted := self._aborted.get(call):
                    status = Status(call=call, step=withdrawal.failure.step, failure=withdrawal.failure, worker=None)
                    aborted.statuses.setdefault(rank, status)
        return replies

    def _close(self, key: tuple[int, int]) -> None:
        self._closed = key
        self._rounds = {other: offers for other, offers in self._rounds.items() if other > key}

    def _abort(self, call: int, stalled: bool, now: float) -> list[ToRank]:
        if (call, _LAST_ROUND) <= self._closed:
            return []
        self._close((call, _LAST_ROUND))
        self._aborted[call] = _AbortedCall(now)
        return [Abort(call=call, stalled=stalled)]

    def _verdict(self, call: int, aborted: _AbortedCall, silent: set[int]) -> Verdict:
        statuses = aborted.statuses
        failures = aborted.failures + [status.failure for status in statuses.values() if status.failure]
        causes = [failure for failure in failures if failure.kind not in SYMPTOMS]
        step = next((status.step for status in statuses.values()), "begin")
        for rank in sorted(self._dead):
            if rank not in statuses or not causes:  # A rank that reported an error and then exited is not listed again.
                causes.append(Failure(rank, "rank", "died", step, GONE))
        absent = sorted(silent) if not causes and any(failure.kind == "stalled" for failure in failures) else []
        causes += [Failure(rank, "rank", "timeout", step, SILENT) for rank in absent]
        return Verdict(
            call=call,
            failures=tuple(sorted(causes or failures, key=lambda f: get_args(FailureKind).index(f.kind))),
            workers={rank: status.worker for rank, status in statuses.items() if status.worker},
            fatal=bool(self._dead),
            absent=tuple(absent),
        )
