"""Tensors of one shape that are handled as one, such as the experts of a fused parameter."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.memory.computed import Computed, read
from checkpoint_engine.sources.shards import Piece, Shards

K = TypeVar("K")


@dataclass(frozen=True)
class Stack:
    """Some of a checkpoint's tensors, as the entries along the first dimension of one tensor or of its shards.

    A source may give a stack where it would give a tensor. Then a step costs the same however many entries there are.
    """

    names: Sequence[str]
    value: Tensor | Shards

    def pieces(self) -> Iterator[tuple[Sequence[str], Piece]]:
        """Each piece of the stacked tensor, with the names of the entries that it has part of."""
        value = self.value
        for piece in value.pieces if isinstance(value, Shards) else [Piece.whole(value)]:
            yield self.names[piece.offset[0] : piece.offset[0] + piece.tensor.shape[0]], piece


def runs(keys: Iterable[K]) -> Iterator[tuple[K, slice]]:
    """Each run of equal keys, and where it lies among them."""
    low = 0
    for key, run in groupby(keys):
        high = low + len(list(run))
        yield key, slice(low, high)
        low = high


def entries(stacked: Tensor, rows: slice) -> Tensor:
    """Some entries of a stacked tensor, which may be `Computed`. Nothing is copied."""
    if rows.stop - rows.start == stacked.shape[0]:
        return stacked
    if not isinstance(stacked, Computed):
        return stacked.detach()[rows]

    def compute(region: Region) -> Tensor:
        return read(stacked, region._replace(start=(region.start[0] + rows.start, *region.start[1:])))

    return Computed(stacked, compute, (rows.stop - rows.start, *stacked.shape[1:]))


def stack_lazily(tensors: Sequence[Tensor]) -> Computed:
    """`torch.stack` of plain tensors, done a region at a time when it is read."""

    def compute(region: Region) -> Tensor:
        rows, *within = region.slices
        return torch.stack(list(tensors[rows]))[(slice(None), *within)]

    stacked = Computed(tensors[0], compute, (len(tensors), *tensors[0].shape))
    stacked.inputs = list(tensors)
    return stacked
