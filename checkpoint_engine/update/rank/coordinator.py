"""The operations of an update, as all ranks perform them together: survey, check, prefetch and load."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch.profiler import record_function

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.spans import Span
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.messages import Verdict
from checkpoint_engine.errors import Failure, WorkerState
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.transports.base import (
    EngineLost,
    Holders,
    Payload,
    Placement,
    Request,
    Sender,
    Transport,
    WorkerSession,
    replies,
)
from checkpoint_engine.update.address import Operation
from checkpoint_engine.update.messages import Abort, Contents, Finish, Finished, Prefetch, Wanted
from checkpoint_engine.update.rank.answers import Answers, all_needs
from checkpoint_engine.update.rank.outcome import Outcome, report_of
from checkpoint_engine.update.rank.resources import Resources
from checkpoint_engine.update.rank.session import Session, Ticket
from checkpoint_engine.update.rank.sessions import Sessions
from checkpoint_engine.update.rank.tied import Pair, require_equal
from checkpoint_engine.update.rank.values import ValueNeeds, require_fit_float16
from checkpoint_engine.update.report import Report, WorkerReport, common

HEADLINE = "Failed to update weights due to remote errors"

_STRAGGLERS_S = 5.0  # How long a further load waits for the workers that have not called again.

Choices = Mapping[Transport, list[Placement]]


class Workers(NamedTuple):
    """The workers that an operation is for."""

    placements: list[Placement]  # On all ranks.
    tickets: list[Ticket]  # On this rank.


class Offer(NamedTuple):
    """A checkpoint, and the terms on which workers get it."""

    payload: Payload
    holders: Holders
    label: str  # The version that workers and the report tell.
    strict: bool
    merged: str = ""  # For the workers' records: `Change.merged`.
    beyond_float16: tuple[str, ...] = ()  # Masks of the tensors that have a value too large for float16.


class _Present(wire.Message):
    placements: list[Placement]


class Coordinator:
    """Runs an update's collective operations. The caller makes engines call their workers, and this answers them.

    It is also the call's `WorkerSide`: after a failure it tells the workers, and says what state each is in.
    """

    def __init__(self, resources: Resources, sessions: Sessions) -> None:
        self.sessions, self.cluster, self.transports = sessions, resources.cluster, resources.transports
        self.has_begun_writing = False
        self.value_needs: dict[str, ValueNeeds] = {}  # Of each engine that has answered a check or a load.
        self._resources = resources
        self._found_equal: set[tuple[str, Pair]] = set()  # Tied tensors, each with their checkpoint's version.
        self._workers = Workers([], [])
        self._senders: list[Sender] = []
        self._presumed: Callable[[], WorkerState] = lambda: "untouched"  # Of the workers of ranks that cannot say.
        sessions.call.workers = self
        resources.transports.introduce(sessions.call)

    @property
    def _call(self) -> Call:
        return self.sessions.call

    def join(self, call: Call) -> None:
        """After a failure, go on in another call."""
        self.sessions.join(call)
        call.workers = self

    def answer_for(self, workers: Workers) -> None:
        """From now on, an error gives the states of these workers."""
        self._workers, self._presumed = workers, lambda: "untouched"
        self._call.headline = HEADLINE

    def survey(self, workers: Workers, offer: Offer) -> list[Fp8Tensors]:
        """Ask which tensors the workers need in FP8."""
        self.answer_for(workers)
        self._call.step = "dry run"
        answers = self._agree(self._ask(workers, offer, "survey", self._choose(workers, offer)), {})
        self._await_requests()
        return [tensors for needs in all_needs(answers) for tensors in needs.fp8]

    def check(self, workers: Workers, offer: Offer) -> None:
        """Ask whether the workers can take the checkpoint. Each returns to its engine as soon as it has answered."""
        self.answer_for(workers)
        self._call.step, choices = "dry run", self._choose(workers, offer)
        self._require_fit(self._agree(self._ask(workers, offer, "check", choices), choices), offer, choices)
        self._await_requests()

    def require_values(self, offer: Offer, several: Iterable[ValueNeeds]) -> None:
        """Refuse values that overflow a worker's float16, and tensors that a worker ties but that differ."""
        gathered, needs = offer.payload.gathered, ValueNeeds.joined(several)
        manifest = gathered.manifest
        require_fit_float16(manifest.name, manifest.layout.catalogue, offer.beyond_float16, needs)
        unknown = [pair for pair in needs.tied if (manifest.version, pair) not in self._found_equal]
        require_equal(self._call, self._resources.device, gathered, unknown)
        self._found_equal.update((manifest.version, pair) for pair in unknown)

    def prefetch(self, workers: Workers, offer: Offer) -> int | None:
        """Move bytes while the engines serve. Returns how many reached this rank's workers, or None if none could.

        The workers must have been checked with this layout, or have loaded it before.
        """
        choices = {t: served for t, served in self._choose(workers, offer).items() if t.prefetches}
        if not choices:
            return None
        self.answer_for(workers)
        self._call.step, network_bytes = "prefetch", 0
        with self._offering(choices, offer):
            self._call.barrier()
            for transport, served in choices.items():
                living = (session for ticket in self.sessions.living(workers.tickets) for session in ticket.sessions)
                sessions = [session for session in living if self._placement(session) in served]
                for session in sessions:
                    session.send(
                        Prefetch(catalogue=offer.payload.gathered.manifest.layout.key, transport=transport.name)
                    )
                network_bytes += transport.prefetch(self._call, offer.payload, [*sessions])
            self.sessions.agree()
        return network_bytes

    def load(
        self, workers: Workers, offer: Offer, operation: Operation, after_each: Callable[[list[Session]], None]
    ) -> Report:
        """Deliver the checkpoint, and again whenever workers call again, until all requests have returned.

        SGLang calls again for its draft model. `after_each` is given this rank's sessions after each load.
        """
        self.answer_for(workers)
        start, call, choices = time.perf_counter(), self._call, self._choose(workers, offer)
        outcome, missing, ignored, present = Outcome(), dict[str, None](), [], workers
        with self._offering(choices, offer):
            while True:
                outcome, left_out, untaken = self._load_once(present, offer, operation, outcome)
                missing.update(dict.fromkeys(left_out))
                ignored.append(untaken)
                after_each([session for ticket in self.sessions.living(present.tickets) for session in ticket.served])
                if (by_rank := self._conclude(workers, outcome)) is not None:
                    break
                present = self._gather_stragglers(workers)
        by_rank[call.rank] = outcome
        manifest, route = offer.payload.gathered.manifest, next(iter(choices)).route
        report = report_of(manifest, offer.label, route, time.perf_counter() - start, by_rank)
        return replace(report, missing=tuple(missing), ignored=common(ignored))

    def _load_once(
        self, workers: Workers, offer: Offer, operation: Operation, outcome: Outcome
    ) -> tuple[Outcome, list[str], tuple[str, ...]]:
        """Returns the outcome with this load added, the parameters that got nothing, and the tensors not taken."""
        call, choices, spans = self._call, self._choose(workers, offer), list[Span]()
        with self._stage("connect", spans):
            self._answer_calls(workers, offer, operation, choices)
        with self._stage("open", spans):
            wanted = self._read_wants(workers)
            for transport, placements in choices.items():
                requests: dict[WorkerSession, Request] = {
                    session: Request(reply.needs, frames)
                    for session, (reply, frames) in wanted.items()
                    if self._placement(session) in placements
                }
                self._senders.append(transport.sender(call, offer.payload, placements, requests))
            answers = self._agree(wanted, choices)
            missing = self._require_fit(answers, offer, choices)
            self.require_values(offer, map(ValueNeeds.of, all_needs(answers)))
            for sender in self._senders:
                sender.prepare()
            self._agree_to_write()
        for sender in self._senders:
            sender.start()
        sent, self._senders = [sender.finish() for sender in self._senders], []
        if any(answer.any_post_hook for answer in answers):
            with self._stage("release", spans):
                call.barrier()  # Post-hooks may wait for each other, so none starts unless all will.
        with self._stage("post-hook", spans):
            finished = self._run_post_hooks(workers)
        loaded = {session: figures for one in sent for session, figures in one.loaded.items()}
        reports = [
            WorkerReport(
                rank=call.rank,
                device_id=session.device_id or call.members[call.rank].device_id,
                version=offer.label,
                verified=offer.payload.verify,
                buckets=loaded[session].buckets,
                delivered_bytes=loaded[session].delivered_bytes,
                load_seconds=loaded[session].seconds,
                proved_bytes=min(proved_bytes, loaded[session].delivered_bytes),
                engine=None if session.ticket.address.paired else session.ticket.engine,
                transport=self.transport_of(session, choices).reported_name,
            )
            for session, proved_bytes in finished.items()
        ]
        sizes = sum(one.network_bytes for one in sent), max((one.ring_bytes for one in sent), default=0)
        outcome = outcome.with_load(reports, *sizes, spans + [span for one in sent for span in one.spans])
        return outcome, missing, common([one.ignored for one in sent])

    def _choose(self, workers: Workers, offer: Offer) -> Choices:
        return self.transports.choose(workers.placements, offer.holders)

    def _placement(self, session: Session) -> Placement:
        return Placement(self._call.rank, session.ticket.address.paired, session.reaches)

    def transport_of(self, session: Session, choices: Choices) -> Transport:
        return next(transport for transport, served in choices.items() if self._placement(session) in served)

    @contextmanager
    def _offering(self, choices: Choices, offer: Offer) -> Iterator[None]:
        with offer.payload.gathered.lease(), ExitStack() as stack:
            for transport in choices:
                stack.enter_context(transport.offering(self._call, offer.payload))
            yield

    @contextmanager
    def _stage(self, name: str, spans: list[Span]) -> Iterator[None]:
        self._call.step, start = name, time.perf_counter()
        with record_function(f"checkpoint_engine.{name}"):
            yield
        spans.append(Span(name.replace("-", "_"), None, start, time.perf_counter()))

    def _ask(
        self, workers: Workers, offer: Offer, operation: Operation, choices: Choices
    ) -> dict[Session, tuple[Wanted, list[bytes]]]:
        self._answer_calls(workers, offer, operation, choices)
        return self._read_wants(workers)

    def _answer_calls(self, workers: Workers, offer: Offer, operation: Operation, choices: Choices) -> None:
        """Show each worker the checkpoint when it calls, and wait until all have called."""
        layout, only = offer.payload.gathered.manifest.layout, offer.payload.only

        def show(session: Session) -> None:
            transport = self.transport_of(session, choices).name
            contents = Contents(
                version=offer.label,
                catalogue=layout.key,
                partial=only is not None,
                verify=offer.payload.verify,
                transport=transport,
            )
            catalogue = b"" if layout.key in session.cached else layout.catalogue.encoded
            session.send(contents, catalogue, b"" if only is None else only.tobytes())

        self.sessions.answer_calls(workers.tickets, operation, show)
        for ticket in workers.tickets:
            # A paired worker is called by another rank's request, which may first have to wait for the engine's pause.
            patient = ticket.engine is not None and ticket.address.paired
            trouble = "it was not called" if ticket.engine else "none connected to the address given to req_func"
            self.sessions.wait_for_each([ticket], lambda ticket: ticket.is_served, trouble, patient)

    def _read_wants(self, workers: Workers) -> dict[Session, tuple[Wanted, list[bytes]]]:
        wanted = {}
        for session in (session for ticket in workers.tickets for session in ticket.served):
            with suppress(EngineLost):
                wanted[session] = session.expect(Wanted, "it did not say what it wants")
        return wanted

    def _agree(self, wanted: Mapping[Session, tuple[Wanted, list[bytes]]], choices: Choices) -> list[Answers]:
        """Take a round, in which the ranks tell each other what their workers have answered."""
        notes: dict[str, dict[str, list[str]]] = {}
        for session, (reply, _) in wanted.items():
            if reply.note:
                by_engine = notes.setdefault(self.transport_of(session, choices).name, {})
                by_engine.setdefault(session.ticket.engine or f"rank {self._call.rank}", []).append(reply.note)
        needs = list(dict.fromkeys(reply.needs for reply, _ in wanted.values()))
        any_post_hook = any(reply.has_post_hook for reply, _ in wanted.values())
        value_needs: dict[str, ValueNeeds] = {}
        for session, (reply, _) in wanted.items():
            if engine := session.ticket.engine:
                _add(value_needs, engine, ValueNeeds.of(reply.needs))
        own = Answers(needs=needs, value_needs=value_needs, notes=notes, any_post_hook=any_post_hook)
        answers = self._call.share(own)
        self.sessions.agree()
        return answers.replies

    def _require_fit(self, answers: list[Answers], offer: Offer, choices: Choices) -> list[str]:
        """Run the checks that need all workers' answers. Returns the parameters that the checkpoint lacks."""
        manifest = offer.payload.gathered.manifest
        for transport in choices:
            of_ranks = (answer.notes.get(transport.name, {}) for answer in answers)
            transport.remember(manifest.layout.key, {k: notes for found in of_ranks for k, notes in found.items()})
        for engine, value_needs in dict.fromkeys(item for answer in answers for item in answer.value_needs.items()):
            _add(self.value_needs, engine, value_needs)
        return self._resources.fit_check.require_fit(manifest, all_needs(answers), offer.strict)

    def _agree_to_write(self) -> None:
        """The last barrier before writing: no weight changes unless every worker is ready."""
        before, others_may_go = self._presumed, self._call.next_round()
        self._presumed = lambda: "partly written" if others_may_go() else before()
        self.has_begun_writing = True
        self._call.barrier()

    def _run_post_hooks(self, workers: Workers) -> dict[Session, int]:
        """Returns the sessions whose workers have now loaded everything, and how many bytes each has read back."""
        sessions = [session for ticket in self.sessions.living(workers.tickets) for session in ticket.served]
        for session in sessions:
            session.begin_writing()
            session.send(Finish())
        finished = dict(replies(sessions, Finished, "its post_hook did not return"))
        for ticket in self.sessions.living(workers.tickets):
            ticket.state = "partly written" if ticket.waiting else "complete"
        return {s: finished[s].proved_bytes for s in sessions if s in finished and s.ticket.state != "untouched"}

    def _await_requests(self, unless: Callable[[], object] = lambda: False) -> None:
        """Wait until this rank's requests have returned. An expendable engine whose request does not is lost."""
        call, sessions, deadline = self._call, self.sessions, Deadline(self._call.timeout_s)
        call.step = "req_func"

        def pending(expendable: bool) -> list[str | None]:
            return [engine for engine in sessions.requests_pending if (engine in sessions.expendable) == expendable]

        call.wait(lambda: not pending(False) or unless(), ("req_func", "it did not return"))
        call.wait_in_progress(lambda: not pending(True) or unless() or deadline.expired)
        for engine in [] if unless() else pending(True):
            cause = timed_out(f"{engine}: its request did not return", call.timeout_s)
            sessions.lose(engine, Failure(call.rank, "req_func", "timeout", call.step, cause))

    def _conclude(self, workers: Workers, own: Outcome) -> list[Outcome] | None:
        """Every rank's outcome, once all requests have returned. None as soon as any worker calls again."""
        call, sessions = self._call, self.sessions

        def called_again() -> bool:
            return any(ticket.waiting for ticket in sessions.living(workers.tickets))

        self._await_requests(unless=lambda: called_again() or call.round_closed())
        by_rank = call.exchange_unless(called_again, own.to_share(len(call.members), sessions.lost))
        for outcome in by_rank or ():
            sessions.learn_lost(outcome.lost)
        return by_rank

    def _gather_stragglers(self, workers: Workers) -> Workers:
        """The workers that call again within a short time. An engine's remote workers all do, or none."""
        call, sessions = self._call, self.sessions
        call.step, patience = "connect", Deadline(min(_STRAGGLERS_S, call.timeout_s / 2))

        def may_call(ticket: Ticket) -> bool:
            return not ticket.waiting and (ticket.address.paired or ticket.engine in sessions.requests_pending)

        call.wait(lambda: patience.expired or not any(map(may_call, sessions.living(workers.tickets))))
        tickets = [ticket for ticket in sessions.living(workers.tickets) if ticket.waiting]
        placements = {self._placement(session) for ticket in tickets for session in ticket.sessions}
        present = call.exchange(_Present(placements=sorted(placements)))
        return Workers([placement for reply in present for placement in reply.placements], tickets)

    def worker_state(self) -> WorkerState | None:
        """The combined state of the weights of this rank's colocated and remote workers."""
        states = {ticket.state for ticket in self._workers.tickets}
        return "partly written" if len(states) > 1 else next(iter(states), None)

    def failed(self, verdict: Verdict, stuck: "list[Future[Any]]") -> Verdict:
        presumed = dict.fromkeys((placement.rank for placement in self._workers.placements), self._presumed())
        verdict = verdict.model_copy(update={"workers": {**presumed, **verdict.workers}})
        self.sessions.abort(Abort(failures=verdict.failures, workers=verdict.workers))
        senders, self._senders = self._senders, []
        for sender in senders:
            sender.abandon(stuck)
        return verdict


def _add(by_engine: dict[str, ValueNeeds], engine: str, needs: ValueNeeds) -> None:
    by_engine[engine] = ValueNeeds.joined([by_engine.get(engine, needs), needs])
