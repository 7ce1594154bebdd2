"""The first stage of the pipeline: a rank copies its pieces of a step into the ring."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from checkpoint_engine.devices.digests import view
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.computed import Computed, copy_regions
from checkpoint_engine.sources.tensors import Location, TensorSource

TensorReads = list[list[tuple[Location, int]]]
"""For each step, the regions of a source's tensors that it needs, each with its offset in the ring."""


class CopyIn(Protocol):
    def __call__(self, step: int, stream: Stream) -> None: ...


def from_segments(plan: Plan, segment: Callable[[int], Tensor], ring: Tensor) -> CopyIn:
    def copy_in(step: int, stream: Stream) -> None:
        for number, source, target in plan.steps[step].reads:
            stream.copy(view(ring, target), view(segment(number), source))

    return copy_in


def tensor_reads(plan: Plan, source: TensorSource) -> TensorReads:
    """They depend only on the plan, and serve every source of its layout."""
    reads: TensorReads = [[] for _ in plan.steps]
    boxes, steps, offsets = plan.own
    for location, step, offset in zip(source.locate(boxes), steps.tolist(), offsets.tolist(), strict=True):
        reads[step].append((location, offset))
    return reads


def from_tensors(reads: TensorReads, source: TensorSource, ring: Tensor) -> CopyIn:
    """Straight from the caller's tensors. The copy itself casts them and makes them dense."""
    typed: dict[torch.dtype, Tensor] = {}

    def copy_in(step: int, stream: Stream) -> None:
        to_compute: dict[int, list[tuple[Region, Tensor]]] = {}  # By row.
        for location, offset in reads[step]:
            dtype = location.dtype
            if dtype not in typed:
                typed[dtype] = ring[: len(ring) - len(ring) % dtype.itemsize].view(dtype)
            target = typed[dtype].as_strided(location.shape, location.strides, offset // dtype.itemsize)
            if type(source.tensors[location.row]) is Computed:
                to_compute.setdefault(location.row, []).append((location.within or Region.whole(target.shape), target))
            else:
                stream.copy(target, source.region(location))
        for row, targets in to_compute.items():
            copy_regions(source.tensors[row], targets, stream)

    return copy_in
