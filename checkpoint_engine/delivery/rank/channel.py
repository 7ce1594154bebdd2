"""The rank's end of the socket that workers call during one update."""

import os
import shutil
import socket
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, TypeVar

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.sockets import Router
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import Failure, FailureKind, Fault, ProtocolError, UsageError
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Abort, Ack, Credentials, Failed, Hello, Need, Wanted, Welcome

Reply = TypeVar("Reply", Wanted, Ack)


@dataclass
class Worker:
    """A caller that has proved itself."""

    identity: bytes
    hello: Hello
    replies: deque[tuple[Wanted | Ack, list[bytes]]] = field(default_factory=deque)
    stopped: bool = False  # It has said that it failed.


class Channel:
    """The socket of one update. It greets workers that know the secret, and talks to one of them at a time."""

    def __init__(self, call: Call, context: "zmq.Context[zmq.Socket[bytes]]", server: str, folder: Path | None) -> None:
        self.worker: Worker | None = None
        self.waiting: deque[Worker] = deque()
        self.open_memory: Callable[[int], int] | None = None  # Gives a new descriptor.
        self._call = call
        self._abort: Abort | None = None
        with ExitStack() as cleanup:
            if folder is not None:
                folder = _private_folder(folder)
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self.address = Address.new(server, folder, call.timeout_s)
            self._router = Router(context)
            cleanup.callback(self._router.close)
            self._router.socket.bind(self.address.endpoint)
            cleanup.enter_context(call.woken_by(self._router.socket))
            self._cleanup = cleanup.pop_all()

    def answer(self) -> None:
        """Serve the worker that has waited longest, if any has."""
        self.worker = self.waiting.popleft() if self.waiting else None

    def dismiss(self) -> None:
        assert self.worker is not None
        self._router.send(self.worker.identity, [messages.DONE.encode()])
        self.worker = None

    def send(self, message: wire.Message, *frames: bytes) -> None:
        assert self.worker is not None
        if not self._router.send(self.worker.identity, [message.encode(), *frames]):
            self.listen()  # Its last words say more.
            self._fail("died", "it closed its connection or exited")

    def expect(self, expected: type[Reply], otherwise: str) -> tuple[Reply, list[bytes]]:
        assert self.worker is not None
        replies = self.worker.replies
        self._call.wait(lambda: replies, ("worker", otherwise))
        reply, frames = replies.popleft()
        if not isinstance(reply, expected):
            self._fail("error", f"it sent {reply.type!r} out of turn")
        return reply, frames

    def listen(self) -> None:
        while received := self._router.receive():
            identity, header, *frames = received
            worker = next((w for w in (self.worker, *self.waiting) if w and w.identity == identity), None)
            if worker is None:
                self._greet(identity, header)
                continue
            message = wire.decode(messages.FROM_WORKER, header)
            if isinstance(message, Failed):
                worker.stopped = True
                raise Fault(message.failure)
            if isinstance(message, Need):
                self._hand_over(message)
            else:
                worker.replies.append((message, frames))

    def tick(self) -> None:
        self.waiting = deque(worker for worker in self.waiting if self._alive(worker))
        if self.worker is not None and not self._alive(self.worker):
            self.listen()
            self._fail("died", f"its process (pid {self.worker.hello.process.pid}) exited or closed its connection")

    def _alive(self, worker: Worker) -> bool:
        return self._router.send(worker.identity, [messages.PING.encode()]) and not worker.hello.process.dead

    def _greet(self, identity: bytes, header: bytes) -> None:
        try:
            claim = wire.decode(Credentials, header)
        except ProtocolError:
            return
        if not self.address.proves("worker", claim.nonce, claim.proof):
            self._router.send(identity, [messages.REFUSED.encode()])
            return
        welcome = Welcome(
            protocol=wire.PROTOCOL,
            nonce=claim.nonce,
            proof=self.address.proof("rank", claim.nonce),
            rank=self._call.rank,
            device_id=self._call.members[self._call.rank].device_id,
            process=Process.current(),
        )
        self._router.send(identity, [welcome.encode()])
        if claim.protocol != wire.PROTOCOL:
            self._fail("disagreement", f"it speaks protocol version {claim.protocol}, its rank {wire.PROTOCOL}")
        if self._abort is not None:
            self._router.send(identity, [self._abort.encode()])
        self.waiting.append(Worker(identity, wire.decode(Hello, header)))

    def _hand_over(self, need: Need) -> None:
        if self.open_memory is None:
            return
        with ExitStack() as stack:
            fds = []
            for memory in need.memories:
                fds.append(self.open_memory(memory))
                stack.callback(os.close, fds[-1])
            courier = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
            with suppress(ConnectionRefusedError, FileNotFoundError):  # The worker is gone; a tick will tell.
                courier.connect(self.address.inbox(need.inbox))
                socket.send_fds(courier, [self.address.proof("rank", need.inbox).encode()], fds)

    def _fail(self, kind: FailureKind, cause: str) -> NoReturn:
        raise Fault(Failure(self._call.rank, "worker", kind, self._call.step, cause))

    def abort(self, abort: Abort) -> None:
        """Tell every worker that has called, and any that calls from now on."""
        self._abort, self.open_memory = abort, None
        for worker in filter(None, (self.worker, *self.waiting)):
            self._router.send(worker.identity, [abort.encode()])

    def worker_left(self) -> bool:
        """After an abort: whether the worker that was being served can no longer have the ring open."""
        with suppress(Fault, ProtocolError):
            self.listen()
        return self.worker is None or self.worker.stopped or not self._alive(self.worker)

    def close(self) -> None:
        if self.waiting and self._abort is None:
            late = Failure(self._call.rank, "rank", "error", "connect", "the update had already ended")
            self.abort(Abort(failures=(late,), workers={}))
        self._cleanup.close()


def _private_folder(parent: Path) -> Path:
    try:
        parent = parent.expanduser().absolute()
        parent.mkdir(0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="ce-", dir=parent))
    except OSError as error:
        raise UsageError(f"PS_SOCKET_DIR={str(parent)!r}: {error.strerror}") from error
