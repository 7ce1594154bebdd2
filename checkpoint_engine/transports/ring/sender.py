"""The rank's end of the ring: agree on a plan, have the worker open the memory, run the pipeline, free the ring."""

import os
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from checkpoint_engine.base.process import Process
from checkpoint_engine.base.spans import Span
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Buffer
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.copies import RING
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.transports.base import (
    Holders,
    Loaded,
    Payload,
    Placement,
    Request,
    Sender,
    Sent,
    Transport,
    WorkerSession,
)
from checkpoint_engine.transports.checks import encode_checks, labelled
from checkpoint_engine.transports.copy_in import CopyIn, from_segments, from_tensors, read_program
from checkpoint_engine.transports.needs import Needs
from checkpoint_engine.transports.ring.messages import Open, Opened, Release, Released
from checkpoint_engine.transports.ring.pipeline import Pipeline
from checkpoint_engine.transports.ring.planning import Agreement, Constraints, Inputs, Routing
from checkpoint_engine.transports.ring.resources import STOP_S, RingResources


class RingTransport(Transport):
    """It serves every worker that shares a device with its rank."""

    name = "ring"
    route = "streamed"
    reads_snapshot = False

    def __init__(self, resources: RingResources) -> None:
        self.resources = resources

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        return [worker for worker in workers if worker.paired]

    def sender(
        self, call: Call, payload: Payload, workers: list[Placement], requests: Mapping[WorkerSession, Request]
    ) -> Sender:
        return RingSender(self, call, payload, tuple(worker.rank for worker in workers), requests)

    def find_route(self, call: Call, key: str, wanted: Demand, constraints: Constraints) -> Routing:
        return self.resources.planner.stream(call, key, wanted, constraints)

    def close(self) -> None:
        self.resources.close()


