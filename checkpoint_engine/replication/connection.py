"""A ZeroMQ DEALER on a plain TCP socket: ZMTP 3.0 with the NULL mechanism, which is a greeting and sized frames.

This is the one socket that does not use pyzmq, for two reasons. libzmq reads every frame into memory of its own, so
even `recv_into` is a second copy, which costs a joiner half as much CPU time again (docs/replication.md has figures).
And it takes in a whole message before handing over any of it, with a limit on each frame but none on their number.
Here the kernel writes a frame straight to where it belongs, and its size is checked before any of it is read.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from checkpoint_engine.base.deadline import TICK_S, Deadline, Waiter, timed_out
from checkpoint_engine.base.wire import MAX_MESSAGE_BYTES
from checkpoint_engine.errors import PeerDiedError, PeerTimeoutError, ProtocolError

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"


def _frame(body: bytes, flags: int = 0) -> bytes:
    return struct.pack(">BQ", flags | _LONG, len(body)) + body


class Connection:
    """One joining rank's connection to one source rank, read a frame at a time.

    It starts to connect at once. `greet` and `await_greeting` follow, so that many can connect side by side.
    No system call blocks for longer than a tick, so that a failure on another rank ends any wait.
    """

    def __init__(self, endpoint: str, name: str, waiter: Waiter) -> None:
        self.name = name
        self.more = False  # Whether the message that is being read has another frame.
        self.waiter = waiter
        self._greeted = False
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        self._loopback = host.startswith(("127.", "[::1]"))
        self._socket = socket.socket(socket.AF_INET6 if "[" in host else socket.AF_INET)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(TICK_S * 1e6)))
            self._socket.setblocking(False)
            if (code := self._socket.connect_ex((host.strip("[]"), int(port)))) not in (0, errno.EINPROGRESS):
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
        self._move(self._socket.send, memoryview(_GREETING + _frame(_READY, _COMMAND)), socket.MSG_NOSIGNAL)

    def await_greeting(self) -> None:
        greeting = bytes(self._take(len(_GREETING)))
        if (greeting[0], greeting[9], greeting[12:17]) != (0xFF, 0x7F, b"NULL\0") or greeting[10] < 3:
            raise ProtocolError(f"{self.name} is some other program: the metas are stale")
        if not self.receive(_COMMAND).startswith(_READY[:6]):
            raise self.malformed()
        self._greeted = True

    def send(self, body: bytes) -> None:
        self._move(self._socket.send, memoryview(_frame(body)), socket.MSG_NOSIGNAL)

    def receive(self, kind: int = 0) -> bytearray:
        """The next frame."""
        if (nbytes := self._header(kind)) > MAX_MESSAGE_BYTES:
            raise self.malformed()
        return self._take(nbytes)

    def receive_into(self, target: memoryview) -> None:
        """The message's next frame, which must be just that long."""
        if not self.more or self._header(0) != len(target):
            raise self.malformed()
        self._move(self._socket.recv_into, target, 0, socket.MSG_WAITALL)

    def malformed(self) -> ProtocolError:
        return ProtocolError(f"{self.name} sent a reply that does not fit the request")

    def send_if_possible(self, body: bytes) -> None:
        with suppress(OSError):
            if self._greeted:
                self._socket.send(_frame(body), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()

    def _header(self, kind: int) -> int:
        flags, *size = self._take(2)
        if flags & _COMMAND != kind:
            raise self.malformed()
        self.more = bool(flags & _MORE)
        return int.from_bytes([*size, *self._take(7 if flags & _LONG else 0)], "big")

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
