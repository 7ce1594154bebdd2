"""One of a trainer's tensors as this rank holds it, however the trainer shards it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.devices.tensors import flat_range
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.sources.memory.computed import evaluated
from checkpoint_engine.sources.shards import Piece, Replicas, Shards, is_sharded, shards_of


@dataclass(frozen=True)
class Weight:
    """This rank's pieces of a tensor, and the trainer's process groups among which the others lie."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[Piece]
    device: torch.device  # On which those groups communicate.
    groups: tuple[Any, ...] = ()  # One for each dimension of a mesh that divides it. With none, it is whole.
    replicas: Replicas | None = None

    @classmethod
    def of(cls, name: str, value: Any) -> "Weight":
        shape = tuple(value.size())
        if not is_sharded(value):
            return cls(shape, value.dtype, [Piece.whole(value.detach())], value.device)
        if mesh := getattr(value, "device_mesh", None):
            dims = [dim for dim, placement in enumerate(value.placements) if not placement.is_replicate()]
            groups = tuple(map(mesh.get_group, dims)) if mesh.get_coordinate() is not None else ()
            device = value.device if value.device.type == mesh.device_type else torch.device(mesh.device_type)
        else:
            groups, device = (getattr(value, "_process_group", dist.group.WORLD),), value.device
        pieces, replicas = shards_of(name, value)
        pieces = [Piece(piece.tensor.detach(), piece.offset, shape) for piece in pieces if piece.tensor.numel()]
        return cls(shape, value.dtype, pieces, device, groups, replicas)

    @classmethod
    def flattened(cls, local: Tensor, low: int, shape: Sequence[int], group: Any, device: torch.device) -> "Weight":
        """`local` has the elements from `low` on, in row-major order."""
        whole, pieces = torch.empty(shape, device="meta"), []
        for box in flat_range(whole, low, low + len(local)):
            first = int(box.storage_offset())
            start = [first // stride % length for stride, length in zip(whole.stride(), shape, strict=True)]
            size = [1] * (len(shape) - box.ndim) + list(box.shape)
            pieces.append(Piece(local.detach()[first - low :][: box.numel()].view(size), start, shape))
        return cls(tuple(shape), local.dtype, pieces, device, (group,))

    @property
    def is_whole(self) -> bool:
        """Whether it is a plain tensor, of which this rank has all."""
        return not self.groups and self.replicas is None and len(self.pieces) == 1

    @property
    def spread(self) -> int:
        """Among how many ranks it is divided."""
        return prod(group.size() for group in self.groups)

    @property
    def value(self) -> Tensor | Shards:
        """The weight as a plain tensor or as `Shards`, which is what a checkpoint's source takes."""
        if self.is_whole:
            return self.pieces[0].tensor
        return Shards(self.pieces or [Piece.nothing(self.dtype, self.shape)], self.replicas)

    def map(self, change: Callable[[Piece], Tensor]) -> "Weight":
        return replace(self, pieces=[Piece(change(piece), piece.offset, self.shape) for piece in self.pieces])

    def summed(self, own: Tensor) -> Tensor:
        """The sum of a tensor from each rank that has a shard. Collective."""
        total = own.to(self.device)
        for group in self.groups:
            dist.all_reduce(total, group=group)
        return total

    def share_of(self, whole: Tensor) -> "Weight":
        """This rank's rows of `whole`, a tensor that every rank with a shard of this weight has computed in full."""
        position, shape, pieces = 0, tuple(whole.shape), [Piece.whole(whole)]
        for group in self.groups:
            position = position * group.size() + group.rank()
        if self.groups and shape:
            low, high = (len(whole) * end // self.spread for end in (position, position + 1))
            pieces = [Piece(whole[low:high].clone(), [low, *[0] * len(shape[1:])], shape)] * (low < high)
        return replace(self, shape=shape, dtype=whole.dtype, pieces=pieces)


def gather(weights: Sequence[Weight]) -> list[Tensor]:
    """Whole tensors, which may be the trainer's own. Collective: one call for all that lie among the same ranks.

    Each rank adds its bytes to zeros. Unlike an all-gather, that suits any sharding.
    """
    found = {row: evaluated(weight.pieces[0].tensor) for row, weight in enumerate(weights) if weight.is_whole}
    together: dict[object, list[int]] = {}
    for row, weight in enumerate(weights):
        if row not in found:
            together.setdefault((weight.groups, weight.device), []).append(row)
    for rows in together.values():
        first, sizes = weights[rows[0]], [prod(weights[row].shape) * weights[row].dtype.itemsize for row in rows]
        if not first.groups and not first.pieces:
            raise SourceError("this rank is outside the mesh of a tensor that has to be gathered")
        buffer = torch.zeros(sum(map(aligned, sizes)), dtype=torch.uint8, device=first.device)
        for row, size, memory in zip(rows, sizes, buffer.split(list(map(aligned, sizes))), strict=True):
            found[row] = memory[:size].view(weights[row].dtype).view(weights[row].shape)
            for piece in weights[row].pieces:
                found[row][piece.region.slices] = evaluated(piece.tensor)
        first.summed(buffer)
    return [found[row] for row in range(len(weights))]
