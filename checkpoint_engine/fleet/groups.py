"""Engines that must be updated together. Pure, so that all ranks come to the same answer.

Data-parallel replicas of a mixture of experts step in lockstep, and each holds experts for the others. Behind an
external load balancer each is a server, and none pauses or resumes until all are asked to. Engines that share a cache
would fill it for each other from different weights.
"""

from collections.abc import Collection, Mapping

from checkpoint_engine.errors import UsageError, name_some
from checkpoint_engine.fleet.engine import Status

LOCKSTEP = "data-parallel replicas of a mixture of experts pause only together"


def with_lockstep_peers(statuses: Mapping[str, Status], labels: Collection[str]) -> list[str]:
    """These engines, and all that step in lockstep with one of them."""
    groups = {status.lockstep for label, status in statuses.items() if label in labels} - {None}
    return [label for label, status in statuses.items() if label in labels or status.lockstep in groups]


def lacking_peers(statuses: Mapping[str, Status]) -> list[str]:
    """The engines that step in lockstep with one that is not among these."""

    def workers_present(label: str) -> int:
        return sum(statuses[peer].workers for peer in with_lockstep_peers(statuses, [label]))

    return [k for k, status in statuses.items() if status.lockstep and workers_present(k) < status.lockstep.workers]


def waves(statuses: Mapping[str, Status], size: int | None) -> list[list[str]]:
    """The engines in waves of at most `size`, in order. Those that do not serve anyway go first."""
    if size is None or size >= len(statuses):
        return [list(statuses)]
    found: list[list[str]] = []
    left = sorted(statuses, key=lambda label: statuses[label].serving)
    while left:
        group = _inseparable(statuses, left[0])
        if len(group) > size:
            caches = sorted({cache for label in group for cache in statuses[label].shared_caches})
            why = f"they would mix versions in the cache that they share through {name_some(caches)}"
            raise UsageError(
                f"rolling={size} would update {name_some(group)} apart, but {why if caches else LOCKSTEP}: "
                f"pass rolling={len(group)} or more, or leave it out"
            )
        if not found or len(found[-1]) + len(group) > size:
            found.append([])
        found[-1] += group
        left = [label for label in left if label not in group]
    return found


def _inseparable(statuses: Mapping[str, Status], label: str) -> list[str]:
    """An engine, and all that are tied to it, directly or through others."""
    group, wider = list[str](), [label]
    while len(wider) > len(group):
        group = wider
        caches = {cache for member in group for cache in statuses[member].shared_caches}
        sharing = [other for other, status in statuses.items() if not caches.isdisjoint(status.shared_caches)]
        wider = with_lockstep_peers(statuses, [*group, *sharing])
    return group
