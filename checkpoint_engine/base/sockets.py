"""ZeroMQ sockets that never block, never drop, and can tell that a peer is gone."""

from collections.abc import Sequence

import zmq

from checkpoint_engine.base.wire import MAX_MESSAGE_BYTES

_POLLIN = int(zmq.POLLIN)  # Arithmetic on pyzmq's enums costs more than the system calls.


def _open(context: "zmq.Context[zmq.Socket[bytes]]", kind: int, ipv6: bool) -> "zmq.Socket[bytes]":
    socket = context.socket(kind)
    socket.set(zmq.SNDHWM, 0)
    socket.set(zmq.RCVHWM, 0)
    socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    socket.set(zmq.LINGER, 1000)  # Last words get out, and a frozen peer delays an exit by no more than this.
    socket.set(zmq.IPV6, ipv6)
    return socket


def _receive(socket: "zmq.Socket[bytes]") -> list[bytes] | None:
    return socket.recv_multipart() if _readable(socket) else None


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(zmq.zmq_poll([(socket, _POLLIN)], 0))


class Router:
    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", ipv6: bool = False) -> None:
        self.socket = _open(context, zmq.ROUTER, ipv6)
        self.socket.set(zmq.ROUTER_MANDATORY, 1)

    def send(self, peer: bytes, frames: Sequence[bytes | memoryview], copy: bool = True) -> bool:
        """False if the peer is not connected."""
        try:
            self.socket.send_multipart([peer, *frames], zmq.NOBLOCK, copy=copy)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def receive(self) -> list[bytes] | None:
        """The sender's identity and its frames, if a message waits."""
        return _receive(self.socket)

    def close(self) -> None:
        self.socket.close()


class Dealer:
    """One connection. It is lost for good once it is refused or broken."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", endpoint: str, identity: bytes | None = None) -> None:
        self.socket = _open(context, zmq.DEALER, ipv6="[" in endpoint)
        self.socket.set(zmq.RECONNECT_IVL, 1 << 30)  # Turning it off instead would discard unread messages.
        if identity:
            self.socket.set(zmq.IDENTITY, identity)
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        try:
            self.socket.connect(endpoint)
        except BaseException:
            self.close(0)
            raise

    @property
    def lost(self) -> bool:
        return _readable(self.monitor)

    def send(self, frames: Sequence[bytes]) -> None:
        self.socket.send_multipart(frames)

    def receive(self) -> list[bytes] | None:
        return _receive(self.socket)

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms)


def tcp_endpoint(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
