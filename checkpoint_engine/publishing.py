"""`publish`: register, gather and update in one call, keeping the last few versions."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from checkpoint_engine.delivery.rank.req_func import ReqFunc
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import HEADLINE, Update, UpdateOptions
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import Engine
from checkpoint_engine.engines.rollout import Rollouts
from checkpoint_engine.errors import Failure, UsageError
from checkpoint_engine.registry.gather import Gatherer
from checkpoint_engine.sources.options import Options
from checkpoint_engine.store.checkpoint import Files, as_paths
from checkpoint_engine.store.segments import in_memory
from checkpoint_engine.store.snapshot import NamedTensors
from checkpoint_engine.store.store import Store

__all__ = ["Publisher", "Source", "Target", "UpdateOptions"]

Source = torch.nn.Module | NamedTensors | Files
Target = ReqFunc | Engine | Sequence[Engine]


class Publisher:
    def __init__(self, resources: Resources, store: Store, gatherer: Gatherer) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._store = store
        self._gatherer = gatherer
        self._published: list[str] = []  # Oldest first.
        self._rollouts = Rollouts(self._cluster, lambda name: gatherer.find(name)[0], self._deliver)

    def update(self, name: str, target: Target, delivery: UpdateOptions) -> Report:
        if isinstance(target, Engine | Sequence):
            return self._rollouts.run(name, [target] if isinstance(target, Engine) else target, delivery)
        return self._deliver(name, lambda update: target, delivery)

    def _deliver(self, name: str, req_func_for: Callable[[Update], ReqFunc], delivery: UpdateOptions) -> Report:
        with (
            closing(Update(self._resources)) as update,
            self._cluster.call("update", delivery.timeout, HEADLINE, update) as call,
        ):
            manifest, checkpoint = self._gatherer.find(name)
            req_func = req_func_for(update)
            return update.run(call, manifest, checkpoint, req_func, delivery)

    def publish(
        self,
        name: str,
        source: Source,
        options: Mapping[str, Any],
        keep: int,
        target: Target,
        delivery: UpdateOptions,
    ) -> Report:
        start, claimed = time.perf_counter(), False
        try:
            with self._cluster.call("publish", delivery.timeout) as call:
                call.step = "register"
                if keep < 1:
                    raise UsageError(f"keep must be at least 1, not {keep}")
                while len(self._published) >= keep:  # First, so that the pool needs only `keep` arenas.
                    self.unregister(self._published[0])
                with self._store.registering(name):
                    claimed = True
                    files, tensors = _split(source)
                    paths = as_paths(files)
                    pooled = not any(path.exists() and in_memory(path) for path in paths)
                    chosen = Options(**{"use_shared_memory_pool": pooled, **options})
                    self._store.register(name, paths, tensors, chosen, call.progress)
                registered = time.perf_counter()
                self._gatherer.gather(call, name)
            gathered = time.perf_counter()
            report = self.update(name, target, delivery)
        except BaseException as error:
            if claimed:
                self.abandon(name, error)
            raise
        self._published.append(name)
        stages = {"register": registered - start, "gather": gathered - registered, **report.stages}
        return replace(report, seconds=time.perf_counter() - start, stages=stages)

    def abandon(self, name: str, error: BaseException) -> None:
        """Free the name after a failed call. Other ranks may have finished an interrupted one and kept their parts,
        which must not be gathered alone."""
        self.unregister(name)
        if not isinstance(error, Exception):
            self._store.failures[name] = Failure.caught(error, self._cluster.rank, "rank", f"publish {name}")

    def unregister(self, name: str) -> bool:
        """Drop all that is known of a name. False if nothing was."""
        if name in self._published:
            self._published.remove(name)
        registered = self._store.unregister(name)
        return self._gatherer.manifests.pop(name, None) is not None or registered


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
