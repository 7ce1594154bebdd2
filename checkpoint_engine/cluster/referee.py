"""Closes rounds and rules on failures, so that all ranks see one outcome. No sockets, and no clock of its own."""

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
"""How long a failed call waits to hear from every rank."""

_INQUEST_AFTER_DEATH_S = 0.5
_FOREVER = 1 << 62
GONE = "its process exited, or it closed its server"
SILENT = (
    "it is frozen, cut off, or never reached this call, and the others waited as long as they were allowed "
    "(to wait longer, raise timeout= or PS_TIMEOUT_SECONDS)"
)


@dataclass
class _FailedCall:
    opened_at: float
    statuses: dict[int, Status] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)


class Referee:
    """Each method returns messages for all ranks."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._rounds: dict[tuple[int, int], dict[int, Offer]] = {}
        self._closed = (-1, 0)
        self._inquests: dict[int, _FailedCall] = {}
        self._gone: dict[int, tuple[FailureKind, str]] = {}
        self._withdrawn: dict[int, Withdrawal] = {}
        self._progress = 0
        self._pulsed_at = 0.0

    @property
    def deliberating(self) -> bool:
        return bool(self._inquests)

    def lose(self, rank: int) -> None:
        self._gone.setdefault(rank, ("died", GONE))

    def hear(self, rank: int, message: ToReferee, now: float) -> list[ToRank]:
        replies: list[ToRank] = []
        if isinstance(message, Withdrawal):
            self._withdrawn[rank] = message
            return []
        if isinstance(message, Offer):
            replies += self._offer(rank, message, now)
        elif isinstance(message, Beat):
            self._progress += message.progressed
            for dead in message.dead:
                self.lose(dead)
            if self._gone:
                replies += self._abort(message.call, False, now)
            elif now - self._pulsed_at >= TICK_S / 2:
                self._pulsed_at = now
                replies.append(Pulse(progress=self._progress))  # It also shows who can no longer be reached.
        else:
            stalled = message.failure is not None and message.failure.kind == "stalled"
            replies += self._abort(message.call, stalled, now)
            if inquest := self._inquests.get(message.call):
                inquest.statuses[rank] = message
        return replies + self._mind_withdrawals(message.call, now) + self.rule(now)

    def _mind_withdrawals(self, call: int, now: float) -> list[ToRank]:
        replies: list[ToRank] = []
        for rank, withdrawal in self._withdrawn.items():
            if call <= withdrawal.call:
                replies += self._abort(call, False, now)
                if inquest := self._inquests.get(call):
                    failure = withdrawal.failure
                    inquest.statuses.setdefault(
                        rank, Status(call=call, step=failure.step, failure=failure, worker=None)
                    )
        return replies

    def _offer(self, rank: int, offer: Offer, now: float) -> list[ToRank]:
        key = (offer.call, offer.round)
        if key <= self._closed:
            return []
        offers = self._rounds.setdefault(key, {})
        first_rank, first = next(iter(offers.items()), (rank, offer))
        if first.topic != offer.topic:
            replies = self._abort(offer.call, False, now)
            cause = f"ranks made different calls: it is in {offer.topic}, but rank {first_rank} in {first.topic}"
            self._inquests[offer.call].failures.append(Failure(rank, "rank", "disagreement", "begin", cause))
            return replies
        offers[rank] = offer
        if len(offers) < self._world_size and not offer.decisive:
            return []
        self._close(key)
        bodies = [offers[rank].body if rank in offers else None for rank in range(self._world_size)]
        return [Result(call=offer.call, round=offer.round, bodies=bodies)]

    def _close(self, key: tuple[int, int]) -> None:
        self._closed = key
        self._rounds = {other: offers for other, offers in self._rounds.items() if other > key}

    def _abort(self, call: int, stalled: bool, now: float) -> list[ToRank]:
        if (call, _FOREVER) <= self._closed:
            return []
        self._close((call, _FOREVER))
        self._inquests[call] = _FailedCall(now)
        return [Abort(call=call, stalled=stalled)]

    def rule(self, now: float) -> list[ToRank]:
        verdicts: list[ToRank] = []
        for call, inquest in list(self._inquests.items()):
            silent = set(range(self._world_size)) - set(inquest.statuses) - set(self._gone)
            if not silent or now - inquest.opened_at >= (_INQUEST_AFTER_DEATH_S if self._death(inquest) else VERDICT_S):
                verdicts.append(self._verdict(call, self._inquests.pop(call), silent))
        return verdicts

    def _death(self, inquest: _FailedCall) -> bool:
        failures = [status.failure for status in inquest.statuses.values()]
        return bool(self._gone) or any(failure and failure.kind == "died" for failure in failures)

    def _verdict(self, call: int, inquest: _FailedCall, silent: set[int]) -> Verdict:
        statuses = inquest.statuses
        failures = inquest.failures + [status.failure for status in statuses.values() if status.failure]
        causes = [failure for failure in failures if failure.kind not in ("network", "stalled")]
        if not causes and not self._gone and any(failure.kind == "stalled" for failure in failures):
            self._gone.update(dict.fromkeys(silent, ("timeout", SILENT)))
        step = next((status.step for status in statuses.values()), "begin")
        for rank, (kind, cause) in self._gone.items():
            if rank not in statuses or not causes:  # One that gave its reason and then exited is explained.
                causes.append(Failure(rank, "rank", kind, step, cause))
        return Verdict(
            call=call,
            failures=tuple(sorted(causes or failures, key=lambda f: get_args(FailureKind).index(f.kind))),
            workers={rank: status.worker for rank, status in statuses.items() if status.worker},
            fatal=bool(self._gone),
        )
