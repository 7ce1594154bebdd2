"""Make a trainer's checkpoint readable in a remote worker: map the ranks' memory where possible, mirror the rest."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import host_id
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.zmq.arrangement import Arrangement, Requests, TrainerLayout, order_key
from checkpoint_engine.transports.zmq.connections import Connections
from checkpoint_engine.transports.zmq.download import Download, Stuck
from checkpoint_engine.transports.zmq.messages import Company, Fetch, Introduction
from checkpoint_engine.transports.zmq.mirror import Mirror
from checkpoint_engine.transports.zmq.pace import Pace
from checkpoint_engine.transports.zmq.peer_server import PeerServer
from checkpoint_engine.transports.zmq.segments import OpenSegment, OpenSegments

_KEPT_MIRRORS = 2  # For a model and its adapter.

Meet = Callable[[Introduction], Company]


class LocalCopy(NamedTuple):
    """All that a worker wants of a checkpoint, in this host's memory. It is good until the next `fetch` or `sweep`."""

    layout: Layout  # As if one rank held all pieces, in `segments`.
    segments: list[OpenSegment]
    unpinned: set[int]  # Those of the segments that a GPU reads through a pinned buffer.
    network_bytes: int

    @classmethod
    def pinned(
        cls, arrangement: Arrangement, segments: list[OpenSegment], network_bytes: int, device: Device, waiter: Waiter
    ) -> "LocalCopy":
        """On a GPU, this pins what is worth pinning."""
        unpinned = set()
        for number, ranges in arrangement.pages.items() if device.pins else ():
            if (pins := segments[number].pins) is not None and ranges is not None:
                pins.cover(ranges, waiter.progress)
            else:
                unpinned.add(number)
        return cls(arrangement.layout, segments, unpinned, network_bytes)


class _Fetched(NamedTuple):
    order: str
    serial: int
    cuts: bytes


class RemoteMemory:
    """What one remote worker keeps of one trainer's memory: mappings, mirrors, pins and connections."""

    def __init__(self, device: Device, on_dropped: Callable[[], None]) -> None:
        """`on_dropped` is called when a mirror is given up. Any mapping of it would keep all its memory."""
        self.layouts: Recent[str, TrainerLayout] = Recent()
        self._device = device
        self._worker = secrets.token_hex(8)
        self._mirrors: Recent[str, Mirror] = Recent(_KEPT_MIRRORS, lambda _: on_dropped())  # By layout.
        self._stuck_mirrors: set[str] = set()
        self._segments = OpenSegments(device)
        self._connections = Connections()
        self._pace = Pace()
        self._server = PeerServer(lambda: list(self._mirrors.held.values()))
        self._fetched = _Fetched("", 0, b"")

    def fetched_serial(self, order: Order) -> int:
        """The serial of the last fetch if that was of this order, and otherwise 0."""
        return self._fetched.serial if self._fetched.order == order_key(order) else 0

    def fetch(self, order: Order, fetch: Fetch, frames: list[bytes], meet: Meet, waiter: Waiter) -> LocalCopy:
        """Map or download what `order` wants. `frames` came with the `Fetch` message, and `meet` is called once."""
        self.sweep()
        key, (pieces, cuts) = fetch.metas.layout, frames
        trainers = self.layouts.get(key, lambda: TrainerLayout(Layout.decode_pieces(key, order.catalogue, pieces)))
        trainers.cuts = cuts
        if self.fetched_serial(order) == fetch.serial:  # Another engine's new cuts must not undo a prefetch.
            cuts = self._fetched.cuts
        host = host_id()
        near = [n for n in trainers.segments if fetch.may_map and fetch.ranks[fetch.segments[n].owner].host == host]
        found = {number: self._map(fetch, number) for number in near}
        mapped = {number: segment for number, segment in found.items() if segment}
        arrangement, segments, network_bytes = trainers.arrange(order, tuple(mapped), cuts), [*mapped.values()], 0
        if arrangement.requests is None:
            meet(Introduction(worker=self._worker))
        else:
            with self._server.fetching(fetch.serial):
                mirror, network_bytes = self._download(arrangement.requests, fetch, meet, waiter)
            if fetch.verify:
                mirror.verify(arrangement.requests.blocks, waiter)
            segments.append(self._open(mirror))
        self._fetched = _Fetched(order_key(order), fetch.serial, cuts)
        return LocalCopy.pinned(arrangement, segments, network_bytes, self._device, waiter)

    def _download(self, requests: Requests, fetch: Fetch, meet: Meet, waiter: Waiter) -> tuple[Mirror, int]:
        key, cells = fetch.metas.layout, requests.cells
        if key in self._mirrors.held and self._mirrors.held[key].cells.key != cells.key:
            self._mirrors.drop(key)
            self.sweep()
        mirror, endpoint = self._mirrors.get(key, lambda: Mirror(cells)), self._server.listen(fetch.metas)
        company = meet(Introduction(worker=self._worker, mirror=mirror.ref, blocks=requests.key, endpoint=endpoint))
        mirror = mirror.or_older(ref for ref in company.mirrors if ref.key not in self._stuck_mirrors)
        download = Download(
            fetch.metas, fetch.serial, self._connections, self._pace, company, on_written=self._server.notify
        )
        while True:
            if self._mirrors.held[key] is not mirror:
                self._mirrors.put(key, mirror)
            try:
                download.run(mirror, requests, waiter)
            except Stuck:
                self._stuck_mirrors.add(mirror.ref.key)
                mirror = Mirror(cells)
            else:
                return mirror, download.network_bytes

    def _map(self, fetch: Fetch, number: int) -> OpenSegment | None:
        """None if the segment is out of reach."""
        ref = fetch.segments[number]
        return self._segments.of_rank(fetch.ranks[ref.owner].process, ref)

    def _open(self, mirror: Mirror) -> OpenSegment:
        key, mirrors = mirror.ref.key, self._mirrors

        def in_use() -> bool:
            return any(other.ref.key == key for other in mirrors.held.values())

        return self._segments.keep(mirror.fd, mirror.handle, mirror.memory, in_use)

    def sweep(self) -> None:
        self._segments.sweep()

    def close(self) -> None:
        self._server.close()
        self._segments.close()
        self._mirrors.clear()
        self._connections.close()
