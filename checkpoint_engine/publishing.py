"""`publish`: register, gather and update in one call, keeping the last few versions. And `update`, for any target."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, cast

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.req_func import ReqFunc, require_callable
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import Engine
from checkpoint_engine.engines.fleet import Fleet
from checkpoint_engine.engines.options import FleetOptions
from checkpoint_engine.engines.rollout import Rollouts
from checkpoint_engine.errors import UsageError, require_same_terms
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.models.source import Opened, Source, open_source
from checkpoint_engine.registry.background_snapshot import BackgroundSnapshot
from checkpoint_engine.registry.gather import Gathering
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.writes import WriteGuard
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.segments import in_memory

Target = ReqFunc | Engine | Sequence[Engine]


class PublishOptions(NamedTuple):
    """The arguments that `publish` has and `update` has not."""

    keep: int
    adapter: str | None
    registering: Mapping[str, Any]
    fleet: FleetOptions


class _Opened(wire.Message):
    terms: dict[str, str]
    is_iterator: bool  # This rank's source.
    in_memory: bool  # It is a module, or all its tensors at once.
    stored_names: dict[str, list[str]]
    gathers_among: int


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
            return deliver(self._resources, find, target, options)
        watch = _Stopwatch()
        with self._cluster.call("update", options.timeout) as call:
            gathered, options = self._registry.find(name), options.checked(self._cluster.world_size)
            options.selected(gathered.manifest.layout.catalogue)  # A wrong name need pause no engine.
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
        registry, keep, watch, fleet = self._registry, asked.keep, _Stopwatch(), None
        for_engines = isinstance(target, Engine | Sequence)
        with ExitStack() as until_the_end:
            with self._cluster.call("publish", options.timeout) as call:
                call.step = "register"
                options, surplus = options.checked(self._cluster.world_size), self._surplus(keep)
                if call.rank in options.targets and not for_engines:
                    require_callable(target)
                    asked.fleet.require_none()
                renamed = asked.registering.get("rename") is not None
                opened = open_source(source, for_engines, renamed, asked.adapter, self._cluster.world_size)
                part = until_the_end.enter_context(self._claim(name, opened, asked, surplus))
                # No rank enters one of the trainer's collectives unless all will.
                options, ranks = self._agree(call, name, asked, options, opened)
                self._place(call, part, opened)
                if streams := any(rank.is_iterator for rank in ranks):  # No layout yet, and none before a copy.
                    call.barrier()
                    fleet = self._reach(call, target, options, asked.fleet, watch.lap("register"))
                    self._evict(call, surplus)
                    if part.unconsumed:
                        part.fill(call.progress)
                watch.lap("register")
                gathering = registry.lay_out(call, name, part)
                options.selected(gathering.layout.catalogue)
                watch.lap("gather")
                if not streams:
                    fleet = self._reach(call, target, options, asked.fleet, watch)
                call.barrier()
            if fleet is not None:
                if any(rank.in_memory for rank in ranks):
                    gathering, options = self._quantise(fleet, options, name, part, gathering, watch)
                self._dry_run(fleet, options, name, gathering.layout, watch)

            with self._cluster.call("publish", options.timeout) as call:
                self._evict(call, surplus)
                snapshot = self._fill(call, part, keep, until_the_end)
                watch.lap("register")
                gathered = gathering.finish(call, registry.entries)
                if keep and not gathering.any_borrowed:
                    registry.commit(call, gathering, gathered, published=True)
                else:
                    call.barrier()
            watch.lap("gather")
            if fleet is None:
                report = deliver(self._resources, lambda: gathered, cast(ReqFunc, target), options)
            else:
                report = self._rollouts.run(fleet, options, gathered)
            if keep and gathering.any_borrowed:
                self._commit_snapshot(gathering, gathered, snapshot, options, watch)
        return watch.added_to(report)

    def _surplus(self, keep: int) -> list[str]:
        """The published checkpoints that one more leaves no room for."""
        if not isinstance(keep, Real) or not (keep == 0 or keep >= 1):
            raise UsageError(f"keep must be a number of checkpoints, 0 or more, not {keep!r}")
        return [name for newer, name in enumerate(reversed(self._registry.published), 1) if newer >= keep]

    def _claim(
        self, name: str, opened: Opened, asked: PublishOptions, surplus: list[str]
    ) -> AbstractContextManager[Checkpoint]:
        pooled = asked.keep > 0 and not any(path.exists() and in_memory(path) for path in opened.paths)
        return self._registry.claim(name, Options.of({"use_shared_memory_pool": pooled, **asked.registering}), surplus)

    def _agree(
        self, call: Call, name: str, asked: PublishOptions, options: UpdateOptions, opened: Opened
    ) -> tuple[UpdateOptions, list[_Opened]]:
        """Returns the options with `only` in the checkpoint's names, and what each rank's source is like."""
        own = _Opened(
            terms={"the checkpoint's name": name, "keep=0": str(asked.keep == 0), **options.terms()},
            is_iterator=opened.is_iterator,
            in_memory=opened.tensors is not dict and not opened.is_iterator,
            stored_names=opened.stored_names(options.only) if options.only else {},
            gathers_among=opened.gathers_among,
        )
        ranks = call.exchange(own)
        require_same_terms([rank.terms for rank in ranks])
        if (giving := sum(rank.gathers_among > 0 for rank in ranks)) < (needed := max(r.gathers_among for r in ranks)):
            raise UsageError(f"the model is sharded over {needed} ranks, which must all pass it alike, but {giving} do")
        stored = {name: names for rank in ranks for name, names in rank.stored_names.items()}
        return options.with_only(lambda name: stored.get(name, [name])), ranks

    def _place(self, call: Call, part: Checkpoint, opened: Opened) -> None:
        guard = WriteGuard()
        guard.watch(opened.read_early)
        self._registry.place(part, list(opened.paths), opened.tensors(), call.progress)
        if part.uncopied:
            part.uncopied.watch(guard)

    def _quantise(
        self, fleet: Fleet, options: UpdateOptions, name: str, part: Checkpoint, old: Gathering, watch: "_Stopwatch"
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
        self, call: Call, target: Target, options: UpdateOptions, asked: FleetOptions, watch: "_Stopwatch"
    ) -> Fleet | None:
        """If the target is engines, wait until they are up."""
        if not isinstance(target, Engine | Sequence):
            return None
        fleet = self._rollouts.meet(call, target, options, asked)
        watch.lap("ready")
        return fleet

    def _dry_run(self, fleet: Fleet, options: UpdateOptions, name: str, layout: Layout, watch: "_Stopwatch") -> None:
        self._rollouts.dry_run(fleet, options, name, layout)
        watch.lap("dry_run")

    def _evict(self, call: Call, names: list[str]) -> None:
        call.step = "register"
        self._replicator.forget_loaded()
        for name in names:
            self._registry.unregister(name)

    def _fill(self, call: Call, part: Checkpoint, keep: int, until: ExitStack) -> BackgroundSnapshot | None:
        """Make the part deliverable: from the caller's own tensors where that is faster, or else from a copy.

        Workers that can map the arena load from it with no ring in between, so for them the copy comes first.
        """
        device, source = self._resources.device, part.uncopied
        if source and not keep:
            part.borrow(with_arena=False)
        elif source and source.any_on(device.torch_device) and not self._resources.may_be_mapped(call.settings):
            part.borrow(with_arena=True)
            return until.enter_context(closing(BackgroundSnapshot(part, self._resources.snapshot_lane, call.timeout_s)))
        else:
            part.fill(call.progress)
        return None

    def _commit_snapshot(
        self,
        gathering: Gathering,
        gathered: Gathered,
        snapshot: BackgroundSnapshot | None,
        options: UpdateOptions,
        watch: "_Stopwatch",
    ) -> None:
        headline = f"The workers hold all of {gathered.manifest.name!r}, but its snapshot failed"
        watch.lap(None)
        with self._cluster.call("publish", options.timeout, headline) as call:
            call.step = "snapshot"
            if snapshot is not None:
                snapshot.wait(call)
            self._registry.commit(call, gathering, gathered, published=True)
        watch.lap("snapshot")


class _Stopwatch:
    """Times the stages of a call that lie outside its delivery."""

    def __init__(self) -> None:
        self._start = self._last = time.perf_counter()
        self._stages: dict[str, float] = {}

    def lap(self, stage: str | None) -> "_Stopwatch":
        """Count the time since the last lap for this stage, or for none."""
        last, self._last = self._last, time.perf_counter()
        if stage is not None:
            self._stages[stage] = self._stages.get(stage, 0.0) + self._last - last
        return self

    def added_to(self, report: Report) -> Report:
        return replace(report, seconds=time.perf_counter() - self._start, stages={**self._stages, **report.stages})
