"""How ranks meet: each greets rank 0, which answers with the roster once all have come.

Rank 0 listens at a port that every rank was given, or at a free one that it announces in the default process group's
store. No rank can tell whether the others share its store. So if a rendezvous through the store is not complete after
a short delay, both sides also try the fallback port, which is where a rank with no default group goes.

A port is open only until all have come. So another server can use it next, and the secret of the control
channel, which is handed out here, cannot be asked for later.
"""

import errno
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple, TypeAlias

from checkpoint_engine import errors
from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.sockets import is_loopback
from checkpoint_engine.cluster.announcement import LOOPBACK, AnnouncementReader, Announcer, StoreMaster
from checkpoint_engine.errors import Failure, name_ranks

_MAX_GREETING_BYTES = 1 << 16
_MAX_ROSTER_BYTES = 1 << 26
_RETRY_S = 0.05
_SLOWEST_POLL_S = 0.5
_CONNECT_S = 5
_FALLBACK_DELAY_S = 2
_RECEIPT = b"\x06"
_REPLY_START = b'{"roster":'  # How a rank 0 of an earlier release, which sends no receipt, begins its refusal.

Master: TypeAlias = tuple[str, int] | StoreMaster
"""Where ranks meet: a host and a port, or the store in which rank 0 announces them."""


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
    # Set by a rank that is searching for rank 0, and needs a receipt to know that it has found it: the announcement's
    # token, or "" at the fallback port.
    token: str | None = None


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


class _Listeners:
    """Rank 0's listening sockets, which it registers with `selector`."""

    def __init__(self, master: Master, selector: selectors.BaseSelector, stack: ExitStack, timeout_s: float) -> None:
        self.tokens: dict[socket.socket, str] = {}  # The token that a greeting must have at each socket.
        self.trouble = ""  # Why the fallback port is not open, as the end of an error message.
        self._selector, self._stack = selector, stack
        self._announcer: Announcer | None = None
        self._fallback: tuple[str, int] | None = None
        self._fallback_delay = Deadline(_fallback_delay_s(timeout_s))
        if isinstance(master, StoreMaster):
            listener = self._open(address := master.own_address(), 0)
            self._announcer = stack.enter_context(closing(Announcer(master, address, listener.getsockname()[1])))
            self.tokens[listener] = self._announcer.token
            if master.fallback_port:
                self._fallback = master.address or LOOPBACK, master.fallback_port
        else:
            listener = self._open(*master)
        self.bound_address: str = listener.getsockname()[0]

    def _open(self, address: str, port: int) -> socket.socket:
        listener = self._stack.enter_context(_listen(address, port))
        self._selector.register(listener, selectors.EVENT_READ)
        self.tokens[listener] = ""
        return listener

    def tick(self) -> None:
        """Raise if the announcement has failed, and open the fallback port when it is due."""
        if self._announcer:
            self._announcer.check()
        if self._fallback and self._fallback_delay.expired:
            fallback, self._fallback = self._fallback, None
            try:
                self._open(*fallback)
            except errors.ResourceError as error:
                self.trouble = f". Ranks outside rank 0's default process group cannot come, because {error}"


def _fallback_delay_s(timeout_s: float) -> float:
    return min(_FALLBACK_DELAY_S, timeout_s / 4)


def host_rendezvous(me: Member, master: Master, timeout_s: float, open_hub: Callable[[str], tuple[int, str]]) -> Roster:
    """Run the rendezvous on rank 0. `open_hub` takes the address to listen at, and returns a port and a secret."""
    with ExitStack() as stack:
        peers: dict[socket.socket, Member | None] = {}
        try:
            with selectors.DefaultSelector() as selector, ExitStack() as listening:
                listeners = _Listeners(master, selector, listening, timeout_s)
                _collect(me, listeners, selector, peers, stack, Deadline(timeout_s))
            members = _choose_addresses(me, [member for member in peers.values() if member])
            reached_at = {member.master_address for member in members[1:]}
            hub_port, secret = open_hub(reached_at.pop() if len(reached_at) == 1 else listeners.bound_address)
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
    listeners: _Listeners,
    selector: selectors.BaseSelector,
    peers: dict[socket.socket, Member | None],
    stack: ExitStack,
    deadline: Deadline,
) -> None:
    missing = set(range(1, me.world_size))
    searchers: set[tuple[int, Process]] = set()
    while missing:
        if deadline.expired:
            what = f"{name_ranks(sorted(missing))} did not create a ParameterServer"
            raise errors.PeerTimeoutError(timed_out(what, deadline.seconds) + listeners.trouble)
        listeners.tick()
        for key, _ in selector.select(min(deadline.left_s, TICK_S)):
            peer = key.fileobj
            assert isinstance(peer, socket.socket)
            if peer in listeners.tokens:
                accepted = stack.enter_context(peer.accept()[0])
                selector.register(accepted, selectors.EVENT_READ, (bytearray(), listeners.tokens[peer]))
                continue
            chunk = b""
            with suppress(OSError):
                chunk = peer.recv(_MAX_GREETING_BYTES)
            if member := peers.get(peer):
                raise errors.PeerDiedError(f"rank {member.rank} exited before all ranks had met")
            greeting, token = key.data
            greeting.extend(chunk)
            if chunk and not chunk.endswith(b"\n") and len(greeting) < _MAX_GREETING_BYTES:
                continue
            if (versioned := _screen(bytes(greeting), token, searchers)) is None:
                selector.unregister(peer)
                peer.close()
                continue
            if versioned.token is not None:
                with suppress(OSError):
                    peer.sendall(_RECEIPT)
            peers[peer] = None
            peers[peer] = _admit(me, versioned, bytes(greeting), missing)
            deadline.renew()


