"""The worker's end of the socket to its rank."""

import os
import secrets
import socket
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn, TypeVar

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.sockets import Dealer
from checkpoint_engine.errors import (
    DisagreementError,
    Failure,
    FailureKind,
    PeerTimeoutError,
    ProtocolError,
    WorkerState,
)
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Abort, Credentials, FromRank, Hello, Need, Signal, Welcome

Expected = TypeVar("Expected", bound=wire.Message)

_MARGIN_S = 1.0  # Beyond the timeout. A rank that is waiting pings, so only a frozen one is silent for so long.


class Ended(Exception):
    """The update has failed, here or elsewhere."""

    def __init__(self, abort: Abort) -> None:
        self.abort = abort


class RankConnection:
    """A worker's talk with a rank in one pass. The caller closes `dealer`."""

    def __init__(self, dealer: Dealer, address: Address) -> None:
        self.timeout_s = address.timeout_s
        self.linger_ms = 0  # For closing `dealer`: long enough for what must get out.
        self.step = "connect"
        self.state: WorkerState = "untouched"
        self._address = address
        self._dealer = dealer
        self._poller = zmq.Poller()
        self._poller.register(self._dealer.socket, zmq.POLLIN)
        self._poller.register(self._dealer.monitor, zmq.POLLIN)
        self._inbox: deque[tuple[FromRank, list[bytes]]] = deque()
        self._silence = Deadline(address.timeout_s + _MARGIN_S)
        self._tick = Deadline(TICK_S)
        self._found_dead = False
        self._ping = Deadline(TICK_S)

    def greet(self, cached: list[str], host: str = "", device_id: str = "") -> Welcome:
        nonce, address = secrets.token_hex(16), self._address
        hello = Hello(
            protocol=wire.PROTOCOL,
            nonce=nonce,
            proof=address.proof("worker", nonce),
            process=Process.current(),
            cached=cached,
            ticket=address.name if address.listener else "",
            host=host,
            device_id=device_id,
        )
        self.send(hello)
        while True:
            frame = self._first_frame()
            try:
                claim = wire.decode(Credentials, frame)
            except ProtocolError:
                claim = None
            if not address.listener or (claim and claim.nonce == nonce):  # Else it is left from an earlier update.
                break
        if claim is None or not address.proves("rank", nonce, claim.proof):
            if address.listener:
                raise ProtocolError(f"the rank at {address.endpoint} serves no update with this secret: it has ended")
            raise ProtocolError(f"whoever listens at {address.endpoint} does not have the secret in this address")
        if claim.protocol != wire.PROTOCOL:
            raise DisagreementError(f"the rank speaks protocol version {claim.protocol}, this worker {wire.PROTOCOL}")
        self.rank = wire.decode(Welcome, frame)
        return self.rank

    def _first_frame(self) -> bytes:
        address = self._address
        while True:
            lost = self._dealer.lost
            if frames := self._dealer.receive():
                return frames[0]
            if lost and address.listener:
                raise ProtocolError(
                    f"the rank at {address.endpoint} has exited, or cannot be reached from here. In the trainer, set "
                    "PS_SERVE_ADDRESS to an address of its host that the engines can reach"
                )
            if lost:
                raise ProtocolError(
                    f"no update is served at {address.endpoint}: it has ended or failed, its rank is not among the "
                    "targets, or the rank is in another network namespace (then set PS_SOCKET_DIR to a shared volume) "
                    "or on another host (then set PS_SERVE_ADDRESS there)"
                )
            if self._silence.expired:
                raise PeerTimeoutError(timed_out(f"the rank at {address.endpoint} did not answer", address.timeout_s))
            self._poller.poll(int(TICK_S * 1000))

    def send(self, message: wire.Message, *frames: bytes) -> None:
        self._dealer.send([message.encode(), *frames])

    def expect(self, expected: type[Expected]) -> tuple[Expected, list[bytes]]:
        self._silence.renew()
        self._listen()
        while not self._inbox:
            self._poller.poll(int(TICK_S * 1000))
            self._listen()
        message, frames = self._inbox.popleft()
        if not isinstance(message, expected):
            raise ProtocolError(f"the rank sent {message.type!r} out of turn")
        return message, frames

    def expect_signal(self, signal: Signal) -> None:
        if (found := self.expect(Signal)[0]).type != signal.type:
            raise ProtocolError(f"the rank sent {found.type!r} in place of {signal.type!r}")

    def progress(self) -> None:
        """A remote worker calls it often during long work. It keeps the rank waiting, and raises if that has failed."""
        if self._ping.expired:
            self._ping.renew()
            self.send(messages.PING)
            self._listen()

    def await_verdict(self) -> NoReturn:
        self._silence.renew()
        while True:
            self._listen()
            self._inbox.clear()
            self._poller.poll(int(TICK_S * 1000))

    def _listen(self) -> None:
        """Read all that has come, so that an abort overtakes the buckets before it."""
        gone = self._dealer.lost
        if self._tick.expired:
            self._tick.renew()
            gone |= self._found_dead  # Its last words have had a tick to arrive.
            self._found_dead = self.rank.process.dead
        while frames := self._dealer.receive():
            self._silence.renew()
            message = wire.decode(messages.FROM_RANK, frames[0])
            if isinstance(message, Abort):
                raise Ended(message)
            if message.type != "ping":
                self._inbox.append((message, frames[1:]))
        if gone and not (self._inbox and self._inbox[-1][0].type == "done"):
            self._give_up("died", "its process exited, or it closed the connection")
        if self._silence.expired:
            self._give_up("timeout", timed_out("it sent nothing", self._address.timeout_s))

    def _give_up(self, kind: FailureKind, cause: str) -> NoReturn:
        failure = Failure(self.rank.rank, "rank", kind, self.step, cause)
        raise Ended(Abort(failures=(failure,), workers={self.rank.rank: self.state}))

    def descriptors(self, memories: list[int]) -> list[int]:
        """ZeroMQ cannot carry descriptors, so they come over a socket of their own."""
        token = secrets.token_hex(4)
        name = self._address.inbox(token)
        with ExitStack() as stack:
            inbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            inbox.bind(name)
            if name.startswith("/"):
                stack.callback(Path(name).unlink, missing_ok=True)
            self._poller.register(inbox.fileno(), zmq.POLLIN)
            stack.callback(self._poller.unregister, inbox.fileno())
            self.send(Need(memories=memories, inbox=token))
            self._silence.renew()
            while True:
                if inbox.fileno() in dict(self._poller.poll(int(TICK_S * 1000))):
                    proof, fds, _, _ = socket.recv_fds(inbox, 256, len(memories))
                    genuine = self._address.proves("rank", token, proof.decode("latin-1"))
                    if genuine and len(fds) == len(memories):
                        return fds
                    for fd in fds:
                        os.close(fd)
                    if genuine:
                        raise ProtocolError(
                            "descriptors were lost on the way: is this worker at its limit of open files?"
                        )
                self._listen()
