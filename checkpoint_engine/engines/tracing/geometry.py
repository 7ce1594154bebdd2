"""Views of a checkpoint's tensor as regions of it, and back."""

from collections.abc import Iterable
from functools import lru_cache

from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.regions import Region, dense_strides

Shape = tuple[int, ...]


@lru_cache(4096)
def spanned(view: Strided, shape: Shape) -> Region:
    """The smallest region that holds a non-empty view of a dense tensor; whole rows, if the view wraps around any."""
    low = _index(view.offset, shape)
    high = list(low)
    for count, stride in zip(view.shape, view.strides, strict=True):
        for dim, step in enumerate(_index(stride, shape)):
            high[dim] += (count - 1) * step
    if all(last < length for last, length in zip(high, shape, strict=True)):
        return Region(low, tuple(last - first + 1 for first, last in zip(low, high, strict=True)))
    end = view.offset + sum((count - 1) * stride for count, stride in zip(view.shape, view.strides, strict=True))
    return Region((low[0], *[0] * len(shape[1:])), (_index(end, shape)[0] - low[0] + 1, *shape[1:]))


@lru_cache(4096)
def within(view: Strided, shape: Shape, region: Region) -> Strided:
    """The same elements in a dense copy of a region that holds all that the view spans."""
    strides = dense_strides(region.size)

    def distance(steps: Iterable[int]) -> int:
        return sum(step * stride for step, stride in zip(steps, strides, strict=True))

    start = distance(_index(view.offset, shape)) - distance(region.start)
    return Strided(view.shape, tuple(distance(_index(stride, shape)) for stride in view.strides), start)


def merged(regions: Iterable[Region]) -> dict[Region, Region]:
    """For each region, a larger one that holds it. Two are joined only if together they are a region."""
    members = {region: [region] for region in regions}
    count = 0
    while count != len(members):
        count = len(members)
        for dim in reversed(range(len(next(iter(members)).size))):
            members = _joined_along(members, dim)
    return {member: region for region, listed in members.items() for member in listed}


def _joined_along(members: dict[Region, list[Region]], dim: int) -> dict[Region, list[Region]]:
    def elsewhere(region: Region) -> tuple[Shape, ...]:
        return tuple(values[:dim] + values[dim + 1 :] for values in region)

    runs: list[tuple[Region, list[Region]]] = []
    for region in sorted(members, key=lambda region: (elsewhere(region), region.start[dim])):
        last = runs[-1][0] if runs else None
        if last and elsewhere(last) == elsewhere(region) and region.start[dim] <= last.start[dim] + last.size[dim]:
            length = max(last.size[dim], region.start[dim] + region.size[dim] - last.start[dim])
            runs[-1][1].extend(members[region])
            runs[-1] = last._replace(size=(*last.size[:dim], length, *last.size[dim + 1 :])), runs[-1][1]
        else:
            runs.append((region, list(members[region])))
    return dict(runs)


def _index(position: int, shape: Shape) -> Shape:
    """A position in row-major order as an index. Only the first of its entries may lie outside the shape."""
    index = []
    for stride in dense_strides(shape):
        entry, position = divmod(position, stride)
        index.append(entry)
    return tuple(index)
