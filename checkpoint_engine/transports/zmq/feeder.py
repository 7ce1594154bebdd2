"""Turn a checkpoint in this host's memory into buckets, for a worker that has no rank to do it."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial

import torch

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, Waiter, timed_out
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.narration import metered
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.devices import host
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.devices.lane import Lane, Pending
from checkpoint_engine.errors import PeerTimeoutError
from checkpoint_engine.layout.copies import RING, views
from checkpoint_engine.layout.demand import Demand, demand
from checkpoint_engine.layout.plan import Plan, Step, direct_plan, streamed_plan
from checkpoint_engine.layout.steps import Merging, merged_steps
from checkpoint_engine.layout.transfers import Topology
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.buckets import Bucket, Views
from checkpoint_engine.transports.budget import Budget
from checkpoint_engine.transports.checks import Checks, encode_checks, labelled
from checkpoint_engine.transports.mappings import Mappings
from checkpoint_engine.transports.rings import Rings
from checkpoint_engine.transports.zmq.memory import LocalCopy
from checkpoint_engine.transports.zmq.pins import UploadBuffer

_STOP_S = 60.0

Feed = Callable[[Callable[[Bucket], None]], int]
"""Calls its argument with each bucket, and returns how many bytes those had."""


class Feeder:
    """Plans buckets as a job of one rank would. A lane fills the ring while the caller's thread loads.

    On the CPU, buckets are views of the checkpoint's own memory wherever the worker can use that as it lies.
    """

    def __init__(self, device: Device) -> None:
        self.mappings = Mappings()  # They are copy-on-write, since a loader may write to its inputs.
        self._device = device
        self._lane = Lane(device, "copy")
        self._rings = Rings(device)
        self._upload: UploadBuffer | None = None
        self._uploads: list[UploadBuffer] = []  # The current buffer, and earlier ones that a stuck copy may still use.
        self._demands: Recent[str, Demand] = Recent()
        self._plans: Recent[tuple[object, ...], tuple[Plan, Views]] = Recent()

    @contextmanager
    def feeding(self, local: LocalCopy, order: Order, verify: bool, waiter: Waiter) -> Iterator[Feed]:
        """All that can fail before a weight changes is done on entering."""
        device, segments = self._device, {number: segment.memory for number, segment in enumerate(local.segments)}
        wanted, plan, table = self._plan(local, order)
        checks = None
        if verify:
            digests = device.digests(regions(wanted.fragments, segments.__getitem__), lambda _: waiter.progress())
            blob = encode_checks(wanted, plan, [labelled(wanted.fragments, digests)])
            checks = Checks(blob, order.catalogue, plan.table)
        handles = {number: local.segments[number].handle for number in plan.table.memories if number != RING}
        mapped = self.mappings.open(handles, lambda numbers: [os.dup(local.segments[n].fd) for n in numbers])
        with torch.inference_mode(False):  # The lane could not write to a tensor made in the engine's inference mode.
            ring = self._rings.acquire(plan.ring_bytes)
        memories = {number: mapping.lend() for number, mapping in mapped.items()}
        memories[RING] = ring.memory if ring else host.NO_BYTES
        if local.unpinned and self._upload is None:
            self._upload = UploadBuffer(device)
            self._uploads.append(self._upload)
        upload = self._upload

        def fill(step: Step, stream: Stream) -> None:
            stream.copy_all(
                views((read for read in step.reads if read.source not in local.unpinned), segments, memories)
            )
            if upload is not None:
                unpinned = (read for read in step.reads if read.source in local.unpinned)
                upload.copy_all(stream, views(unpinned, segments, memories))
            stream.copy_all(views(step.assemblies, memories, memories))

        def feed(run: Callable[[Bucket], None]) -> int:
            bucket_at, unfilled, filling = table.over(memories, device), deque(plan.steps), deque[Pending | None]()
            number = 0
            with metered("loading the weights", lambda: number / max(len(plan.steps), 1)):
                for number, step in enumerate(plan.steps):
                    while unfilled and unfilled[0].slot.after <= number:
                        ahead = unfilled.popleft()
                        filling.append(self._lane.submit(partial(fill, ahead)) if ahead.reads else None)
                    if job := filling.popleft():
                        _await_copy(job, waiter)
                    if step.bucket is not None:
                        if checks:
                            checks.verify(step.bucket, memories.__getitem__, device)
                        run(bucket_at(step.bucket))
            return plan.delivered_bytes

        try:
            yield feed
        except BaseException:
            if stuck := self._lane.stop(_STOP_S):
                self._upload = None
            self._rings.abandon(stuck, None)
            raise
        memories.clear()
        self._rings.release()

    def _plan(self, local: LocalCopy, order: Order) -> tuple[Demand, Plan, Views]:
        (want, needs, in_fragments), only, settings = order.choice, order.only, Settings.read()
        encoded = b"" if want is None else want.encoded
        key = wire.digest(local.layout.key, encoded, in_fragments, "all" if only is None else only.tobytes())
        wanted = self._demands.get(key, lambda: demand(local.layout, {(0,): encoded}, 0, only, in_fragments))
        budget = Budget(wanted.totals, settings, self._rings, needs.reserve_bytes).measured()
        bucket_bytes, ring_bytes = budget.bucket_bytes, budget.ring_bytes(budget.bucket_bytes)
        direct = self._device.torch_device.type == "cpu" and settings.route != "streamed"

        def make() -> tuple[Plan, Views]:
            if direct:
                plan = direct_plan(wanted, bucket_bytes, ring_bytes)
            else:
                step = merged_steps(wanted.totals, bucket_bytes, needs.holds_layers, Merging(steps=1, layers=0))
                plan = streamed_plan(wanted, Topology([""], False), step, ring_bytes)
            return plan, Views(f"{local.layout.key}/{plan.table.key}", order.catalogue, plan.table)

        plan, table = self._plans.get((key, direct, needs.holds_layers, bucket_bytes, ring_bytes), make)
        budget.require_room_for(plan)
        return wanted, plan, table

    def close(self) -> None:
        self._lane.stop(_STOP_S)
        self._rings.close()
        while self._uploads:
            self._uploads.pop().close()
        self.mappings.clear()


def _await_copy(job: Pending, waiter: Waiter) -> None:
    deadline = Deadline(waiter.timeout_s)
    while wait([job], TICK_S).not_done:
        waiter.progress()
        if deadline.expired:
            raise PeerTimeoutError(timed_out("a copy into the ring did not end", deadline.seconds))
    job.result()
