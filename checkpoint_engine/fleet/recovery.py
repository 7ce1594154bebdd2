"""After a failed update: bring back the engines that can be, and say where each stands.

The failed update's sessions are still open, so no other trainer comes in between, and an engine that has restarted
since is simply lost. What to do with an engine follows from what its own workers say.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.engines.contract import INCOMPLETE
from checkpoint_engine.errors import CheckpointEngineError, UsageError
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.history import History, Served
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.transports.base import Holders, Payload
from checkpoint_engine.update.messages import Commit
from checkpoint_engine.update.rank.coordinator import Coordinator, Offer
from checkpoint_engine.update.rank.session import Ticket


@dataclass
class Attempt:
    """How far an update has come on one rank."""

    name: str = ""
    adapter: str | None = None
    verify: bool = False
    commit: Commit = Commit(change=None, label=None)  # noqa: RUF009
    wave: list[str] = field(default_factory=list)  # The engines that may be paused.
    loaded: list[str] = field(default_factory=list)  # Those whose workers have all loaded everything.


class _Progress(wire.Message):
    paused: list[str]  # The engines that the sender has asked to pause, and has not resumed.
    loaded: list[str]


class _Stopped(wire.Message):
    written: list[str]  # The engines of which a worker of the sender's has changed a weight.


class Recovery:
    """Resumes or rolls back the engines of a failed update. Every rank runs it, even one that was interrupted."""

    def __init__(
        self, coordinator: Coordinator, registry: Registry, history: History, fleet: Fleet, attempt: Attempt
    ) -> None:
        self._coordinator, self._registry, self._history = coordinator, registry, history
        self._fleet, self._sessions, self._attempt = fleet, fleet.sessions, attempt
        self._timeout_s = fleet.call.timeout_s
        self._lost_before = set(self._sessions.lost)
        self._paused = list(attempt.wave)
        self._outcomes: dict[str, str] = {}

    def run(self, error: BaseException) -> list[str]:
        """Recover the engines, and return a line for each that says what state it is in."""
        fleet = self._fleet
        try:
            torn = self._resume_whole()
        except CheckpointEngineError as trouble:
            untouched = all(state == "untouched" for state in getattr(error, "workers", {}).values())
            for label in self._paused:
                self._outcomes[label] = _stays_paused(_first_line(trouble))
                if untouched and fleet.statuses[label].serving:
                    self._outcomes[label] = "is unchanged. If it is a server, its worker resumes it"
        else:
            self._roll_back(torn)
        return [f"{label} {self._outcome(label)}." for label in fleet.statuses]

    def _goes_on(self, label: str) -> str:
        return "stays paused, as its user left it" if self._fleet.statuses[label].stays_paused else "serves"

    def _outcome(self, label: str) -> str:
        if label in self._outcomes:
            return self._outcomes[label]
        if failure := self._sessions.lost.get(label):
            cause = "" if label in self._lost_before else f" ({failure.cause.removeprefix(f'{label}: ')})"
            return f"was lost{cause}: if alive, it has intact weights, or stays paused until an update succeeds"
        if label in self._attempt.loaded:
            return f"holds {self._attempt.name!r}, and {self._goes_on(label)}"
        return "is unchanged, and serves" if self._fleet.statuses[label].serving else "stays paused, as it was before"

    @contextmanager
    def _call(self) -> Iterator[Call]:
        with self._coordinator.cluster.call("restore", self._timeout_s) as call:
            self._coordinator.join(call)
            self._sessions.expendable = set(self._fleet.given_by)
            yield call

    def _await_stop(self, labels: list[str]) -> list[Ticket]:
        """Wait until this rank's workers of these engines have given up the failed operation."""

        def stopped(ticket: Ticket) -> bool:
            return not any(session.unanswered_aborts for session in ticket.sessions if session.is_open)

        self._sessions.wait_for_each(self._sessions.tickets_of(labels), stopped, "it did not stop")
        return self._sessions.tickets_of(labels)

    def _resume_whole(self) -> list[str]:
        """Resume the paused engines that hold their old weights, or all of the new. Returns the others."""
        fleet, sessions, attempt = self._fleet, self._sessions, self._attempt
        with self._call() as call:
            progress = call.share(_Progress(paused=fleet.spoken_for(fleet.resume_to), loaded=attempt.loaded))
            sessions.agree()
            self._lost_before |= sessions.lost.keys()
            self._paused = fleet.with_peers([label for rank in progress.replies for label in rank.paused])
            attempt.loaded = max((rank.loaded for rank in progress.replies), key=len)
            fleet.commit(attempt.loaded, attempt.commit)  # A rank may have failed just before it told its workers.
            if not self._paused:
                return []
            own = [t.engine or "" for t in self._await_stop(self._paused) if any(s.has_written for s in t.sessions)]
            stopped = call.share(_Stopped(written=own))
            sessions.agree()
            paused = [label for label in self._paused if label in fleet.living]
            written = {label for rank in stopped.replies for label in rank.written}.difference(attempt.loaded)
            torn = [label for label in fleet.with_peers(written) if label in paused]
            untouched = [label for label in paused if label not in (*torn, *attempt.loaded)]
            fleet.stop_draining(untouched)
            if (adapter := attempt.adapter) is not None:  # Workers keep an adapter's previous tensors themselves.
                fleet.step(torn, lambda e, status: e.undo_adapter(status, adapter, call.timeout_s), True)
                self._outcomes |= {
                    k: f"was restored to what it had as {adapter!r}, and {self._goes_on(k)}" for k in torn
                }
                torn = []
            resume_to = {k: (fleet.statuses[k].version, fleet.statuses[k].serving) for k in paused if k not in torn}
            resume_to |= {label: (attempt.commit.label or "", True) for label in paused if label in attempt.loaded}
            fleet.release_each(resume_to, lose_on_any_trouble=True)
            sessions.agree()
        for label in sessions.lost:
            self._outcomes.pop(label, None)
        return [label for label in torn if label in fleet.living]

    def _roll_back(self, labels: list[str]) -> None:
        """Give each engine the checkpoint that it held before."""
        groups: dict[tuple[bytes, str], list[str]] = {}
        for label in labels:
            version = self._fleet.statuses[label].version
            if version == INCOMPLETE:  # An earlier update had left it torn.
                version = self._fleet.holdings[label][0].label or version
            if served := self._history[label].served:
                groups.setdefault((served.encode(), version), []).append(label)
            else:
                self._outcomes[label] = _stays_paused("it held no earlier version from this server to restore")
        for (encoded, version), group in groups.items():
            # Engines in lockstep serve as one model, so they are restored together or not at all.
            parted = [k for k in self._fleet.with_peers(set(labels).difference(group)) if k in group]
            self._outcomes |= dict.fromkeys(parted, _stays_paused("a replica in lockstep with it held another version"))
            self._restore_group([k for k in group if k not in parted], wire.decode(Served, encoded), version)

    def _restore_group(self, labels: list[str], served: Served, version: str) -> None:
        """Restore engines that held the same checkpoint. If some of them fail, the others try again without them."""
        shown = self._shown(served)
        while labels:
            try:
                self._restore(labels, served, version)
            except CheckpointEngineError as error:
                causes = [failure.cause for failure in error.failures]
                failed = [label for label in labels if any(f"{label}: " in cause for cause in causes)] or labels
                failed = self._fleet.with_peers(failed)
                why = f"restoring {shown} failed: {error.failures[0]}" if causes else _first_line(error)
                self._outcomes |= dict.fromkeys(failed, _stays_paused(why))
                labels = [label for label in labels if label not in failed]
            else:
                restored = [label for label in labels if label in self._fleet.living]
                self._outcomes |= {k: f"was restored to {shown}, and {self._goes_on(k)}" for k in restored}
                return

    def _shown(self, served: Served) -> str:
        commit = self._attempt.commit
        is_older = served.name == self._attempt.name and commit.change and commit.change.version != served.version
        return f"the previous {served.name!r}" if is_older else repr(served.name)

    def _restore(self, labels: list[str], served: Served, version: str) -> None:
        fleet, sessions = self._fleet, self._sessions
        with self._call():
            if (name := self._registry.name_of(served.name, served.version)) is None:
                raise UsageError(
                    f"{self._shown(served)}, which it held before, is no longer registered "
                    "(a publish can be undone only if it and the one before kept their snapshots: pass keep=2)"
                )
            gathered = self._registry.find(name)
            self._await_stop(labels)
            sessions.agree()
            if not (labels := [label for label in labels if label in fleet.living]):
                return
            sessions.expendable = {label for label in fleet.given_by if label not in labels or not fleet.ranks[label]}
            only = None if served.only is None else np.sort(gathered.manifest.layout.catalogue.find(served.only))
            payload = Payload(gathered, only, self._attempt.verify)
            offer = Offer(payload, Holders(gathered.manifest.holders, borrowed=False), version, strict=False)
            fleet.call_workers(labels, "restore", lambda engine, status, handles: engine.load(status, handles))
            self._coordinator.load(fleet.workers(labels), offer, "restore", lambda sessions: None)
            fleet.commit(labels, Commit(change=None, label=version))
            fleet.release(labels, version, resume=True)
            sessions.agree()


def _stays_paused(reason: str) -> str:
    return f"stays paused until an update succeeds: {reason}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
