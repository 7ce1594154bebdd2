"""A rank's session with one worker, and the ticket that admitted the worker."""

import socket
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.sockets import Router
from checkpoint_engine.base.wire import M
from checkpoint_engine.errors import ProtocolError, WorkerState
from checkpoint_engine.update.address import Address, Operation
from checkpoint_engine.update.messages import Called, Hello, Letter


@dataclass(eq=False)
class Ticket:
    """The workers that one address admits: a rank's paired worker, or all remote workers of one engine."""

    address: Address
    engine: str | None  # Its label. None for the worker of a `req_func`.
    workers: int
    silence: Deadline  # It runs from the last message to or from any of the workers.
    sessions: "list[Session]" = field(default_factory=list)
    waiting: "deque[Session]" = field(default_factory=deque)  # Those whose call has yet to be answered.
    served: "list[Session]" = field(default_factory=list)  # Those that take part in the current operation.
    # The current operation, and the function that answers each worker's call for it.
    answer: "tuple[Operation, Callable[[Session], None]] | None" = None
    calls: int = 0  # Since the engine was last sent a request.
    heard: int = 0  # The number of messages from the workers.
    state: WorkerState = "untouched"

    @property
    def is_open(self) -> bool:
        return sum(session.called is not None for session in self.sessions) >= self.workers

    @property
    def is_served(self) -> bool:
        return len(self.served) >= self.workers


class Waits(Protocol):
    def wait(self, ticket: Ticket, ready: Callable[[], object], otherwise: str) -> None:
        """Wait for a ticket's workers. Raises `EngineLost` if the update goes on without them."""

    def time_out(self, ticket: Ticket, otherwise: str) -> None: ...

    @property
    def lost(self) -> Collection[str]: ...


class Session:
    """A worker that has proved that it knows a ticket's secret. Transports know it as a `WorkerSession`."""

    def __init__(self, ticket: Ticket, hello: Hello, identity: bytes, router: Router, waits: Waits) -> None:
        self.ticket, self.identity = ticket, identity
        self.process, self.host, self.device_id = hello.process, hello.host, hello.device_id
        self.engine_number = hello.engine
        self.called: Called | None = None  # What the worker said at its latest call.
        self.cached: Collection[str] = ()
        self.reaches: tuple[str, ...] = ()  # As in its `Placement`.
        self.is_serving = True
        self.heard = 0
        self.share_done = 0.0
        self.inbox: deque[Letter] = deque()
        self.is_open = True
        self.has_stopped = False
        self.unanswered_aborts = 0  # While there are any, the worker's messages are about the failed operation.
        self.has_written = False  # As the worker said when it stopped.
        self._router, self._waits = router, waits

    @property
    def has_reply(self) -> bool:
        return bool(self.inbox)

    @property
    def is_lost(self) -> bool:
        return self.ticket.engine in self._waits.lost

    def time_out(self, otherwise: str) -> None:
        self._waits.time_out(self.ticket, otherwise)

    def send(self, message: wire.Message, *frames: bytes) -> None:
        """Send a message. If the worker has gone, the next liveness check reports that."""
        if self.is_open:  # Otherwise its connection may carry another session by now.
            self.ticket.silence.renew()
            self._router.send(self.identity, Letter.frames_of(message, *frames))

    def wait(self, ready: Callable[[], object], otherwise: str) -> None:
        self._waits.wait(self.ticket, ready, otherwise)

    def expect(self, expected: type[M], otherwise: str) -> tuple[M, list[bytes]]:
        self.wait(lambda: self.inbox, otherwise)
        if not (letter := self.inbox.popleft()).is_a(expected):
            raise ProtocolError(f"a worker sent {letter} out of turn")
        return letter.read(expected), letter.frames

    def begin_writing(self) -> None:
        self.ticket.state = "partly written"

    def hand_over(self, inbox: str, fds: list[int]) -> None:
        address = self.ticket.address
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as courier,
            suppress(ConnectionRefusedError, FileNotFoundError),  # The worker has gone, which a later check reports.
        ):
            courier.connect(address.inbox(inbox))
            socket.send_fds(courier, [address.proof("rank", inbox).encode()], fds)
