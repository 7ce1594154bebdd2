"""An update of engines: pause, deliver, resume. None resumes unless it holds one whole version."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.errors import CheckpointEngineError, MismatchError, UsageError, explain, name_some
from checkpoint_engine.fleet.engine import INCOMPLETE, INITIAL, Engine, Status
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.recovery import Recovery, Release
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.fp8 import Fp8Format, formats_by_name
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import Report

logger = logging.getLogger(__name__)


class _Remembered(wire.Message):
    releases: dict[str, str]  # By engine.


class _Surveyed(wire.Message):
    known: bool


class _Paused(wire.Message):
    seconds: float


class Rollouts:
    """Updates engines, and remembers what each was last given. All ranks take the same steps and keep the same."""

    def __init__(self, resources: Resources, registry: Registry) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._registry = registry
        self._held: dict[str, Release] = {}
        self._behind: dict[str, set[str]] = {}  # Engines that missed an update, and the versions that they may be on.
        self._surveys: Recent[str, dict[str, Fp8Format]] = Recent()

    def meet(self, call: Call, target: Engine | Sequence[Engine], options: UpdateOptions, asked: FleetOptions) -> Fleet:
        """Wait until the engines are up, and refuse them if they cannot take the update. It changes nothing."""
        engines = [target] if isinstance(target, Engine) else target
        if strays := [engine for engine in engines if not isinstance(engine, Engine)]:
            raise UsageError(f"expected engines, such as VllmEngine(url), but got a {type(strays[0]).__name__}")
        call.step = "wait for engines"
        fleet = Fleet(call, engines, options.targets, asked)
        fleet.meet(call)
        self._forget_disputed(call)
        held = {label: self._still_held(fleet, label) for label in fleet.statuses}
        known = {label: release.whereabouts for label, release in held.items() if release and release.whereabouts}
        fleet.pair(call, self._resources, known, options.all_remote)
        if not all(held.values()):
            self._surveys.clear()  # An engine may have restarted, in another format.
        if options.only is not None:
            self._require_current(fleet, "only=")
        return fleet

    def _still_held(self, fleet: Fleet, label: str) -> Release | None:
        """What an engine was last given, unless its weight version has changed since."""
        held = self._held.get(label)
        return held if held and held.reported == fleet.statuses[label].version else None

    def _require_current(self, fleet: Fleet, what: str) -> None:
        """Before an update that leaves most weights as they are."""
        if torn := [label for label, status in fleet.statuses.items() if status.version == INCOMPLETE]:
            raise UsageError(f"{name_some(torn)} holds part of a failed update: give it all tensors, without {what}")
        # Another job may have updated it since, and then it has another version.
        behind = [label for label, status in fleet.statuses.items() if status.version in self._behind.get(label, ())]
        if behind:
            raise UsageError(
                f"{name_some(behind)} missed an update that others got: give it all tensors, without {what}"
            )

    def _forget_disputed(self, call: Call) -> None:
        """An interrupted rank may have missed the end of an update. What is remembered decides which calls follow."""
        own = {label: repr(held._replace(only=None)) for label, held in self._held.items()}
        replies = call.exchange(_Remembered(releases=own))
        for label, release in own.items():
            if any(reply.releases.get(label) != release for reply in replies):
                del self._held[label]

    def dry_run(self, fleet: Fleet, options: UpdateOptions, name: str, layout: Layout) -> None:
        """Ask the serving engines whether they can load this layout, unless they hold a whole model of it already."""
        if not len(layout.catalogue):
            raise MismatchError(f"{name!r} has no tensors, so an engine would take nothing (was a generator used up?)")
        if (adapter := adapter_in(layout.catalogue.names)) is not None:
            with _told_unchanged(fleet, list(fleet.ranks)), self._cluster.call("update", options.timeout) as call:
                self._require_current(fleet, "an adapter")
                fleet.require(fleet.tell(call, fleet.ranks, lambda _, e: e.check_adapter(adapter, call.timeout_s)))

        def in_doubt(label: str, status: Status) -> bool:
            held = self._still_held(fleet, label)
            known = held and (held.whole_layout, options.only) == (layout.key, None)
            return status.serving and status.can_dry_run and not known

        if labels := [label for label in fleet.living if in_doubt(label, fleet.statuses[label])]:
            with _told_unchanged(fleet, labels):
                fleet.deliver(self._resources, labels, _unread(name, layout), replace(options, dry_run=True))

    def survey(self, fleet: Fleet, options: UpdateOptions, name: str, layout: Layout) -> dict[str, Fp8Format]:
        """The tensors of this layout that the engines need in FP8."""
        labels = [label for label, status in fleet.statuses.items() if status.quantised]
        catalogue = layout.catalogue
        if not labels or not len(catalogue) or adapter_in(catalogue.names) or dtypes.any_fp8(catalogue.dtype):
            return {}
        key = repr((layout.key, list(fleet.statuses), options.only))
        with self._cluster.call("publish", options.timeout) as call:
            if all(reply.known for reply in call.exchange(_Surveyed(known=key in self._surveys.held))):
                return self._surveys.held[key]
            # A loader may look things up in buffers, which have no memory while its engine sleeps.
            idle = [label for label in labels if not fleet.statuses[label].serving]
            fleet.require(fleet.tell(call, idle, lambda label, e: e.pause(fleet.statuses[label], call.timeout_s)))
        with _told_unchanged(fleet, labels):
            asking = replace(options, dry_run=True, survey=True)
            wanted = fleet.deliver(self._resources, labels, _unread(name, layout), asking).fp8
            formats = formats_by_name(wanted, catalogue.names)
            if formats and (others := [label for label in fleet.statuses if label not in labels]):
                raise UsageError(f"{labels[0]} needs FP8, but {others[0]} does not: publish to each kind apart")
        self._surveys.drop(key)
        if fleet.lost:  # Its answer is lacking.
            return formats
        return self._surveys.get(key, lambda: formats)

    def run(self, fleet: Fleet, options: UpdateOptions, gathered: Gathered) -> Report:
        """Update the engines, a wave at a time. A failure halts it, and says where every engine stands."""
        staged = self._stage(fleet, options, gathered)
        manifest, waves, reports, begun = gathered.manifest, fleet.waves(), list[Report](), 0
        version = manifest.version if fleet.options.version is None else str(fleet.options.version)
        try:
            for begun, wave in enumerate(waves, 1):
                reports.append(self._run_wave(wave, options, gathered, version))
                if len(wave.living) < len(wave.ranks) and begun < len(waves):
                    break
            if begun < len(waves) or (fleet.lost and fleet.options.skip_after is None):
                raise explain(f"Not all engines took {manifest.name!r}", tuple(fleet.lost.values()), {})
        except CheckpointEngineError as error:
            done, failed = waves[: len(reports)], [label for w in waves[len(reports) : begun] for label in w.ranks]
            lines = [f"{label} holds {manifest.name!r}, and serves." for wave in done for label in wave.living]
            lines += [_unchanged(fleet, label) for wave in waves[begun:] for label in wave.ranks]
            lines += [_unchanged(fleet, label) for label in fleet.lost if label not in failed]
            _add_lines(error, lines)
            raise
        finally:
            if reports and adapter_in(manifest.layout.catalogue.names) is None:
                self._note_behind(fleet, [label for wave in waves[len(reports) :] for label in wave.ranks])
        report = replace(Report.joined(reports), version=version, skipped=(*fleet.skipped, *fleet.lost))
        if staged is None:
            return report
        return replace(
            report,
            network_bytes=staged.network_bytes + report.network_bytes,
            stages={"stage": staged.seconds, **report.stages},
        )

    def _stage(self, fleet: Fleet, options: UpdateOptions, gathered: Gathered) -> Report | None:
        """Have remote workers fetch the checkpoint while their engines serve."""

        def gains(label: str) -> bool:
            status, held = fleet.statuses[label], self._still_held(fleet, label)
            able = status.serving and status.can_dry_run and fleet.remote_workers(label) > 0
            return able and not (held and held.in_place)

        if not (labels := list(filter(gains, fleet.living))):
            return None
        with _told_unchanged(fleet, list(fleet.ranks)):
            return fleet.deliver(self._resources, labels, gathered, replace(options, dry_run=True, stage=True)).report

    def _note_behind(self, fleet: Fleet, unreached: list[str]) -> None:
        for label in unreached:
            self._behind[label] = {fleet.statuses[label].version}
        for label in (*fleet.skipped, *fleet.lost):  # It may come back as it was, or restarted.
            self._behind[label] = {INITIAL, *([self._held[label].reported] if label in self._held else [])}

    def _run_wave(self, fleet: Fleet, options: UpdateOptions, gathered: Gathered, version: str) -> Report:
        name, adapter = gathered.manifest.name, adapter_in(gathered.manifest.layout.catalogue.names)
        labels, ready, touched = list(fleet.ranks), time.perf_counter(), False

        def pause(label: str, engine: Engine) -> None:
            engine.pause(fleet.statuses[label], call.timeout_s)
            if adapter is None:  # An adapter is never half written.
                engine.set_version(INCOMPLETE, call.timeout_s)

        try:
            with self._cluster.call("update", options.timeout) as call:
                call.step = "pause"
                fleet.require(fleet.tell(call, labels, pause))
            paused, touched = time.perf_counter(), True
            try:
                report, _, remote = fleet.deliver(self._resources, labels, gathered, options)
            except CheckpointEngineError as error:
                touched = any(state != "untouched" for state in error.workers.values())
                raise
            loaded = time.perf_counter()
            with self._cluster.call("update", options.timeout) as call:
                if adapter is not None:
                    fleet.require(fleet.tell(call, labels, lambda _, e: e.serve_adapter(adapter, call.timeout_s)))
                fleet.require(fleet.seal(call, labels, version))
        except CheckpointEngineError as error:
            recovery = Recovery(self._resources, self._registry, fleet, options)
            if not touched:
                outcome = recovery.resume_unchanged()
            else:
                outcome = recovery.roll_back(self._held) if adapter is None else recovery.undo_adapter(adapter)
            _add_lines(error, [outcome])
            raise
        except BaseException:
            logger.error("the update was interrupted, and these may stay paused: %s", name_some(labels))
            raise
        whole = gathered.manifest.layout.key if options.only is None and not report.missing else None
        for label in fleet.living:
            if adapter is None:
                in_place = fleet.remote_workers(label) > 0 and label not in remote.worth_staging
                found = fleet.whereabouts.get(label), in_place
                self._held[label] = Release(name, gathered.manifest.version, version, options.only, whole, *found)
                self._behind.pop(label, None)
            elif held := self._still_held(fleet, label):
                self._held[label] = held._replace(reported=version)
        headline = f"The engines hold all of {name!r}, but some may stay paused"
        with self._cluster.call("update", options.timeout, headline) as call:
            fleet.require(fleet.resume(call, labels))
            end = time.perf_counter()
            pause_s = max(reply.seconds for reply in call.exchange(_Paused(seconds=end - ready)))
        stages = {"pause": paused - ready, **report.stages, "resume": end - loaded}
        return replace(report, pause_seconds=pause_s, stages=stages)


def _add_lines(error: CheckpointEngineError, lines: list[str]) -> None:
    error.args = ("\n".join([str(error), *lines]),)


def _unread(name: str, layout: Layout) -> Gathered:
    return Gathered(Manifest(name, "", layout, [], []), None)


@contextmanager
def _told_unchanged(fleet: Fleet, labels: list[str]) -> Iterator[None]:
    """Adds to an error how these engines stand."""
    try:
        yield
    except CheckpointEngineError as error:
        _add_lines(error, [_unchanged(fleet, label) for label in labels])
        raise


def _unchanged(fleet: Fleet, label: str) -> str:
    if label in fleet.lost:
        return f"{label} was lost: if it lives, it has its old weights, or stays paused until an update succeeds."
    return (
        f"{label} is unchanged, and serves."
        if fleet.statuses[label].serving
        else f"{label} stays paused, as it was before."
    )
