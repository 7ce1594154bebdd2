"""How ranks meet at the master's port.

The port is open only until all have come. So another server can use it next, and the secret of the control
channel, which is handed out here, cannot be asked for later.
"""

import errno
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from checkpoint_engine import errors
from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.sockets import is_loopback
from checkpoint_engine.errors import Failure, name_ranks

_MAX_GREETING_BYTES = 1 << 16
_MAX_ROSTER_BYTES = 1 << 26
_RETRY_S = 0.05


class Member(wire.Message):
    """One rank of the job, as all ranks know it."""

    rank: int
    world_size: int
    device_id: str
    host: str
    process: Process
    address: str = "127.0.0.1"  # Where the other ranks reach it.
    master_address: str = "127.0.0.1"  # Where it reaches rank 0.


class _Versioned(wire.Message):
    """What every release can read of a greeting."""

    checkpoint_engine_protocol: int
    rank: int


class _Greeting(_Versioned):
    member: Member


class Roster(wire.Message):
    """What the rendezvous gives every rank: all members in rank order, and the way into the control channel."""

    members: list[Member]
    hub_port: int
    secret: str


class _Reply(wire.Message):
    roster: Roster | None = None
    failure: Failure | None = None
    error: str = ""  # The failure in words, which is all that ranks of different releases can tell each other.


def host_rendezvous(
    me: Member, address: str, port: int, timeout_s: float, open_hub: Callable[[str], tuple[int, str]]
) -> Roster:
    """On rank 0. `open_hub` is given the address to listen at, and returns the hub's port and secret."""
    with ExitStack() as stack:
        peers: dict[socket.socket, Member | None] = {}
        try:
            with _listen(address, port) as listener:
                _collect(me, listener, peers, stack, Deadline(timeout_s))
                everywhere = listener.getsockname()[0]
            members = _choose_addresses(me, [member for member in peers.values() if member])
            reached_at = {member.master_address for member in members[1:]}
            hub_port, secret = open_hub(reached_at.pop() if len(reached_at) == 1 else everywhere)
        except BaseException as error:
            told = error
            if not isinstance(error, errors.CheckpointEngineError):
                told = errors.RemoteError(f"rank 0 gave up before all ranks had met: {error!r}")
            failure = Failure.caught(told, 0, "rank", "rendezvous")
            _answer(peers, _Reply(failure=failure, error=str(failure.as_error())), timeout_s)
            raise
        roster = Roster(members=members, hub_port=hub_port, secret=secret)
        _answer(peers, _Reply(roster=roster), timeout_s)
        return roster


def _answer(peers: Iterable[socket.socket], reply: _Reply, timeout_s: float) -> None:
    data = reply.encode() + b"\n"
    for peer in peers:
        with suppress(OSError):
            peer.settimeout(timeout_s)
            peer.sendall(data)


def _listen(address: str, port: int) -> socket.socket:
    # A host's own name may resolve to loopback on it and to another address elsewhere, so only a literal counts.
    try:
        if is_loopback(address):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, port), family=family, backlog=4096)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True)
        return socket.create_server(("0.0.0.0", port), backlog=4096)
    except OSError as error:
        raise errors.ResourceError(
            f"rank 0 cannot listen at port {port}: {error.strerror}. Choose another with master_port="
        ) from error


def _collect(
    me: Member,
    listener: socket.socket,
    peers: dict[socket.socket, Member | None],
    stack: ExitStack,
    deadline: Deadline,
) -> None:
    selector = stack.enter_context(selectors.DefaultSelector())
    selector.register(listener, selectors.EVENT_READ)
    missing = set(range(1, me.world_size))
    while missing:
        if deadline.expired:
            what = f"{name_ranks(sorted(missing))} did not create a ParameterServer"
            raise errors.PeerTimeoutError(timed_out(what, deadline.seconds))
        for key, _ in selector.select(min(deadline.left_s, 60)):
            peer = key.fileobj
            assert isinstance(peer, socket.socket)
            if peer is listener:
                selector.register(stack.enter_context(listener.accept()[0]), selectors.EVENT_READ, bytearray())
                continue
            chunk = b""
            with suppress(OSError):
                chunk = peer.recv(_MAX_GREETING_BYTES)
            if member := peers.get(peer):
                raise errors.PeerDiedError(f"rank {member.rank} exited before all ranks had met")
            key.data.extend(chunk)
            if chunk and not chunk.endswith(b"\n") and len(key.data) < _MAX_GREETING_BYTES:
                continue
            try:
                versioned = wire.decode(_Versioned, bytes(key.data))
            except errors.ProtocolError:  # A stray, such as a port scanner.
                selector.unregister(peer)
                peer.close()
                continue
            peers[peer] = None
            peers[peer] = _admit(me, versioned, bytes(key.data), missing)
            deadline.renew()


