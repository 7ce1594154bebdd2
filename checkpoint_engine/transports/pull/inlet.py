"""A remote worker's end: it works out its own plan, reaches the owners' windows, and reads from them."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.devices.nixl import ReadError
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.layout import pulling
from checkpoint_engine.layout.copies import RING, views
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.plan import Plan, packed_plan
from checkpoint_engine.layout.ring import STAGES
from checkpoint_engine.transports.base import FETCH_STEP, Description, Inlet, Order, RankSession
from checkpoint_engine.transports.buckets import Bucket, Views
from checkpoint_engine.transports.checks import Checks, encode_checks
from checkpoint_engine.transports.pull.messages import Open, Opened, Owners, Probed, Pulled, Room, Start, Wants
from checkpoint_engine.transports.pull.reading import Reading, Sources
from checkpoint_engine.transports.pull.window import Export, Window
from checkpoint_engine.transports.pull.windows import NewWindow, Windows

_PROBE_S = 10.0


class ReaderPlan(NamedTuple):
    demand: Demand
    plan: Plan
    views: Views
    runs: list[pulling.Runs]  # Of each step.

    @classmethod
    def of(cls, opening: Open, frames: list[bytes], order: Order) -> "ReaderPlan":
        pieces, wants, steps, parts = frames
        layout, step = Layout.decode_pieces(order.layout_key, order.catalogue, pieces), np.frombuffer(steps, np.int64)
        reader, in_fragments = pulling.FIRST_READER + opening.want, order.choice.in_fragments
        demand = pulling.pull_demand(layout, wire.decode(Wants, wants).blobs, reader, order.only, in_fragments)
        if len(step) != len(demand.totals.tensors):
            raise ProtocolError("the owners' steps do not fit this worker's choice")
        (plan, own), of_owners = packed_plan(demand, step, STAGES * opening.bucket_bytes), pulling.join_parts([parts])
        chunks = pulling.chunk_counts(of_owners, len(plan.steps), opening.bucket_bytes)
        plan, runs = pulling.in_chunks(plan, own, chunks), pulling.runs_by_step(own, of_owners, chunks)
        return cls(demand, plan, Views(f"{layout.key}/{plan.table.key}", order.catalogue, plan.table), runs)


class PullInlet(Inlet):
    """A remote worker's end of IPC or NIXL.

    After any failure it closes its window, so an abandoned read never lands in a later load's ring.
    """

    def __init__(self, new_window: NewWindow, device: Device) -> None:
        self._device = device
        self._windows = Windows(device, new_window)
        self._plans: Recent[str, ReaderPlan] = Recent()
        self._owners: Recent[str, list[Export]] = Recent()
        self._sources: Recent[tuple[object, ...], Sources] = Recent(dropped=Sources.release)

    @property
    def cached(self) -> list[str]:
        return [*self._plans.held, *self._owners.held]

    def describe(self, order: Order) -> Description:
        want, needs, in_fragments = order.choice
        room = Room(nbytes=self._windows.room_bytes(Settings.read(), needs.reserve_bytes))
        return Description("", [b"" if want is None else want.encoded, in_fragments, room.encode()])

    def probe(self, rank: RankSession) -> bool:
        owners, trouble = rank.expect(Owners)[0].rings, ""
        rank.step = FETCH_STEP
        try:
            if not owners:
                raise ReadError("a rank has no ring to offer")
            _reach(self._windows.acquire_for_probe(), owners, min(_PROBE_S, rank.timeout_s / 2), rank)
            self._windows.release()
        except (ReadError, ResourceError) as error:
            trouble = str(error)
            self._close_window()
        rank.send(Probed(trouble=trouble))
        return not trouble

    def load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        try:
            self._load(rank, order, run)
        except BaseException as error:
            if isinstance(error, ReadError):
                rank.step = FETCH_STEP
            self._close_window()  # The rank frees its own window once it hears of the failure.
            raise

    def _load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        opening, (*frames, encoded_owners, digests) = rank.expect(Open)
        demand, plan, table, runs = self._plans.get(opening.schedule, lambda: ReaderPlan.of(opening, frames, order))
        owners = self._owners.get(opening.owners, lambda: wire.decode(Owners, encoded_owners).rings)
        checks = Checks(encode_checks(demand, plan, [digests]), order.catalogue, plan.table) if opening.verify else None
        hasher = self._device if opening.hashes_on_gpu else CpuDevice()
        window = self._acquire(plan.ring_bytes)
        _reach(window, owners, rank.timeout_s, rank)
        memories = {RING: window.ring}
        bucket_at, buckets, seconds = table.over(memories, self._device), len(plan.table.bounds) - 1, 0.0
        rank.send(Opened(ring=window.export if window.is_read_by_replicas else None))
        start = rank.expect(Start)[0]
        key = opening.schedule, opening.owners, start.position, *(ring and ring.stamp for ring in start.replicas)
        sources = self._sources.get(key, lambda: Sources(window, runs, owners, start))

        def load(number: int) -> None:
            nonlocal seconds
            if (bucket := (step := plan.steps[number]).bucket) is not None:
                rank.step, began = f"bucket {bucket + 1} of {buckets}", time.perf_counter()
                self._device.callers_stream().copy_all(views(step.assemblies, memories, memories))
                if checks is not None:
                    checks.verify(bucket, memories.__getitem__, hasher)
                run(bucket_at(bucket))
                seconds += time.perf_counter() - began

        def after_reading() -> None:
            if reading.gone or not window.is_kept:
                self._sources.clear()
            kept = (ring for held in self._sources.held.values() for ring in (*held.owners, *held.start.replicas))
            window.forget([ring for ring in kept if ring])

        rank.step, reading = "load", Reading(rank, plan, sources)
        reading.run(load, after_reading)
        if not (window.is_kept and opening.may_keep_ring):
            self._close_window()
        figures = {"delivered_bytes": plan.delivered_bytes, "network_bytes": plan.network_bytes}
        rank.send(Pulled(buckets=buckets, seconds=seconds, **figures))

    def _acquire(self, nbytes: int) -> Window:
        if self._windows.current is not None and len(self._windows.current.ring) < nbytes:
            self._close_window()
        return self._windows.acquire(nbytes)

    def _close_window(self) -> None:
        self._sources.clear()
        self._windows.retire()

    def close(self) -> None:
        self._close_window()


def _reach(window: Window, owners: list[Export], seconds: float, rank: RankSession) -> None:
    for owner, trouble in window.reach(dict(enumerate(owners)), seconds, rank.progress).items():
        raise ReadError(f"rank {owner}: {trouble}")
