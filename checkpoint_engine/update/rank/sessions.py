"""All of a rank's sessions during one update: it admits workers, reads what they send, and notices their loss."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.http import is_absence
from checkpoint_engine.base.process import Process
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import Failure, FailureKind, Fault, NoAnswerError, ProtocolError
from checkpoint_engine.transports.base import FETCH_STEP, EngineLost
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import OPENING, Operation
from checkpoint_engine.update.messages import Abort, Called, Credentials, Hello, Letter, Welcome
from checkpoint_engine.update.rank.listener import Listener
from checkpoint_engine.update.rank.session import Session, Ticket

_STOP_S = 0.5

NOT_TAKEN = "it answered, but its workers did not take the update: see its log"


class _Lost(wire.Message):
    engines: dict[str, Failure]


class Sessions:
    """A rank's sessions with workers, and its pending requests to their engines. The update's call polls this.

    Attributes:
        span_calls: Whether sessions last for the whole update, as an engine's do, and so outlast a failure.
        expendable: If one of these engines dies, freezes or cannot fetch, the call goes on without it. Any other's
            failure fails the call.
        lost: The engines that this rank has given up. A loss can come at any moment, so ranks may differ on this.
        lost_by_all: Those that all ranks know to be lost. Only this may decide which collective rounds run.
    """

    def __init__(self, call: Call, listener: Listener) -> None:
        self.span_calls = False
        self.expendable: Collection[str] = ()
        self.lost: dict[str, Failure] = {}
        self.lost_by_all: dict[str, Failure] = {}
        self.tickets: list[Ticket] = []
        self.listener = listener
        self._sessions: dict[bytes, Session] = {}  # Those that have not ended, by ZeroMQ identity.
        self._requests: dict[str | None, Future[Any]] = {}  # By engine.
        self._abort: Abort | None = None
        self._cleanup = ExitStack()
        self._cleanup.enter_context(listener.taken(call))
        self.join(call)

    def join(self, call: Call) -> None:
        """After a failure, the sessions go on in another call."""
        self.call = call
        call.watch(self)

    def issue(self, paired: bool, engine: str | None = None, workers: int = 1) -> Ticket:
        address = self.listener.new_address(self.call, paired)
        self.tickets.append(ticket := Ticket(address, engine, workers, Deadline(self.call.timeout_s)))
        return ticket

    def tickets_of(self, engines: Collection[str]) -> list[Ticket]:
        return [ticket for ticket in self.living(self.tickets) if ticket.engine in engines]

    def of_engines(self, engines: Collection[str]) -> list[Session]:
        """This rank's sessions with the workers of these engines, except those of lost engines."""
        return [session for ticket in self.tickets_of(engines) for session in ticket.sessions]

    def living(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        return [ticket for ticket in tickets if ticket.engine not in self.lost]

    def track(self, engine: str | None, request: "Future[Any]") -> None:
        """Watch a request that makes an engine, or with None a `req_func`, call its workers."""
        self._requests[engine] = request
        request.add_done_callback(self.call.wake)
        for ticket in self.tickets:
            if ticket.engine == engine:
                ticket.calls = 0
                ticket.silence.renew()

    @property
    def requests_pending(self) -> list[str | None]:
        """The engines whose requests have yet to return. It deals with those that have returned."""
        self.listen()
        return [engine for engine in self._requests if engine not in self.lost]

    def answer_calls(self, tickets: list[Ticket], operation: Operation, answer: Callable[[Session], None]) -> None:
        """Begin an operation. Each worker is answered as soon as it calls, so that it waits for no other."""
        for ticket in tickets:
            ticket.served, ticket.answer = [], (operation, answer)
            ticket.silence.renew()
            self._answer_waiting(ticket)

    def _answer_waiting(self, ticket: Ticket) -> None:
        while ticket.waiting and ticket.answer and not ticket.is_served:
            session, (operation, answer) = ticket.waiting.popleft(), ticket.answer
            if session.called is None or session.called.operation != operation:
                raise Fault(self._failure(ticket.engine, "error", "it was called out of turn"))
            ticket.served.append(session)
            answer(session)

    def wait(self, ticket: Ticket, ready: Callable[[], object], otherwise: str, patient: bool = False) -> None:
        """Wait for a ticket's workers. A `patient` wait also lasts while other ranks make progress."""
        call, engine = self.call, ticket.engine

        def awaited() -> str:
            return f"the workers of {engine}" if engine else "its worker"

        def has_news(heard: int) -> object:
            return ready() or ticket.heard != heard or engine in self.lost

        if engine in self.expendable and not patient:
            call.wait_in_progress(lambda: ready() or engine in self.lost or self._is_silent(ticket), awaited)
            if not ready() and engine not in self.lost:
                self.time_out(ticket, otherwise)
        blame = f"{engine}: {otherwise}" if engine else otherwise
        while not (engine in self.lost or ready()):
            try:
                call.wait(partial(has_news, ticket.heard), ("worker", blame), patient, awaited)
            except Fault as fault:
                if engine and fault.failure.cause.startswith(blame):  # A recovery must not wait for it again.
                    self.lost[engine] = fault.failure
                raise
        if engine in self.lost:
            raise EngineLost(self.lost[engine or ""].cause)

    def time_out(self, ticket: Ticket, otherwise: str) -> None:
        engine = ticket.engine
        failure = self._failure(engine, "timeout", timed_out(otherwise, self.call.timeout_s))
        if engine is not None and engine not in self.expendable:
            self.lost[engine] = failure  # A recovery must not wait for it again.
            raise Fault(failure)
        self.lose(engine, failure)

    def _is_silent(self, ticket: Ticket) -> bool:
        if ticket.silence.expired:
            self.listen()  # The worker's messages may be unread because this rank was stalled.
        return ticket.silence.expired

    def wait_for_each(
        self, tickets: list[Ticket], ready: Callable[[Ticket], object], otherwise: str, patient: bool = False
    ) -> None:
        for ticket in tickets:
            with suppress(EngineLost):
                self.wait(ticket, lambda ticket=ticket: ready(ticket), otherwise, patient)  # type: ignore[misc]

    def lose(self, engine: str | None, failure: Failure) -> None:
        """Go on without an engine if it is expendable, and otherwise fail the call."""
        if engine in self.lost:
            return
        if engine is None or engine not in self.expendable:
            if engine is not None and failure.kind == "died":
                self.lost[engine] = failure
            raise Fault(failure)
        self._give_up({engine: failure})

    def learn_lost(self, lost: dict[str, Failure]) -> None:
        """Record lost engines that all ranks are learning of at this same point of the update."""
        self.lost_by_all |= lost
        self._give_up(lost)

    def _give_up(self, lost: dict[str, Failure]) -> None:
        self.lost |= lost
        for session in list(self._sessions.values()):
            if (engine := session.ticket.engine) in lost:
                self.end(session, Abort(failures=(lost[engine or ""],)))

    def agree(self) -> None:
        """Take a round, in which the ranks tell each other which engines they have lost."""
        for reply in self.call.exchange(_Lost(engines=self.lost)):
            self.learn_lost(reply.engines)

    def end(self, session: Session, last_word: wire.Message) -> None:
        """Send a session's last message and forget the session. Its connection may then carry another one."""
        session.send(last_word)
        self._forget(session)

    def _forget(self, session: Session) -> None:
        if session.is_open:
            session.is_open = False
            del self._sessions[session.identity]

    def withdraw(self, tickets: list[Ticket], reason: str) -> None:
        """End these tickets' sessions, and admit no more workers with them."""
        abort = Abort(failures=(Failure(self.call.rank, "rank", "error", self.call.step, reason),))
        self.tickets = [ticket for ticket in self.tickets if ticket not in tickets]
        for ticket in tickets:
            self._requests.pop(ticket.engine, None)
            for session in ticket.sessions:
                self.end(session, abort)

    def listen(self) -> None:
        returned = [engine for engine, request in self._requests.items() if request.done()]
        while received := self.listener.router.receive():  # A worker's own messages say more than its engine's answer.
            identity, *frames = received
            if (session := self._sessions.get(identity)) and len(frames) > 1:
                self._read(session, Letter(frames[0], frames[1], frames[2:]))
            else:
                self._admit(identity, frames[0])
        for engine in returned:
            if (request := self._requests.pop(engine, None)) and engine not in self.lost:
                self._judge_request(engine, request.exception())

    def _judge_request(self, engine: str | None, error: BaseException | None) -> None:
        tickets = [ticket for ticket in self.tickets if ticket.engine == engine]
        if error is not None:
            self._check_alive(tickets)  # If a worker has died, report that: this error is only a symptom.
            kind: FailureKind = "died" if engine and isinstance(error, NoAnswerError) else "error"
            failure = _of(engine, Failure.caught(error, self.call.rank, "req_func", self.call.step, kind))
            if engine not in self.lost and not is_absence(error) and any(ticket.answer for ticket in tickets):
                raise Fault(failure) from error  # The engine lives, so it can be rolled back with the others.
            try:
                self.lose(engine, failure)
            except Fault as fault:
                raise fault from error
        elif engine and any(ticket.answer and ticket.calls < ticket.workers for ticket in tickets):
            self.lose(engine, self._failure(engine, "error", NOT_TAKEN))

    def _admit(self, identity: bytes, frame: bytes) -> None:
        try:
            claim = wire.decode(Credentials, frame)
        except ProtocolError:
            return
        ticket = next((ticket for ticket in self.living(self.tickets) if ticket.address.ticket == claim.ticket), None)
        if ticket is None or not ticket.address.proves("worker", claim.nonce, claim.proof):
            self.listener.refuse(identity, frame)
            return
        if self.span_calls and len(ticket.sessions) >= ticket.workers:
            self.listener.refuse(identity, frame)
            return
        welcome = Welcome(
            protocol=wire.PROTOCOL,
            ticket=claim.ticket,
            nonce=claim.nonce,
            proof=ticket.address.proof("rank", claim.nonce),
            rank=self.call.rank,
            device_id=self.call.members[self.call.rank].device_id,
            process=Process.current(),
        )
        self.listener.router.send(identity, [welcome.encode()])
        if claim.protocol != wire.PROTOCOL:
            cause = f"it speaks protocol version {claim.protocol}, its rank {wire.PROTOCOL}"
            raise Fault(self._failure(ticket.engine, "disagreement", cause))
        hello = wire.decode(Hello, frame)
        session = self._sessions[identity] = Session(ticket, hello, identity, self.listener.router, self)
        ticket.sessions.append(session)
        if self._abort is not None:
            self._tell(session, self._abort)

    def _read(self, session: Session, letter: Letter) -> None:
        ticket, engine = session.ticket, session.ticket.engine
        ticket.heard += 1
        session.heard += 1
        ticket.silence.renew()
        if letter.is_a(messages.Stopped):
            session.has_stopped, session.has_written = True, letter.read(messages.Stopped).has_written
            session.unanswered_aborts -= 1
        elif letter.is_a(messages.Left):
            self._forget(session)
            session.has_stopped = True
            self.lose(engine, self._failure(engine, "died", letter.read(messages.Left).reason))
        elif letter.is_a(messages.Failed):
            session.has_stopped, failure = True, _of(engine, letter.read(messages.Failed).failure)
            if session.unanswered_aborts:
                return
            if failure.step != FETCH_STEP:
                raise Fault(failure)  # Its loader has failed, as those of other engines may be about to.
            self.lose(engine, failure)
        elif session.unanswered_aborts:
            return
        elif letter.is_a(messages.Ping):
            session.share_done = letter.read(messages.Ping).share_done
        elif letter.is_a(Called):
            session.called = called = letter.read(Called)
            session.cached, session.has_stopped = set(called.cached), False
            if called.operation not in OPENING:
                ticket.calls += 1
                ticket.waiting.append(session)
                if ticket.state == "complete":  # It has a second model to load, such as a draft model.
                    ticket.state = "partly written"
                self._answer_waiting(ticket)
        else:
            session.inbox.append(letter)

    def tick(self) -> None:
        self._check_alive(self.tickets)

    def _check_alive(self, tickets: list[Ticket]) -> None:
        for session in list(self._sessions.values()):
            if session.ticket in tickets and not self.listener.reaches(session.identity, session.process):
                self.listen()  # The worker's last messages may give the cause.
                if session.is_open:
                    self._forget(session)
                    engine, pid = session.ticket.engine, session.process.pid
                    session.has_stopped = True
                    cause = f"its process (pid {pid}) exited or closed its connection"
                    self.lose(engine, self._failure(engine, "died", cause))

    def _failure(self, engine: str | None, kind: FailureKind, cause: str) -> Failure:
        return _of(engine, Failure(self.call.rank, "worker", kind, self.call.step, cause))

    def abort(self, abort: Abort) -> None:
        """Tell every worker of a failure. Wait briefly for them to stop, and for any that is just connecting."""
        self._abort = abort = abort.model_copy(update={"final": not self.span_calls})
        for ticket in self.tickets:
            ticket.answer = None
            ticket.waiting.clear()
        for session in self._sessions.values():
            self._tell(session, abort)
        requests, self._requests, moment = self._requests, {}, Deadline(_STOP_S)

        def all_know() -> bool:
            if None in requests and not (requests[None].done() and all(ticket.sessions for ticket in self.tickets)):
                return False
            return all(session.has_stopped for session in self._sessions.values())

        while not (all_know() or moment.expired):
            self.call.sleep(0.005)
            with suppress(Fault, ProtocolError):
                self.listen()
                self._count_closed_as_stopped()

    def _count_closed_as_stopped(self) -> None:
        for session in list(self._sessions.values()):
            if not (session.has_stopped or self.listener.reaches(session.identity, session.process)):
                session.has_stopped = True

    def _tell(self, session: Session, abort: Abort) -> None:
        session.inbox.clear()
        session.unanswered_aborts += 1
        session.send(abort)

    def close(self) -> None:
        """End the remaining sessions. A worker that gets no `Close` resumes its engine if its weights are intact."""
        with self._cleanup:
            if self.span_calls or self._abort is None:
                self.withdraw(self.tickets, "the update had already ended")


def _of(engine: str | None, failure: Failure) -> Failure:
    return replace(failure, cause=f"{engine}: {failure.cause}") if engine else failure
