"""One pass of an update: every target's worker gets the checkpoint once."""

import logging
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
from checkpoint_engine.delivery.checks import encode_checks, labelled
from checkpoint_engine.delivery.messages import Ack, Contents, Needs, Open, Wanted
from checkpoint_engine.delivery.rank.channel import Channel
from checkpoint_engine.delivery.rank.copy_in import CopyIn, from_segments, from_tensors, tensor_reads
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.sender import Network, Sender
from checkpoint_engine.delivery.rank.tied import require_equal
from checkpoint_engine.delivery.report import WorkerReport
from checkpoint_engine.delivery.trace import Span
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Buffer
from checkpoint_engine.errors import MismatchError, ProtocolError, ResourceError, WorkerState, name_some
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.layout.copies import RING
from checkpoint_engine.layout.demand import Demand, demand
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.layout.plan import Plan, direct_plan, streamed_plan
from checkpoint_engine.layout.steps import mergeable, streamed_steps
from checkpoint_engine.layout.transfers import peers
from checkpoint_engine.registry.manifest import Gathered

logger = logging.getLogger(__name__)

_STAGES = ("connect", "open", "copy_in", "network", "load", "release", "post_hook")
_MAX_SHARED_STEPS = 8192  # Of all ranks together. Beyond it, a rank's trace has only its own spans.


@dataclass(frozen=True)
class Terms:
    """What all ranks have agreed to deliver, and how."""

    gathered: Gathered
    only: Ints | None
    options: UpdateOptions
    direct: bool


class Outcome(wire.Message):
    worker: WorkerReport | None
    network_bytes: int
    ring_bytes: int
    stages: dict[str, float]
    spans: list[Span]  # By the wall clock.


class _Ready(wire.Message):
    hooked: bool
    needs: Needs | None


class _Budget(wire.Message):
    bucket_bytes: int
    holds_layers: bool


class _Merged(wire.Message):
    steps: int


class Pass:
    """One rank's side of a pass: agree on a plan, open the ring, run the pipeline, release it, run post-hooks."""

    def __init__(
        self, call: Call, resources: Resources, terms: Terms, targets: tuple[int, ...], channel: Channel | None
    ) -> None:
        """`channel` is given on the targets, with a worker connected."""
        self.targets = targets
        self.complete = False
        self._call = call
        self._resources = resources
        self._terms = terms
        self._channel = channel
        self._sender: Sender | None = None
        self._needs: Needs | None = None  # Of this rank's worker.
        self.missing: tuple[str, ...] = ()
        self.ignored: tuple[str, ...] = ()
        self.fp8: list[Fp8Tensors] = []
        self._others_may_go: Callable[[], bool] = lambda: False
        self._spans: list[Span] = []

    def run(self, since: float) -> list[Outcome]:
        call, channel = self._call, self._channel
        self._spans.append(Span("connect", None, since, time.perf_counter()))
        with self._stage("open"):
            key, wanted = self._agree_on_demand()
            network = self._network(key, wanted)  # First: NCCL takes memory, which the ring then cannot have.
            steps = self._plan(key, wanted)
            checks = encode_checks(wanted, steps, self._digests(key, wanted)) if self._terms.options.verify else b""
            ring = self._resources.rings.acquire(steps.ring_bytes)
            memory = ring.memory if ring else host.NO_BYTES
            copy_in = self._copy_in(steps, memory)
            hooked = self._open(channel, steps, ring, checks) if channel else False
            self._others_may_go = call.next_round()
            # No weight has changed yet, and none does unless every worker is ready.
            hooked, self.ignored = self._agree_to_go(hooked), wanted.ignored

        sender = self._sender = Sender(
            call, steps, channel, copy_in, memory, self._resources.copier, network, self._spans
        )
        sender.run()
        if source := self._terms.gathered.borrowed:
            source.guard.require_unchanged()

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

    def dry_run(self, dismiss: Callable[[], None]) -> None:
        """Only ask the worker. It is dismissed at once: its engine is serving, and may be waiting for it."""
        self._call.step = "dry run"
        self._ask_worker()
        dismiss()
        self._agree_to_go(hooked=False)

    def _agree_to_go(self, hooked: bool) -> bool:
        """Refuse what no worker can tell alone. Returns whether any has a post-hook."""
        replies = self._call.exchange(_Ready(hooked=hooked, needs=self._needs))
        needs = [reply.needs for reply in replies if reply.needs]
        self.missing = tuple(dict.fromkeys(name for of_worker in needs for name in of_worker.missing))
        self.fp8 = [wanted for of_worker in needs for wanted in of_worker.fp8]
        manifest, names = self._terms.gathered.manifest, name_some(list(self.missing))
        if any(of_worker.is_engine for of_worker in needs) and not any(of_worker.takes_any for of_worker in needs):
            offered = name_some(manifest.layout.catalogue.names, 3)
            why = f"its loader skips all that it has, such as {offered}" if offered else "it has no tensors"
            raise MismatchError(f"the engine takes nothing of {manifest.name!r}: {why}")
        if self.missing and self._terms.options.strict:
            raise MismatchError(f"with strict=True, but {manifest.name!r} has nothing for {names}")
        tied = (pair for of_worker in needs for pair in of_worker.tied)
        require_equal(self._call, self._resources, self._terms.gathered, tied)
        if self._call.rank == 0 and self.missing not in ((), self._resources.warned_missing):
            self._resources.warned_missing = self.missing
            logger.warning("%r has nothing for %s, which keep their weights (see report.missing)", manifest.name, names)
        return any(reply.hooked for reply in replies)

    def _share_outcome(self, steps: Plan, version: str | None) -> list[Outcome]:
        call, stages, shift = self._call, dict.fromkeys(_STAGES, 0.0), time.time() - time.perf_counter()
        for span in self._spans:
            stages[span.stage] += span.end - span.start
        worker = None
        if version is not None:
            device_id, buckets = call.members[call.rank].device_id, len(steps.table.bounds) - 1
            verified = self._terms.options.verify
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
        shared = (1 + len(steps.steps)) * len(call.members) <= _MAX_SHARED_STEPS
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
        return self._others_may_go()

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._call.step, start = name, time.perf_counter()
        with record_function(f"checkpoint_engine.{name}"):
            yield
        self._spans.append(Span(name.replace("-", "_"), None, start, time.perf_counter()))

    def _ask_worker(self) -> bytes:
        """Its encoded want, which is empty for everything and where there is no worker."""
        channel, manifest, only, options = (
            self._channel,
            self._terms.gathered.manifest,
            self._terms.only,
            self._terms.options,
        )
        if channel is None or channel.worker is None:
            return b""
        contents = Contents(
            version=manifest.version,
            catalogue=manifest.layout.key,
            partial=only is not None,
            dry_run=options.dry_run,
            survey=options.survey,
            rollback=options.rollback,
        )
        catalogue = b"" if contents.catalogue in channel.worker.hello.cached else manifest.layout.catalogue.encoded
        channel.send(contents, catalogue, b"" if only is None else only.tobytes())
        reply, frames = channel.expect(Wanted, "it did not say what it wants")
        self._needs = reply.needs
        return b"".join(frames)

    def _agree_on_demand(self) -> tuple[str, Demand]:
        layout, only, want = self._terms.gathered.manifest.layout, self._terms.only, self._ask_worker()

        def make(key: str, blobs: list[bytes]) -> tuple[str, Demand]:
            alike: dict[bytes, list[int]] = {}
            for rank in self.targets:
                alike.setdefault(blobs[rank], []).append(rank)
            return key, demand(layout, {tuple(ranks): blob for blob, ranks in alike.items()}, self._call.rank, only)

        salt = wire.digest(layout.key, repr((self.targets, only is None)), b"" if only is None else only.tobytes())
        return self._resources.cluster.combine(self._call, want, salt, self._resources.demands, make)

    def _plan(self, key: str, wanted: Demand) -> Plan:
        call, resources, direct, totals = self._call, self._resources, self._terms.direct, wanted.totals
        fraction = resources.mem_fraction or call.settings.mem_fraction
        on_gpu, holds_layers = (
            resources.device.torch_device.type != "cpu",
            bool(self._needs and self._needs.holds_layers),
        )

        def bucket_within(room: int) -> int:
            return sizing.bucket_bytes(totals.total_bytes, room, call.settings.bucket_bytes, on_gpu)

        def budget(bucket: int, room: int) -> int:
            return sizing.ring_budget_bytes(totals.largest_bytes, bucket, room)

        room = sizing.UNLIMITED
        bucket = bucket_within(room)
        like = (key, direct, holds_layers, bucket, budget(bucket, room))
        ideal = next((plan for terms, plan in resources.plans.held.items() if terms[:-1] == like), None)
        if ideal is None or ideal.ring_bytes > resources.rings.held_bytes:  # Asking for free memory takes time.
            # Caches are emptied only for the small buckets: a trainer would pay for larger ones at each step.
            small = sizing.bucket_bytes(totals.total_bytes, room, call.settings.bucket_bytes)
            needed = sizing.STAGES * max(small, totals.largest_bytes)
            room = int(fraction * resources.rings.free_bytes(int(needed / fraction)))
            bucket = bucket_within(room)
        if not direct:
            replies = call.exchange(_Budget(bucket_bytes=bucket, holds_layers=holds_layers))
            bucket = min(reply.bucket_bytes for reply in replies)
            holds_layers = any(reply.holds_layers for reply in replies)
        merged = 1 if direct else self._agree_on_merging(key, wanted, bucket, holds_layers)

        def plan() -> Plan:
            if direct:
                return direct_plan(wanted, bucket, budget(bucket, room))
            step = streamed_steps(totals, bucket, holds_layers) // merged
            return streamed_plan(wanted, resources.topology, step, budget(bucket, room))

        steps = resources.plans.get((key, direct, holds_layers, bucket, budget(bucket, room), merged), plan)
        if steps.ring_bytes > room:
            name = totals.layout.catalogue.names[np.argmax(totals.bundle_bytes)]
            raise ResourceError(
                f"tensor {name!r} needs a ring of {steps.ring_bytes:,} bytes, but only {room:,} may be used on "
                f"{resources.device.torch_device} (PS_MEM_FRACTION={fraction:g} of what is free)"
            )
        return steps

    def _agree_on_merging(self, key: str, wanted: Demand, bucket: int, holds_layers: bool) -> int:
        if len(wanted.audiences) < 2:
            return 1
        own = self._resources.merges.get(
            (key, bucket, holds_layers),
            lambda: mergeable(wanted, streamed_steps(wanted.totals, bucket, holds_layers), bucket),
        )
        return min(reply.steps for reply in self._call.exchange(_Merged(steps=own)))

    def _digests(self, key: str, wanted: Demand) -> list[bytes]:
        call, fragments, gathered = self._call, wanted.fragments, self._terms.gathered
        own = self._resources.digests.get(
            (key, repr(gathered.manifest.registrations[call.rank])),
            lambda: self._resources.device.digests(gathered.own_regions(fragments, call.rank), call.progress),
        )
        return self._resources.cluster.groups.all_gather(
            call, labelled(fragments.take(fragments.owner == call.rank), own)
        )

    def _network(self, key: str, wanted: Demand) -> Network:
        groups = self._resources.cluster.groups
        if self._terms.direct or len(groups.everyone) == 1:
            return Network(groups.lane)
        everyone = groups.get(self._call, groups.everyone)
        assert everyone is not None
        linked = self._resources.peers.get(key, lambda: peers(wanted, self._resources.topology))
        groups.link(self._call, everyone, *linked)
        if len(self.targets) in (1, len(groups.everyone)):
            return Network(groups.lane, everyone, everyone)
        return Network(groups.lane, everyone, groups.get(self._call, self.targets))

    def _copy_in(self, steps: Plan, ring: Tensor) -> CopyIn:
        if (source := self._terms.gathered.borrowed) is None:
            return from_segments(steps, self._segments(steps), ring)
        return from_tensors(self._resources.tensor_reads.get(steps, lambda: tensor_reads(steps, source)), source, ring)

    def _segments(self, steps: Plan) -> Callable[[int], Tensor]:
        """Where this rank copies in from. On the direct route that includes other ranks' segments."""
        manifest, part = self._terms.gathered
        refs, own = manifest.segments, manifest.memory_of(part, self._call.rank)
        foreign = {number: refs[number].handle for number in steps.segments if refs[number].owner != self._call.rank}
        mapped = self._resources.mappings.open(foreign, lambda numbers: [self._open_segment(n) for n in numbers])
        memories = {number: mapped[number].memory if number in mapped else own(number) for number in steps.segments}
        return memories.__getitem__

    def _open_segment(self, number: int) -> int:
        ref = self._terms.gathered.manifest.segments[number]
        return os.open(f"/proc/{self._call.members[ref.owner].process.pid}/fd/{ref.fd}", os.O_RDONLY)

    def _open(self, channel: Channel, steps: Plan, ring: Buffer | None, checks: bytes) -> bool:
        """Returns whether the worker has a post-hook."""
        assert channel.worker is not None
        table, refs = steps.table, self._terms.gathered.manifest.segments
        handles = {number: ring.handle if ring and number == RING else refs[number].handle for number in table.memories}

        def open_memory(number: int) -> int:
            if number == RING and isinstance(ring, host.SharedMemory):
                return os.dup(ring.fd)
            if number == RING or number not in handles:
                raise ProtocolError("the worker asked for memory that it was not offered")
            return self._open_segment(number)

        channel.open_memory = open_memory
        key = f"{self._terms.gathered.manifest.layout.key}/{table.key}"
        encoded = b"" if key in channel.worker.hello.cached else table.encoded
        channel.send(Open(table=key, memories=handles, verify=self._terms.options.verify), encoded, checks)
        opened = channel.expect(Ack, "it did not open the memory")[0]
        channel.open_memory = None
        return opened.hooked
