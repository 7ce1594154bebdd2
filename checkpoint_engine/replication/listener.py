"""The serving end of `Connection`: a TCP port whose requests are worked on side by side, and answered in order."""

import hmac
import logging
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.descriptors import keep_spare_descriptors
from checkpoint_engine.base.sockets import tcp_endpoint
from checkpoint_engine.base.threads import ThreadPool, start_loop
from checkpoint_engine.errors import CheckpointEngineError, ProtocolError, ResourceError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication import messages, zmtp
from checkpoint_engine.replication.messages import ReplyHead, RequestHead

logger = logging.getLogger(__name__)

_STOP_S = 10.0
_MOST_UNANSWERED = 64  # Requests of one connection. Each has a thread.
_MOST_STRANGERS_BYTES = 64 << 20  # What all clients that have yet to show the secret may have sent.
_CONNECTION_BYTES = 8 << 10  # What such a client's connection counts for, which bounds their number.
_READ_BYTES = 1 << 16
_MOST_BUFFERS = 1024  # In one system call.
_MOST_PACKED_BYTES = 1 << 19  # Strided frames are sent once so much is packed, which keeps them in the cache.

Frames = list[bytes | Bytes]
"""A reply. A strided array is packed only as it is sent."""

Work = Callable[[], Frames]


class _Client:
    """One accepted connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.requests = zmtp.Parser(messages.MAX_REQUEST_BYTES)
        self.replies: deque[Future[None]] = deque()  # Oldest first. Each is done when its reply has been sent.

    def hang_up(self) -> None:
        """Wakes a thread that is sending. The descriptor stays open, so that its number is not reused meanwhile."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class _Strangers:
    """The clients that have yet to show the secret, and how many bytes each counts for."""

    def __init__(self) -> None:
        self._bytes: dict[_Client, int] = {}  # Oldest first.
        self._total_bytes = 0

    def __contains__(self, client: _Client) -> bool:
        return client in self._bytes

    def count(self, client: _Client, nbytes: int) -> None:
        self._bytes[client] = self._bytes.get(client, 0) + nbytes
        self._total_bytes += nbytes

    def discard(self, client: _Client) -> None:
        self._total_bytes -= self._bytes.pop(client, 0)

    @property
    def surplus(self) -> _Client | None:
        """The oldest of these clients if together they exceed their limit of bytes, and otherwise None."""
        return next(iter(self._bytes)) if self._total_bytes > _MOST_STRANGERS_BYTES else None


