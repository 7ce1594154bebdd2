"""Whether the pieces of one tensor cover it, and where they overlap."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np


class Region(NamedTuple):
    start: tuple[int, ...]
    size: tuple[int, ...]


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
            parts = [rest for part in parts for rest in _subtract(part, common)]
        kept += [(index, part) for part in parts]
    gaps = []
    if sum(prod(part.size) for _, part in kept) < prod(shape):
        gaps = [Region((0,) * len(shape), shape)]
        for region in regions:
            gaps = [rest for gap in gaps for rest in _subtract(gap, region)]
    return Tiling(kept, overlaps, gaps[0] if gaps else None)


def _subtract(region: Region, hole: Region) -> Iterator[Region]:
    spans = [(low, low + count) for low, count in zip(*region, strict=True)]
    cuts = [(max(a, low), min(b, low + count)) for (a, b), low, count in zip(spans, *hole, strict=True)]
    if any(low >= high for low, high in cuts):
        yield region
        return
    for dim, ((low, high), (cut_low, cut_high)) in enumerate(zip(spans, cuts, strict=True)):
        for side in ((low, cut_low), (cut_high, high)):
            if side[0] < side[1]:
                part = [*cuts[:dim], side, *spans[dim + 1 :]]
                yield Region(tuple(a for a, _ in part), tuple(b - a for a, b in part))
