"""Make a trainer's checkpoint readable in a remote worker: map the ranks' memory where possible, mirror the rest."""

import os
import weakref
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
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.replication.block_layout import BLOCK_BYTES, BlockLayout
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.plan import requests
from checkpoint_engine.sources.options import Options
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.transports.zmq.download import Download, Stuck
from checkpoint_engine.transports.zmq.mirror import Mirror, holds, open_at, piece_offsets
from checkpoint_engine.update.messages import Fetch, Fetched, MirrorRef
from checkpoint_engine.update.worker.receiver import Offer

_KEPT_MIRRORS = 2  # For a model and its adapter.


class _Segment(NamedTuple):
    """Memory that other processes made, as this one has it open."""

    fd: int
    handle: Handle
    memory: Tensor
    close: Callable[[], object]
    may_recur: Callable[[], bool]  # Whether a later update can have a use for it.


class _Part(Checkpoint):
    """A part whose segments belong to others."""

    def __init__(self, device: Device, segments: list[_Segment]) -> None:
        super().__init__(device, Pool(device), Options())
        self._segments = segments

    @property
    def segments(self) -> list[_Segment]:  # type: ignore[override]
        return self._segments


class _Source:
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


class Assembler:
    """What one remote worker keeps of one trainer's memory: mappings, mirrors, pins and connections."""

    def __init__(self, device: Device, mirrors: "weakref.WeakValueDictionary[str, Mirror]") -> None:
        """`mirrors` has this process's latest of each layout, from whichever of its assemblers."""
        self.sources: Recent[str, _Source] = Recent()
        self._device = device
        self._in_process = mirrors
        self._mirrors: Recent[str, Mirror] = Recent(_KEPT_MIRRORS)
        self._shunned: set[str] = set()
        self._connections: dict[str, Connection] = {}
        self._segments: dict[Handle, _Segment] = {}

    def mirror(self, layout_key: str) -> MirrorRef:
        """The one that it would use. It holds no memory until a block is written."""

        def make() -> Mirror:
            sibling = self._in_process.get(layout_key)
            return Mirror().or_older([sibling.ref] if sibling else [])

        return self._mirrors.get(layout_key, make).ref

    def assemble(self, offer: Offer, fetch: Fetch, pieces: bytes, waiter: Waiter) -> tuple[Gathered, Fetched]:
        """All that the worker wants, as the checkpoint of a rank alone. It is good until the next call or `sweep`."""
        self.sweep()
        key = fetch.metas.layout
        source = self.sources.get(key, lambda: _Source(Layout.decode_pieces(key, offer.catalogue, pieces)))
        numbers = np.unique(source.layout.pieces.segment).tolist()
        found = {number: self._map(fetch, fetch.segments[number]) for number in numbers}
        mapped = {number: segment for number, segment in found.items() if segment}
        layout = source.arranged.get(tuple(mapped), lambda: source.arrange(tuple(mapped)))
        segments, network_bytes = list(mapped.values()), 0
        if len(mapped) < len(numbers):
            want, only = offer.choice.want.encoded if offer.choice.want else b"", offer.only

            def plan() -> list[Ints]:
                boxes = demand(layout, {(0,): want}, 0, only).fragments
                return requests(source.blocks, source.blocks_of(boxes.take(boxes.segment == len(mapped))))

            wanted = source.requests.get(wire.digest(layout.key, want, "all" if only is None else only.tobytes()), plan)
            mirror, network_bytes = self._download(source.blocks, wanted, fetch, waiter)
            segments.append(self._segments.get(mirror.handle) or self._pin_mirror(mirror))
        refs = [SegmentRef(owner=0, fd=segment.fd, handle=segment.handle) for segment in segments]
        manifest = Manifest(fetch.metas.name, fetch.metas.version, layout, [str(fetch.serial)], refs)
        fetched = Fetched(network_bytes=network_bytes, in_place=len(mapped) == len(numbers) and not self._device.pins)
        return Gathered(manifest, _Part(self._device, segments)), fetched

    def _download(self, layout: BlockLayout, wanted: list[Ints], fetch: Fetch, waiter: Waiter) -> tuple[Mirror, int]:
        others = [ref for ref in fetch.mirrors if ref.key not in self._shunned]
        mirror, network_bytes = self._mirrors.held[layout.key].or_older(others), 0
        while True:
            self._mirrors.held[layout.key] = self._in_process[layout.key] = mirror
            mirror.lay_out(layout)
            with closing(SourceClient(waiter, fetch.metas, self._connections)) as client:
                download = Download(client, layout, mirror, fetch.serial, waiter)
                try:
                    download.run(wanted)
                except Stuck:
                    self._shunned.add(mirror.ref.key)
                    mirror, network_bytes = Mirror(), download.network_bytes
                    continue
                client.keep_connections()
            if fetch.verify:
                download.verify(wanted)
            return mirror, network_bytes + download.network_bytes

    def _map(self, fetch: Fetch, ref: SegmentRef) -> _Segment | None:
        """None if the segment is out of reach."""
        owner = fetch.ranks[ref.owner]
        if not fetch.may_map or owner.host != host_id():
            return None
        return self._segments.get(ref.handle) or self._open(owner.process, ref)

    def _open(self, owner: Process, ref: SegmentRef) -> _Segment | None:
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

    def _pin_mirror(self, mirror: Mirror) -> _Segment:
        if self._device.pins:  # That gives every page memory.
            mirror.require_room(slice(None))
        handle, mirrors = mirror.handle, self._mirrors

        def in_use() -> bool:
            return any(other.ref.key == handle.key for other in mirrors.held.values())

        return self._keep(os.dup(mirror.fd), handle, mirror.memory, self._device.pins, in_use)

    def _keep(self, fd: int, handle: Handle, memory: Tensor, pins: bool, may_recur: Callable[[], bool]) -> _Segment:
        """It takes over the descriptor."""
        cleanup = ExitStack()
        cleanup.callback(os.close, fd)
        if pins:
            cleanup.callback(self._device.pin(memory))
        segment = self._segments[handle] = _Segment(fd, handle, memory, cleanup.close, may_recur)
        return segment

    def sweep(self) -> None:
        """Let go of what has been freed or has grown. A pinned page stays in memory, whatever its owner does."""
        latest = {handle.key: handle for handle in self._segments}
        for handle, segment in list(self._segments.items()):
            if latest[handle.key] != handle or not segment.may_recur():
                self._segments.pop(handle).close()

    def close(self) -> None:
        while self._segments:
            self._segments.popitem()[1].close()
        self._mirrors.clear()
        for connection in self._connections.values():
            connection.close()
