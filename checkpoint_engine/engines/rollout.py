"""An update of engines: pause, deliver, resume. None resumes unless it holds one whole version."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.delivery.rank.req_func import ReqFunc
from checkpoint_engine.delivery.rank.update import Update, UpdateOptions, target_ranks
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import INCOMPLETE, Engine
from checkpoint_engine.engines.fleet import Fleet, Troubles, require_none
from checkpoint_engine.errors import CheckpointEngineError, UsageError, name_some
from checkpoint_engine.registry.gather import Manifest

logger = logging.getLogger(__name__)


class _Release(NamedTuple):
    """What one update gives to engines."""

    name: str
    version: str
    only: list[str] | None
    tensors: list[str]


class _Paused(wire.Message):
    seconds: float


class Rollouts:
    """Updates engines, and remembers what each was last given. All ranks take the same steps and keep the same."""

    def __init__(
        self,
        cluster: Cluster,
        find: Callable[[str], Manifest],
        deliver: Callable[[str, Callable[[Update], ReqFunc], UpdateOptions], Report],
    ) -> None:
        self._cluster = cluster
        self._find = find
        self._deliver = deliver
        self._held: dict[str, _Release] = {}

    def run(self, name: str, engines: Sequence[Engine], delivery: UpdateOptions) -> Report:
        start = time.perf_counter()
        with self._cluster.call("update", delivery.timeout) as call:
            release = self._release(name, delivery.only)
            if strays := [engine for engine in engines if not isinstance(engine, Engine)]:
                raise UsageError(f"expected engines, such as VllmEngine(url), but got a {type(strays[0]).__name__}")
            call.step = "wait for engines"
            fleet = Fleet(call, engines, target_ranks(delivery.ranks, self._cluster.world_size))
            fleet.meet(call)
            torn = [label for label, status in fleet.statuses.items() if status.version == INCOMPLETE]
            if torn and release.only is not None:
                raise UsageError(f"{name_some(torn)} holds part of a failed update: give it all tensors, without only=")
            call.barrier()
        labels, ready, touched = list(fleet.ranks), time.perf_counter(), False
        try:
            with self._cluster.call("update", delivery.timeout) as call:
                call.step = "pause"
                require_none(fleet.tell(call, labels, partial(_pause, fleet, call.timeout_s)))
            paused, touched = time.perf_counter(), True
            try:
                report = self._send(fleet, labels, release, delivery)
            except CheckpointEngineError as error:
                touched = any(state != "untouched" for state in error.workers.values())
                raise
            loaded = time.perf_counter()
            with self._cluster.call("update", delivery.timeout) as call:
                require_none(_seal(call, fleet, labels, release.version))
        except CheckpointEngineError as error:
            outcome = self._recover(fleet, release if touched else None, error, delivery)
            error.args = (f"{error}\n{outcome}",)
            raise
        except BaseException:
            logger.error("the update was interrupted, and these may stay paused: %s", name_some(labels))
            raise
        self._held.update(dict.fromkeys(labels, release))
        headline = f"The engines hold all of {name!r}, but some may stay paused"
        with self._cluster.call("update", delivery.timeout, headline) as call:
            require_none(_resume(call, fleet, labels))
            end = time.perf_counter()
            pause_s = max(reply.seconds for reply in call.exchange(_Paused(seconds=end - ready)))
        stages = {"ready": ready - start, "pause": paused - ready, **report.stages, "resume": end - loaded}
        return replace(report, seconds=time.perf_counter() - start, pause_seconds=pause_s, stages=stages)

    def _release(self, name: str, only: Iterable[str] | None) -> _Release:
        manifest = self._find(name)
        if only is None:
            return _Release(name, manifest.version, None, manifest.layout.catalogue.names)
        names = [only] if isinstance(only, str) else list(only)
        manifest.layout.catalogue.find(names)  # A wrong name need pause no engine.
        return _Release(name, manifest.version, names, names)

    def _send(self, fleet: Fleet, labels: list[str], release: _Release, delivery: UpdateOptions) -> Report:
        delivery = delivery._replace(ranks=fleet.targets(labels), only=release.only)
        return self._deliver(release.name, lambda update: partial(fleet.load, labels, update), delivery)

    def _recover(
        self, fleet: Fleet, failed: _Release | None, error: CheckpointEngineError, delivery: UpdateOptions
    ) -> str:
        """Bring back all engines that can be. `failed` is None if no weight has changed. Says where each stands."""
        outcomes: dict[str, str] = {}
        groups: dict[str, list[str]] = {}  # By the version to go back to.
        for label, status in fleet.statuses.items():
            if failed is None and not status.serving:
                outcomes[label] = "stays paused, as it was before"
                with suppress(CheckpointEngineError), self._cluster.call("restore", delivery.timeout) as call:
                    _seal(call, fleet, [label], status.version, flush=False)
            elif failed is not None and (obstacle := self._obstacle(label, failed, error)):
                outcomes[label] = _stays_paused(obstacle)
            else:
                groups.setdefault(status.version if failed is None else self._held[label].version, []).append(label)
        for version, labels in groups.items():
            previous = None if failed is None else self._held[labels[0]]
            troubles = self._restore(fleet, labels, version, previous, delivery)
            success = f"was restored to {previous.name!r}, and serves" if previous else "is unchanged, and serves"
            for label in labels:
                outcomes[label] = _stays_paused(troubles[label]) if label in troubles else success
        return "\n".join(f"{label} {outcome}." for label, outcome in outcomes.items())

    def _obstacle(self, label: str, failed: _Release, error: CheckpointEngineError) -> str | None:
        if (previous := self._held.get(label)) is None:
            return "this server has given it no earlier version to restore"
        if stale := _unrestorable(failed, previous, error):
            return f"its last update, {previous.name!r}, left out {name_some(sorted(stale))}"
        return None

    def _restore(
        self, fleet: Fleet, labels: list[str], version: str, previous: _Release | None, delivery: UpdateOptions
    ) -> Troubles:
        troubles: Troubles = {}

        def sound() -> list[str]:
            return [label for label in labels if label not in troubles]

        try:
            if previous is not None:
                with self._cluster.call("restore", delivery.timeout) as call:
                    self._require_unchanged(previous)
                    troubles |= fleet.tell(call, labels, lambda _, engine: engine.status(call.timeout_s))
                    troubles |= fleet.tell(call, sound(), lambda _, e: e.set_version(INCOMPLETE, call.timeout_s))
                if sound():
                    self._send(fleet, sound(), previous, delivery)
            with self._cluster.call("restore", delivery.timeout) as call:
                troubles |= _seal(call, fleet, sound(), version, flush=previous is not None)
                troubles |= _resume(call, fleet, sound())
        except CheckpointEngineError as error:
            troubles |= dict.fromkeys(sound(), str(error).partition("\n")[0])
        return troubles

    def _require_unchanged(self, previous: _Release) -> None:
        try:
            if self._find(previous.name).version == previous.version:
                return
        except UsageError:
            pass
        raise UsageError(f"{previous.name!r}, which it held before, is no longer registered")


def _unrestorable(failed: _Release, previous: _Release, error: CheckpointEngineError) -> set[str]:
    """The tensors that may have changed, and that the previous update did not have.

    If that was a whole model, one that a worker refused is not among them. Engines shorten names, so it is known by
    a part of its name that the error has and no earlier tensor had.
    """
    new = set(failed.tensors).difference(previous.tensors)
    if previous.only is not None:
        return new
    causes = " ".join(failure.cause for failure in error.failures if failure.party == "worker")
    refused = set(re.findall(r"\w+", causes)) - {part for name in previous.tensors for part in name.split(".")}
    return {name for name in new if refused.isdisjoint(name.split("."))}


def _pause(fleet: Fleet, timeout_s: float, label: str, engine: Engine) -> None:
    engine.pause(fleet.statuses[label], timeout_s)
    engine.set_version(INCOMPLETE, timeout_s)


def _seal(call: Call, fleet: Fleet, labels: list[str], version: str, flush: bool = True) -> Troubles:
    def seal(label: str, engine: Engine) -> None:
        if flush:
            engine.flush(call.timeout_s)
        engine.set_version(version, call.timeout_s)

    call.step = "flush"
    return fleet.tell(call, labels, seal)


def _resume(call: Call, fleet: Fleet, labels: list[str]) -> Troubles:
    call.step = "resume"
    return fleet.tell(call, labels, lambda _, engine: engine.resume(call.timeout_s))


def _stays_paused(reason: str) -> str:
    return f"stays paused until an update succeeds: {reason}"
