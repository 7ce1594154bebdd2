"""An update of engines: pause, deliver, resume. None resumes unless it holds one whole version."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import INCOMPLETE, Engine, Status
from checkpoint_engine.engines.fleet import Fleet, Troubles, require_none
from checkpoint_engine.errors import CheckpointEngineError, MismatchError, UsageError, name_some
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry

logger = logging.getLogger(__name__)


class _Release(NamedTuple):
    """What one update gives to engines."""

    name: str
    version: str
    only: Iterable[str] | None
    whole_layout: str | None  # The key of its layout, if it filled every parameter.


class _Remembered(wire.Message):
    releases: dict[str, str]  # By engine.


class _Paused(wire.Message):
    seconds: float


class Rollouts:
    """Updates engines, and remembers what each was last given. All ranks take the same steps and keep the same."""

    def __init__(self, resources: Resources, registry: Registry) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._registry = registry
        self._held: dict[str, _Release] = {}

    def meet(self, call: Call, target: Engine | Sequence[Engine], options: UpdateOptions) -> Fleet:
        """Wait until the engines are up, and refuse them if they cannot take the update. It changes nothing."""
        engines = [target] if isinstance(target, Engine) else target
        if strays := [engine for engine in engines if not isinstance(engine, Engine)]:
            raise UsageError(f"expected engines, such as VllmEngine(url), but got a {type(strays[0]).__name__}")
        call.step = "wait for engines"
        fleet = Fleet(call, engines, options.targets)
        fleet.meet(call)
        self._forget_disputed(call)
        torn = [label for label, status in fleet.statuses.items() if status.version == INCOMPLETE]
        if torn and options.only is not None:
            raise UsageError(f"{name_some(torn)} holds part of a failed update: give it all tensors, without only=")
        return fleet

    def _forget_disputed(self, call: Call) -> None:
        """An interrupted rank may have missed the end of an update. What is remembered decides which calls follow."""
        own = {label: repr((held.name, held.version, held.whole_layout)) for label, held in self._held.items()}
        replies = call.exchange(_Remembered(releases=own))
        for label, release in own.items():
            if any(reply.releases.get(label) != release for reply in replies):
                del self._held[label]

    def dry_run(self, fleet: Fleet, options: UpdateOptions, name: str, layout: Layout) -> None:
        """Ask the serving engines whether they can load this layout, unless they hold a whole model of it already."""
        if not len(layout.catalogue):
            raise MismatchError(f"{name!r} has no tensors, so an engine would take nothing (was a generator used up?)")

        def in_doubt(label: str, status: Status) -> bool:
            held = self._held.get(label)
            known = held and (held.whole_layout, held.version, options.only) == (layout.key, status.version, None)
            return status.serving and status.can_dry_run and not known

        if labels := [label for label, status in fleet.statuses.items() if in_doubt(label, status)]:
            unread = Gathered(Manifest(name, "", layout, [], []), None)
            try:
                self._send(fleet, labels, unread, replace(options, dry_run=True))
            except CheckpointEngineError as error:
                error.args = ("\n".join([str(error), *(f"{label} is unchanged, and serves." for label in labels)]),)
                raise

    def run(self, fleet: Fleet, options: UpdateOptions, gathered: Gathered) -> Report:
        name = gathered.manifest.name
        labels, ready, touched = list(fleet.ranks), time.perf_counter(), False
        try:
            with self._cluster.call("update", options.timeout) as call:
                call.step = "pause"
                require_none(fleet.tell(call, labels, partial(_pause, fleet, call.timeout_s)))
            paused, touched = time.perf_counter(), True
            try:
                report = self._send(fleet, labels, gathered, options)
            except CheckpointEngineError as error:
                touched = any(state != "untouched" for state in error.workers.values())
                raise
            loaded = time.perf_counter()
            with self._cluster.call("update", options.timeout) as call:
                require_none(_seal(call, fleet, labels, gathered.manifest.version))
        except CheckpointEngineError as error:
            outcome = self._recover(fleet, touched, options)
            error.args = (f"{error}\n{outcome}",)
            raise
        except BaseException:
            logger.error("the update was interrupted, and these may stay paused: %s", name_some(labels))
            raise
        whole_layout = gathered.manifest.layout.key if options.only is None and not report.missing else None
        self._held.update(dict.fromkeys(labels, _Release(name, gathered.manifest.version, options.only, whole_layout)))
        headline = f"The engines hold all of {name!r}, but some may stay paused"
        with self._cluster.call("update", options.timeout, headline) as call:
            require_none(_resume(call, fleet, labels))
            end = time.perf_counter()
            pause_s = max(reply.seconds for reply in call.exchange(_Paused(seconds=end - ready)))
        stages = {"pause": paused - ready, **report.stages, "resume": end - loaded}
        return replace(report, pause_seconds=pause_s, stages=stages)

    def _send(self, fleet: Fleet, labels: list[str], gathered: Gathered, options: UpdateOptions) -> Report:
        options = replace(options, ranks=fleet.targets(labels), engine=fleet.spoken_for(labels))
        return deliver(self._resources, lambda: gathered, partial(fleet.load, labels, options.dry_run), options)

    def _recover(self, fleet: Fleet, touched: bool, options: UpdateOptions) -> str:
        """Bring back all engines that can be, and say where each stands. `touched`: weights may have changed."""
        outcomes: dict[str, str] = {}
        groups: dict[str, list[str]] = {}  # By the version to go back to.
        for label, status in fleet.statuses.items():
            if not touched and not status.serving:
                outcomes[label] = "stays paused, as it was before"
                with suppress(CheckpointEngineError), self._cluster.call("restore", options.timeout) as call:
                    _seal(call, fleet, [label], status.version, flush=False)
            elif touched and label not in self._held:
                outcomes[label] = _stays_paused(status, "this server has given it no earlier version to restore")
            else:
                groups.setdefault(self._held[label].version if touched else status.version, []).append(label)
        for version, labels in groups.items():
            previous = self._held[labels[0]] if touched else None
            troubles = self._restore(fleet, labels, version, previous, options)
            success = f"was restored to {previous.name!r}, and serves" if previous else "is unchanged, and serves"
            for label in labels:
                outcomes[label] = (
                    _stays_paused(fleet.statuses[label], troubles[label]) if label in troubles else success
                )
        return "\n".join(f"{label} {outcome}." for label, outcome in outcomes.items())

    def _restore(
        self, fleet: Fleet, labels: list[str], version: str, previous: _Release | None, options: UpdateOptions
    ) -> Troubles:
        troubles: Troubles = {}

        def sound() -> list[str]:
            return [label for label in labels if label not in troubles]

        try:
            if previous is not None:
                with self._cluster.call("restore", options.timeout) as call:
                    gathered = self._find(previous)
                    troubles |= fleet.tell(call, labels, lambda _, engine: engine.status(call.timeout_s))
                    troubles |= fleet.tell(call, sound(), lambda _, e: e.set_version(INCOMPLETE, call.timeout_s))
                if sound():
                    self._send(
                        fleet, sound(), gathered, replace(options, only=previous.only, strict=False, rollback=True)
                    )
            with self._cluster.call("restore", options.timeout) as call:
                troubles |= _seal(call, fleet, sound(), version, flush=previous is not None)
                troubles |= _resume(call, fleet, sound())
        except CheckpointEngineError as error:
            reason = str(error).partition("\n")[0]
            if previous is not None and error.failures:
                reason = f"restoring {previous.name!r} failed: {error.failures[0]}"
            troubles |= dict.fromkeys(sound(), reason)
        return troubles

    def _find(self, previous: _Release) -> Gathered:
        found = self._registry.look_up(previous.name)
        if found is None or found.manifest.version != previous.version:
            raise UsageError(
                f"{previous.name!r}, which it held before, is no longer registered "
                "(a publish can be undone only if it and the one before kept their snapshots: pass keep=2)"
            )
        return found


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


def _stays_paused(status: Status, reason: str) -> str:
    state = "stays paused" if status.can_pause else "cannot pause, so it may give WRONG ANSWERS"
    return f"{state} until an update succeeds: {reason}"
