"""ZeroMQ sockets that never block, never drop, and can tell that a peer is gone; and the names of hosts."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from socket import inet_aton
from socket import socket as PlainSocket

import zmq

from checkpoint_engine.base.wire import MAX_MESSAGE_BYTES
from checkpoint_engine.errors import UsageError

_POLLIN = int(zmq.POLLIN)  # Arithmetic on pyzmq's enums costs more than the system calls.

KEEP_ALIVE: Mapping[int, int] = {zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 60, zmq.TCP_KEEPALIVE_INTVL: 10}
"""For a link that may be idle for hours: firewalls then keep it, and a lost host ends it within three minutes."""


def _open(context: "zmq.Context[zmq.Socket[bytes]]", kind: int, ipv6: bool) -> "zmq.Socket[bytes]":
    socket = context.socket(kind)
    socket.set(zmq.SNDHWM, 0)
    socket.set(zmq.RCVHWM, 0)
    socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    # Queued messages are still sent, and a frozen peer delays an exit by no more than this.
    socket.set(zmq.LINGER, 1000)
    socket.set(zmq.IPV6, ipv6)
    return socket


def _receive(socket: "zmq.Socket[bytes]") -> list[bytes] | None:
    return socket.recv_multipart() if _readable(socket) else None


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(zmq.zmq_poll([(socket, _POLLIN)], 0))


def free_port() -> int:
    """A TCP port that nothing on this host has just now."""
    with PlainSocket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class Router:
    """The listening end, which any number of `Dealer`s connect to. The caller binds `socket`."""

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

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        identity: bytes | None = None,
        options: Mapping[int, int] | None = None,
    ) -> None:
        self.socket = _open(context, zmq.DEALER, ipv6="[" in endpoint)
        self.socket.set(zmq.RECONNECT_IVL, 1 << 30)  # Turning it off instead would discard unread messages.
        for option, value in (options or {}).items():
            self.socket.set(option, value)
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


def parse_host(text: str, setting: str) -> str:
    """A host's name or address, without the brackets that IPv6 has in URLs. Raises if no lookup could make it work."""
    host = text.strip()
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    with suppress(ValueError, OSError):
        if ":" in host:
            ipv6 = ipaddress.IPv6Address(host)
            if not ipv6.is_multicast and (ipv6.scope_id or not ipv6.is_link_local):
                return host
        elif re.fullmatch(r"[0-9.]+", host):
            ipv4 = ipaddress.IPv4Address(inet_aton(host))
            if not ipv4.is_multicast and str(ipv4) != "255.255.255.255":
                return host
        elif re.fullmatch(rb"[\w.-]+", host.encode("idna")) and not host.lower().rstrip(".").endswith(".invalid"):
            return host
    raise UsageError(
        f"{setting}={text!r} cannot be reached: give one host's name or IP address, with no scheme or port"
    )


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def tcp_endpoint(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
