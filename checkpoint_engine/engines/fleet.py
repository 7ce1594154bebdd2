"""The engines of one update, as all ranks know them. One rank speaks to each, and tells the others the outcome."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from checkpoint_engine.api import HttpError
from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.req_func import Paths, ReqFunc
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver, survey
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import Engine, Status
from checkpoint_engine.engines.options import FleetOptions
from checkpoint_engine.engines.pairing import pair
from checkpoint_engine.errors import PeerTimeoutError, RemoteError, UsageError, require_same_terms
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.registry.manifest import Gathered

logger = logging.getLogger(__name__)

_RETRY_S = 0.25
_REMIND_S = 10.0
_BUSY_S = 2.0  # However short `skip_after` is, an engine that is up has so long to answer.

Action = Callable[[str, Engine], Status | None]
Troubles = dict[str, str]
"""By engine, what went wrong."""


class _Given(wire.Message):
    engines: list[tuple[str, bool]]
    terms: dict[str, str]


class _Answers(wire.Message):
    statuses: dict[str, Status]
    troubles: Troubles
    absent: list[str]  # Those troubles that may only mean "not up yet".
    overdue: bool = False  # Whether the time to wait for those is over, by any rank's clock.


class Fleet:
    """Engines go by labels, which include the host if the URL is local. Methods with a `call` are collective."""

    def __init__(self, call: Call, engines: Sequence[Engine], candidates: Sequence[int], options: FleetOptions) -> None:
        """Engines that are given only by ranks outside `candidates` are left alone."""
        self.statuses: dict[str, Status] = {}  # Before the update.
        self.ranks: dict[str, list[int]] = {}
        self.skipped: Troubles = {}
        self.options = options
        self._rank = call.rank
        self._devices = {rank: call.members[rank].device_id for rank in candidates}
        self._own: dict[str, Engine] = {}
        self._given_by: dict[str, list[int]] = {}
        self._latest: dict[str, Future[Any]] = {}
        options.require_valid()
        given = call.exchange(_Given(engines=[(repr(e), e.is_local) for e in engines], terms=options.terms()))
        require_same_terms([reply.terms for reply in given])
        hosts = [member.host for member in call.members]
        for rank in candidates:
            for position, (label, is_local) in enumerate(given[rank].engines):
                if is_local and hosts[rank] != hosts[0]:
                    label += f" on the host of rank {hosts.index(hosts[rank])}"
                self._given_by.setdefault(label, []).append(rank)
                if rank == call.rank:
                    self._own[label] = engines[position]
        if not self._given_by:
            raise UsageError("none of the ranks to update was given an engine")
        self._speaker = {label: ranks[0] for label, ranks in self._given_by.items()}

    def meet(self, call: Call) -> None:
        """Wait until the engines are up, or have been skipped, and pair their workers with ranks."""
        self._wait_until_up(call, self._given_by)
        self.ranks = pair(self.statuses, self._given_by, self._devices)
        # Only a rank with a worker runs a `req_func`, so one of those takes over, and gets to know the engine.
        speakers = {label: min(set(ranks) & set(self._given_by[label])) for label, ranks in self.ranks.items()}
        changed = [label for label in speakers if speakers[label] != self._speaker[label]]
        self._speaker = speakers
        self._wait_until_up(call, changed)
        self.ranks = {label: self.ranks[label] for label in self.statuses}

    def _wait_until_up(self, call: Call, labels: Iterable[str]) -> None:
        patience_s = self.options.skip_after_s
        deadline, reminder, waiting = (
            Deadline(call.timeout_s if patience_s is None else patience_s),
            Deadline(0),
            [*labels],
        )
        least_s = _RETRY_S if patience_s is None else _BUSY_S
        while waiting:
            answers = self._ask(call, waiting, lambda _, e: e.status(max(deadline.left_s, least_s)), deadline)
            self.statuses.update(answers.statuses)
            require_none({label: text for label, text in answers.troubles.items() if label not in answers.absent})
            waiting = answers.absent
            if waiting and answers.overdue:
                self._give_up({label: answers.troubles[label] for label in waiting}, deadline.seconds)
                break
            if reminder.expired:
                reminder = Deadline(_REMIND_S)
                for label in waiting:
                    if self._speaker[label] == self._rank:
                        logger.warning(
                            "waiting up to %.0f s more for %s: %s", deadline.left_s, label, answers.troubles[label]
                        )
            if waiting:
                _wait(call, lambda: False, _RETRY_S)
        self.statuses = {label: self.statuses[label] for label in self._given_by if label not in self.skipped}

    def _give_up(self, down: Troubles, waited_s: float) -> None:
        self.skipped |= down
        label, trouble = next(iter(down.items()))
        if self.options.skip_after is None:
            raise PeerTimeoutError(timed_out(f"{label} was not up", waited_s) + f": {trouble}")
        if len(self.skipped) == len(self._given_by):
            raise PeerTimeoutError(f"no engine was up within skip_after={waited_s:g} s; {label}: {trouble}")
        for label, trouble in down.items():
            if self._speaker[label] == self._rank:
                logger.warning("leaving out %s, which was not up within %g s: %s", label, waited_s, trouble)

    def waves(self) -> "list[Fleet]":
        """The engines that are updated together, in order. Those that do not serve anyway go first."""
        labels = list(self.ranks)
        if (count := self.options.rolling) is None:
            return [self]
        labels.sort(key=lambda label: self.statuses[label].serving)
        waves = []
        for first in range(0, len(labels), count):
            waves.append(wave := copy(self))
            wave.ranks = {label: self.ranks[label] for label in labels[first : first + count]}
            wave.statuses = {label: self.statuses[label] for label in wave.ranks}
        return waves

    def tell(self, call: Call, labels: Iterable[str], action: Action) -> Troubles:
        """Act on these engines, all at once."""
        return self._ask(call, labels, action).troubles

    def _ask(self, call: Call, labels: Iterable[str], action: Action, patience: Deadline | None = None) -> _Answers:
        own = [label for label in labels if self._speaker[label] == self._rank]
        futures = {label: self._start(label, partial(action, label, self._own[label])) for label in own}
        for future in futures.values():
            future.add_done_callback(call.wake)
        _wait(call, lambda: all(future.done() for future in futures.values()), call.timeout_s)
        statuses, troubles, absent = {}, {}, []
        for label, future in futures.items():
            error = future.exception() if future.done() else HttpError(timed_out("no answer", call.timeout_s))
            if error is not None:
                troubles[label] = str(error) if isinstance(error, RemoteError | UsageError) else repr(error)
                if isinstance(error, HttpError) and (error.status or 500) >= 500:
                    absent.append(label)
            elif status := future.result():
                statuses[label] = status
        overdue = bool(patience and patience.expired)
        replies = call.exchange(_Answers(statuses=statuses, troubles=troubles, absent=absent, overdue=overdue))
        return _Answers(
            statuses={label: status for reply in replies for label, status in reply.statuses.items()},
            troubles={label: trouble for reply in replies for label, trouble in reply.troubles.items()},
            absent=[label for reply in replies for label in reply.absent],
            overdue=any(reply.overdue for reply in replies),
        )

    def _start(self, label: str, work: Callable[[], Any]) -> "Future[Any]":
        """After the last work on this engine, even if that was given up on, so that its steps stay in order."""
        earlier = self._latest.get(label)

        def run() -> Any:
            if earlier:
                earlier.exception()
            return work()

        self._latest[label] = Background("engine-request", run).future
        return self._latest[label]

    def deliver(self, resources: Resources, labels: list[str], gathered: Gathered, options: UpdateOptions) -> Report:
        """Collective, as a call of its own. So is the next."""
        return deliver(resources, lambda: gathered, *self._addressed(labels, options))

    def survey(
        self, resources: Resources, labels: list[str], gathered: Gathered, options: UpdateOptions
    ) -> list[Fp8Tensors]:
        return survey(resources, gathered, *self._addressed(labels, replace(options, dry_run=True, survey=True)))

    def _addressed(self, labels: list[str], options: UpdateOptions) -> tuple[ReqFunc, UpdateOptions]:
        options = replace(options, ranks=self.targets(labels), engine=self.spoken_for(labels))
        return partial(self.load, labels, options.dry_run), options

    def seal(self, call: Call, labels: list[str], version: str, flush: bool = True) -> Troubles:
        def seal(label: str, engine: Engine) -> None:
            if flush:
                engine.flush(call.timeout_s)
            engine.set_version(version, call.timeout_s)

        call.step = "flush"
        return self.tell(call, labels, seal)

    def resume(self, call: Call, labels: list[str]) -> Troubles:
        call.step = "resume"
        return self.tell(call, labels, lambda _, engine: engine.resume(call.timeout_s))

    def targets(self, labels: Iterable[str]) -> list[int]:
        return sorted(rank for label in labels for rank in self.ranks[label])

    def spoken_for(self, labels: Sequence[str]) -> str | None:
        """A rank speaks for at most one engine in an update: the one that its worker belongs to."""
        return next((label for label in labels if self._speaker[label] == self._rank), None)

    def load(self, labels: Sequence[str], dry_run: bool, paths: Paths) -> None:
        """The `req_func` of an update of these engines."""
        if (label := self.spoken_for(labels)) is not None:
            # Workers on GPUs choose by device id, so there it is enough to know the targets as a whole.
            by_position = self._devices[self._rank].startswith("CPU-")
            ranks = self.ranks[label] if by_position else [*self.targets(labels), *self.ranks[label]]
            request = self._own[label].dry_run if dry_run else self._own[label].load
            self._start(label, partial(request, dict(paths[rank] for rank in ranks))).result()


def require_none(troubles: Troubles) -> None:
    if troubles:
        raise RemoteError("; ".join(f"{label}: {trouble}" for label, trouble in troubles.items()))


def _wait(call: Call, ready: Callable[[], bool], seconds: float) -> None:
    """Until `ready` or for so long. The other ranks keep waiting too."""
    deadline = Deadline(seconds)

    def over() -> bool:
        call.progress()
        return ready() or deadline.expired

    call.wait(over)
