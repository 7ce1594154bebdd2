"""ZeroMQ's wire protocol on a plain TCP socket: ZMTP 3.0 with the NULL mechanism, which is a greeting and sized frames.

Blocks do not go through pyzmq. libzmq reads every frame into memory of its own, so even `recv_into` is a second copy:
with pyzmq 27.3 on an AMD EPYC, receiving 988 MB took 0.54 s of CPU time, against 0.35 s on a plain socket. libzmq also
takes in a whole message before handing over any of it, with a limit on each frame but none on their number. And it
sends from its own thread, long after the bytes were hashed and left the cache.
"""

import socket
import struct

from checkpoint_engine.errors import ProtocolError

MORE, LONG, COMMAND = 1, 2, 4
LONG_HEADER = struct.Struct(">BQ")
SIGNATURE = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
READY = b"\x05READY"


def header(nbytes: int, flags: int = 0) -> bytes:
    return LONG_HEADER.pack(flags | LONG, nbytes)


def greeting(socket_type: bytes) -> bytes:
    ready = READY + b"\x0bSocket-Type" + len(socket_type).to_bytes(4, "big") + socket_type
    return SIGNATURE + header(len(ready), COMMAND) + ready


def is_signature(data: bytes | bytearray) -> bool:
    return (data[0], data[9], data[12:17]) == (0xFF, 0x7F, b"NULL\0") and data[10] >= 3


def configure(connection: socket.socket) -> None:
    """Short messages leave at once, and a connection that is idle for hours notices a lost host."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)


class Parser:
    """Cuts what a client sends into its messages, each of which must be one frame."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._data = bytearray()
        self._is_greeted = False

    def feed(self, more: bytes) -> list[bytes]:
        """The messages that these bytes complete."""
        data, bodies = self._data, []
        data += more
        if not self._is_greeted and len(data) >= len(SIGNATURE):
            if not is_signature(data):
                raise ProtocolError("the client is some other program")
            del data[: len(SIGNATURE)]
            self._is_greeted = True
        while self._is_greeted and data and len(data) >= (start := LONG_HEADER.size if data[0] & LONG else 2):
            nbytes = int.from_bytes(data[1:start], "big")
            if data[0] & MORE or nbytes > self._most_bytes:
                raise ProtocolError("a request is too long, or has several frames")
            if len(data) < start + nbytes:
                break
            if not data[0] & COMMAND:
                bodies.append(bytes(data[start : start + nbytes]))
            del data[: start + nbytes]
        return bodies
