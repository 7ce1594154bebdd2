"""Whether the pieces of one tensor cover it, and where they overlap."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from checkpoint_engine.layout.regions import Region


class Tiling(NamedTuple):
    kept: list[tuple[int, Region]]  # Disjoint parts of the regions, each with the index of its region.
    overlaps: list[tuple[int, int, Region]]
    gap: Region | None


def tile(shape: tuple[int, ...], regions: Sequence[Region]) -> Tiling:
    """Where non-empty regions overlap, the earlier one is kept."""
    low = np.array([region.start for region in regions], np.int64).reshape(len(regions), len(shape))
    high = low + np.array([region.size for region in regions], np.int64).reshape(low.shape)
    kept: list[tuple[int, Region]] = []
    overlaps = []
    for index, region in enumerate(regions):
        parts = [region]
        common_low = np.maximum(low[:index], low[index])
        common_size = np.minimum(high[:index], high[index]) - common_low
        for earlier in np.flatnonzero((common_size > 0).all(1)).tolist():
            common = Region(tuple(common_low[earlier].tolist()), tuple(common_size[earlier].tolist()))
            overlaps.append((earlier, index, common))
            parts = [rest for part in parts for rest in part.without(common)]
        kept += [(index, part) for part in parts]
    gaps = []
    if sum(part.numel for _, part in kept) < prod(shape):
        gaps = [Region.whole(shape)]
        for region in regions:
            gaps = [rest for gap in gaps for rest in gap.without(region)]
    return Tiling(kept, overlaps, gaps[0] if gaps else None)
