"""The server's own process groups: built on demand, kept, and abandoned after a failure."""

import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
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
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.errors import Failure, Fault

_ABORT_S = 0.5
_GPU_ABORT_S = 5.0  # NCCL joins threads and frees memory. A ring can be freed only once that is over.
_CLOSE_S = 10.0  # A thread that is still inside NCCL when the interpreter exits can crash it.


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

    def __init__(self, device: Device, ranks: tuple[int, ...]) -> None:
        self.id = ""
        self.store: dist.TCPStore | None = None  # On the first member.
        self.sends_linked: set[int] = set()
        self.receives_linked: set[int] = set()
        self._position = {rank: position for position, rank in enumerate(ranks)}
        self._backend = device.new_backend()
        self.ending: threading.Thread | None = None
        self._aborted = False

    def connect(self, me: Member, host: str, port: int, timeout: timedelta) -> None:
        store = dist.TCPStore(host, port, timeout=timeout)
        self._backend.connect(store, self._position[me.rank], len(self._position), me.address, timeout)
        if self._aborted:
            self._backend.abort()

    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        self._backend.broadcast(self._within(parts))

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        self._backend.exchange(self._within(sends), self._within(receives))

    def _within(self, transfers: Sequence[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
        return [(data, self._position[rank]) for data, rank in transfers]

    def abort(self) -> None:
        """It goes on in `ending`, since an abort can itself get stuck in the driver."""

        def end() -> None:
            self._backend.abort()
            self.store = None

        self._aborted = True
        with suppress(RuntimeError):  # No thread starts while the interpreter exits, and none need.
            self.ending = start_loop("abort", end)


class _GroupId(wire.Message):
    group: str | None


class _StoreAddress(wire.Message):
    group: str
    port: int


class _Sizes(wire.Message):
    nbytes: int


@contextmanager
def on_network(call: Call) -> Iterator[None]:
    """A collective fails on every rank when one rank does, so its error is only a symptom."""
    try:
        yield
    except RuntimeError as error:
        raise Fault(Failure.caught(error, call.rank, "rank", call.step, "network")) from error


class Groups:
    """This rank's process groups, and the lane on which all their collectives run."""

    def __init__(self, device: Device, members: list[Member], rank: int) -> None:
        self.lane = Lane(device, "network")
        self.everyone = tuple(range(len(members)))
        self._device = device
        self._members = members
        self._rank = rank
        self._host = device if device.torch_device.type == "cpu" else CpuDevice()
        # By backend and ranks. On a GPU, one more is the group that `all_gather` uses.
        self._groups: Recent[tuple[str, tuple[int, ...]], Group] = Recent(4 + (self._host is not device), self._abort)
        self._ending: list[threading.Thread] = []

    def get(self, call: Call, ranks: tuple[int, ...]) -> Group | None:
        """Called by all ranks. None on those outside the group."""
        return self._get(call, ranks, self._device)

    def _get(self, call: Call, ranks: tuple[int, ...], device: Device) -> Group | None:
        key = (device.backend_name, ranks)
        held = self._groups.held.get(key)
        replies = call.exchange(_GroupId(group=held.id if held else None))
        ids = {replies[rank].group for rank in ranks}
        connected = len(ids) == 1 and None not in ids
        if not connected:
            self._groups.drop(key)
        group = self._groups.get(key, lambda: Group(device, ranks)) if self._rank in ranks else None
        if not connected:
            self._connect(call, group, self._members[ranks[0]])
        return group

    def _connect(self, call: Call, group: Group | None, host: Member) -> None:
        venue = _StoreAddress(group="", port=0)
        if group is not None and self._rank == host.rank:
            group.store = serve_store(host.address)
            venue = _StoreAddress(group=secrets.token_hex(8), port=group.store.port)
        venue = call.exchange(venue)[host.rank]
        if group is not None:
            timeout = timedelta(seconds=call.timeout_s + 2 * VERDICT_S)
            me = self._members[self._rank]
            self.run(call, lambda stream: group.connect(me, host.address, venue.port, timeout))
            group.id = venue.group

    def link(self, call: Call, group: Group, send_to: Set[int], receive_from: Set[int]) -> None:
        """Make the links that `exchange` will need. Called by all members, with sets that mirror each other.

        NCCL makes a link, and takes memory for it, at its first use. That must not be in mid-update.
        """
        sends, receives = sorted(send_to - group.sends_linked), sorted(receive_from - group.receives_linked)

        def greet(stream: Stream) -> None:
            data = torch.empty(len(sends) + len(receives), 1, dtype=torch.uint8, device=self._device.torch_device)
            transfers = list(zip(data, sends + receives, strict=True))
            group.exchange(transfers[: len(sends)], transfers[len(sends) :])
            stream.finish()

        if sends or receives:
            self.run(call, greet)
            group.sends_linked.update(sends)
            group.receives_linked.update(receives)

    def all_gather(self, call: Call, blob: bytes) -> list[bytes]:
        """Every rank's blob. Each is broadcast, since padding all to the largest could take far more memory.

        They go over gloo on any device. A gather may run on a background thread, as `dcp.async_save`'s does, and NCCL
        can deadlock when ranks launch that beside the trainer's collectives in different orders.
        """
        if len(self._members) == 1:
            return [blob]
        ends = list(accumulate((reply.nbytes for reply in call.exchange(_Sizes(nbytes=len(blob)))), initial=0))
        spans = [slice(low, high) for low, high in pairwise(ends)]
        if not ends[-1]:
            return [b""] * len(spans)
        group = self._get(call, self.everyone, self._host)
        assert group is not None
        gathered = bytearray(ends[-1])
        gathered[spans[self._rank]] = blob
        on_host = torch.frombuffer(gathered, dtype=torch.uint8)
        parts = [(on_host[span], rank) for rank, span in enumerate(spans) if span.stop > span.start]
        self.run(call, lambda stream: group.broadcast(parts))
        return [bytes(memoryview(gathered)[span]) for span in spans]

    def run(self, call: Call, job: Callable[[Stream], None]) -> None:
        with on_network(call):
            call.result(self.lane.submit(job))

    def _abort(self, group: Group) -> None:
        group.abort()
        self._ending = [thread for thread in (*self._ending, group.ending) if thread and thread.is_alive()]

    def abandon(self, wait_s: float | None = None) -> "list[Future[Any]]":
        """End all collectives. Returns any job that is stuck all the same."""
        self._groups.clear()
        usual_s = _ABORT_S if self._host is self._device else _GPU_ABORT_S
        deadline = Deadline(usual_s if wait_s is None else wait_s)
        for thread in self._ending:
            thread.join(deadline.left_s)
        return self.lane.stop(deadline.left_s)

    def close(self) -> None:
        self.abandon(_CLOSE_S)
