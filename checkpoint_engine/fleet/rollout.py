"""Engines as the target of an update: check, prefetch, pause, load, resume. None resumes half updated."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from checkpoint_engine.base import wire
from checkpoint_engine.engines.contract import INCOMPLETE
from checkpoint_engine.errors import (
    CheckpointEngineError,
    Fault,
    MismatchError,
    SourceError,
    UsageError,
    WorkerError,
    name_some,
)
from checkpoint_engine.fleet.engine import Engine, Handles, Status
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.history import History, Served
from checkpoint_engine.fleet.opening import Opener
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.probing import probe
from checkpoint_engine.fleet.recovery import Attempt, Recovery
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.fp8 import Fp8Format, formats_by_name
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.update.messages import Commit
from checkpoint_engine.update.rank.coordinator import Coordinator, Offer
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.target import NoWorkers, Target, require_tensors
from checkpoint_engine.update.rank.values import ValueNeeds
from checkpoint_engine.update.record import Change, Content
from checkpoint_engine.update.report import Report

logger = logging.getLogger(__name__)


class _Resumed(wire.Message):
    stages: dict[str, float]
    pause_seconds: float
    prefetched_bytes: int


class Rollout(Target):
    """One update of engines, a wave at a time. A failure halts it, and its error says where every engine stands."""

    def __init__(
        self,
        coordinator: Coordinator,
        registry: Registry,
        history: History,
        engines: Sequence[Engine],
        options: FleetOptions,
        in_background: bool,
    ) -> None:
        """An update `in_background` pairs no worker with a rank, and later ones may be queued behind it."""
        self._coordinator, self._registry, self._history = coordinator, registry, history
        self._sessions, self._in_background = coordinator.sessions, in_background
        self._fleet = Fleet(self._sessions, engines, options)
        self._opener = Opener(self._fleet, history, may_pair=not in_background)
        self._attempt = Attempt()
        self._selection = ""
        self._is_adapter = False
        self._prefetch_stage: dict[str, float] = {}
        self._prefetched_bytes = 0
        self._has_ended: Callable[[], bool] = lambda: False  # Whether the other ranks may have returned.

    def meet(self, options: UpdateOptions, is_adapter: bool) -> Target:
        self._history.agree(self._fleet.call)
        self._selection, self._is_adapter = options.selection, is_adapter
        self._fleet.meet(options.targets)
        return self if self._fleet.given_by else NoWorkers(self._fleet.call)

    @property
    def engines(self) -> Collection[str]:
        return self._fleet.given_by

    def open(self) -> None:
        probe(self._fleet, self._coordinator.transports, self._opener.open(), self._in_background)
        self.workers = self._fleet.workers(self._fleet.living)

    def survey(self, offer: Offer) -> dict[str, Fp8Format]:
        fleet, layout = self._fleet, offer.payload.gathered.manifest.layout
        labels, catalogue = [label for label in fleet.living if fleet.statuses[label].quantised], layout.catalogue
        if not labels or not len(catalogue) or adapter_in(catalogue.names) or dtypes.any_fp8(catalogue.dtype):
            return {}
        key = wire.digest(layout.key, self._selection, *(fleet.statuses[label].identity for label in fleet.living))
        if (formats := self._history.survey_of_all_ranks(key)) is not None:
            return formats
        # A loader may look things up in buffers, which have no memory while its engine sleeps.
        idle = [label for label in labels if not fleet.statuses[label].serving]
        fleet.pause(idle)
        fleet.call_workers(labels, "survey", _call_workers)
        formats = formats_by_name(self._coordinator.survey(fleet.workers(labels), offer), catalogue.names)
        fleet.require_any()
        if formats and (others := [label for label in fleet.living if label not in labels]):
            raise UsageError(f"{labels[0]} needs FP8, but {others[0]} does not: publish to each kind apart")
        self._history.surveys.drop(key)
        return formats if self._sessions.lost_by_all else self._history.surveys.get(key, lambda: formats)

    def check(self, offer: Offer) -> None:
        """Ask the engines that serve, unless they have loaded this layout before. The load itself checks all others."""
        fleet, call, manifest = self._fleet, self._fleet.call, offer.payload.gathered.manifest
        require_tensors(offer)
        adapter = self._attempt.adapter = adapter_in(manifest.layout.catalogue.names)
        self._is_adapter = adapter is not None
        self._require_current()
        if adapter is not None:
            self._require_unmerged(manifest.mark.sample)
            fleet.step(fleet.living, lambda engine, status: engine.check_adapter(status, adapter, call.timeout_s))
        fits = [k for k, keys in fleet.fitting.items() if manifest.layout.key in keys and not self._selection]
        known = self._value_needs(offer)
        if labels := [label for label in self._askable() if label not in fits or label not in known]:
            fleet.call_workers(labels, "check", _call_workers)
            self._coordinator.check(fleet.workers(labels), offer)
            self._learn_value_needs(offer)
            fleet.require_any()

    def _value_needs(self, offer: Offer) -> dict[str, ValueNeeds]:
        """The `ValueNeeds` of the engines that have reported them, in this update or an earlier one."""
        key, history = self._needs_key(offer), self._history
        return {
            label: history[label].value_needs[key] for label in self._fleet.living if key in history[label].value_needs
        }

    def _learn_value_needs(self, offer: Offer) -> None:
        self._history.learn_value_needs(self._needs_key(offer), self._coordinator.value_needs)

    def _needs_key(self, offer: Offer) -> str:
        return offer.payload.gathered.manifest.layout.key + self._selection

    def _askable(self) -> list[str]:
        statuses = self._fleet.statuses
        return [k for k in self._fleet.living if statuses[k].serving]

    def _require_current(self) -> None:
        """Refuse `only=` or an adapter unless every engine holds the weights that it is meant to go on top of."""
        if not (self._selection or self._is_adapter):
            return
        fleet, what = self._fleet, "an adapter" if self._is_adapter else "only="

        def kept(content: Content) -> str:
            return content.beneath("" if self._is_adapter else self._selection)

        holdings = {label: found for label, found in fleet.holdings.items() if label not in self._sessions.lost_by_all}
        if torn := [label for label, found in holdings.items() if not all(worker.is_whole for worker in found)]:
            raise UsageError(f"{name_some(torn)}: an update has failed halfway. Give it all tensors, without {what}")
        held = {label: {kept(worker.content) for worker in found} for label, found in holdings.items()}
        # A server that has sent nothing yet trusts what it finds, if all engines hold the same.
        meant = self._history.meant_for(fleet.given_by, {w.content for found in holdings.values() for w in found})
        expected = kept(meant) if meant else max((key for keys in held.values() for key in keys), default="")
        if behind := [label for label, keys in held.items() if keys != {expected}]:
            raise UsageError(
                f"{name_some(behind)}: the engine does not hold the weights that this update was meant for. It has "
                f"missed an update, has restarted, or was updated by another job. Give it all tensors, without {what}"
            )

    def _require_unmerged(self, sample: str) -> None:
        """Refuse an adapter if an engine's weights have one merged in. `sample` identifies the adapter's own base."""
        holdings = self._fleet.holdings
        if merged := [k for k, found in holdings.items() if {worker.content.merged for worker in found} - {"", sample}]:
            raise UsageError(
                f"{name_some(merged)}: the engine's weights have an adapter merged into them, and this one would be "
                "added on top. First publish the base: the model within its disable_adapter(), and without adapter="
            )

    def deliver(self, offer: Offer) -> Callable[[], Report]:
        fleet, call, manifest = self._fleet, self._fleet.call, offer.payload.gathered.manifest
        written = Change(version=manifest.version, selection=self._selection, merged=offer.merged)
        change = None if self._is_adapter else written
        self._attempt.name, self._attempt.commit = manifest.name, Commit(change=change, label=offer.label)
        self._attempt.verify = offer.payload.verify
        call.step = "check values"
        self._coordinator.require_values(offer, self._value_needs(offer).values())
        self._prefetch(offer)
        *earlier, last = fleet.waves()
        reports = []

        def halt() -> Fault:
            call.headline = f"Not all engines took {manifest.name!r}"
            return Fault(next(iter(self._sessions.lost_by_all.values())))

        for wave in earlier:
            reports.append(self._update(wave, offer)())
            if any(label in self._sessions.lost_by_all for label in wave):
                raise halt()
        conclude_last = self._update(last, offer)

        def conclude() -> Report:
            self._has_ended = call.next_round()
            report = Report.joined([*reports, conclude_last()])
            if self._sessions.lost_by_all and (fleet.options.skip_after is None or not fleet.living):
                self._has_ended = lambda: False
                raise halt()
            fleet.require_any()
            return replace(report, skipped=(*fleet.skipped, *self._sessions.lost_by_all))

        return conclude

    def _prefetch(self, offer: Offer) -> None:
        start = time.perf_counter()
        if (nbytes := self._coordinator.prefetch(self._fleet.workers(self._askable()), offer)) is not None:
            self._prefetch_stage, self._prefetched_bytes = {"stage": time.perf_counter() - start}, nbytes
            self._fleet.require_any()

    def _update(self, labels: list[str], offer: Offer) -> Callable[[], Report]:
        """Update one wave. Returns the function that takes its last round, in which its engines serve again."""
        fleet, call, attempt, start = self._fleet, self._fleet.call, self._attempt, time.perf_counter()

        def load(engine: Engine, status: Status, handles: Handles) -> None:
            engine.load(status, handles)
            if attempt.adapter is not None:
                engine.serve_adapter(status, attempt.adapter, call.timeout_s)

        self._coordinator.answer_for(fleet.workers(labels))
        call.step, attempt.wave = "pause", labels
        fleet.plan_resuming(labels)
        fleet.pause(labels)
        if attempt.adapter is None:  # An adapter is never half written.
            fleet.step(labels, lambda engine, status: engine.set_version(status, INCOMPLETE, call.timeout_s))
        paused = time.perf_counter()
        fleet.call_workers(labels, "load", load)
        try:
            report = self._coordinator.load(fleet.workers(labels), offer, "load", lambda sessions: None)
        finally:
            self._learn_value_needs(offer)
        loaded, call.headline = time.perf_counter(), f"The engines hold all of {attempt.name!r}, but may stay paused"
        attempt.loaded += [label for label in labels if label not in self._sessions.lost_by_all]
        fleet.commit(labels, attempt.commit)
        self._remember([label for label in labels if label in attempt.loaded], offer)
        fleet.release(labels, offer.label, resume=True)
        end = time.perf_counter()
        stages = {**self._prefetch_stage, "pause": paused - start, "resume": end - loaded}
        shared = call.share(_Resumed(stages=stages, pause_seconds=end - start, prefetched_bytes=self._prefetched_bytes))
        self._prefetch_stage, self._prefetched_bytes = {}, 0

        def conclude() -> Report:
            self._sessions.agree()
            ranks, attempt.wave = shared.replies, []
            *before, after = ((stage, max(rank.stages[stage] for rank in ranks)) for stage in stages)
            return replace(
                report,
                pause_seconds=max(rank.pause_seconds for rank in ranks),
                network_bytes=report.network_bytes + sum(rank.prefetched_bytes for rank in ranks),
                stages=dict([*before, *report.stages.items(), after]),
            )

        return conclude

    def _remember(self, labels: list[str], offer: Offer) -> None:
        """Record that these engines hold the update, and that all its targets should, even the skipped ones."""
        if not labels:
            return
        (manifest, _), only, change = offer.payload.gathered, offer.payload.only, self._attempt.commit.change
        names = None if only is None else [manifest.layout.catalogue.names[tensor] for tensor in only.tolist()]
        content = self._fleet.holdings[labels[0]][0].content.after(change)
        self._history.mean(self._fleet.given_by, content)
        if change:
            served = Served(name=manifest.name, version=manifest.version, only=names, content=content)
            self._history.change({label: {"served": served} for label in labels})

    def recover(self, error: BaseException) -> None:
        if self._has_ended():
            return
        if not (self._attempt.loaded or self._is_adapter) and (self._in_background or not is_refusal(error)):
            held = next((holdings[0].content for holdings in self._fleet.holdings.values()), None)
            self._history.miss(self._fleet.given_by, self._selection, held)
        lines = Recovery(self._coordinator, self._registry, self._history, self._fleet, self._attempt).run(error)
        if isinstance(error, CheckpointEngineError):
            error.args = ("\n".join([str(error), *lines]),)
        elif lines:
            logger.warning("the update was interrupted. %s", " ".join(lines))


def _call_workers(engine: Engine, status: Status, handles: Handles) -> None:
    engine.call_workers(status, handles, None)


def is_refusal(error: BaseException) -> bool:
    """Whether an error rejects the checkpoint or the call as invalid, so that no engine has missed a version."""
    wrong = UsageError, SourceError, MismatchError
    if isinstance(error, WorkerError):  # A worker may also have failed by chance, as for lack of memory.
        is_wrong = all(any(f"{kind.__name__}: " in failure.cause for kind in wrong) for failure in error.failures)
    else:
        is_wrong = isinstance(error, wrong)
    return is_wrong and all(state == "untouched" for state in getattr(error, "workers", {}).values())