def _screen(greeting: bytes, token: str, searchers: set[tuple[int, Process]]) -> _Versioned | None:
    """Decode a greeting. Returns None for a port scanner, a stale token, or a rank that came by both ports."""
    try:
        versioned = wire.decode(_Versioned, greeting)
        if (versioned.token or "") != token:
            return None
        if versioned.token is not None and versioned.checkpoint_engine_protocol == wire.PROTOCOL:
            searcher = versioned.rank, wire.decode(_Greeting, greeting).member.process
            if searcher in searchers:
                return None
            searchers.add(searcher)
    except errors.ProtocolError:
        return None
    return versioned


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


def join_rendezvous(me: Member, master: Master, timeout_s: float) -> Roster:
    deadline = Deadline(timeout_s)
    connection = _search(me, master, deadline) if isinstance(master, StoreMaster) else _connect(*master, deadline)
    with connection:
        try:
            connection.settimeout(2 * timeout_s + 1)  # Rank 0 gives up first, and knows who is missing.
            if not isinstance(master, StoreMaster):
                _greet(connection, me, None)
            with connection.makefile("rb") as stream:
                line = stream.readline(_MAX_ROSTER_BYTES).removeprefix(_RECEIPT)
        except TimeoutError:
            raise errors.PeerTimeoutError(timed_out("rank 0 did not answer", timeout_s)) from None
        except OSError:
            line = b""
    if not line:
        doubt = "" if isinstance(master, StoreMaster) else f", or another program has port {master[1]}"
        raise errors.PeerDiedError(f"rank 0 exited before all ranks had met{doubt}")
    reply = wire.decode(_Reply, line)
    if reply.roster is None:
        raise reply.failure.as_error() if reply.failure else errors.DisagreementError(reply.error)
    return reply.roster


def _greet(connection: socket.socket, me: Member, token: str | None) -> None:
    seen = {"address": connection.getsockname()[0], "master_address": connection.getpeername()[0]}
    member = me.model_copy(update=seen)
    greeting = _Greeting(checkpoint_engine_protocol=wire.PROTOCOL, rank=me.rank, token=token, member=member)
    connection.sendall(greeting.encode() + b"\n")


class _Candidate(NamedTuple):
    """A place where rank 0 may be listening."""

    address: str
    port: int
    token: str


def _search(me: Member, master: StoreMaster, deadline: Deadline) -> socket.socket:
    """Greet the announced port and the fallback port, and return the connection on which rank 0 responds.

    Another program may have either port and never respond, so the search goes on while a greeting is unanswered.
    """
    reader, delay_s = AnnouncementReader(master), _fallback_delay_s(deadline.seconds)
    fallback = [_Candidate(master.address or LOOPBACK, master.fallback_port, "")] if master.fallback_port else []
    pauses = {candidate: Deadline(delay_s) for candidate in fallback}
    where = "in the default process group's store"
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        while not deadline.expired:
            announced = []
            if found := reader.poll():
                nearby = found.host == me.host and not is_loopback(found.address)
                address = master.address or (LOOPBACK if nearby else found.address)
                announced, where = [_Candidate(address, found.port, found.token)], f"at {address}:{found.port}"
            greeted = {key.data for key in selector.get_map().values()}
            for candidate in announced + fallback:
                due = candidate not in greeted and (candidate not in pauses or pauses[candidate].expired)
                if due and (connection := _try_greeting(me, candidate, deadline)):
                    selector.register(stack.enter_context(connection), selectors.EVENT_READ, candidate)
                    break  # Rank 0 gets time to respond before the next candidate is tried.
            # Polls slow down while rank 0 is late, because thousands of ranks may share the store.
            for key, _ in selector.select(min(_RETRY_S + deadline.waited_s / 20, _SLOWEST_POLL_S)):
                assert isinstance(key.fileobj, socket.socket)
                with suppress(OSError):
                    if key.fileobj.recv(len(_REPLY_START), socket.MSG_PEEK).startswith((_RECEIPT, _REPLY_START)):
                        return key.fileobj.dup()
                selector.unregister(key.fileobj)
                key.fileobj.close()
                pauses[key.data] = Deadline(delay_s)
    where += "".join(f" or at {candidate.address}:{candidate.port}" for candidate in fallback)
    raise errors.PeerTimeoutError(timed_out(f"rank 0 did not appear {where}", deadline.seconds))


def _try_greeting(me: Member, candidate: _Candidate, deadline: Deadline) -> socket.socket | None:
    timeout_s = min(max(deadline.left_s, _RETRY_S), _CONNECT_S)
    with suppress(OSError), socket.create_connection((candidate.address, candidate.port), timeout_s) as connection:
        if connection.getsockname() != connection.getpeername():  # TCP can connect a socket to itself.
            _greet(connection, me, candidate.token)
            return connection.dup()
    return None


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
