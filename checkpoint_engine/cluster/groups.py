"""The server's own process groups: built on demand, kept, and abandoned after a failure."""

import os
import secrets
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.referee import VERDICT_S
from checkpoint_engine.cluster.rendezvous import Member
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.interface import Backend, Device, Stream
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.errors import Failure, Fault
from checkpoint_engine.layout.transfers import Exchange

_ABORT_S = 0.5
_GPU_ABORT_S = 5.0  # NCCL joins threads and frees memory. A ring can be freed only once that is over.
_CLOSE_S = 10.0  # A thread that is still inside NCCL when the interpreter exits can crash it.
_KEPT_SUBSETS = 3

_Key = tuple[str, tuple[int, ...]]  # A group's backend and ranks.


def serve_store(address: str) -> dist.TCPStore:
    """A store at a free port of one address. Dropping it frees its keys and ends all waits on them."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096)
    port = listener.getsockname()[1]
    # In torch 2.6 only the server without libuv takes a socket, and without one it listens at every address.
    fd = listener.detach()
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=fd, use_libuv=False)


class Group:
    """Collectives among some ranks. Peers are given by their ranks in the job."""

    def __init__(self, backend: Backend, ranks: tuple[int, ...]) -> None:
        self.id = ""
        self.store: dist.TCPStore | None = None  # On the first member.
        self.sends_linked: set[int] = set()
        self.receives_linked: set[int] = set()
        self.broadcasts_linked = False
        self.first = ranks[0]
        self._position = {rank: position for position, rank in enumerate(ranks)}
        self._backend = backend
        self.ending: threading.Thread | None = None
        self.aborted = False

    def connect(self, me: Member, host: str, port: int, timeout: timedelta) -> None:
        store = dist.TCPStore(host, port, timeout=timeout)
        self._backend.connect(store, self._position[me.rank], len(self._position), me.address, timeout)
        if self.aborted:
            self._backend.abort()

    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        self._backend.broadcast(self._within(parts))

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        self._backend.exchange(self._within(sends), self._within(receives))

    def _within(self, transfers: Sequence[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
        return [(data, self._position[rank]) for data, rank in transfers]

    def abort(self) -> None:
        """Abort the group on the thread `ending`, since an abort can itself get stuck in the driver."""

        def end() -> None:
            self._backend.abort()
            self.store = None

        self.aborted = True
        with suppress(RuntimeError):  # No thread can start while the interpreter exits, and no abort is needed then.
            self.ending = start_loop("abort", end)


class _Held(wire.Message):
    """For each set of ranks that was asked for: the set's first rank, and the id of the group that the sender holds.

    The entry is None if the sender is outside the set or alone in it, and the id is None if it holds no such group.
    """

    groups: list[tuple[int, str | None] | None]


class _StoreAddress(wire.Message):
    group: str
    port: int


class _Sizes(wire.Message):
    nbytes: int
    in_foreground: bool


@contextmanager
def on_network(call: Call) -> Iterator[None]:
    """A collective fails on every rank when one rank does, so its error is only a symptom."""
    try:
        yield
    except RuntimeError as error:
        raise Fault(Failure.caught(error, call.rank, "rank", call.step, "network")) from error


class Groups:
    """This rank's process groups, and the lane on which all their collectives run."""

    def __init__(self, device: Device, members: list[Member], rank: int, may_use_nccl: bool) -> None:
        self.lane = Lane(device, "network")
        self.everyone = tuple(range(len(members)))
        # NCCL gives all peers of a communicator as few channels as its slowest one, so each host has its own.
        neighbours = tuple(member.rank for member in members if member.host == members[rank].host)
        self.on_this_host = neighbours if device.backend_name == "nccl" else self.everyone
        self._device = device
        self._members = members
        self._rank = rank
        # NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes them pose as different hosts.
        apart = len({member.device_id for member in members}) == len(members) or "NCCL_HOSTID" in os.environ
        self._tables_may_use_nccl = may_use_nccl and apart
        self._most_on_a_host = max(Counter(member.host for member in members).values())
        self._host = device if device.torch_device.type == "cpu" else CpuDevice()
        # By backend and ranks. Those of all ranks and of this host stay; of the subsets, only the last few.
        self._standing: Recent[_Key, Group] = Recent(3, self._abort)
        self._subsets: Recent[_Key, Group] = Recent(_KEPT_SUBSETS, self._abort)
        self._ending: list[threading.Thread] = []

    def get(self, call: Call, *rank_sets: tuple[int, ...]) -> list[Group | None]:
        """The group of each set of ranks; None where this rank is outside it, or alone in it.

        Called by all ranks. At each position they name the same set, or sets that have no rank in common.
        """
        return self._get(call, rank_sets, self._device)

    def _get(self, call: Call, rank_sets: Sequence[tuple[int, ...]], device: Device) -> list[Group | None]:
        keys = [(device.backend_name, ranks) if self._rank in ranks and len(ranks) > 1 else None for ranks in rank_sets]
        held = [key and self._cache_of(key).held.get(key) for key in keys]
        own = [key and (key[1][0], (group and group.id) or None) for key, group in zip(keys, held, strict=True)]
        replies, found = call.exchange(_Held(groups=own)), dict[_Key, Group]()
        for position, key in enumerate(keys):
            ids: defaultdict[int, set[str | None]] = defaultdict(set)  # By each group's first rank.
            for first, group_id in filter(None, (reply.groups[position] for reply in replies)):
                ids[first].add(group_id)
            broken = {first for first, of_group in ids.items() if len(of_group) > 1 or None in of_group}
            to_connect = key if key and key not in found and key[1][0] in broken else None
            if key and key not in found:
                if to_connect:
                    self._cache_of(key).drop(key)
                found[key] = self._cache_of(key).get(key, partial(self._new_group, device, key[1]))
            if broken:
                self._connect(call, to_connect and found[to_connect], rank_sets[position][0])
        return [key and found[key] for key in keys]

    def _cache_of(self, key: _Key) -> Recent[_Key, Group]:
        return self._standing if key[1] in (self.everyone, self.on_this_host) else self._subsets

    def _new_group(self, device: Device, ranks: tuple[int, ...]) -> Group:
        is_subset = ranks not in (self.everyone, self.on_this_host)
        return Group(device.new_backend(self._most_on_a_host, is_subset), ranks)

    def _connect(self, call: Call, group: Group | None, first: int) -> None:
        """Connect a group. All ranks call this; those that have nothing to connect pass None."""
        venue, host = _StoreAddress(group="", port=0), self._members[first]
        if group is not None and self._rank == first:
            group.store = serve_store(host.address)
            venue = _StoreAddress(group=secrets.token_hex(8), port=group.store.port)
        venue = call.exchange(venue)[first]
        if group is not None:
            timeout = timedelta(seconds=call.timeout_s + 2 * VERDICT_S)
            me = self._members[self._rank]
            self.run(call, lambda stream: group.connect(me, host.address, venue.port, timeout))
            group.id = venue.group

    def link(self, call: Call, group: Group | None, transfers: Exchange) -> None:
        """Make the links that these transfers will need. Called by all members, with transfers that mirror each other.

        NCCL makes a link, and takes memory for it, at its first use. That must not be in mid-update.
        """
        if group is None:
            return
        sends = sorted({send.peer for send in transfers.sends} - group.sends_linked)
        receives = sorted({receive.peer for receive in transfers.receives} - group.receives_linked)

        def greet(stream: Stream) -> None:
            data = torch.empty(len(sends) + len(receives), 1, dtype=torch.uint8, device=self._device.torch_device)
            transfers = list(zip(data, sends + receives, strict=True))
            group.exchange(transfers[: len(sends)], transfers[len(sends) :])
            stream.finish()

        if sends or receives:
            self.run(call, greet)
            group.sends_linked.update(sends)
            group.receives_linked.update(receives)

    def link_broadcasts(self, call: Call, group: Group | None) -> None:
        """Make the links that broadcasts will need. Called by all members."""

        def greet(stream: Stream) -> None:
            assert group is not None
            group.broadcast([(torch.empty(1, dtype=torch.uint8, device=self._device.torch_device), group.first)])

        if group is not None and not group.broadcasts_linked:
            self.run(call, greet)
            group.broadcasts_linked = True

    def all_gather(self, call: Call, blob: bytes) -> list[bytes]:
        """Every rank's blob. Each is broadcast, since padding all to the largest could take far more memory.

        On GPUs they go over NCCL, if every rank calls from its main thread. A call from another thread, such as
        `dcp.async_save`'s, uses gloo: ranks could launch it and the trainer's collectives in different orders, and
        NCCL can then deadlock.
        """
        if len(self._members) == 1:
            return [blob]
        in_foreground = self._tables_may_use_nccl and threading.current_thread() is threading.main_thread()
        replies = call.exchange(_Sizes(nbytes=len(blob), in_foreground=in_foreground))
        ends = list(accumulate((reply.nbytes for reply in replies), initial=0))
        spans = [slice(low, high) for low, high in pairwise(ends)]
        if not ends[-1]:
            return [b""] * len(spans)
        device = self._device if all(reply.in_foreground for reply in replies) else self._host
        (group,) = self._get(call, [self.everyone], device)
        gathered, own = bytearray(ends[-1]), spans[self._rank]
        gathered[own] = blob
        on_host = torch.frombuffer(gathered, dtype=torch.uint8)

        def broadcast(stream: Stream) -> None:
            assert group is not None
            memory = on_host if device is self._host else torch.empty_like(on_host, device=device.torch_device)
            memory[own].copy_(on_host[own])
            group.broadcast([(memory[span], rank) for rank, span in enumerate(spans) if span.stop > span.start])
            on_host.copy_(memory)

        self.run(call, broadcast)
        return [bytes(memoryview(gathered)[span]) for span in spans]

    def run(self, call: Call, job: Callable[[Stream], None]) -> None:
        with on_network(call):
            call.result(self.lane.submit(job))

    def _abort(self, group: Group) -> None:
        group.abort()
        self._ending = [thread for thread in (*self._ending, group.ending) if thread and thread.is_alive()]

    def abandon(self, wait_s: float | None = None) -> "list[Future[Any]]":
        """End all collectives. Returns the jobs that are still stuck afterwards."""
        self._standing.clear()
        self._subsets.clear()
        usual_s = _ABORT_S if self._host is self._device else _GPU_ABORT_S
        deadline = Deadline(usual_s if wait_s is None else wait_s)
        for thread in self._ending:
            thread.join(deadline.left_s)
        return self.lane.stop(deadline.left_s)

    def close(self) -> None:
        self.abandon(_CLOSE_S)
