"""Which rank serves each worker of each engine. Pure, so that all ranks come to the same answer."""

from collections.abc import Mapping, Sequence

from checkpoint_engine.engines.engine import Status
from checkpoint_engine.errors import UsageError, name_ranks, name_some


def pair(
    statuses: Mapping[str, Status], given_by: Mapping[str, Sequence[int]], devices: Mapping[int, str]
) -> dict[str, list[int]]:
    """Each engine's ranks, in the order of its workers. `devices` has the ids of the ranks that may serve one.

    A worker whose device is known gets the rank on it. Any other gets the next free rank, counting from the
    engine's first; ranks that were given the engine come before the others.
    """
    free = dict(sorted(devices.items()))
    paired: dict[str, list[int]] = {engine: [] for engine in statuses}
    for engine, status in statuses.items():
        for device_id in status.device_ids:
            on_device = [rank for rank, other in free.items() if other == device_id]
            if not on_device:
                raise UsageError(
                    f"{engine} has a worker on {device_id}, but no rank is free to serve it: "
                    f"the ranks to update use {name_some(list(devices.values()), 8)}"
                )
            paired[engine].append(min(on_device, key=lambda rank: rank not in given_by[engine]))
            del free[paired[engine][-1]]
    for engine, status in statuses.items():
        ranks, givers = paired[engine], set(given_by[engine])
        first, lacking = min(ranks or givers), status.workers - len(ranks)
        queue = sorted(free, key=lambda rank: (rank not in givers, rank < first))
        if lacking > len(queue):
            raise UsageError(
                f"{engine} has {status.workers} workers, each of which needs a rank, "
                f"but there are only {len(ranks) + len(queue)} for it"
            )
        for rank in sorted(queue[: max(lacking, 0)]):
            ranks.append(rank)
            del free[rank]
        if givers.isdisjoint(ranks):
            raise UsageError(f"the workers of {engine} pair with {name_ranks(ranks)}: pass the engine there")
    return paired
