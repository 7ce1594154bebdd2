"""Learn, from a run on the meta device, which regions of its inputs a function's results are made of."""

from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.memory.computed import Computed, read
from checkpoint_engine.sources.shards import Piece

_aten = torch.ops.aten

Axes = tuple[int | None, ...]
"""For each dimension of a result, the input's dimension that runs along it. None for one of length 1."""


class Block(NamedTuple):
    """A `region` of an input, which lies at `start` in a result with its dimensions rearranged."""

    source: str
    region: Region
    axes: Axes
    start: tuple[int, ...]

    @property
    def place(self) -> Region:
        return Region(self.start, _along(self.axes, self.region.size, 1))

    def within_source(self, region: Region) -> "Block | None":
        """The part of it that comes from this region of its input."""
        if (shared := self.region.intersection(region)) is None:
            return None
        shift = _along(self.axes, shared.relative_to(self.region).start, 0)
        return self._replace(region=shared, start=tuple(map(sum, zip(self.start, shift, strict=True))))

    def source_of(self, region: Region) -> Region:
        """Where in the input a region of the result comes from, if that lies within `place`."""
        start, size = list(self.region.start), list(self.region.size)
        for axis, low, count in zip(self.axes, *region.relative_to(self.place), strict=True):
            if axis is not None:
                start[axis], size[axis] = start[axis] + low, count
        return Region(tuple(start), tuple(size))

    def cut_from(self, piece: Piece, shape: Sequence[int]) -> Piece | None:
        """What a piece of the input has of this block, as a view and a piece of the result."""
        if (found := _located(self[1:], piece.offset, piece.tensor.shape)) is None:
            return None
        (local, size, start), tensor = found, piece.tensor
        if type(tensor) is Tensor:  # One operator, since this runs for every layer at every step.
            strides = tensor.stride()
            offset = tensor.storage_offset() + sum(map(mul, local.region.start, strides))
            return Piece(tensor.as_strided(size, _along(self.axes, strides, 1), offset), start, shape)
        kept = [axis for axis in self.axes if axis is not None]
        order = kept + [axis for axis in range(tensor.ndim) if axis not in kept]

        def view(region: Region) -> Tensor:
            return read(tensor, local.source_of(region)).permute(order).reshape(region.size)

        return Piece(Computed(tensor, view, size) if isinstance(tensor, Computed) else view(local.place), start, shape)


@lru_cache(1 << 14)  # All layers are cut alike.
def _located(
    geometry: tuple[Region, Axes, tuple[int, ...]], offset: tuple[int, ...], size: tuple[int, ...]
) -> tuple[Block, tuple[int, ...], tuple[int, ...]] | None:
    """A block's part in a piece of its input: counted from that piece's start; its size and its start in the result."""
    held = Region(offset, tuple(size))
    if (own := Block("", *geometry).within_source(held)) is None:
        return None
    return own._replace(region=own.region.relative_to(held), start=(0,) * len(own.start)), own.place.size, own.start


def _along(axes: Axes, values: Sequence[int], otherwise: int) -> tuple[int, ...]:
    return tuple(otherwise if axis is None else values[axis] for axis in axes)


class Origin(NamedTuple):
    """What a tensor is made of. Without `blocks`, it is more than a rearrangement of regions."""

    sources: frozenset[str]
    blocks: list[Block] | None


class ViewTracer(TorchDispatchMode):
    """Follows views, copies and concatenations. Tensors are known by their storages, so views need no tracking."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bases: dict[UntypedStorage, tuple[Tensor, Origin]] = {}

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        whole = Region.whole(shape)
        block = Block(name, whole, tuple(range(len(shape))), whole.start)
        return self._new(shape, dtype, Origin(frozenset([name]), [block]))

    def _new(self, shape: Sequence[int], dtype: torch.dtype, origin: Origin) -> Tensor:
        made = torch.empty(shape, dtype=dtype, device="meta")
        self._bases[made.untyped_storage()] = made, origin
        return made

    def origin(self, view: Tensor) -> Origin:
        base, (sources, blocks) = self._bases.get(view.untyped_storage(), (view, Origin(frozenset(), None)))
        if blocks is None or (window := window_of(view, base)) is None:
            return Origin(sources, None)
        found = []
        for block in blocks:
            if part := window.within_source(block.place):
                axes = tuple(None if axis is None else block.axes[axis] for axis in part.axes)
                found.append(Block(block.source, block.source_of(part.region), axes, part.start))
        return Origin(frozenset(block.source for block in found), found)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.clone.default:
            return self._new(args[0].shape, args[0].dtype, self.origin(args[0]))
        result = func(*args, **(kwargs or {}))
        if func.is_view or func is _aten._unsafe_view.default:
            return result
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = frozenset[str]().union(*(self.origin(tensor).sources for tensor in given))
        if func in (_aten.cat.default, _aten.stack.default):
            dim = (args[1] if len(args) > 1 else 0) % result.ndim
            parts = [tensor.unsqueeze(dim) for tensor in given] if func is _aten.stack.default else given
            return self._new(result.shape, result.dtype, Origin(sources, self._joined(parts, dim, result.dtype)))
        for made in tree_leaves(result):
            if isinstance(made, Tensor):
                before = self._bases.get(made.untyped_storage(), (made, Origin(frozenset(), None)))[1]
                self._bases[made.untyped_storage()] = made, Origin(sources | before.sources, None)
        return result

    def _joined(self, parts: list[Tensor], dim: int, dtype: torch.dtype) -> list[Block] | None:
        joined, low = [], 0
        for part in parts:
            if part.dtype != dtype or (blocks := self.origin(part).blocks) is None:
                return None
            joined += [b._replace(start=(*b.start[:dim], b.start[dim] + low, *b.start[dim + 1 :])) for b in blocks]
            low += part.shape[dim]
        return joined


def window_of(view: Tensor, base: Tensor) -> Block | None:
    """A view as one block of the dense tensor that it lies in. None if it splits, joins or skips along a dimension."""
    if view.dtype != base.dtype or not view.numel():
        return None
    sides = list(zip(base.shape, base.stride(), strict=True))
    start, size = [int(view.storage_offset()) // stride % length for length, stride in sides], [1] * base.ndim
    free = {stride: dim for dim, (length, stride) in enumerate(sides) if length > 1}
    axes = []
    for count, stride in zip(view.shape, view.stride(), strict=True):
        axes.append(axis := free.pop(stride, None) if count > 1 else None)
        if count > 1 and (axis is None or start[axis] + count > base.shape[axis]):
            return None
        if axis is not None:
            size[axis] = count
    return Block("", Region(tuple(start), tuple(size)), tuple(axes), (0,) * view.ndim)
