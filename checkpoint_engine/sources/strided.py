"""Locate a DTensor's local tensor when `_StridedShard` makes it several regions. DCP reports only one."""

from itertools import accumulate, product
from typing import Any

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.regions import Region


def interleaved(name: str, value: Any) -> list[tuple[Region, tuple[int, ...]]] | None:
    """Each region of the local tensor, with its offset in the whole. None if the local tensor is just one region."""
    if not any(hasattr(placement, "split_factor") for placement in getattr(value, "placements", ())):
        return None
    coordinate = value.device_mesh.get_coordinate()
    held = [[range(length)] for length in value.shape]
    factors: list[list[int]] = [[] for _ in held]
    for mesh_dim, placement in enumerate(value.placements):
        if not placement.is_replicate() and (ranks := value.device_mesh.size(mesh_dim)) > 1:
            dim, factor = placement.dim, int(getattr(placement, "split_factor", 1))
            groups = [_chunk(held[dim], factor, group) for group in range(factor)]
            held[dim] = _joined([run for group in groups for run in _chunk(group, ranks, coordinate[mesh_dim])])
            factors[dim].append(factor)
    if any(len(of_dim) > 1 and of_dim[-1] > 1 and max(of_dim[:-1]) > 1 for of_dim in factors):
        raise SourceError(
            f"tensor {name!r} has placements {value.placements}, which fully_shard and distribute_tensor lay out "
            "differently. Shard it along two different dimensions, or give its regions as Pieces"
        )
    if not all(held) or all(len(runs) == 1 for runs in held):
        return None
    if (shape := [sum(map(len, runs)) for runs in held]) != list(value.to_local().shape):
        raise SourceError(
            f"tensor {name!r} has a local shape of {list(value.to_local().shape)}, but its placements "
            f"{value.placements} give {shape}"
        )
    runs_by_dim = [list(zip(accumulate(map(len, runs), initial=0), runs, strict=False)) for runs in held]
    return [
        (Region(tuple(at for at, _ in box), tuple(len(run) for _, run in box)), tuple(run.start for _, run in box))
        for box in product(*runs_by_dim)
    ]


def _chunk(runs: list[range], count: int, position: int) -> list[range]:
    """One of the `count` parts that `torch.chunk` makes of these indices."""
    size = -(-sum(map(len, runs)) // count)
    starts = accumulate(map(len, runs), initial=-size * position)
    return [part for run, at in zip(runs, starts, strict=False) if (part := run[max(0, -at) : max(0, size - at)])]


def _joined(runs: list[range]) -> list[range]:
    joined: list[range] = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined
