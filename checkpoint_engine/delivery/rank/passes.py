"""One pass of an update: every target's worker gets the checkpoint once."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor
from torch.profiler import record_function

from checkpoint_engine.base import wire
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.spans import Span
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.channel import Channel
from checkpoint_engine.delivery.rank.remote_pass import Asked, RemotePass
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Buffer
from checkpoint_engine.errors import MismatchError, ProtocolError, WorkerState, name_some
from checkpoint_engine.layout.copies import RING
from checkpoint_engine.layout.demand import Demand, demand
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.layout.transfers import links
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.transports.checks import encode_checks, labelled
from checkpoint_engine.transports.ring.copy_in import CopyIn, from_segments, from_tensors, read_program
from checkpoint_engine.transports.ring.pipeline import Network, Sender
from checkpoint_engine.transports.ring.planning import Habits, agree_on_plan
from checkpoint_engine.update import messages
from checkpoint_engine.update.messages import Ack, Contents, Hello, MirrorRef, Needs, Open, Wanted
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import WorkerReport, common
from checkpoint_engine.update.tied import require_equal

logger = logging.getLogger(__name__)

_STAGES = ("connect", "open", "copy_in", "network", "assembly", "load", "release", "post_hook")
_MAX_SHARED_STEPS = 8192  # Of all ranks together. Beyond it, a rank's trace has only its own spans.


@dataclass(frozen=True)
class Terms:
    """What all ranks have agreed to deliver, and how."""

    gathered: Gathered
    only: Ints | None
    options: UpdateOptions
    direct: bool

    def contents(self, hello: Hello) -> tuple[Contents, bytes, bytes]:
        """The first message to a worker."""
        manifest, options = self.gathered.manifest, self.options
        contents = Contents(
            version=manifest.version,
            catalogue=manifest.layout.key,
            partial=self.only is not None,
            dry_run=options.dry_run,
            survey=options.survey,
            stage=options.stage,
            rollback=options.rollback,
        )
        catalogue = b"" if contents.catalogue in hello.cached else manifest.layout.catalogue.encoded
        return contents, catalogue, b"" if self.only is None else self.only.tobytes()


class Outcome(wire.Message):
    workers: list[WorkerReport]
    network_bytes: int
    ring_bytes: int
    stages: dict[str, float]
    spans: list[Span]  # By the wall clock.


class _Ready(wire.Message):
    hooked: bool
    needs: Needs | None
    remote: Asked | None


class Pass:
    """One rank's side of a pass: agree on a plan, open the ring, run the pipeline, release it, run post-hooks."""

    def __init__(
        self,
        call: Call,
        resources: Resources,
        terms: Terms,
        targets: tuple[int, ...],
        channel: Channel | None,
        remote: RemotePass | None,
    ) -> None:
        """`channel` is given on the targets, with a worker connected. `remote` is given on all ranks or on none."""
        self.targets = targets
        self._complete = False  # Of this rank's worker. So is the next.
        self._needs: Needs | None = None
        self._call = call
        self._resources = resources
        self._terms = terms
        self._channel = channel
        self._remote = remote
        self._sender: Sender | None = None
        self._mirrors: list[MirrorRef] = []
        self.missing: tuple[str, ...] = ()
        self.ignored: tuple[str, ...] = ()
        self.fp8: list[Fp8Tensors] = []
        self._others_may_go: Callable[[], bool] = lambda: False
        self._spans: list[Span] = []

    def run(self, since: float) -> list[Outcome]:
        call, channel, remote = self._call, self._channel, self._remote
        self._spans.append(Span("connect", None, since, time.perf_counter()))
        with self._stage("open"):
            hooked, ignored = self._prepare() if self.targets else (False, None)
            # No weight has changed yet, and none does unless every worker is ready.
            if remote is None:
                self._others_may_go = call.next_round()
            hooked = self._agree_to_go(hooked, ignored)
        if remote:
            with self._stage("download"):
                remote.fetch(self._mirrors)
                self._others_may_go = call.next_round()
                call.barrier()
            remote.start_loading()

        if self._sender:
            self._sender.run()
        if source := self._terms.gathered.borrowed:
            source.guard.require_unchanged()
        if remote:
            call.step = "load"
            remote.await_loading()

        with self._stage("release"):
            if channel:
                channel.send(messages.RELEASE)
                channel.expect(Ack, "it did not close the ring")
            self._resources.rings.release()
            if hooked or remote:
                call.barrier()  # Post-hooks may wait for each other, so none starts unless all will.
        version = None
        with self._stage("post-hook"):
            if remote:
                remote.start_post_hooks()
            if channel:
                channel.send(messages.FINISH)
                version = channel.expect(Ack, "its post_hook did not return")[0].version
                self._complete = True
            workers = remote.await_post_hooks() if remote else []
        return self._share_outcome(version, workers)

    def _prepare(self) -> tuple[bool, tuple[str, ...]]:
        """Make the sender. Returns whether this rank's worker has a post-hook, and what no rank's worker wants."""
        call, channel, resources, terms = self._call, self._channel, self._resources, self._terms
        key, wanted = self._agree_on_demand()
        network = self._network(key, wanted)  # First: NCCL takes memory, which the ring then cannot have.
        # A worker in this process may use its engine's NCCL communicator while it loads. That and our own can deadlock
        # unless all ranks use the two in the same order.
        shares_process = bool(channel and channel.worker and channel.worker.hello.process == Process.current())
        uses_nccl = resources.device.backend_name == "nccl" and len(call.members) > 1
        holds_layers = bool(self._needs and self._needs.holds_layers)
        habits = Habits(holds_layers=holds_layers, in_lockstep=shares_process and uses_nccl)
        steps, in_lockstep = agree_on_plan(call, resources, key, wanted, terms.direct, habits)
        checks = encode_checks(wanted, steps, self._digests(key, wanted)) if terms.options.verify else b""
        ring = resources.rings.acquire(steps.ring_bytes)
        memory = ring.memory if ring else host.NO_BYTES
        copy_in = self._copy_in(steps, memory)
        lanes = resources.copier, network, resources.assembler
        self._sender = Sender(call, steps, channel, copy_in, memory, *lanes, in_lockstep, self._spans)
        return self._open(channel, steps, ring, checks) if channel else False, wanted.ignored

    def dry_run(self, dismiss: Callable[[], None]) -> None:
        """Only ask the workers. This rank's is dismissed at once: its engine is serving, and may be waiting for it."""
        self._call.step = "dry run"
        self._ask_worker()
        dismiss()
        self._agree_to_go(hooked=False, ignored=None)
        if self._remote and self._terms.options.stage:
            self._call.step = "stage"
            self._remote.fetch(self._mirrors)

    def _agree_to_go(self, hooked: bool, ignored: tuple[str, ...] | None) -> bool:
        """Refuse what no worker can tell alone. Returns whether any rank's has a post-hook."""
        asked = self._remote.ask(self._terms.only) if self._remote else None
        replies = self._call.exchange(_Ready(hooked=hooked, needs=self._needs, remote=asked))
        manifest, remotes = self._terms.gathered.manifest, [reply.remote for reply in replies if reply.remote]
        needs = [reply.needs for reply in replies if reply.needs] + [n for remote in remotes for n in remote.needs]
        self._mirrors = [mirror for remote in remotes for mirror in remote.mirrors]
        untaken = [[manifest.layout.catalogue.names[tensor] for tensor in remote.untaken] for remote in remotes]
        self.ignored = common(untaken if ignored is None else [ignored, *untaken])
        self.missing = tuple(dict.fromkeys(name for of_worker in needs for name in of_worker.missing))
        self.fp8 = [wanted for of_worker in needs for wanted in of_worker.fp8]
        names = name_some(list(self.missing))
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

    def _share_outcome(self, version: str | None, remote: list[WorkerReport]) -> list[Outcome]:
        call, stages, shift = self._call, dict.fromkeys(_STAGES, 0.0), time.time() - time.perf_counter()
        for span in self._spans:
            stages[span.stage] = stages.get(span.stage, 0.0) + span.end - span.start
        steps, workers = self._sender.plan if self._sender else None, []
        if steps and version is not None:
            figures = len(steps.table.bounds) - 1, steps.delivered_bytes, stages["load"]
            device_id, verified = call.members[call.rank].device_id, self._terms.options.verify
            workers.append(WorkerReport(call.rank, device_id, version, verified, *figures))
        own = Outcome(
            workers=workers + remote,
            network_bytes=steps.network_bytes if steps else 0,
            ring_bytes=steps.ring_bytes if steps else 0,
            stages={**stages, "load": max([stages["load"], *(worker.load_seconds for worker in remote)])},
            spans=[Span(stage, step, start + shift, end + shift) for stage, step, start, end in self._spans],
        )
        shared = not steps or (1 + len(steps.steps)) * len(call.members) <= _MAX_SHARED_STEPS
        outcomes = call.exchange(own if shared else own.model_copy(update={"spans": []}))
        outcomes[call.rank] = own
        return outcomes

    @property
    def own_state(self) -> WorkerState:
        """Of this rank's worker and its remote ones together."""
        states: set[WorkerState] = set()
        if self._channel:
            started = self._sender is not None and (self._sender.offered_any or self._call.step == "post-hook")
            states.add("complete" if self._complete else "partly written" if started else "untouched")
        if self._remote and self._remote.started:
            states.add("complete" if self._remote.complete else "partly written")
        return "partly written" if len(states) > 1 else next(iter(states), "untouched")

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

    def _ask_worker(self) -> tuple[bytes, bytes]:
        """Its encoded want, which is empty for everything, and its mask of tensors that it takes in fragments."""
        channel = self._channel
        if channel is None or channel.worker is None:
            return b"", b""
        channel.send(*self._terms.contents(channel.worker.hello))
        reply, frames = channel.expect(Wanted, "it did not say what it wants")
        if len(frames) != 2:
            raise ProtocolError("malformed want")
        self._needs = reply.needs
        return frames[0], frames[1]

    def _agree_on_demand(self) -> tuple[str, Demand]:
        """The key is for this rank's caches, and may differ from the other ranks'."""
        layout, only, (want, in_fragments) = self._terms.gathered.manifest.layout, self._terms.only, self._ask_worker()

        def make(key: str, blobs: list[bytes]) -> tuple[str, Demand]:
            alike: dict[bytes, list[int]] = {}
            for rank in self.targets:
                alike.setdefault(blobs[rank], []).append(rank)
            wants = {tuple(ranks): blob for blob, ranks in alike.items()}
            return key, demand(layout, wants, self._call.rank, only, in_fragments)

        selection = repr((self.targets, only is None)), b"" if only is None else only.tobytes()
        salt = wire.digest(layout.key, *selection, in_fragments)
        return self._resources.cluster.combine(self._call, want, salt, self._resources.demands, make)

    def _digests(self, key: str, wanted: Demand) -> list[bytes]:
        call, fragments, gathered = self._call, wanted.fragments, self._terms.gathered
        own = self._resources.digests.get(
            (key, repr(gathered.manifest.registrations[call.rank])),
            lambda: gathered.own_digests(fragments, call.rank, self._resources.device, call.progress),
        )
        return self._resources.cluster.groups.all_gather(
            call, labelled(fragments.take(fragments.owner == call.rank), own)
        )

    def _network(self, key: str, wanted: Demand) -> Network:
        groups = self._resources.cluster.groups
        if self._terms.direct or len(groups.everyone) == 1:
            return Network(groups.lane)
        targets = groups.everyone if len(self.targets) == 1 else self.targets  # A lone target needs no broadcast.
        everyone, of_host, of_targets = groups.get(self._call, groups.everyone, groups.on_this_host, targets)
        linked = self._resources.links.get(key, lambda: links(wanted, self._resources.topology))
        groups.link(self._call, everyone, linked.between_hosts)
        groups.link(self._call, of_host, linked.within_host)
        groups.link_broadcasts(self._call, of_targets)
        return Network(groups.lane, everyone, of_host, of_targets)

    def _copy_in(self, steps: Plan, ring: Tensor) -> CopyIn:
        if (source := self._terms.gathered.borrowed) is None:
            return from_segments(steps, self._segments(steps), ring)
        key = steps, source.forms
        return from_tensors(self._resources.read_programs.get(key, lambda: read_program(*key)), source, ring)

    def _segments(self, steps: Plan) -> dict[int, Tensor]:
        """Where this rank copies in from. On the direct route that includes other ranks' segments."""
        manifest, part = self._terms.gathered
        refs, own = manifest.segments, manifest.memory_of(part, self._call.rank)
        foreign = {number: refs[number].handle for number in steps.segments if refs[number].owner != self._call.rank}
        mapped = self._resources.mappings.open(foreign, lambda numbers: [self._open_segment(n) for n in numbers])
        return {number: mapped[number].memory if number in mapped else own(number) for number in steps.segments}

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