class RingSender(Sender):
    """One load on one rank, which has one worker or none."""

    _agreement: Agreement  # This and the next are set by `prepare`.
    _pipeline: Pipeline

    def __init__(
        self,
        transport: RingTransport,
        call: Call,
        payload: Payload,
        targets: tuple[int, ...],
        requests: Mapping[WorkerSession, Request],
    ) -> None:
        self._call, self._payload, self._resources = call, payload, transport.resources
        self._worker = worker = next(iter(requests), None)
        needs, frames = requests[worker] if worker else Request(Needs(), [b"", b""])
        if len(frames) != 2:
            raise ProtocolError("malformed want")
        if worker:
            self._resources.rings.sweep(returned=worker.process)
        # A worker in this process may use its engine's NCCL communicator while it loads. That and our own can deadlock
        # unless all ranks use the two in the same order.
        # An engine in this process may run NCCL collectives as it loads, and two communicators must be used in one
        # order. So the rank's transfers wait for its worker's loads.
        shares_process = worker is not None and worker.process == Process.current()
        uses_nccl = self._resources.device.backend_name == "nccl" and len(call.members) > 1
        constraints = Constraints(
            holds_layers=needs.holds_layers, in_lockstep=shares_process and uses_nccl, reserve_bytes=needs.reserve_bytes
        )
        inputs = Inputs(payload.gathered.manifest.layout, payload.only, targets, frames[0], frames[1], constraints)
        self._agree = self._resources.planner.propose(call, inputs, transport.route, transport.find_route)

    def prepare(self) -> None:
        resources = self._resources
        self._agreement = self._agree()
        plan, network, in_lockstep, _ = self._agreement.routing
        checks = encode_checks(self._agreement.demand, plan, self._digests()) if self._payload.verify else b""
        ring = resources.rings.acquire(plan.ring_bytes)
        memory = ring.memory if ring else host.NO_BYTES
        lanes = resources.copier, network, resources.assembler
        copy_in = self._copy_in(plan, memory)
        self._pipeline = Pipeline(self._call, plan, self._worker, copy_in, memory, *lanes, in_lockstep)
        if self._worker:
            self._open(self._worker, plan, ring, checks)

    def finish(self) -> Sent:
        self._pipeline.run()
        if source := self._payload.gathered.borrowed:
            source.guard.require_unchanged()
        plan, spans, loaded = self._pipeline.plan, self._pipeline.spans, {}
        self._call.step, start = "release", time.perf_counter()
        if worker := self._worker:
            worker.send(Release())
            worker.expect(Released, "it did not close the ring")
            seconds = sum(span.end - span.start for span in spans if span.stage == "load")
            buckets = len(plan.table.bounds) - 1
            loaded[worker] = Loaded(buckets=buckets, delivered_bytes=plan.delivered_bytes, seconds=seconds)
        self._resources.rings.release()
        spans.append(Span("release", None, start, time.perf_counter()))
        return Sent(loaded, self._agreement.demand.ignored, plan.network_bytes, plan.ring_bytes, spans)

    def abandon(self, stuck: "list[Future[Any]]") -> None:
        resources, worker = self._resources, self._worker
        # An assembly may be waiting for a transfer that is stuck, so it is given only a moment.
        stuck = [*stuck, *resources.copier.stop(self._call.timeout_s), *resources.assembler.stop(STOP_S)]
        resources.rings.abandon(stuck, worker.process if worker and not worker.has_stopped else None)

    def _digests(self) -> list[bytes]:
        """Every owner's digests of the fragments that workers want."""
        call, resources, gathered = self._call, self._resources, self._payload.gathered
        fragments = self._agreement.demand.fragments
        own = resources.digests.get(
            (self._agreement.demand_key, repr(gathered.manifest.registrations[call.rank])),
            lambda: gathered.own_digests(fragments, call.rank, resources.device, call.progress),
        )
        return resources.cluster.groups.all_gather(call, labelled(fragments.take(fragments.owner == call.rank), own))

    def _copy_in(self, plan: Plan, ring: Tensor) -> CopyIn:
        if (source := self._payload.gathered.borrowed) is None:
            return from_segments(plan, self._segments(plan), ring)
        key = plan, source.forms
        return from_tensors(self._resources.read_programs.get(key, lambda: read_program(*key)), source, ring)

    def _segments(self, plan: Plan) -> dict[int, Tensor]:
        """The memory that this rank copies in from. On the direct route that includes other ranks' segments."""
        manifest, part = self._payload.gathered
        refs, own = manifest.segments, manifest.memory_of(part, self._call.rank)
        foreign = {number: refs[number].handle for number in plan.segments if refs[number].owner != self._call.rank}
        mapped = self._resources.mappings.open(foreign, lambda numbers: [self._open_segment(n) for n in numbers])
        return {number: mapped[number].memory if number in mapped else own(number) for number in plan.segments}

    def _open_segment(self, number: int) -> int:
        ref = self._payload.gathered.manifest.segments[number]
        return os.open(f"/proc/{self._call.members[ref.owner].process.pid}/fd/{ref.fd}", os.O_RDONLY)

    def _open(self, worker: WorkerSession, plan: Plan, ring: Buffer | None, checks: bytes) -> None:
        manifest, table = self._payload.gathered.manifest, plan.table
        refs = manifest.segments
        handles = {number: ring.handle if ring and number == RING else refs[number].handle for number in table.memories}

        def open_memory(number: int) -> int:
            if number == RING and isinstance(ring, host.SharedMemory):
                return os.dup(ring.fd)
            if number == RING or number not in handles:
                raise ProtocolError("the worker asked for memory that it was not offered")
            return self._open_segment(number)

        key = f"{manifest.layout.key}/{table.key}"
        encoded = b"" if key in worker.cached else table.encoded
        worker.send(Open(table=key, memories=handles, verify=self._payload.verify), encoded, checks)
        while (reply := worker.expect(Opened, "it did not open the memory")[0]).lacking:
            with ExitStack() as stack:
                fds = []
                for number in reply.lacking:
                    fds.append(open_memory(number))
                    stack.callback(os.close, fds[-1])
                worker.hand_over(reply.inbox, fds)
