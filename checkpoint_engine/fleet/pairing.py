"""Which rank serves each worker of each engine. Pure, so that all ranks come to the same answer."""

from collections.abc import Mapping, Sequence

from checkpoint_engine.errors import UsageError, name_ranks
from checkpoint_engine.fleet.engine import Status


def pair(
    statuses: Mapping[str, Status], given_by: Mapping[str, Sequence[int]], devices: Mapping[int, str]
) -> dict[str, list[int]]:
    """Each engine's ranks, in the order of its workers. `devices` has the ids of the ranks that may serve one.

    A worker whose device is known gets the rank on it, and is remote if there is none. Any other gets the next free
    rank, counting from the engine's first; ranks that were given the engine come before the others. But if there are
    too few ranks for all of those, they are all remote.
    """
    free = dict(sorted(devices.items()))
    paired: dict[str, list[int]] = {engine: [] for engine in statuses}
    near = {engine: status for engine, status in statuses.items() if not status.elsewhere}
    for engine, status in near.items():
        for device_id in status.device_ids:
            if on_device := [rank for rank, other in free.items() if other == device_id]:
                paired[engine].append(min(on_device, key=lambda rank: rank not in given_by[engine]))
                del free[paired[engine][-1]]
    unplaced = {engine: max(status.workers - len(status.device_ids), 0) for engine, status in near.items()}
    too_few = sum(unplaced.values()) > len(free)
    for engine in near:
        ranks, givers = paired[engine], set(given_by[engine])
        first, lacking = min(ranks or givers), 0 if too_few else unplaced[engine]
        queue = sorted(free, key=lambda rank: (rank not in givers, rank < first))
        for rank in sorted(queue[:lacking]):
            ranks.append(rank)
            del free[rank]
        if ranks and givers.isdisjoint(ranks):
            raise UsageError(f"the workers of {engine} pair with {name_ranks(ranks)}: pass the engine there")
    return paired
