"""A rank's connections to the remote workers of the engines that it speaks for, during one call."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.errors import Failure, FailureKind, Fault, NoAnswerError, ProtocolError
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Abort, Contents, Failed, FromRemote, Hello, Signal, Welcome
from checkpoint_engine.update.rank.listener import refuse
from checkpoint_engine.update.req_func import Callers, Paths

Reply = TypeVar("Reply", bound=wire.Message)


@dataclass(eq=False)
class Worker:
    """A caller that has proved itself."""

    identity: bytes
    hello: Hello
    group: "_Group"
    replies_due: int  # Before it leaves by itself. Negative if it waits to be dismissed.
    replies: deque[tuple[FromRemote, list[bytes]]] = field(default_factory=deque)


@dataclass(eq=False)
class _Group:
    """The workers that share a ticket."""

    callers: Callers
    ticket: Address
    silence: Deadline
    request: "Future[Any] | None" = None
    waiting: list[Worker] = field(default_factory=list)
    served: list[Worker] = field(default_factory=list)  # In this pass.
    came: bool = False
    lost: Failure | None = None

    @property
    def returned(self) -> bool:
        return bool(self.request and self.request.done())


class Greeting(NamedTuple):
    """What a worker is sent as soon as it has proved itself, and how many replies it makes before it leaves."""

    contents: Callable[[Hello], tuple[Contents, bytes, bytes]] | None = None
    replies: int = 0


class RemoteWorkers:
    """Runs the requests that make remote workers call, and watches both as a watcher of the call.

    If an expendable engine dies, freezes or cannot fetch, it goes into `lost` and the call goes on without it.
    """

    def __init__(self, call: Call, resources: Resources, callers: Sequence[Callers], greeting: Greeting) -> None:
        self._call, self._greeting = call, greeting
        self._workers: dict[bytes, Worker] = {}  # Those that may still send something.
        self._groups: dict[str, _Group] = {}
        self._abort: Abort | None = None
        self._cleanup = ExitStack()
        self._open = bool(callers)
        if callers:
            self._router = self._cleanup.enter_context(resources.listener.taken(call))
            call.watch(self)
        for given in callers:
            name, endpoint = f"{resources.server_id}-{secrets.token_hex(4)}", resources.listener.endpoint
            ticket = Address(name, resources.server_id, call.timeout_s, secrets.token_hex(16), endpoint)
            self._groups[name] = _Group(given, ticket, Deadline(call.timeout_s))

    @property
    def tickets(self) -> list[str]:
        return [group.ticket.reveal() for group in self._groups.values()]

    @property
    def lost(self) -> dict[str, Failure]:
        return {group.callers.engine or "": group.lost for group in self._groups.values() if group.lost}

    @property
    def served(self) -> list[Worker]:
        """The workers of this pass."""
        return [worker for group in self._living() for worker in group.served]

    @property
    def waiting(self) -> bool:
        """Whether a worker has called for a pass that has not begun."""
        return any(group.waiting for group in self._living())

    def _living(self) -> Iterator[_Group]:
        return (group for group in self._groups.values() if group.lost is None)

    def request(self, paths: Paths) -> None:
        for group in self._groups.values():
            group.request = Background("req_func", partial(group.callers.request, paths, group.ticket.reveal())).future
            group.request.add_done_callback(self._call.wake)

    def admit(self, patience: Deadline | None = None) -> None:
        """Begin a pass with all engines; or, given `patience`, with those that call again within it."""
        if patience is not None:
            self._call.wait(lambda: patience.expired or all(g.waiting or g.returned for g in self._living()))
        groups = [group for group in self._living() if patience is None or group.waiting]
        self._wait(groups, lambda group: len(group.waiting) >= group.callers.workers, "not all its workers connected")
        for group in groups:
            count = group.callers.workers
            group.served, group.waiting = group.waiting[:count], group.waiting[count:]

    @property
    def returned(self) -> bool:
        return all(group.returned for group in self._living())

    def await_requests(self, unless: Callable[[], bool]) -> None:
        self._wait([*self._living()], lambda group: group.returned or unless(), "its request did not return")
        self.listen()

    def send(self, worker: Worker, message: wire.Message, *frames: bytes) -> None:
        """If it has gone, the next tick tells."""
        self._router.send(worker.identity, [message.encode(), *frames])

    def signal(self, signal: Signal) -> None:
        for worker in self.served:
            self.send(worker, signal)

    def expect(self, expected: type[Reply], otherwise: str) -> list[tuple[Worker, Reply, list[bytes]]]:
        """The next reply of every worker of this pass."""
        self._wait([*self._living()], lambda group: all(worker.replies for worker in group.served), otherwise)
        replies: list[tuple[Worker, Reply, list[bytes]]] = []
        for worker in self.served:
            reply, frames = worker.replies.popleft()
            if not isinstance(reply, expected):
                raise Fault(self._failure(worker.group, "error", f"it sent {reply.type!r} out of turn"))
            replies.append((worker, reply, frames))
        return replies

    def dismiss(self) -> None:
        """End the pass."""
        for worker in self.served:
            if worker.replies_due:
                self._let_go(worker)
                self.send(worker, messages.DONE)
        for group in self._groups.values():
            group.served = []

    def _wait(self, groups: list[_Group], ready: Callable[[_Group], bool], otherwise: str) -> None:
        """Each engine has a deadline of its own, so the other ranks are kept waiting meanwhile."""

        def over() -> bool:
            self.listen()
            late = [group for group in groups if group.lost is None and not ready(group)]
            for group in late:
                if group.silence.expired:
                    self._lose(group, self._failure(group, "timeout", timed_out(otherwise, self._call.timeout_s)))
            if late:
                self._call.progress()
            return all(group.lost for group in late)

        for group in groups:
            group.silence.renew()
        while groups and not over():
            # A wait of the call's own would time out together with the first engine.
            spell = Deadline(self._call.timeout_s / 2)
            self._call.wait(lambda spell=spell: over() or spell.expired)  # type: ignore[misc]

    def listen(self) -> None:
        if not self._open:
            return
        returned = [group for group in self._living() if group.returned]  # First, so that their workers' words are in.
        while received := self._router.receive():
            self._take(received[0], received[1], received[2:])
        for group in returned:
            assert group.request is not None
            if error := group.request.exception():
                self._check_alive(group)  # If a worker has died, this error is only the echo.
                gone = isinstance(error, NoAnswerError)
                caught = Failure.caught(
                    error, self._call.rank, "req_func", self._call.step, "died" if gone else "error"
                )
                self._lose(group, _of_engine(group, caught))
            elif group.callers.engine and not group.came:
                cause = "it answered, but its workers did not take the update: see its log"
                self._lose(group, self._failure(group, "error", cause))

    def _take(self, identity: bytes, header: bytes, frames: list[bytes]) -> None:
        if (worker := self._workers.get(identity)) is None:
            self._greet(identity, header)
            return
        message, group = wire.decode(messages.FROM_REMOTE, header), worker.group
        group.silence.renew()
        if isinstance(message, Failed):
            self._check_alive(group)
            failure = _of_engine(group, message.failure)
            if failure.step != messages.FETCH_STEP and group.lost is None:
                raise Fault(failure)  # Its loader failed, as those of other engines may be about to.
            self._lose(group, failure)
        elif not isinstance(message, Signal):
            worker.replies.append((message, frames))
            worker.replies_due -= 1
            if not worker.replies_due:
                self._let_go(worker)

    def _greet(self, identity: bytes, header: bytes) -> None:
        hello = None
        with suppress(ProtocolError):
            hello = wire.decode(Hello, header)
        group = self._groups.get(hello.ticket) if hello else None
        if not (hello and group and group.ticket.proves("worker", hello.nonce, hello.proof)):
            refuse(self._router, identity, header)
            return
        worker, contents = Worker(identity, hello, group, self._greeting.replies), self._greeting.contents
        welcome = Welcome(
            protocol=wire.PROTOCOL,
            nonce=hello.nonce,
            proof=group.ticket.proof("rank", hello.nonce),
            rank=self._call.rank,
            device_id=self._call.members[self._call.rank].device_id,
            process=Process.current(),
            has_contents=contents is not None,
        )
        self.send(worker, welcome)
        if hello.protocol != wire.PROTOCOL:
            cause = f"it speaks protocol version {hello.protocol}, its rank {wire.PROTOCOL}"
            self._lose(group, self._failure(group, "disagreement", cause))
        elif abort := self._abort or (group.lost and Abort(failures=(group.lost,), workers={})):
            self.send(worker, abort)
        else:
            group.waiting.append(worker)
            group.came |= len(group.waiting) >= group.callers.workers
            group.silence.renew()
            if contents is not None:
                self._workers[identity] = worker
                self.send(worker, *contents(hello))

    def tick(self) -> None:
        for group in list(self._living()) if self._open else ():
            self._check_alive(group)

    def _check_alive(self, group: _Group) -> None:
        for worker in (*group.served, *group.waiting):
            process, present = worker.hello.process, self._workers.get(worker.identity) is worker
            if present and (not self._router.send(worker.identity, [messages.PING.encode()]) or process.dead):
                cause = f"its process (pid {process.pid}) exited or closed its connection"
                self._lose(group, self._failure(group, "died", cause))

    def _failure(self, group: _Group, kind: FailureKind, cause: str) -> Failure:
        return _of_engine(group, Failure(self._call.rank, "worker", kind, self._call.step, cause))

    def _lose(self, group: _Group, failure: Failure) -> None:
        if group.lost is not None:
            return
        if not group.callers.expendable:
            raise Fault(failure)
        group.lost = failure
        self._tell(group, Abort(failures=(failure,), workers={}))

    def _tell(self, group: _Group, abort: Abort) -> None:
        for worker in (*group.served, *group.waiting):
            if self._let_go(worker):
                self.send(worker, abort)

    def _let_go(self, worker: Worker) -> bool:
        """Its connection may serve another worker from now on. False if it had left already."""
        return self._workers.get(worker.identity) is worker and bool(self._workers.pop(worker.identity))

    def abort(self, abort: Abort) -> None:
        """Tell every worker that has called, and any that calls from now on."""
        self._abort = abort
        for group in self._groups.values():
            self._tell(group, abort)

    def close(self) -> None:
        late = Failure(self._call.rank, "rank", "error", "connect", "the update had already ended")
        self.abort(self._abort or Abort(failures=(late,), workers={}))
        self._open = False
        self._cleanup.close()


def _of_engine(group: _Group, failure: Failure) -> Failure:
    engine = group.callers.engine
    return replace(failure, cause=f"{engine}: {failure.cause}") if engine else failure
