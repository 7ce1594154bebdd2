"""The engines of one update, as all ranks know them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import Delivered, deliver
from checkpoint_engine.engines.locating import Whereabouts, locate
from checkpoint_engine.errors import Failure, PeerTimeoutError, RemoteError, UsageError, require_same_terms
from checkpoint_engine.fleet.controls import Action, Speakers, Troubles, wait
from checkpoint_engine.fleet.engine import REMOTE, Engine, Status
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.pairing import pair
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.req_func import Callers, Paths

logger = logging.getLogger(__name__)

_RETRY_S = 0.25
_REMIND_S = 10.0
_BUSY_S = 2.0  # However short `skip_after` is, an engine that is up has so long to answer.


class _Given(wire.Message):
    engines: list[tuple[str, bool]]
    terms: dict[str, str]


class Fleet:
    """Engines go by labels, which include the host if the URL is local. Methods with a `call` are collective.

    An engine none of whose workers is served by a rank can be lost without harm to the others, which then go on.
    """

    def __init__(self, call: Call, engines: Sequence[Engine], candidates: Sequence[int], options: FleetOptions) -> None:
        """Engines that are given only by ranks outside `candidates` are left alone."""
        self.statuses: dict[str, Status] = {}  # Before the update.
        self.ranks: dict[str, list[int]] = {}  # Those that serve its workers. Its other workers are remote.
        self.whereabouts: dict[str, Whereabouts] = {}
        self.lost: dict[str, Failure] = {}
        self.skipped: Troubles = {}
        self.options = options
        self._rank = call.rank
        self._devices = {rank: call.members[rank].device_id for rank in candidates}
        self._on_cpu = call.members[0].device_id.startswith("CPU-")
        self._speakers = Speakers()
        self._local: set[str] = set()
        self._given_by: dict[str, list[int]] = {}
        options.require_valid()
        given = call.exchange(_Given(engines=[(repr(e), e.is_local) for e in engines], terms=options.terms()))
        require_same_terms([reply.terms for reply in given])
        hosts = [member.host for member in call.members]
        for rank in candidates:
            for position, (label, is_local) in enumerate(given[rank].engines):
                if is_local and hosts[rank] != hosts[0]:
                    label += f" on the host of rank {hosts.index(hosts[rank])}"
                self._given_by.setdefault(label, []).append(rank)
                if is_local:
                    self._local.add(label)
                if rank == call.rank:
                    self._speakers.own[label] = engines[position]
        if not self._given_by:
            raise UsageError("none of the ranks to update was given an engine")
        self._speakers.rank_of = {label: ranks[0] for label, ranks in self._given_by.items()}

    def meet(self, call: Call) -> None:
        """Wait until the engines are up, or have been skipped."""
        self._wait_until_up(call, self._given_by)

    def pair(self, call: Call, resources: Resources, known: Mapping[str, Whereabouts], all_remote: bool) -> None:
        """Decide which workers are served by ranks. `known` has what earlier updates found out."""
        if all_remote:  # SGLang finds its tickets under the ranks' device ids, so it still needs those ranks.
            self.whereabouts = {label: known[label] for label in self.statuses if label in known}
            bound = {label: status for label, status in self.statuses.items() if not status.can_be_remote}
            pair(bound, self._given_by, self._devices)
            self.ranks = {label: [] for label in self.statuses}
            return
        self._locate(call, resources, known)
        located = {k: self.statuses[k].model_copy(update=dict(found)) for k, found in self.whereabouts.items()}
        self.ranks = pair(self.statuses | located, self._given_by, self._devices)
        # Only a rank with a worker runs a `req_func`, so one of those takes over, and gets to know the engine.
        speakers = {label: min(set(ranks) & set(self._given_by[label])) for label, ranks in self.ranks.items() if ranks}
        changed = [label for label in speakers if speakers[label] != self._speakers.rank_of[label]]
        self._speakers.rank_of |= speakers
        self._wait_until_up(call, changed)
        self.ranks = {label: self.ranks[label] for label in self.statuses}

    def _locate(self, call: Call, resources: Resources, known: Mapping[str, Whereabouts]) -> None:
        in_doubt = {
            label: status
            for label, status in self.statuses.items()
            if status.can_be_remote
            and len(status.device_ids) < status.workers
            and (status.device_ids or not self._on_cpu or label not in self._local)
        }
        found = dict(known)
        if unknown := [label for label in in_doubt if label not in known]:
            callers = [
                Callers(label, in_doubt[label].workers, partial(self._request, [label], True, label), expendable=True)
                for label in self._spoken_for(unknown)
            ]
            found |= locate(call, resources, callers)
        self.whereabouts = {k: found.get(k, Whereabouts(device_ids=s.device_ids)) for k, s in in_doubt.items()}

    def _wait_until_up(self, call: Call, labels: Iterable[str]) -> None:
        patience_s = self.options.skip_after_s
        deadline = Deadline(call.timeout_s if patience_s is None else patience_s)
        reminder, waiting = Deadline(0), [*labels]
        least_s = _RETRY_S if patience_s is None else _BUSY_S
        while waiting:
            answers = self._speakers.ask(call, waiting, lambda _, e: e.status(max(deadline.left_s, least_s)), deadline)
            self.statuses.update(answers.statuses)
            require_none({label: text for label, text in answers.troubles.items() if label not in answers.absent})
            waiting = answers.absent
            if waiting and answers.overdue:
                self._give_up({label: answers.troubles[label] for label in waiting}, deadline.seconds)
                break
            if reminder.expired:
                reminder = Deadline(_REMIND_S)
                for label in waiting:
                    if self._speakers.rank_of[label] == self._rank:
                        logger.warning(
                            "waiting up to %.0f s more for %s: %s", deadline.left_s, label, answers.troubles[label]
                        )
            if waiting:
                wait(call, lambda: False, _RETRY_S)
        self.statuses = {label: self.statuses[label] for label in self._given_by if label not in self.skipped}

    def _give_up(self, down: Troubles, waited_s: float) -> None:
        self.skipped |= down
        label, trouble = next(iter(down.items()))
        if self.options.skip_after is None:
            raise PeerTimeoutError(timed_out(f"{label} was not up", waited_s) + f": {trouble}")
        if len(self.skipped) == len(self._given_by):
            raise PeerTimeoutError(f"no engine was up within skip_after={waited_s:g} s; {label}: {trouble}")
        for label, trouble in down.items():
            if self._speakers.rank_of[label] == self._rank:
                logger.warning("leaving out %s, which was not up within %g s: %s", label, waited_s, trouble)

    def waves(self) -> "list[Fleet]":
        """The engines that are updated together, in order. Those that do not serve anyway go first."""
        labels = self.living
        if (count := self.options.rolling or len(labels)) < len(labels):
            labels.sort(key=lambda label: self.statuses[label].serving)
        waves = []
        for first in range(0, len(labels), count):
            waves.append(wave := copy(self))
            wave.ranks = {label: self.ranks[label] for label in labels[first : first + count]}
            wave.statuses = {label: self.statuses[label] for label in wave.ranks}
        return waves

    @property
    def living(self) -> list[str]:
        return [label for label in self.ranks if label not in self.lost]

    def remote_workers(self, label: str) -> int:
        return self.statuses[label].workers - len(self.ranks.get(label, ()))

    def _spoken_for(self, labels: Iterable[str]) -> list[str]:
        return [label for label in labels if self._speakers.rank_of[label] == self._rank]

    def tell(self, call: Call, labels: Iterable[str], action: Action) -> Troubles:
        """Act on these engines, all at once. Those that are lost are not asked, and are among the troubles."""
        earlier = {label: self.lost[label].cause.removeprefix(f"{label}: ") for label in labels if label in self.lost}
        answers = self._speakers.ask(call, [label for label in labels if label not in earlier], action)
        gone = [label for label in answers.absent if not self.ranks[label]]
        if len(gone) < len(self.living):
            causes = {label: f"{label}: {answers.troubles[label]}" for label in gone}
            rank_of = self._speakers.rank_of
            self._lose({label: Failure(rank_of[label], "worker", "died", call.step, causes[label]) for label in gone})
        return earlier | answers.troubles

    def require(self, troubles: Troubles) -> None:
        """Raises for any but those of engines that are lost."""
        require_none({label: trouble for label, trouble in troubles.items() if label not in self.lost})

    def _lose(self, failures: Mapping[str, Failure]) -> None:
        self.lost |= failures
        for label in self._spoken_for(failures):
            logger.warning("going on without %s", failures[label].cause)

    def deliver(self, resources: Resources, labels: list[str], gathered: Gathered, options: UpdateOptions) -> Delivered:
        """Collective, as a call of its own. At least one of these engines must be living."""
        labels = [label for label in labels if label not in self.lost]
        own, targets = self._spoken_for(labels), self._targets(labels)
        request = partial(self._request, labels, options.dry_run)
        callers = tuple(
            Callers(label, count, partial(request, label), expendable=not self.ranks[label] and len(self.living) > 1)
            for label in own
            if (count := self.remote_workers(label))
        )
        # A rank's worker belongs to one engine, so it has at most one such.
        colocated = next((label for label in own if not self.remote_workers(label)), None)
        options = replace(
            options,
            ranks=targets,
            all_remote=not targets,
            engine=colocated,
            callers=callers,
            has_others=len(labels) < len(self.living),
        )
        req_func = (lambda paths: colocated and request(colocated, paths, "")) if targets else None
        delivered = deliver(resources, lambda: gathered, req_func, options)
        self._lose(delivered.remote.lost)
        return delivered

    def _targets(self, labels: Iterable[str]) -> list[int]:
        return sorted(rank for label in labels for rank in self.ranks[label])

    def _request(self, labels: list[str], dry_run: bool, label: str, paths: Paths, ticket: str) -> None:
        """Have one of these engines' workers call."""
        ranks, engine = self.ranks.get(label, []), self._speakers.own[label]
        if not ticket:
            # Workers on GPUs choose by device id, so there it is enough to know the targets as a whole.
            handles = dict(paths[rank] for rank in (ranks if self._on_cpu else [*self._targets(labels), *ranks]))
        elif self.statuses[label].can_be_remote:
            handles = dict(paths[rank] for rank in ranks)
            handles |= {f"{REMOTE}{number}": ticket for number in range(self.remote_workers(label))}
        else:
            handles = dict.fromkeys(self._devices.values(), ticket)
        self._speakers.start(label, partial(engine.dry_run if dry_run else engine.load, handles)).result()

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


def require_none(troubles: Troubles) -> None:
    if troubles:
        raise RemoteError("; ".join(f"{label}: {trouble}" for label, trouble in troubles.items()))
