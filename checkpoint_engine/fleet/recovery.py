"""After a failed update: bring back the engines that can be, and say where each stands."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.engines.locating import Whereabouts
from checkpoint_engine.errors import CheckpointEngineError, UsageError
from checkpoint_engine.fleet.controls import Troubles
from checkpoint_engine.fleet.engine import INCOMPLETE, Status
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.update.options import UpdateOptions


class Release(NamedTuple):
    """What one update gave to engines."""

    name: str
    version: str
    reported: str  # What the engine then gives as its weight version.
    only: Iterable[str] | None
    whole_layout: str | None  # The key of its layout, if it filled every parameter.
    whereabouts: Whereabouts | None
    in_place: bool  # Its remote workers loaded straight from the ranks' memory.


class Recovery:
    """One recovery. Its methods are collective, and return a line for each engine."""

    def __init__(self, resources: Resources, registry: Registry, fleet: Fleet, options: UpdateOptions) -> None:
        self._resources, self._registry, self._fleet, self._options = resources, registry, fleet, options
        self._cluster = resources.cluster

    def resume_unchanged(self, outcome: str = "is unchanged, and serves", skip: Troubles | None = None) -> str:
        """For when no weight has changed. An engine that was not serving before is not resumed."""
        statuses, troubles, outcomes = self._fleet.statuses, dict(skip or {}), {}
        groups: dict[tuple[str, bool], list[str]] = {}
        for label, status in statuses.items():
            if label not in troubles:
                groups.setdefault((status.version, status.serving), []).append(label)
        for (version, serving), labels in groups.items():
            troubles |= self._restore(labels, version, None, resume=serving)
        for label, status in statuses.items():
            if not status.serving:
                outcomes[label] = "stays paused, as it was before"
            else:
                outcomes[label] = _stays_paused(status, troubles[label]) if label in troubles else outcome
        return _lines(outcomes)

    def undo_adapter(self, adapter: str) -> str:
        """Workers keep an adapter's previous tensors, so it takes no checkpoint."""
        fleet = self._fleet
        try:
            with self._cluster.call("restore", self._options.timeout) as call:
                troubles = fleet.tell(call, fleet.statuses, lambda _, e: e.undo_adapter(adapter, call.timeout_s))
        except CheckpointEngineError as error:
            troubles = dict.fromkeys(fleet.statuses, str(error).partition("\n")[0])
        return self.resume_unchanged(f"was restored to what it had as {adapter!r}, and serves", troubles)

    def roll_back(self, held: Mapping[str, Release]) -> str:
        """Give each engine what it `held` before."""
        statuses, outcomes = self._fleet.statuses, {}
        groups: dict[tuple[str, str], list[str]] = {}  # By the version to go back to.
        for label, status in statuses.items():
            if label in held:
                groups.setdefault((held[label].version, held[label].reported), []).append(label)
            else:
                outcomes[label] = _stays_paused(status, "this server has given it no earlier version to restore")
        for (_, version), labels in groups.items():
            previous = held[labels[0]]
            troubles = self._restore(labels, version, previous)
            success = f"was restored to {previous.name!r}, and serves"
            for label in labels:
                outcomes[label] = _stays_paused(statuses[label], troubles[label]) if label in troubles else success
        return _lines(outcomes)

    def _restore(self, labels: list[str], version: str, previous: Release | None, resume: bool = True) -> Troubles:
        fleet, options = self._fleet, self._options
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
                    again = replace(options, only=previous.only, strict=False, rollback=True)
                    fleet.deliver(self._resources, sound(), gathered, again)
            with self._cluster.call("restore", options.timeout) as call:
                troubles |= fleet.seal(call, sound(), version, flush=previous is not None)
                troubles |= fleet.resume(call, sound()) if resume else {}
        except CheckpointEngineError as error:
            reason = str(error).partition("\n")[0]
            if previous is not None and error.failures:
                reason = f"restoring {previous.name!r} failed: {error.failures[0]}"
            troubles |= dict.fromkeys(sound(), reason)
        return troubles

    def _find(self, previous: Release) -> Gathered:
        found = self._registry.look_up(previous.name)
        if found is None or found.manifest.version != previous.version:
            raise UsageError(
                f"{previous.name!r}, which it held before, is no longer registered "
                "(a publish can be undone only if it and the one before kept their snapshots: pass keep=2)"
            )
        return found


def _stays_paused(status: Status, reason: str) -> str:
    state = "stays paused" if status.can_pause else "cannot pause, so it may give WRONG ANSWERS"
    return f"{state} until an update succeeds: {reason}"


def _lines(outcomes: Mapping[str, str]) -> str:
    return "\n".join(f"{label} {outcome}." for label, outcome in outcomes.items())
