"""Tensors that are parts of larger ones: `Piece`, DTensor, `ShardedTensor`, and whatever else speaks DCP's protocol."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.strided import interleaved


@dataclass(frozen=True, init=False, eq=False)
class Piece:
    """`tensor` is the region that starts at `offset` in a tensor of `full_shape`."""

    tensor: Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    def __init__(self, tensor: Tensor, offset: Iterable[int], full_shape: Iterable[int]) -> None:
        if not isinstance(tensor, Tensor):
            raise SourceError(f"a Piece holds a tensor, not {type(tensor).__name__}")
        offset, full_shape = tuple(map(index, offset)), tuple(map(index, full_shape))
        if not tensor.ndim == len(offset) == len(full_shape) or any(
            low < 0 or low + count > full for low, count, full in zip(offset, tensor.shape, full_shape, strict=True)
        ):
            raise SourceError(
                f"a piece of shape {list(tensor.shape)} at {list(offset)} does not lie within {list(full_shape)}"
            )
        object.__setattr__(self, "tensor", tensor)
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "full_shape", full_shape)

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, [0] * tensor.ndim, tensor.shape)

    @classmethod
    def of_chunk(cls, tensor: Tensor, offset: Sequence[int], full_shape: Sequence[int]) -> "Piece":
        """A piece from DCP's description of a shard, in which an empty shard may have any shape and offset."""
        if tensor.numel():
            return cls(tensor, offset, full_shape)
        return cls.nothing(tensor.dtype, full_shape, tensor.device)

    @classmethod
    def nothing(cls, dtype: torch.dtype, full_shape: Sequence[int], device: torch.device | None = None) -> "Piece":
        """An empty piece, which only says that the tensor exists."""
        zeros = [0] * len(full_shape)
        return cls(torch.empty(zeros, dtype=dtype, device=device), zeros, full_shape)

    def with_tensor(self, tensor: Tensor) -> "Piece":
        """The same region, in another tensor of the same shape. Nothing is checked, since a step makes thousands."""
        piece = object.__new__(Piece)
        fields = piece.__dict__
        fields["tensor"], fields["offset"], fields["full_shape"] = tensor, self.offset, self.full_shape
        return piece

    @property
    def region(self) -> Region:
        return Region(self.offset, tuple(self.tensor.shape))


class Replicas(NamedTuple):
    """The same pieces are on `holders` ranks, of which this is number `position`."""

    position: int
    holders: int
    family: object = None  # Equal for tensors whose replicas are on the same ranks.


class Shards(NamedTuple):
    pieces: list[Piece]
    replicas: Replicas | None = None


class _Placement(NamedTuple):
    """Where a DTensor's local tensor lies, if that is one plain region, and which of its replicas this rank is."""

    offset: tuple[int, ...] | None
    position: int
    holders: int
    replicated_dims: tuple[int, ...]


# Cached, since torch is slow to compute a placement. Keys hold no mesh, so that meshes can be garbage collected.
_placements: dict[object, _Placement] = {}


def is_sharded(value: object) -> bool:
    return isinstance(value, Piece | Shards) or hasattr(value, "__create_write_items__") or _is_sharded_tensor(value)


def _is_sharded_tensor(value: object) -> bool:
    """Whether a value is a `ShardedTensor`, as in FSDP1's sharded state dict."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)


def shards_of(name: str, value: Any) -> Shards:
    """This rank's pieces of a sharded value, as views. It makes no collective call."""
    if isinstance(value, Shards):
        return value
    if isinstance(value, Piece):
        return Shards([value])
    if _is_sharded_tensor(value):
        shape, dtype = value.metadata().size, value.metadata().tensor_properties.dtype
        pieces = [Piece.of_chunk(shard.tensor, shard.metadata.shard_offsets, shape) for shard in value.local_shards()]
        return Shards(pieces or [Piece.nothing(dtype, shape)])
    replicas = None
    if (module := sys.modules.get("torch.distributed.tensor")) and isinstance(value, module.DTensor):
        mesh, shape = value.device_mesh, value.shape
        coordinate = mesh.get_coordinate()
        with torch.no_grad():
            local = value.to_local()
        key = (mesh.shape, coordinate and tuple(coordinate), value.placements, shape, type(local))
        if (placement := _placements.get(key)) is None:
            _require_reduced(name, value)
            if coordinate is None:
                return Shards([])
            placement = _placements[key] = _placement_of(name, value, coordinate)
        replicas = Replicas(placement.position, placement.holders, (mesh, placement.replicated_dims))
        if placement.offset is not None:
            return Shards([Piece.of_chunk(local, placement.offset, shape)], replicas)
        if regions := interleaved(name, value):
            return Shards([Piece(local.detach()[held.slices], start, shape) for held, start in regions], replicas)
    with torch.no_grad():
        pieces = [
            Piece.of_chunk(
                value.__get_tensor_shard__(item.index), item.tensor_data.chunk.offsets, item.tensor_data.size
            )
            for item in value.__create_write_items__(name, value)
        ]
    return Shards(pieces, replicas)


def _require_reduced(name: str, value: Any) -> None:
    if any(placement.is_partial() for placement in value.placements):
        raise SourceError(
            f"tensor {name!r} has placements {value.placements}: every region of it is an unreduced "
            "partial sum. Redistribute it to Shard or Replicate first"
        )


def _placement_of(name: str, value: Any, coordinate: Sequence[int]) -> _Placement:
    mesh = value.device_mesh
    dims = tuple(dim for dim, placement in enumerate(value.placements) if placement.is_replicate())
    position = 0
    for dim in dims:
        position = position * mesh.size(dim) + coordinate[dim]
    with torch.no_grad():
        one_region = not interleaved(name, value) and type(value.to_local()) is Tensor
        offset = tuple(value.__create_chunk_list__()[0].offsets) if one_region else None
    return _Placement(offset, position, prod(mesh.size(dim) for dim in dims), dims)
