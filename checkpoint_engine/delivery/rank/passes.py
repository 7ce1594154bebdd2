"""One pass of an update: every target's worker gets the checkpoint once."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.profiler import record_function

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery import messages
from checkpoint_engine.delivery.checks import encode_checks
from checkpoint_engine.delivery.messages import Ack, Contents, Open, Wanted
from checkpoint_engine.delivery.rank.channel import Channel
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.sender import Network, Sender
from checkpoint_engine.delivery.report import WorkerReport
from checkpoint_engine.delivery.trace import Span
from checkpoint_engine.devices import host
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.interface import Buffer
from checkpoint_engine.errors import ProtocolError, ResourceError, WorkerState
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.layout.copies import RING
from checkpoint_engine.layout.demand import Demand, Want, demand
from checkpoint_engine.layout.plan import Plan, plan
from checkpoint_engine.registry.gather import Manifest, gather_digests

_STAGES = ("connect", "open", "copy_in", "network", "load", "release", "post_hook")
_MAX_SHARED_STEPS = 8192  # Of all ranks together. Beyond it, a rank's trace has only its own spans.


@dataclass(frozen=True)
class Terms:
    """What all ranks have agreed to deliver, and how."""

    manifest: Manifest
    own_segment: Callable[[int], Tensor]
    only: Ints | None
    verify: bool
    direct: bool


class Outcome(wire.Message):
    worker: WorkerReport | None
    network_bytes: int
    ring_bytes: int
    stages: dict[str, float]
    spans: list[Span]  # By the wall clock.


class _Ready(wire.Message):
    hooked: bool


class _Budget(wire.Message):
    bucket_bytes: int


class Pass:
    def __init__(
        self, call: Call, resources: Resources, terms: Terms, targets: tuple[int, ...], channel: Channel | None
    ) -> None:
        """`channel` is given on the targets, with a worker on the line."""
        self.targets = targets
        self.complete = False
        self._call = call
        self._resources = resources
        self._terms = terms
        self._channel = channel
        self._sender: Sender | None = None
        self._go_round: int | None = None
        self._spans: list[Span] = []

    def run(self, since: float) -> list[Outcome]:
        call, channel = self._call, self._channel
        self._spans.append(Span("connect", None, since, time.perf_counter()))
        with self._stage("open"):
            key, wanted = self._agree_on_demand()
            network = self._network()  # First: NCCL takes memory, which the ring then cannot have.
            steps = self._plan(key, wanted)
            checks = encode_checks(wanted, steps, self._digests(key, wanted)) if self._terms.verify else b""
            ring = self._resources.rings.acquire(steps.ring_bytes)
            segment = self._segments(steps)
            hooked = self._open(channel, steps, ring, checks) if channel else False
            self._go_round = call.rounds_closed
            # No weight has changed yet, and none does unless every worker is ready.
            hooked = any(reply.hooked for reply in call.exchange(_Ready(hooked=hooked)))

        memory = ring.memory if ring else host.NO_BYTES
        sender = self._sender = Sender(
            call, steps, channel, segment, memory, self._resources.copier, network, self._spans
        )
        sender.run()

        with self._stage("release"):
            if channel:
                channel.send(messages.RELEASE)
                channel.expect(Ack, "it did not close the ring")
            self._resources.rings.release()
            if hooked:
                call.barrier()  # Post-hooks may wait for each other, so none starts unless all will.
        version = None
        with self._stage("post-hook"):
            if channel:
                channel.send(messages.FINISH)
                version = channel.expect(Ack, "its post_hook did not return")[0].version
                self.complete = True
        return self._share_outcome(steps, version)

    def _share_outcome(self, steps: Plan, version: str | None) -> list[Outcome]:
        call, stages, shift = self._call, dict.fromkeys(_STAGES, 0.0), time.time() - time.perf_counter()
        for span in self._spans:
            stages[span.stage] += span.end - span.start
        worker = None
        if version is not None:
            device_id, buckets = call.control.members[call.rank].device_id, len(steps.table.bounds) - 1
            verified = self._terms.verify
            worker = WorkerReport(
                call.rank, device_id, version, verified, buckets, steps.delivered_bytes, stages["load"]
            )
        own = Outcome(
            worker=worker,
            network_bytes=steps.network_bytes,
            ring_bytes=steps.ring_bytes,
            stages=stages,
            spans=[Span(stage, step, start + shift, end + shift) for stage, step, start, end in self._spans],
        )
        shared = (1 + len(steps.steps)) * len(call.control.members) <= _MAX_SHARED_STEPS
        outcomes = call.exchange(own if shared else own.model_copy(update={"spans": []}))
        outcomes[call.rank] = own
        return outcomes

    @property
    def own_state(self) -> WorkerState:
        if self.complete:
            return "complete"
        started = self._sender is not None and (self._sender.offered_any or self._call.step == "post-hook")
        return "partly written" if started else "untouched"

    @property
    def may_have_started(self) -> bool:
        """Whether the workers of ranks that cannot be asked may have been written to."""
        return self._go_round is not None and self._call.rounds_offered > self._go_round

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._call.step, start = name, time.perf_counter()
        with record_function(f"checkpoint_engine.{name}"):
            yield
        self._spans.append(Span(name.replace("-", "_"), None, start, time.perf_counter()))

    def _agree_on_demand(self) -> tuple[str, Demand]:
        manifest, only, channel = self._terms.manifest, self._terms.only, self._channel
        layout, selected, want = manifest.layout, b"" if only is None else only.tobytes(), b""
        if channel and channel.worker:
            catalogue = b"" if layout.key in channel.worker.hello.cached else layout.catalogue.encoded
            contents = Contents(version=manifest.version, catalogue=layout.key, partial=only is not None)
            channel.send(contents, catalogue, selected)
            want = b"".join(channel.expect(Wanted, "it did not say what it wants")[1])

        def make(key: str, blobs: list[bytes]) -> tuple[str, Demand]:
            alike: dict[bytes, list[int]] = {}
            for rank in self.targets:
                alike.setdefault(blobs[rank], []).append(rank)
            wants = {tuple(ranks): Want.decode(blob, layout.catalogue) for blob, ranks in alike.items()}
            return key, demand(layout, wants, only)

        salt = wire.digest(layout.key, repr((self.targets, only is None)), selected)
        return self._resources.cluster.combine(self._call, want, salt, self._resources.demands, make)

    def _plan(self, key: str, wanted: Demand) -> Plan:
        call, resources, settings, direct = self._call, self._resources, self._call.settings, self._terms.direct
        fraction = resources.mem_fraction or settings.mem_fraction

        def terms(bucket: int, room: int) -> tuple[int, bool, int, int]:
            return call.rank, direct, bucket, sizing.ring_budget_bytes(wanted.largest_bytes, bucket, room)

        room = sizing.UNLIMITED
        bucket = sizing.bucket_bytes(wanted.total_bytes, room, settings.bucket_bytes)
        ideal = resources.plans.held.get((key, *terms(bucket, room)))
        if ideal is None or ideal.ring_bytes > resources.rings.held_bytes:
            ideal_ring = sizing.STAGES * max(bucket, wanted.largest_bytes)
            room = int(fraction * resources.rings.free_bytes(int(ideal_ring / fraction)))
            bucket = sizing.bucket_bytes(wanted.total_bytes, room, settings.bucket_bytes)
        if not direct:
            bucket = min(reply.bucket_bytes for reply in call.exchange(_Budget(bucket_bytes=bucket)))
        steps = resources.plans.get((key, *terms(bucket, room)), lambda: plan(wanted, *terms(bucket, room)))
        if steps.ring_bytes > room:
            name = wanted.layout.catalogue.names[wanted.items.tensor[np.argmax(wanted.item_bytes)]]
            raise ResourceError(
                f"tensor {name!r} needs a ring of {steps.ring_bytes:,} bytes, but only {room:,} may be used on "
                f"{resources.device.torch_device} (PS_MEM_FRACTION={fraction:g} of what is free)"
            )
        return steps

    def _digests(self, key: str, wanted: Demand) -> Ints:
        call, fragments, memory = self._call, wanted.fragments, self._terms.own_segment
        own = self._resources.digests.get(
            (key, repr(self._terms.manifest.registrations[call.rank])),
            lambda: self._resources.device.digests(
                regions(fragments.take(fragments.owner == call.rank), memory), call.progress
            ),
        )
        return gather_digests(self._resources.cluster, call, fragments, own)

    def _network(self) -> Network:
        groups = self._resources.cluster.groups
        if self._terms.direct or len(groups.everyone) == 1:
            return Network(groups.lane)
        everyone = groups.get(self._call, groups.everyone)
        if len(self.targets) in (1, len(groups.everyone)):
            return Network(groups.lane, everyone, everyone)
        return Network(groups.lane, everyone, groups.get(self._call, self.targets))

    def _segments(self, steps: Plan) -> Callable[[int], Tensor]:
        """Where this rank copies in from. On the direct route that includes other ranks' segments."""
        refs, own = self._terms.manifest.segments, self._terms.own_segment
        foreign = {number: refs[number].handle for number in steps.segments if refs[number].owner != self._call.rank}
        mapped = self._resources.mappings.open(foreign, lambda numbers: [self._open_segment(n) for n in numbers])
        memories = {number: mapped[number].memory if number in mapped else own(number) for number in steps.segments}
        return memories.__getitem__

    def _open_segment(self, number: int) -> int:
        ref = self._terms.manifest.segments[number]
        return os.open(f"/proc/{self._call.control.members[ref.owner].process.pid}/fd/{ref.fd}", os.O_RDONLY)

    def _open(self, channel: Channel, steps: Plan, ring: Buffer | None, checks: bytes) -> bool:
        """Returns whether the worker has a post-hook."""
        assert channel.worker is not None
        table, refs = steps.table, self._terms.manifest.segments
        handles = {number: ring.handle if ring and number == RING else refs[number].handle for number in table.memories}

        def open_memory(number: int) -> int:
            if number == RING and isinstance(ring, host.SharedMemory):
                return os.dup(ring.fd)
            if number == RING or number not in handles:
                raise ProtocolError("the worker asked for memory that it was not offered")
            return self._open_segment(number)

        channel.open_memory = open_memory
        key = f"{self._terms.manifest.layout.key}/{table.key}"
        encoded = b"" if key in channel.worker.hello.cached else table.encoded
        channel.send(Open(table=key, memories=handles, verify=self._terms.verify), encoded, checks)
        opened = channel.expect(Ack, "it did not open the memory")[0]
        channel.open_memory = None
        return opened.hooked