class Listener:
    """Listens at `endpoint` for those who know the secret.

    One thread reads all requests. Each is then worked on and answered by a thread of its own, so hashing, encoding and
    sending use several cores, and a client that has frozen holds up no other. A client whose first request lacks the
    secret gets no thread: it is refused and dropped.

    Args:
        take: Is given each request, in order, and must not wait. It returns the work of the reply, if there is one,
            and that work is always done. An error of either is sent as a refusal.
        patience_s: A client that takes no byte of a reply for so long is dropped.
        tend: Is called between requests, and returns after how many seconds it must be called again.
    """

    def __init__(
        self,
        address: str,
        secret: str,
        take: Callable[[bytes], Work | None],
        patience_s: float,
        tend: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._secret, self._take, self._patience_s, self._tend = secret.encode(), take, patience_s, tend
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            self._socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise ResourceError(f"cannot listen at {address}: {error.strerror}. See PS_SERVE_ADDRESS") from error
        self._socket.setblocking(False)
        self.endpoint = tcp_endpoint(*self._socket.getsockname()[:2])
        self._clients: dict[int, _Client] = {}
        self._strangers = _Strangers()
        self._events = select.epoll()
        self._events.register(self._socket, select.EPOLLIN)
        self._is_closed = False
        self._threads = ThreadPool("send-blocks")
        self._thread = start_loop("serve-blocks", self._serve)

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._thread.join(_STOP_S)
        self._threads.close(_STOP_S)

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                for fd, _ in self._events.poll(self._tend()):
                    if fd == self._socket.fileno():
                        self._accept()
                    elif not self._read(self._clients[fd]):
                        self._drop(fd)
                while stranger := self._strangers.surplus:
                    self._drop(stranger.socket.fileno())
        finally:
            for fd in list(self._clients):
                self._drop(fd)
            self._events.close()
            self._socket.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            if not self._is_closed:  # The process may be out of descriptors, and the client then stays in the queue.
                time.sleep(TICK_S)
            return
        keep_spare_descriptors(connection.fileno())
        client = self._clients[connection.fileno()] = _Client(connection)
        self._strangers.count(client, _CONNECTION_BYTES)
        self._events.register(connection, select.EPOLLIN)
        with suppress(OSError):  # The next read finds the connection broken.
            zmtp.configure(connection)
            connection.setblocking(True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(self._patience_s), 0))
            connection.send(zmtp.greeting(b"ROUTER"), socket.MSG_NOSIGNAL)

    def _drop(self, fd: int) -> None:
        client = self._clients.pop(fd)
        self._strangers.discard(client)
        self._events.unregister(fd)
        client.hang_up()
        if client.replies:
            client.replies[-1].add_done_callback(lambda _: client.socket.close())
        else:
            client.socket.close()

    def _read(self, client: _Client) -> bool:
        """False if the client has gone, or does not keep to the protocol."""
        try:
            data = client.socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
            bodies = client.requests.feed(data)
        except BlockingIOError:
            return True
        except (OSError, ProtocolError):
            return False
        if client in self._strangers:
            self._strangers.count(client, len(data))
            if bodies and not self._welcome(client, bodies[0]):
                return False
        for body in bodies:
            while client.replies and client.replies[0].done():
                client.replies.popleft()
            if len(client.replies) >= _MOST_UNANSWERED:
                return False
            if work := self._admit(body):
                before = client.replies[-1] if client.replies else None
                try:
                    client.replies.append(self._threads.submit(partial(_answer, client, work, before)))
                except RuntimeError as error:  # The process is at its limit of threads.
                    logger.warning("a request for blocks is dropped: %s", error)
                    with suppress(Exception):
                        work()  # It lets go of what `take` has taken.
                    return False
        return bool(data)

    def _welcome(self, client: _Client, body: bytes) -> bool:
        """Whether a client's first request has the secret. If not, the client is told why."""
        try:
            self._check_head(body)
        except ProtocolError as error:
            refusal = ReplyHead(refusal=str(error)).encode()
            with suppress(OSError):
                client.socket.send(zmtp.header(len(refusal)) + refusal, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            return False
        self._strangers.discard(client)
        return True

    def _check_head(self, body: bytes) -> None:
        head = wire.decode(RequestHead, body)
        if not hmac.compare_digest(head.secret.encode(), self._secret):
            raise ProtocolError("wrong secret: the metas have been altered, or are those of an earlier job")
        if head.protocol != messages.PROTOCOL:
            raise ProtocolError(f"it speaks protocol version {messages.PROTOCOL}, not {head.protocol}")

    def _admit(self, body: bytes) -> Work | None:
        try:
            self._check_head(body)
            return self._take(body)
        except Exception as error:
            refusal = _refusal(error)
            return lambda: refusal


def _refusal(error: Exception) -> Frames:
    if isinstance(error, CheckpointEngineError):
        return [ReplyHead(refusal=str(error)).encode()]
    logger.error("cannot serve a request for blocks", exc_info=error)
    return [ReplyHead(refusal=repr(error)).encode()]


def _answer(client: _Client, work: Work, before: "Future[None] | None") -> None:
    try:
        frames = work()
    except Exception as error:
        frames = _refusal(error)
    if before is not None:
        before.exception()
    try:
        _send(client.socket, frames)
    except Exception:
        client.hang_up()  # Nothing may follow half a reply.


def _send(connection: socket.socket, frames: Frames) -> None:
    """Send a reply in few system calls, since a thread of a busy process waits for the GIL after each."""
    buffers, packed_bytes = deque[memoryview](), 0
    for number, frame in enumerate(frames, 1):
        data = memoryview(frame) if isinstance(frame, bytes) else frame.ravel().data
        buffers += memoryview(zmtp.header(len(data), zmtp.MORE if number < len(frames) else 0)), data
        packed_bytes += 0 if isinstance(frame, bytes) or frame.flags.c_contiguous else len(data)
        if number == len(frames) or len(buffers) >= _MOST_BUFFERS or packed_bytes >= _MOST_PACKED_BYTES:
            packed_bytes = 0
            while buffers:
                sent = connection.sendmsg(buffers, (), socket.MSG_NOSIGNAL)
                while buffers and sent >= len(buffers[0]):
                    sent -= len(buffers.popleft())
                if buffers:
                    buffers[0] = buffers[0][sent:]
