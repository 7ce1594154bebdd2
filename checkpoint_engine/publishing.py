"""`publish`: register, gather and update in one call, keeping the last few versions. And `update`, for any target."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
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
        start, stages = time.perf_counter(), defaultdict[str, float](float)
        with _timed(stages, "ready"), self._cluster.call("update", options.timeout) as call:
            gathered, options = self._registry.find(name), options.checked(self._cluster.world_size)
            options.selected(gathered.manifest.layout.catalogue)  # A wrong name need pause no engine.
            fleet = self._rollouts.meet(call, target, options)
            call.barrier()
        return _including(stages, start, self._rollouts.run(fleet, options, gathered))

    def publish(
        self, name: str, source: Source, given: Mapping[str, Any], keep: int, target: Target, options: UpdateOptions
    ) -> Report:
        """`given` has the options of registering. All that can be refused unread is refused before any eviction."""
        registry, start, stages = self._registry, time.perf_counter(), defaultdict[str, float](float)
        with ExitStack() as until_the_end:
            with self._cluster.call("publish", options.timeout) as call:
                with _timed(stages, "register", call):
                    options, surplus = options.checked(self._cluster.world_size), self._surplus(keep)
                    files, tensors = _split(source)
                    paths = as_paths(files)
                    pooled = keep > 0 and not any(path.exists() and in_memory(path) for path in paths)
                    chosen = Options.of({"use_shared_memory_pool": pooled, **given})
                    part = until_the_end.enter_context(registry.claim(name, chosen, surplus))
                    registry.place(part, paths, tensors, call.progress)
                    if part.uncopied:
                        part.uncopied.require_data()
                    terms = {"the checkpoint's name": name, "keep=0": str(keep == 0), **options.terms()}
                    placed = call.exchange(_Placed(terms=terms, unconsumed=part.unconsumed))
                    require_same_terms([reply.terms for reply in placed])
                send = self._prepare(call, target, options, stages)
                if any(reply.unconsumed for reply in placed):  # What an iterator yields must be copied at once.
                    with _timed(stages, "register", call):
                        self._evict(surplus)
                        if part.unconsumed:
                            part.fill(call.progress)
                with _timed(stages, "gather", call):
                    gathering = registry.lay_out(call, name, part)
                    options.selected(gathering.layout.catalogue)
                with _timed(stages, "register", call):
                    self._evict(surplus)  # Before the filling, so that the pool needs only `keep` arenas.
                    snapshot = self._fill(call, part, keep, until_the_end)
                with _timed(stages, "gather", call):
                    gathered = gathering.finish(registry.entries)
                    if keep and not gathering.any_borrowed:
                        registry.commit(call, gathering, gathered, published=True)
                    else:
                        call.barrier()

            report = send(gathered)
            if keep and gathering.any_borrowed:
                headline = f"The workers hold all of {name!r}, but its snapshot failed"
                with self._cluster.call("publish", options.timeout, headline) as call, _timed(stages, "snapshot", call):
                    if snapshot is not None:
                        snapshot.wait(call)
                    call.barrier()
                    registry.commit(call, gathering, gathered, published=True)
        return _including(stages, start, report)

    def _surplus(self, keep: int) -> list[str]:
        """The published checkpoints that one more leaves no room for."""
        if not isinstance(keep, Real) or not (keep == 0 or keep >= 1):
            raise UsageError(f"keep must be a number of checkpoints, 0 or more, not {keep!r}")
        published = self._registry.published
        return [name for age, name in zip(range(len(published), 0, -1), published, strict=True) if age >= keep]

    def _prepare(
        self, call: Call, target: Target, options: UpdateOptions, stages: dict[str, float]
    ) -> Callable[[Gathered], Report]:
        """Check the target, and wait until its engines are up. Returns the update itself."""
        if isinstance(target, Engine | Sequence):
            with _timed(stages, "ready"):
                return partial(self._rollouts.run, self._rollouts.meet(call, target, options), options)
        if call.rank in options.targets:
            require_callable(target)
        return lambda gathered: deliver(self._resources, lambda: gathered, target, options)

    def _evict(self, names: list[str]) -> None:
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


@contextmanager
def _timed(stages: dict[str, float], stage: str, call: Call | None = None) -> Iterator[None]:
    """Add the block's seconds to a stage, which is also the step that a failure of `call` names."""
    start = time.perf_counter()
    if call is not None:
        call.step = stage
    yield
    stages[stage] += time.perf_counter() - start


def _including(stages: Mapping[str, float], start: float, report: Report) -> Report:
    return replace(report, seconds=time.perf_counter() - start, stages={**stages, **report.stages})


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
