"""The asking end of a `Listener`. The kernel writes a frame straight to where it belongs, once its size is checked."""

import errno
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, Waiter, timed_out
from checkpoint_engine.base.descriptors import keep_spare_descriptors
from checkpoint_engine.base.wire import MAX_MESSAGE_BYTES
from checkpoint_engine.errors import PeerDiedError, PeerTimeoutError, ProtocolError
from checkpoint_engine.replication import zmtp
from checkpoint_engine.replication.messages import ReplyHead

R = TypeVar("R", bound=ReplyHead)


def host_and_port(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


class Connection:
    """One connection to a source rank or to a peer, read a frame at a time.

    It starts to connect at once. `greet` and `await_greeting` follow, so that many can connect side by side.
    No system call blocks for longer than a tick, so that a failure on another rank ends any wait.
    """

    def __init__(self, endpoint: str, name: str, waiter: Waiter) -> None:
        self.name = name
        self.more = False  # Whether the message that is being read has another frame.
        self.waiter = waiter
        self._greeted = False
        self._sending = threading.Lock()
        host, port = host_and_port(endpoint)
        self._loopback = host.startswith("127.") or host == "::1"
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            keep_spare_descriptors(self._socket.fileno())
            zmtp.configure(self._socket)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(TICK_S * 1e6)))
            self._socket.setblocking(False)
            if (code := self._socket.connect_ex((host, port))) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            self._socket.setblocking(True)
        except (OSError, OverflowError) as error:
            self._socket.close()
            raise self._gone(error) from None

    @property
    def idle(self) -> bool:
        """Whether it is still open, with nothing to read."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def greet(self) -> None:
        self._move(self._socket.send, memoryview(zmtp.greeting(b"DEALER")), socket.MSG_NOSIGNAL)

    def await_greeting(self) -> None:
        if not zmtp.is_signature(self._take(len(zmtp.SIGNATURE))):
            raise ProtocolError(f"{self.name} is some other program: the metas are stale")
        if not self.receive(zmtp.COMMAND).startswith(zmtp.READY):
            raise self.malformed()
        self._greeted = True

    def send(self, body: bytes) -> None:
        with self._sending:
            self._move(self._socket.send, memoryview(zmtp.header(len(body)) + body), socket.MSG_NOSIGNAL)

    def reply(self, expected: type[R]) -> R:
        """Read the reply to the oldest unanswered request. The caller reads the frames that follow."""
        if self.more:
            raise self.malformed()
        reply = wire.decode(expected, bytes(self.receive()))
        if reply.refusal is not None:
            raise ProtocolError(f"{self.name} refused: {reply.refusal[:2000]}")
        return reply

    def receive(self, kind: int = 0) -> bytearray:
        """The next frame."""
        if (nbytes := self._header(kind)) > MAX_MESSAGE_BYTES:
            raise self.malformed()
        return self._take(nbytes)

    def receive_into(self, target: memoryview) -> None:
        """The message's next frame, which must be just that long."""
        if not self.more:
            raise self.malformed()
        flags, nbytes = zmtp.LONG_HEADER.unpack(self._take(zmtp.LONG_HEADER.size))
        if (flags & ~zmtp.MORE, nbytes) != (zmtp.LONG, len(target)):
            raise self.malformed()
        self.more = bool(flags & zmtp.MORE)
        self._move(self._socket.recv_into, target, 0, socket.MSG_WAITALL)

    def malformed(self) -> ProtocolError:
        return ProtocolError(f"{self.name} sent a reply that does not fit the request")

    def send_if_possible(self, body: bytes) -> None:
        """Try to send without waiting, and ignore any failure. Any thread may call this."""
        if self._greeted and self._sending.acquire(blocking=False):
            with suppress(OSError):
                self._socket.send(zmtp.header(len(body)) + body, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            self._sending.release()

    def close(self) -> None:
        self._socket.close()

    def _header(self, kind: int) -> int:
        flags, *size = self._take(2)
        if flags & zmtp.COMMAND != kind:
            raise self.malformed()
        self.more = bool(flags & zmtp.MORE)
        return int.from_bytes([*size, *self._take(7 if flags & zmtp.LONG else 0)], "big")

    def _take(self, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self._move(self._socket.recv_into, memoryview(data), 0, socket.MSG_WAITALL)
        return data

    def _move(self, some: Callable[..., int], left: memoryview, *flags: int) -> None:
        deadline = Deadline(self.waiter.timeout_s)
        while left:
            try:
                if not (count := some(left, *flags)):
                    raise self._gone("it closed the connection")
                left = left[count:]
                deadline.renew()
            except BlockingIOError:
                if deadline.expired:
                    raise PeerTimeoutError(timed_out(f"{self.name} did not answer", deadline.seconds)) from None
            except OSError as error:
                raise self._gone(error) from None
            self.waiter.progress()

    def _gone(self, cause: object) -> PeerDiedError:
        hint = ". If it is on another host, set PS_SERVE_ADDRESS there" if self._loopback else ""
        return PeerDiedError(f"{self.name} has exited, or cannot be reached from here: {cause}{hint}")
