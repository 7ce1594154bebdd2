"""Make a trainer's checkpoint readable in a remote worker: map the ranks' memory where possible, mirror the rest."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Device, Handle, SegmentRef
from checkpoint_engine.layout.boxes import Boxes, row_major
from checkpoint_engine.layout.demand import demand
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.replication.block_layout import BLOCK_BYTES, BlockLayout
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.plan import requests
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.zmq.download import Download, Stuck
from checkpoint_engine.transports.zmq.messages import Fetch, MirrorRef
from checkpoint_engine.transports.zmq.mirror import Mirror, holds, open_at, piece_offsets

_KEPT_MIRRORS = 2  # For a model and its adapter.


class OpenSegment(NamedTuple):
    """Memory that other processes made, as this one has it open."""

    fd: int
    handle: Handle
    memory: Tensor
    close: Callable[[], object]
    may_be_needed: Callable[[], bool]  # Whether a later update can have a use for it.


class LocalCopy(NamedTuple):
    """All that a worker wants of a checkpoint, in this host's memory. It is good until the next `fetch` or `sweep`."""

    layout: Layout  # As if one rank held all pieces, in `segments`.
    segments: list[OpenSegment]
    network_bytes: int


class _TrainerLayout:
    """One of the trainer's layouts, and what follows from it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.arranged: Recent[tuple[int, ...], Layout] = Recent()
        self.requests: Recent[str, list[Ints]] = Recent()

    @cached_property
    def blocks(self) -> BlockLayout:
        return BlockLayout.of(self.layout)

    def arrange(self, mapped: tuple[int, ...]) -> Layout:
        """The layout of one rank whose segments are these of the trainer's, and then a mirror."""
        pieces = self.layout.pieces
        mirrored = ~np.isin(pieces.segment, mapped)
        moved = replace(
            pieces,
            owner=np.zeros_like(pieces.owner),
            segment=np.where(mirrored, len(mapped), np.searchsorted(mapped, pieces.segment)),
            offset=np.where(mirrored, piece_offsets(self.blocks)[:-1], pieces.offset),
            stride=np.where(mirrored[:, None], row_major(pieces.size, pieces.stride[:, -1]), pieces.stride),
        )
        return replace(self.layout, key=wire.digest(self.layout.key, repr(mapped)), pieces=moved)

    def blocks_of(self, boxes: Boxes) -> Ints:
        """The blocks in which boxes of a mirror lie."""
        starts, edges = piece_offsets(self.blocks), np.zeros(len(self.blocks.block_piece) + 1, np.int64)
        piece = np.searchsorted(starts, boxes.offset, "right") - 1
        low = boxes.offset - starts[piece]
        high = low + ((boxes.size - 1) * boxes.stride).sum(1)
        np.add.at(edges, self.blocks.first_block[piece] + low // BLOCK_BYTES, 1)
        np.add.at(edges, self.blocks.first_block[piece] + high // BLOCK_BYTES + 1, -1)
        return np.flatnonzero(edges.cumsum())


class RemoteMemory:
    """What one remote worker keeps of one trainer's memory: mappings, mirrors, pins and connections."""

    def __init__(self, device: Device) -> None:
        self.layouts: Recent[str, _TrainerLayout] = Recent()
        self._device = device
        self._mirrors: Recent[str, Mirror] = Recent(_KEPT_MIRRORS)
        self._stuck_mirrors: set[str] = set()
        self._connections: dict[str, Connection] = {}
        self._segments: dict[Handle, OpenSegment] = {}

    def mirror(self, layout_key: str) -> MirrorRef:
        """The mirror that this worker would use. It holds no memory until a block is written."""
        return self._mirrors.get(layout_key, Mirror).ref

    def fetch(self, order: Order, fetch: Fetch, pieces: bytes, waiter: Waiter) -> LocalCopy:
        self.sweep()
        key = fetch.metas.layout
        source = self.layouts.get(key, lambda: _TrainerLayout(Layout.decode_pieces(key, order.catalogue, pieces)))
        numbers = np.unique(source.layout.pieces.segment).tolist()
        found = {number: self._map(fetch, fetch.segments[number]) for number in numbers}
        mapped = {number: segment for number, segment in found.items() if segment}
        layout = source.arranged.get(tuple(mapped), lambda: source.arrange(tuple(mapped)))
        segments, network_bytes = list(mapped.values()), 0
        if len(mapped) < len(numbers):
            want, only = order.choice.want.encoded if order.choice.want else b"", order.only

            def plan() -> list[Ints]:
                boxes = demand(layout, {(0,): want}, 0, only).fragments
                return requests(source.blocks, source.blocks_of(boxes.take(boxes.segment == len(mapped))))

            wanted = source.requests.get(wire.digest(layout.key, want, "all" if only is None else only.tobytes()), plan)
            mirror, network_bytes = self._download(source.blocks, wanted, fetch, waiter)
            segments.append(self._segments.get(mirror.handle) or self._pin_mirror(mirror))
        return LocalCopy(layout, segments, network_bytes)

    def fetch_alone(self, order: Order, layout: Layout, source: SourceClient, waiter: Waiter) -> LocalCopy:
        """Fetch into a mirror that no other worker shares."""
        trainers, mirror = _TrainerLayout(layout), self._mirrors.get(layout.key, Mirror)
        arranged, want = trainers.arrange(()), order.choice.want.encoded if order.choice.want else b""
        mirror.lay_out(trainers.blocks)
        download = Download(source, trainers.blocks, mirror, 1, waiter)
        download.run(requests(trainers.blocks, trainers.blocks_of(demand(arranged, {(0,): want}, 0).fragments)))
        return LocalCopy(arranged, [self._pin_mirror(mirror)], download.network_bytes)

    def _download(self, layout: BlockLayout, wanted: list[Ints], fetch: Fetch, waiter: Waiter) -> tuple[Mirror, int]:
        others = [ref for ref in fetch.mirrors if ref.key not in self._stuck_mirrors]
        mirror, network_bytes = self._mirrors.get(layout.key, Mirror).or_older(others), 0
        while True:
            self._mirrors.held[layout.key] = mirror
            mirror.lay_out(layout)
            with closing(SourceClient(waiter, fetch.metas, self._connections)) as client:
                download = Download(client, layout, mirror, fetch.serial, waiter)
                try:
                    download.run(wanted)
                except Stuck:
                    self._stuck_mirrors.add(mirror.ref.key)
                    mirror, network_bytes = Mirror(), download.network_bytes
                    continue
                client.keep_connections()
            if fetch.verify:
                download.verify(wanted)
            return mirror, network_bytes + download.network_bytes

    def _map(self, fetch: Fetch, ref: SegmentRef) -> OpenSegment | None:
        """None if the segment is out of reach."""
        owner = fetch.ranks[ref.owner]
        if not fetch.may_map or owner.host != host_id():
            return None
        return self._segments.get(ref.handle) or self._open(owner.process, ref)

    def _open(self, owner: Process, ref: SegmentRef) -> OpenSegment | None:
        # CUDA pins only writable pages, and would copy those of a private mapping. Nothing here writes to them.
        is_arena = not ref.handle.users_file
        pins = self._device.pins and is_arena
        if (fd := open_at(owner, ref.fd, ref.handle.key, os.O_RDWR if pins else os.O_RDONLY)) is None:
            return None
        try:
            memory = host.Mapping(fd, ref.handle, shared=pins).memory
        except BaseException:
            os.close(fd)
            raise
        return self._keep(fd, ref.handle, memory, pins, lambda: is_arena and holds(owner, ref.fd, ref.handle.key))

    def _pin_mirror(self, mirror: Mirror) -> OpenSegment:
        if self._device.pins:  # That gives every page memory.
            mirror.require_room(slice(None))
        handle, mirrors = mirror.handle, self._mirrors

        def in_use() -> bool:
            return any(other.ref.key == handle.key for other in mirrors.held.values())

        return self._keep(os.dup(mirror.fd), handle, mirror.memory, self._device.pins, in_use)

    def _keep(
        self, fd: int, handle: Handle, memory: Tensor, pins: bool, may_be_needed: Callable[[], bool]
    ) -> OpenSegment:
        """Keep a segment open, and take over its descriptor."""
        cleanup = ExitStack()
        cleanup.callback(os.close, fd)
        if pins:
            cleanup.callback(self._device.pin(memory))
        segment = self._segments[handle] = OpenSegment(fd, handle, memory, cleanup.close, may_be_needed)
        return segment

    def sweep(self) -> None:
        """Let go of what has been freed or has grown. A pinned page stays in memory, whatever its owner does."""
        latest = {handle.key: handle for handle in self._segments}
        for handle, segment in list(self._segments.items()):
            if latest[handle.key] != handle or not segment.may_be_needed():
                self._segments.pop(handle).close()

    def close(self) -> None:
        while self._segments:
            self._segments.popitem()[1].close()
        self._mirrors.clear()
        for connection in self._connections.values():
            connection.close()
