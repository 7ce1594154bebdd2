"""`publish`: register, gather and update in one call, keeping the last few versions. And `update`, for any target."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.req_func import ReqFunc, require_callable
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import Engine
from checkpoint_engine.engines.rollout import Rollouts
from checkpoint_engine.errors import UsageError, require_same_terms
from checkpoint_engine.registry.background_snapshot import BackgroundSnapshot
from checkpoint_engine.registry.gather import Gathering
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.tensors import NamedTensors
from checkpoint_engine.store.checkpoint import Checkpoint, Files, as_paths
from checkpoint_engine.store.segments import in_memory

Source = torch.nn.Module | NamedTensors | Files
Target = ReqFunc | Engine | Sequence[Engine]


class _Placed(wire.Message):
    terms: dict[str, str]
    unconsumed: bool  # This rank's source is an iterator.


class Publisher:
    """Gives checkpoints to a `req_func`'s workers or to engines. Its methods are collective."""

    def __init__(self, resources: Resources, registry: Registry, replicator: Replicator) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._registry = registry
        self._replicator = replicator
        self._rollouts = Rollouts(resources, registry)

    def update(self, name: str, target: Target, options: UpdateOptions) -> Report:
        if not isinstance(target, Engine | Sequence):
            return deliver(self._resources, lambda: self._registry.find(name), target, options)
        watch = _Stopwatch()
        with self._cluster.call("update", options.timeout) as call:
            gathered, options = self._registry.find(name), options.checked(self._cluster.world_size)
            options.selected(gathered.manifest.layout.catalogue)  # A wrong name need pause no engine.
            send = self._reach(call, target, options, watch)
            call.barrier()
        return watch.added_to(send(gathered))

    def publish(
        self, name: str, source: Source, given: Mapping[str, Any], keep: int, target: Target, options: UpdateOptions
    ) -> Report:
        """`given` has the options of registering.

        Old checkpoints are evicted before this one is copied, so that the pool needs only `keep` arenas. But first
        comes all that can be refused without reading a tensor.
        """
        registry, watch, send = self._registry, _Stopwatch(), None
        with ExitStack() as until_the_end:
            with self._cluster.call("publish", options.timeout) as call:
                call.step = "register"
                options, surplus = options.checked(self._cluster.world_size), self._surplus(keep)
                part = self._place(call, name, source, given, keep, surplus, until_the_end)
                if self._agree(call, name, keep, options, part):  # An iterator has no layout until it is copied.
                    send = self._reach(call, target, options, watch.lap("register"))
                    self._evict(call, surplus)
                    if part.unconsumed:
                        part.fill(call.progress)
                watch.lap("register")
                gathering = registry.lay_out(call, name, part)
                options.selected(gathering.layout.catalogue)
                watch.lap("gather")
                send = send or self._reach(call, target, options, watch)

                self._evict(call, surplus)
                snapshot = self._fill(call, part, keep, until_the_end)
                watch.lap("register")
                gathered = gathering.finish(registry.entries)
                if keep and not gathering.any_borrowed:
                    registry.commit(call, gathering, gathered, published=True)
                else:
                    call.barrier()
            watch.lap("gather")
            report = send(gathered)
            if keep and gathering.any_borrowed:
                self._commit_snapshot(gathering, gathered, snapshot, options, watch)
        return watch.added_to(report)

    def _surplus(self, keep: int) -> list[str]:
        """The published checkpoints that one more leaves no room for."""
        if not isinstance(keep, Real) or not (keep == 0 or keep >= 1):
            raise UsageError(f"keep must be a number of checkpoints, 0 or more, not {keep!r}")
        return [name for newer, name in enumerate(reversed(self._registry.published), 1) if newer >= keep]

    def _place(
        self,
        call: Call,
        name: str,
        source: Source,
        given: Mapping[str, Any],
        keep: int,
        surplus: list[str],
        until: ExitStack,
    ) -> Checkpoint:
        files, tensors = _split(source)
        paths = as_paths(files)
        pooled = keep > 0 and not any(path.exists() and in_memory(path) for path in paths)
        options = Options.of({"use_shared_memory_pool": pooled, **given})
        part = until.enter_context(self._registry.claim(name, options, replacing=surplus))
        self._registry.place(part, paths, tensors, call.progress)
        if part.uncopied:
            part.uncopied.require_data()
        return part

    def _agree(self, call: Call, name: str, keep: int, options: UpdateOptions, part: Checkpoint) -> bool:
        """Returns whether any rank's source is an iterator."""
        terms = {"the checkpoint's name": name, "keep=0": str(keep == 0), **options.terms()}
        replies = call.exchange(_Placed(terms=terms, unconsumed=part.unconsumed))
        require_same_terms([reply.terms for reply in replies])
        return any(reply.unconsumed for reply in replies)

    def _reach(
        self, call: Call, target: Target, options: UpdateOptions, watch: "_Stopwatch"
    ) -> Callable[[Gathered], Report]:
        """Check the target on all ranks, and wait until its engines are up. Returns the update itself."""
        if isinstance(target, Engine | Sequence):
            fleet = self._rollouts.meet(call, target, options)
            watch.lap("ready")
            return partial(self._rollouts.run, fleet, options)
        if call.rank in options.targets:
            require_callable(target)
        call.barrier()
        return lambda gathered: deliver(self._resources, lambda: gathered, target, options)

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


def _split(source: Any) -> tuple[Files, NamedTensors]:
    if isinstance(source, torch.nn.Module):
        return None, source.state_dict()
    if source is None or isinstance(source, str | os.PathLike):
        return source, {}
    if isinstance(source, Mapping):
        return None, source
    if not isinstance(source, Iterable):
        raise UsageError(f"a source is a module, tensors, files or a folder, not a {type(source).__name__}")
    if isinstance(source, list | tuple | set) and all(isinstance(item, str | os.PathLike) for item in source):
        return source, {}
    return None, source
