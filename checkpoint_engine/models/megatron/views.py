"""Most of a checkpoint is plain views of shards. Those are worked out once, so a step only makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.models.conversions import Conversion, Stored
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.shards import Piece, Replicas, Shards

# The shard's number; the view's size, strides and offset, or None for all of the shard; and a piece like the result.
_View = tuple[int, tuple[Any, Any, int] | None, Piece]


def as_weight(shard: Tensor, replicas: Replicas) -> Weight:
    return Weight(tuple(shard.shape), shard.dtype, [Piece.whole(shard)], shard.device, (), replicas)


class Views:
    """The checkpoint's tensors that are views of shards. No shard is held, so the trainer may move or replace them.

    Attributes:
        others: The tensors that are not plain views, and are left to the conversion.
    """

    def __init__(
        self,
        conversion: Conversion,
        stored: Sequence[Stored],
        shards: Mapping[str, Tensor],
        replicas: Mapping[str, Replicas],
    ) -> None:
        """Of `shards`, only the forms are read. A tensor is a view only if all its sources are in `replicas`."""
        likes = [torch.empty_strided(s.shape, s.stride(), dtype=s.dtype, device="meta") for s in shards.values()]
        numbers = {like.untyped_storage(): number for number, like in enumerate(likes)}
        weights = {n: as_weight(like, replicas[n]) for n, like in zip(shards, likes, strict=True) if n in replicas}

        def view(piece: Piece) -> _View:
            tensor, number = piece.tensor, numbers[piece.tensor.untyped_storage()]
            place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
            return number, None if place == (likes[number].shape, likes[number].stride(), 0) else place, piece

        self._views: list[tuple[str, list[_View], Replicas | None]] = []
        self.others: list[Stored] = []
        for one in stored:
            value = None
            if one.sources and one.replay is None and all(source in weights for source in one.sources):
                _, value = next(conversion.pairs(lambda n: weights[n].value, weights.__getitem__, [one]), (None, None))
            if isinstance(value, Shards) and all(type(piece.tensor) is Tensor for piece in value.pieces):
                self._views.append((one.names[0], list(map(view, value.pieces)), value.replicas))
            else:
                self.others.append(one)

    @torch.no_grad()
    def pairs(self, shards: Sequence[Tensor]) -> list[tuple[str, Shards]]:
        """Make the views. `shards` must have the same order, shapes, strides and dtypes as in the constructor."""
        pairs = []
        for name, views, replicas in self._views:
            pieces = []
            for number, place, like in views:
                shard = shards[number]
                if place is not None:
                    shard = shard.as_strided(place[0], place[1], place[2] + shard.storage_offset())
                pieces.append(like.with_tensor(shard))
            pairs.append((name, Shards(pieces, replicas)))
        return pairs
