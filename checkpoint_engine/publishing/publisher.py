"""`publish`: register, gather and update in one call, keeping the last few versions. And `update`, for any target."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import cast

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.rollout import Rollouts
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.models.source import Source
from checkpoint_engine.publishing.intake import PublishOptions, Taken, Target, check_thread, open_for, take
from checkpoint_engine.publishing.stopwatch import Stopwatch
from checkpoint_engine.registry.background_snapshot import BackgroundSnapshot
from checkpoint_engine.registry.gather import Gathering
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.sources.options import Options
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.segments import in_memory
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import Report
from checkpoint_engine.update.req_func import ReqFunc

_STRAY_BYTES = 64 << 20  # So much host memory among a GPU's tensors is uploaded before the pause, and read there.


class Publisher:
    """Gives checkpoints to a `req_func`'s workers or to engines. Its methods are collective."""

    def __init__(self, resources: Resources, registry: Registry, replicator: Replicator) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._registry = registry
        self._replicator = replicator
        self._rollouts = Rollouts(resources, registry)

    def update(self, name: str, target: Target, options: UpdateOptions, asked: FleetOptions) -> Report:
        def find() -> Gathered:
            asked.require_none()
            return self._registry.find(name)

        if not isinstance(target, Engine | Sequence):
            return deliver(self._resources, find, target, options).report
        watch = Stopwatch()
        with self._cluster.call("update", options.timeout) as call:
            gathered, options = self._registry.find(name), options.checked(self._cluster.world_size)
            options.selected(gathered.manifest.layout.catalogue)  # A wrong name need pause no engine.
            check_thread(target, background=False)
            fleet = self._rollouts.meet(call, target, options, asked)
            call.barrier()
        watch.lap("ready")
        self._dry_run(fleet, options, name, gathered.manifest.layout, watch)
        return watch.added_to(self._rollouts.run(fleet, options, gathered))

    def publish(
        self, name: str, source: Source, asked: PublishOptions, target: Target, options: UpdateOptions
    ) -> Report:
        """Old checkpoints are evicted before this one is copied, so that the pool needs only `keep` arenas. But first
        comes all that can be refused without reading a tensor.
        """
        registry, watch, fleet = self._registry, Stopwatch(), None
        with ExitStack() as until_the_end:
            with self._cluster.call("publish", options.timeout) as call:
                opened, options = open_for(call, source, asked, target, options)
                pooled = asked.keep > 0 and not any(path.exists() and in_memory(path) for path in opened.paths)
                part = registry.new_part(Options.of({"use_shared_memory_pool": pooled, **asked.registering}))
                until_the_end.enter_context(registry.claim(name, part, self._surplus(asked.keep)))
                taken = take(call, registry, name, part, opened, asked, options)
                if taken.streams:  # No layout yet, and none before a copy.
                    call.barrier()
                    fleet = self._reach(call, target, taken.options, asked.fleet, watch.lap("register"))
                    self._evict(call, asked.keep)
                    if part.unconsumed:
                        part.fill(call.progress)
                gathering = self._lay_out(call, taken, watch.lap("register"))
                if not taken.streams:
                    fleet = self._reach(call, target, taken.options, asked.fleet, watch)
                call.barrier()
            return self._give(taken, gathering, fleet or cast(ReqFunc, target), watch, until_the_end)

    def publish_snapshot(self, taken: Taken, target: Target, watch: Stopwatch) -> Report:
        """The rest of a `publish` whose part is full already. The part is released afterwards."""
        with ExitStack() as until_the_end:
            until_the_end.callback(taken.part.release)
            with self._cluster.call("publish", taken.options.timeout) as call:
                surplus = self._surplus(taken.asked.keep)
                until_the_end.enter_context(self._registry.claim(taken.name, taken.part.retain(), surplus))
                gathering = self._lay_out(call, taken, watch.lap("queued"))
                fleet = self._reach(call, target, taken.options, taken.asked.fleet, watch)
                call.barrier()
            return self._give(taken, gathering, fleet or cast(ReqFunc, target), watch, until_the_end)

    def _lay_out(self, call: Call, taken: Taken, watch: Stopwatch) -> Gathering:
        gathering = self._registry.lay_out(call, taken.name, taken.part)
        taken.options.selected(gathering.layout.catalogue)
        watch.lap("gather")
        return gathering

    def _give(
        self, taken: Taken, gathering: Gathering, target: Fleet | ReqFunc, watch: Stopwatch, until_the_end: ExitStack
    ) -> Report:
        name, part, options, keep = taken.name, taken.part, taken.options, taken.asked.keep
        remote = isinstance(target, Fleet) and any(map(target.remote_workers, target.ranks))
        if isinstance(target, Fleet):
            if taken.in_memory:
                gathering, options = self._quantise(target, options, name, part, gathering, watch)
            self._dry_run(target, options, name, gathering.layout, watch)
        with self._cluster.call("publish", options.timeout) as call:
            self._evict(call, keep)
            snapshot = None if remote else self._borrow(call, part, taken.asked, until_the_end)
            if not part.borrowed:
                part.fill(call.progress)
            watch.lap("register")
            gathered = gathering.finish(call, self._registry.entries)
            if keep and not gathering.any_borrowed:
                self._registry.commit(call, gathering, gathered, published=True)
            else:
                call.barrier()
        watch.lap("gather")
        if isinstance(target, Fleet):
            report = self._rollouts.run(target, options, gathered)
        else:
            report = deliver(self._resources, lambda: gathered, target, options).report
        if keep and gathering.any_borrowed:
            self._commit_snapshot(gathering, gathered, snapshot, options, watch)
        return watch.added_to(report)

    def _surplus(self, keep: int) -> list[str]:
        """The published checkpoints that one more leaves no room for."""
        return [name for newer, name in enumerate(reversed(self._registry.published), 1) if newer >= keep]

    def _quantise(
        self, fleet: Fleet, options: UpdateOptions, name: str, part: Checkpoint, old: Gathering, watch: Stopwatch
    ) -> tuple[Gathering, UpdateOptions]:
        """Lay the checkpoint out anew, if the engines need some of it in FP8."""
        formats = self._rollouts.survey(fleet, options, name, old.layout)
        watch.lap("dry_run")
        if not formats:
            return old, options
        with self._cluster.call("publish", options.timeout) as call:
            call.step = "quantise"
            part.quantise(formats, partial(self._cluster.groups.all_gather, call), call.progress)
            gathering = self._registry.lay_out(call, name, part)
            call.barrier()
        watch.lap("scales")
        return gathering, options.with_only(lambda n: [n, n + formats[n].suffix] if n in formats else [n])

    def _reach(
        self, call: Call, target: Target, options: UpdateOptions, asked: FleetOptions, watch: Stopwatch
    ) -> Fleet | None:
        """If the target is engines, wait until they are up."""
        if not isinstance(target, Engine | Sequence):
            return None
        fleet = self._rollouts.meet(call, target, options, asked)
        watch.lap("ready")
        return fleet

    def _dry_run(self, fleet: Fleet, options: UpdateOptions, name: str, layout: Layout, watch: Stopwatch) -> None:
        self._rollouts.dry_run(fleet, options, name, layout)
        watch.lap("dry_run")

    def _evict(self, call: Call, keep: int) -> None:
        call.step = "register"
        self._replicator.forget_loaded()
        for name in self._surplus(keep):
            self._registry.unregister(name)

    def _borrow(
        self, call: Call, part: Checkpoint, asked: PublishOptions, until: ExitStack
    ) -> BackgroundSnapshot | None:
        """Deliver from the caller's own tensors, where that is faster than from a copy.

        Workers that can map the arena load from it with no ring in between, so for them the copy comes first. So it
        does for a model that is offloaded from the rank's GPU: the pause then only uploads pinned memory.
        """
        device, source = self._resources.device.torch_device, part.uncopied
        if source is None:
            return None
        if device.type != "cpu":
            host_bytes = source.bytes_outside(device)
            if host_bytes > min(_STRAY_BYTES, source.nbytes // 2):
                # The pool serves even with keep=0, since pinning new memory at every step would take far longer.
                if asked.registering.get("use_shared_memory_pool", True):
                    part.use_pool()
                return None
            source.move_to(device)
        if not asked.keep:
            part.borrow(with_arena=False)
        elif source.bytes_outside(device) < source.nbytes and not self._resources.may_be_mapped(call.settings):
            part.borrow(with_arena=True)
            return until.enter_context(closing(BackgroundSnapshot(part, self._resources.snapshot_lane, call.timeout_s)))
        return None

    def _commit_snapshot(
        self,
        gathering: Gathering,
        gathered: Gathered,
        snapshot: BackgroundSnapshot | None,
        options: UpdateOptions,
        watch: Stopwatch,
    ) -> None:
        headline = f"The workers hold all of {gathered.manifest.name!r}, but its snapshot failed"
        watch.lap(None)
        with self._cluster.call("publish", options.timeout, headline) as call:
            call.step = "snapshot"
            if snapshot is not None:
                snapshot.wait(call)
            self._registry.commit(call, gathering, gathered, published=True)
        watch.lap("snapshot")
