"""The engines of one update, as all ranks know them, and the requests that their speakers send."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.engines.contract import REMOTE
from checkpoint_engine.errors import Failure, Fault, NoAnswerError, RemoteError, UsageError, require_same_terms
from checkpoint_engine.fleet import groups
from checkpoint_engine.fleet.controls import Controls
from checkpoint_engine.fleet.engine import Engine, Handles, Status
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.transports.base import Placement, replies
from checkpoint_engine.update.address import Address, Operation
from checkpoint_engine.update.messages import Ack, Close, Commit, Confirm, ResumePlan
from checkpoint_engine.update.rank.coordinator import Workers
from checkpoint_engine.update.rank.session import Session
from checkpoint_engine.update.rank.sessions import Sessions
from checkpoint_engine.update.record import Holding

logger = logging.getLogger(__name__)

Action = Callable[[Engine, Status], object]


class _Given(wire.Message):
    engines: list[tuple[str, bool]]  # The `repr` of each, and whether it is local.
    terms: dict[str, str]


class Fleet:
    """The engines of one update, by label. `Opener` fills in most of the attributes.

    A label is the engine's `repr`, with its host added if the URL is local to a host other than rank 0's.

    Attributes:
        given_by: The ranks that passed each engine.
        statuses: Of the engines that are up, as they were before the update.
        ranks: The ranks that are paired with each engine's workers. Its other workers are remote.
        addresses: Each rank's address for a paired worker.
        holdings: The records of each engine's workers, as they were before the update.
        fitting: The keys of the layouts that all of an engine's workers are known to take.
        reaches: For each engine whose remote workers were probed, the distinct values of their `Placement.reaches`.
        skipped: Why each engine that was not up has been left out.
        resume_to: For each engine that may be paused: the version that its worker sets if the speaker goes, and
            whether the worker then resumes it.
    """

    def __init__(self, sessions: Sessions, engines: Sequence[Engine], options: FleetOptions) -> None:
        if strays := [engine for engine in engines if not isinstance(engine, Engine)]:
            raise UsageError(f"expected engines, such as VllmEngine(url), but got a {type(strays[0]).__name__}")
        options.require_valid()
        self.sessions, self.options, self.controls = sessions, options, Controls()
        self.given_by: dict[str, list[int]] = {}
        self.local: set[str] = set()
        self.devices: dict[int, str] = {}  # Of the ranks that may serve a worker.
        self.statuses: dict[str, Status] = {}
        self.ranks: dict[str, list[int]] = {}
        self.addresses: dict[int, Address] = {}
        self.holdings: dict[str, list[Holding]] = {}
        self.fitting: dict[str, set[str]] = {}
        self.reaches: dict[str, set[tuple[str, ...]]] = {}
        self.skipped: dict[str, str] = {}
        self.resume_to: dict[str, tuple[str, bool]] = {}
        self._draining: set[str] = set()  # The engines whose pause may still be waiting for requests in flight.
        self._engines = list(engines)
        self._given = self.call.share(_Given(engines=[(repr(e), e.is_local) for e in engines], terms=options.terms()))
        self._warned_of: set[str] = set()
        sessions.span_calls = True

    @property
    def call(self) -> Call:
        return self.sessions.call

    def meet(self, candidates: Sequence[int]) -> None:
        """Learn which ranks passed which engines.

        Collective. Engines passed only by ranks outside `candidates` are not updated.
        """
        call, given = self.call, self._given.replies
        require_same_terms([reply.terms for reply in given])
        hosts = [member.host for member in call.members]
        for rank in candidates:
            self.devices[rank] = call.members[rank].device_id
            for position, (label, is_local) in enumerate(given[rank].engines):
                if is_local and hosts[rank] != hosts[0]:
                    label += f" on the host of rank {hosts.index(hosts[rank])}"
                self.given_by.setdefault(label, []).append(rank)
                if is_local:
                    self.local.add(label)
                if rank == call.rank:
                    self.controls.clients[label] = self._engines[position]
        if not self.given_by and any(reply.engines for reply in given):
            raise UsageError("none of the ranks to update was given an engine")
        self.controls.speakers = {label: ranks[0] for label, ranks in self.given_by.items()}

    @property
    def on_cpu(self) -> bool:
        return self.call.members[0].device_id.startswith("CPU-")

    @property
    def living(self) -> list[str]:
        """The labels of the engines that are up and not lost. The list is the same on all ranks."""
        return [label for label in self.statuses if label not in self.sessions.lost_by_all]

    def spoken_for(self, labels: Iterable[str]) -> list[str]:
        """Those of these engines that are not lost, and of which this rank is the speaker."""
        speakers, lost = self.controls.speakers, self.sessions.lost
        return [label for label in labels if speakers[label] == self.call.rank and label not in lost]

    def remote_workers(self, label: str) -> int:
        return self.statuses[label].workers - len(self.ranks[label])

    def workers(self, labels: Collection[str]) -> Workers:
        paired = [Placement(rank, True) for label in labels for rank in self.ranks[label]]
        remote = [
            Placement(self.controls.speakers[label], False, reaches)
            for label in labels
            if self.remote_workers(label)
            for reaches in self.reaches.get(label, [()])
        ]
        return Workers(sorted({*paired, *remote}), self.sessions.tickets_of(labels))

    def waves(self) -> list[list[str]]:
        """The engines that are updated together, in order. Raises if `rolling=` would split an inseparable group."""
        return groups.waves({label: self.statuses[label] for label in self.living}, self.options.rolling)

    def with_peers(self, labels: Collection[str]) -> list[str]:
        return groups.with_lockstep_peers(self.statuses, labels)

    def spare_remote_engines(self) -> None:
        """Mark the engines that have only remote workers as expendable: if one is lost, the others go on."""
        needed = self.with_peers([label for label in self.statuses if self.ranks[label]])
        self.sessions.expendable = set(self.statuses).difference(needed) if len(self.statuses) > 1 else set()

    def _lose_lockstep_peers(self) -> None:
        """Engines that step in lockstep with a lost one can neither pause nor resume."""
        for label, failure in list(self.sessions.lost_by_all.items()):
            for peer in set(self.with_peers([label])).intersection(self.living):
                cause = f"{peer}: it steps in lockstep with {failure.cause}"
                self.sessions.learn_lost({peer: replace(failure, cause=cause)})

    def require_any(self) -> None:
        """After a round: raise if every engine is lost, and otherwise log the new losses."""
        self._lose_lockstep_peers()
        lost = self.sessions.lost_by_all
        if not self.living:
            raise Fault(next(iter(lost.values())))
        for label in lost.keys() - self._warned_of:
            self._warned_of.add(label)
            if self.controls.speakers[label] == self.call.rank:
                logger.warning("going on without %s", lost[label].cause)

    def handles(self, label: str, operation: Operation, also: Sequence[int] = ()) -> Handles:
        """What the speaker sends an engine to make its workers call. `also` adds these ranks' addresses."""
        contact = self.controls.clients[label].contact if operation == "open" else None
        number = list(self.given_by).index(label)

        def text(address: Address) -> str:
            return replace(address, operation=operation, engine=number, contact=contact).reveal()

        handles = {self.devices[rank]: text(self.addresses[rank]) for rank in (*also, *self.ranks[label])}
        for ticket in self.sessions.tickets_of([label]):
            if not ticket.address.paired:
                handles |= dict.fromkeys((f"{REMOTE}{n}" for n in range(ticket.workers)), text(ticket.address))
        return handles

    def call_workers(
        self, labels: Iterable[str], operation: Operation, request: Callable[[Engine, Status, Handles], object]
    ) -> None:
        """Start the requests that make these engines call their workers. The sessions watch them from then on."""
        own = self.spoken_for(labels)
        for label, handles in [(label, self.handles(label, operation)) for label in own]:
            status = self.statuses[label]
            work = lambda engine, status=status, handles=handles: request(engine, status, handles)  # noqa: E731
            self.sessions.track(label, self.controls.start(label, work, may_be_overtaken=True))

    def plan_resuming(self, labels: Iterable[str]) -> None:
        """Record these engines' versions and whether they serve, to be restored if the update is abandoned."""
        self.resume_to |= {k: (self.statuses[k].version, self.statuses[k].serving) for k in self.spoken_for(labels)}

    def pause(self, labels: Iterable[str]) -> None:
        """Pause these engines. A pause may wait for long generations, so a later resume may overtake it."""
        own = self.spoken_for(labels)
        self._draining.update(own)
        self.step(own, lambda engine, status: engine.pause(status, self.call.timeout_s), may_be_overtaken=True)
        # Engines in lockstep must all get the same requests, so none may go by its own pause alone.
        self._draining.difference_update(label for label in own if not self.statuses[label].lockstep)

    def stop_draining(self, labels: Iterable[str]) -> None:
        """End the pauses that may still be waiting. Until then vLLM refuses to resume a mixture of experts."""
        draining = [label for label in labels if label in self._draining or self.statuses[label].lockstep]

        def stop(engine: Engine, status: Status) -> None:
            try:
                engine.stop_draining(self.call.timeout_s)
            except NoAnswerError:
                raise
            except Exception as error:  # The resume may work all the same.
                logger.warning("%s did not stop waiting for its requests: %s", engine, error)

        self.step(draining, stop, lose_on_any_trouble=True)
        self._draining.difference_update(draining)

    def step(
        self, labels: Iterable[str], action: Action, lose_on_any_trouble: bool = False, may_be_overtaken: bool = False
    ) -> None:
        """Act on those of these engines that this rank speaks for, and wait. It takes no round.

        An engine accepts requests from anyone, so its workers first confirm that no other trainer has taken over.
        """
        self._step(labels, lambda k, engine: action(engine, self.statuses[k]), lose_on_any_trouble, may_be_overtaken)

    def _step(
        self,
        labels: Iterable[str],
        action: Callable[[str, Engine], object],
        lose_on_any_trouble: bool,
        may_be_overtaken: bool = False,
    ) -> None:
        self._lose_lockstep_peers()
        self._confirm(self.spoken_for(labels))
        call, sessions = self.call, self.sessions
        _, troubles = self.controls.run(call, self.spoken_for(labels), action, may_be_overtaken)
        for label, trouble in troubles.items():
            if not (label in sessions.expendable and (trouble.is_absence or lose_on_any_trouble)):
                raise RemoteError(f"{label}: {trouble.text}")
            sessions.lose(label, Failure(call.rank, "worker", "died", call.step, f"{label}: {trouble.text}"))

    def _confirm(self, labels: list[str]) -> None:
        asked = [session for label in labels for session in self._send(label, Confirm(), self.resume_to.get(label))]
        list(replies(asked, Ack, "it did not confirm that the update may go on"))

    def commit(self, labels: Collection[str], commit: Commit) -> None:
        """Tell this rank's workers of these engines what they now hold."""
        self._lose_lockstep_peers()
        self._draining.difference_update(labels)
        own = self.spoken_for(labels)
        for label in labels:
            self._send(label, commit, (commit.label or "", True) if label in own else None)

    def _send(self, label: str, message: Confirm | Commit, resume_to: tuple[str, bool] | None) -> list[Session]:
        """Send a message to this rank's workers of an engine. The first also learns how to resume the engine."""
        sessions, resume_plan = self.sessions.of_engines([label]), resume_to and self._resume_plan(label, *resume_to)
        for number, session in enumerate(sessions):
            session.send(message if number else message.model_copy(update={"resume_plan": resume_plan}))
        return sessions

    def _resume_plan(self, label: str, version: str, resume: bool) -> ResumePlan | None:
        engine = self.controls.clients[label]
        plan = engine.resume_plan(self.statuses[label], version, resume)
        if plan and engine.stop_draining_step and label in self._draining:
            return plan.model_copy(update={"steps": [engine.stop_draining_step, *plan.steps]})
        return plan

    def close(self, labels: Collection[str]) -> None:
        for session in self.sessions.of_engines(labels):
            self.sessions.end(session, Close())

    def release(self, labels: Collection[str], version: str, resume: bool) -> None:
        """Set these engines' version, perhaps resume them, and end this rank's sessions with their workers."""
        self.release_each(dict.fromkeys(labels, (version, resume)), lose_on_any_trouble=False)

    def release_each(self, resume_to: Mapping[str, tuple[str, bool]], lose_on_any_trouble: bool) -> None:
        """Like `release`. The requests go to all engines at once, since those in lockstep wait for each other."""
        call, statuses = self.call, self.statuses
        call.step = "resume"
        self.resume_to |= resume_to
        self._step(
            resume_to, lambda k, e: e.set_version(statuses[k], resume_to[k][0], call.timeout_s), lose_on_any_trouble
        )
        resumed = [label for label, (_, resume) in resume_to.items() if resume]
        self.step(resumed, lambda engine, status: engine.resume(status, call.timeout_s), lose_on_any_trouble)
        for label in resume_to:
            if label not in self.sessions.lost:
                del self.resume_to[label]
        self.close(resume_to)
