"""An update of engines: pause, deliver, resume. None resumes unless it holds one whole version."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.engines.engine import INCOMPLETE, Engine, Status
from checkpoint_engine.engines.fleet import Fleet, require_none
from checkpoint_engine.engines.recovery import Recovery, Release
from checkpoint_engine.errors import CheckpointEngineError, MismatchError, UsageError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.fp8 import Fp8Format, formats_by_name
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry

logger = logging.getLogger(__name__)

_NOTHING = Release("", "", None, None)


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
        self._surveys: Recent[str, dict[str, Fp8Format]] = Recent()

    def meet(self, call: Call, target: Engine | Sequence[Engine], options: UpdateOptions) -> Fleet:
        """Wait until the engines are up, and refuse them if they cannot take the update. It changes nothing."""
        engines = [target] if isinstance(target, Engine) else target
        if strays := [engine for engine in engines if not isinstance(engine, Engine)]:
            raise UsageError(f"expected engines, such as VllmEngine(url), but got a {type(strays[0]).__name__}")
        call.step = "wait for engines"
        fleet = Fleet(call, engines, options.targets)
        fleet.meet(call)
        self._forget_disputed(call)
        if any(self._held.get(label, _NOTHING).version != status.version for label, status in fleet.statuses.items()):
            self._surveys.clear()  # An engine may have restarted, in another format.
        if options.only is not None:
            fleet.require_whole("only=")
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
        if (adapter := adapter_in(layout.catalogue.names)) is not None:
            with _told_unchanged(fleet, list(fleet.ranks)), self._cluster.call("update", options.timeout) as call:
                fleet.require_whole("an adapter")
                require_none(fleet.tell(call, fleet.ranks, lambda _, e: e.check_adapter(adapter, call.timeout_s)))

        def in_doubt(label: str, status: Status) -> bool:
            held = self._held.get(label)
            known = held and (held.whole_layout, held.version, options.only) == (layout.key, status.version, None)
            return status.serving and status.can_dry_run and not known

        if labels := [label for label, status in fleet.statuses.items() if in_doubt(label, status)]:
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
            require_none(fleet.tell(call, idle, lambda label, e: e.pause(fleet.statuses[label], call.timeout_s)))
        with _told_unchanged(fleet, labels):
            wanted = fleet.survey(self._resources, labels, _unread(name, layout), options)
            formats = formats_by_name(wanted, catalogue.names)
            if formats and (others := [label for label in fleet.statuses if label not in labels]):
                raise UsageError(f"{labels[0]} needs FP8, but {others[0]} does not: publish to each kind apart")
        self._surveys.drop(key)
        return self._surveys.get(key, lambda: formats)

    def run(self, fleet: Fleet, options: UpdateOptions, gathered: Gathered) -> Report:
        name, adapter = gathered.manifest.name, adapter_in(gathered.manifest.layout.catalogue.names)
        labels, ready, touched = list(fleet.ranks), time.perf_counter(), False

        def pause(label: str, engine: Engine) -> None:
            engine.pause(fleet.statuses[label], call.timeout_s)
            if adapter is None:  # An adapter is never half written.
                engine.set_version(INCOMPLETE, call.timeout_s)

        try:
            with self._cluster.call("update", options.timeout) as call:
                call.step = "pause"
                require_none(fleet.tell(call, labels, pause))
            paused, touched = time.perf_counter(), True
            try:
                report = fleet.deliver(self._resources, labels, gathered, options)
            except CheckpointEngineError as error:
                touched = any(state != "untouched" for state in error.workers.values())
                raise
            loaded = time.perf_counter()
            with self._cluster.call("update", options.timeout) as call:
                if adapter is not None:
                    require_none(fleet.tell(call, labels, lambda _, e: e.serve_adapter(adapter, call.timeout_s)))
                require_none(fleet.seal(call, labels, gathered.manifest.version))
        except CheckpointEngineError as error:
            recovery = Recovery(self._resources, self._registry, fleet, options)
            if not touched:
                outcome = recovery.resume_unchanged()
            else:
                outcome = recovery.roll_back(self._held) if adapter is None else recovery.undo_adapter(adapter)
            error.args = (f"{error}\n{outcome}",)
            raise
        except BaseException:
            logger.error("the update was interrupted, and these may stay paused: %s", name_some(labels))
            raise
        if adapter is None:
            whole = gathered.manifest.layout.key if options.only is None and not report.missing else None
            self._held.update(dict.fromkeys(labels, Release(name, gathered.manifest.version, options.only, whole)))
        headline = f"The engines hold all of {name!r}, but some may stay paused"
        with self._cluster.call("update", options.timeout, headline) as call:
            require_none(fleet.resume(call, labels))
            end = time.perf_counter()
            pause_s = max(reply.seconds for reply in call.exchange(_Paused(seconds=end - ready)))
        stages = {"pause": paused - ready, **report.stages, "resume": end - loaded}
        return replace(report, pause_seconds=pause_s, stages=stages)


def _unread(name: str, layout: Layout) -> Gathered:
    return Gathered(Manifest(name, "", layout, [], []), None)


@contextmanager
def _told_unchanged(fleet: Fleet, labels: list[str]) -> Iterator[None]:
    """Adds to an error how these engines stand."""
    try:
        yield
    except CheckpointEngineError as error:
        states = {True: "is unchanged, and serves", False: "stays paused, as it was before"}
        lines = (f"{label} {states[fleet.statuses[label].serving]}." for label in labels)
        error.args = ("\n".join([str(error), *lines]),)
        raise
