"""A worker's connection to a rank during one session: the handshake, and waits that end when the rank fails."""

import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.base.narration import share_done
from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.sockets import Dealer
from checkpoint_engine.base.wire import M
from checkpoint_engine.errors import (
    DisagreementError,
    Failure,
    FailureKind,
    PeerTimeoutError,
    ProtocolError,
    WorkerState,
)
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Abort, Close, Commit, Credentials, Hello, Letter, Ping, Welcome

_MARGIN_S = 1.0  # Beyond the timeout. A rank that is waiting pings, so only a frozen one is silent for so long.
_VISIT_S = 3.0
_TICK_MS = int(TICK_S * 1000)


class Ended(Exception):
    """The update has failed, here or elsewhere. If `rank_is_gone`, the rank does not know that."""

    def __init__(self, abort: Abort, rank_is_gone: bool = False) -> None:
        self.abort, self.rank_is_gone = abort, rank_is_gone


class RankConnection:
    """A worker's end of one session, for one thread at a time.

    The caller keeps `dealer` for the next session, or closes it.
    """

    rank: Welcome  # Set by `greet`.

    def __init__(self, dealer: Dealer, address: Address) -> None:
        self.timeout_s = address.timeout_s
        self.step = "connect"
        self.state: WorkerState = "untouched"
        self.pinged_at = time.monotonic()
        self.silence = Deadline(address.timeout_s + _MARGIN_S)
        self.silent_s = 0.0  # How long the rank had sent nothing when the socket was last read.
        self._address = address
        self._dealer = dealer
        self._poller = zmq.Poller()
        self._poller.register(dealer.socket, zmq.POLLIN)
        self._poller.register(dealer.monitor, zmq.POLLIN)
        self._inbox: deque[Letter] = deque()
        self._tick = Deadline(TICK_S)
        self._found_dead = False
        self._ping = Deadline(TICK_S)

    def greet(self, device_id: str) -> None:
        """Prove that this worker knows the secret, and have the rank prove it too."""
        nonce, address = secrets.token_hex(16), self._address
        hello = Hello(
            protocol=wire.PROTOCOL,
            ticket=address.ticket,
            nonce=nonce,
            proof=address.proof("worker", nonce),
            engine=address.engine,
            process=Process.current(),
            host=host_id(),
            device_id=device_id,
        )
        self._dealer.send([hello.encode()])
        # The engine serves nothing during this call, so it must not wait long for a mere check.
        deadline, claim = Deadline(_VISIT_S) if address.operation == "visit" else self.silence, None
        while claim is None or claim.nonce != nonce:  # The other messages are left from an earlier session.
            frame = self._first_frame(deadline)
            with suppress(ProtocolError):
                claim = wire.decode(Credentials, frame)
        if not claim.proof:
            raise ProtocolError(f"the rank at {address.endpoint} serves no update with this secret: it has ended")
        if not address.proves("rank", nonce, claim.proof):
            raise ProtocolError(f"whoever listens at {address.endpoint} does not have the secret in this address")
        if claim.protocol != wire.PROTOCOL:
            raise DisagreementError(f"the rank speaks protocol version {claim.protocol}, this worker {wire.PROTOCOL}")
        self.rank = wire.decode(Welcome, frame)
        self.silence.renew()

    def _first_frame(self, deadline: Deadline) -> bytes:
        address = self._address
        while True:
            lost = self._dealer.lost
            if frames := self._dealer.receive():
                return frames[0]
            if lost and not address.paired:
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
            if deadline.expired:
                what = f"the rank at {address.endpoint} did not answer"
                is_visit = address.operation == "visit"
                raise PeerTimeoutError(
                    f"{what} within {_VISIT_S:g} s" if is_visit else timed_out(what, address.timeout_s)
                )
            self._poller.poll(_TICK_MS)

    def send(self, message: wire.Message, *frames: bytes) -> None:
        self._dealer.send(Letter.frames_of(message, *frames))

    def expect(self, expected: type[M]) -> tuple[M, list[bytes]]:
        self.silence.renew()
        self._listen()
        while not self._inbox:
            self._poller.poll(_TICK_MS)
            self._listen()
        if not (letter := self._inbox.popleft()).is_a(expected):
            raise ProtocolError(f"the rank sent {letter} out of turn")
        return letter.read(expected), letter.frames

    @property
    def has_message(self) -> bool:
        self._listen()
        return bool(self._inbox)

    def next_letter(self, interrupt: socket.socket) -> Letter | None:
        """The rank's next message. None if none comes within a tick, or before `interrupt` has input."""
        if not self._inbox:
            self._poller.register(interrupt.fileno(), zmq.POLLIN)
            self._poller.poll(_TICK_MS)
            self._poller.unregister(interrupt.fileno())
            self._listen()
        return self._inbox.popleft() if self._inbox else None

    def progress(self) -> None:
        if self._ping.expired:
            self._ping.renew()
            self.send(Ping(share_done=share_done()))
            self._listen()

    def await_verdict(self) -> NoReturn:
        self.silence.renew()
        while True:
            if any(letter.is_a(Close) for letter in self._inbox):
                self._give_up("error", "it has ended the session")
            self._inbox.clear()
            self._listen()
            self._poller.poll(_TICK_MS)

    def _listen(self) -> None:
        """Read all that has come, so that an abort overtakes the buckets before it.

        Reading stops at a Commit or a Close, which must take effect whatever follows.
        """
        gone = self._dealer.lost
        if self._tick.expired:
            self._tick.renew()
            gone |= self._found_dead  # The rank's last messages have had a tick to arrive.
            self._found_dead = self.rank.process.dead
        while not self._is_concluded and (frames := self._dealer.receive()):
            self.silence.renew()
            if len(frames) < 2:
                raise ProtocolError("malformed message")
            letter = Letter(frames[0], frames[1], frames[2:])
            if letter.is_a(Abort):
                self._inbox.clear()
                raise Ended(letter.read(Abort))
            if letter.is_a(Ping):
                self.pinged_at = time.monotonic()
            else:
                self._inbox.append(letter)
        self.silent_s = self.silence.waited_s
        if gone and not self._is_concluded:
            self._give_up("died", "its process exited, or it closed the connection")
        if self.silence.expired:
            self._give_up("timeout", timed_out("it sent nothing", self._address.timeout_s))

    @property
    def _is_concluded(self) -> bool:
        return bool(self._inbox) and (self._inbox[-1].is_a(Commit) or self._inbox[-1].is_a(Close))

    def _give_up(self, kind: FailureKind, cause: str) -> NoReturn:
        failure = Failure(self.rank.rank, "rank", kind, self.step, cause)
        raise Ended(Abort(failures=(failure,), workers={self.rank.rank: self.state}), rank_is_gone=True)

    def receive_descriptors(self, count: int, ask: Callable[[str], wire.Message]) -> list[int]:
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
            self.send(ask(token))
            self.silence.renew()
            while True:
                if inbox.fileno() in dict(self._poller.poll(_TICK_MS)):
                    proof, fds, _, _ = socket.recv_fds(inbox, 256, count)
                    genuine = self._address.proves("rank", token, proof.decode("latin-1"))
                    if genuine and len(fds) == count:
                        return fds
                    for fd in fds:
                        os.close(fd)
                    if genuine:
                        raise ProtocolError(
                            "descriptors were lost on the way: is this worker at its limit of open files?"
                        )
                self._listen()