def _admit(me: Member, versioned: _Versioned, greeting: bytes, missing: set[int]) -> Member:
    rank, theirs = versioned.rank, versioned.checkpoint_engine_protocol
    if theirs != wire.PROTOCOL:
        raise errors.DisagreementError(
            f"rank {rank} speaks protocol version {theirs}, but rank 0 version {wire.PROTOCOL}: "
            "install the same release of checkpoint-engine everywhere"
        )
    member = wire.decode(_Greeting, greeting).member
    if member.world_size != me.world_size:
        raise errors.DisagreementError(f"world_size is {member.world_size} on rank {rank}, {me.world_size} on rank 0")
    if rank not in missing:
        raise errors.DisagreementError(f"two processes say that they are rank {rank}: do two jobs share a port?")
    if member.device_id[:3] != me.device_id[:3]:
        raise errors.DisagreementError(f"rank {rank} is on {member.device_id}, but rank 0 on {me.device_id}")
    missing.remove(rank)
    return member


def _choose_addresses(me: Member, peers: list[Member]) -> list[Member]:
    """One host stays on loopback. Otherwise rank 0's host uses the address at which the others reached it."""
    outside = next((peer.master_address for peer in peers if peer.host != me.host), "127.0.0.1")
    return [
        member.model_copy(update={"address": outside}) if member.host == me.host else member
        for member in sorted([me, *peers], key=lambda member: member.rank)
    ]


def join_rendezvous(me: Member, address: str, port: int, timeout_s: float) -> Roster:
    with _connect(address, port, Deadline(timeout_s)) as connection:
        seen = {"address": connection.getsockname()[0], "master_address": connection.getpeername()[0]}
        greeting = _Greeting(checkpoint_engine_protocol=wire.PROTOCOL, rank=me.rank, member=me.model_copy(update=seen))
        try:
            connection.settimeout(2 * timeout_s + 1)  # Rank 0 gives up first, and knows who is missing.
            connection.sendall(greeting.encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline(_MAX_ROSTER_BYTES)
        except TimeoutError:
            raise errors.PeerTimeoutError(timed_out("rank 0 did not answer", timeout_s)) from None
        except OSError:
            line = b""
    if not line:
        raise errors.PeerDiedError(f"rank 0 exited before all ranks had met, or another program has port {port}")
    reply = wire.decode(_Reply, line)
    if reply.roster is None:
        raise reply.failure.as_error() if reply.failure else errors.DisagreementError(reply.error)
    return reply.roster


def _connect(address: str, port: int, deadline: Deadline) -> socket.socket:
    trouble: object = "no answer"
    while not deadline.expired:
        try:
            connection = socket.create_connection((address, port), max(deadline.left_s, _RETRY_S))
            if connection.getsockname() != connection.getpeername():  # TCP can connect a socket to itself.
                return connection
            connection.close()
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT or (error.errno == errno.EADDRNOTAVAIL and is_loopback(address)):
                raise errors.ResourceError(f"this host cannot connect to {address}: {error.strerror}") from error
            trouble = error  # Also an unknown name: an orchestrator may publish it only once rank 0 runs.
        time.sleep(_RETRY_S)
    raise errors.PeerTimeoutError(timed_out(f"rank 0 did not appear at {address}:{port} ({trouble})", deadline.seconds))
