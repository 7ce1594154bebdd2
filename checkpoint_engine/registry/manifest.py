"""What all ranks know of a gathered checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.interface import Device, SegmentRef
from checkpoint_engine.layout.adapters import MergeMark
from checkpoint_engine.layout.boxes import Boxes
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.sources.memory.read_program import delivered_regions
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.store.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Manifest:
    """One version of a checkpoint: its layout, and the segments of all ranks that hold its bytes."""

    name: str
    version: str
    label: str  # What engines report as their weight version: the `version=` of `publish`, or else `version`.
    layout: Layout
    registrations: list[str | None]  # The id of each rank's part.
    segments: list[SegmentRef]
    mark: MergeMark
    aliases: list[dict[str, str]]  # The `Checkpoint.aliases` of each rank's part.

    @cached_property
    def id(self) -> str:
        """An id that differs for any two checkpoints, even two that were read from one folder and share a version."""
        return wire.digest(repr(self.registrations))

    @property
    def holders(self) -> list[int]:
        """The ranks that have a part."""
        return [rank for rank, registration in enumerate(self.registrations) if registration]

    @cached_property
    def _first_segment(self) -> list[int]:
        counts = np.bincount([segment.owner for segment in self.segments], minlength=len(self.registrations))
        return list(accumulate(counts.tolist(), initial=0))

    def memory_of(self, checkpoint: Checkpoint | None, rank: int) -> Callable[[int], Tensor]:
        """Finds a rank's own segments by their numbers in the layout."""
        segments, first = checkpoint.segments if checkpoint else [], self._first_segment[rank]
        return lambda number: segments[number - first].memory


class Gathered(NamedTuple):
    """A manifest, and this rank's part of its checkpoint if it has one."""

    manifest: Manifest
    checkpoint: Checkpoint | None

    @property
    def borrowed(self) -> TensorSource | None:
        """The caller's tensors, while this rank's pieces are read from those instead of its arena."""
        return self.checkpoint.borrowed if self.checkpoint else None

    def own_digests(self, boxes: Boxes, rank: int, device: Device, progress: Progress) -> Ints:
        """The digests of those boxes that `rank`, which is this one, owns."""
        return device.digests(self.own_regions(boxes.take(boxes.owner == rank), rank, device), progress)

    def own_regions(self, boxes: Boxes, rank: int, device: Device) -> Iterator[Tensor]:
        """For each of these boxes of this rank's, a tensor that has its bytes in row-major order."""
        if self.borrowed:
            return delivered_regions(self.borrowed, boxes, device.callers_stream())
        return regions(boxes, self.manifest.memory_of(self.checkpoint, rank))

    @contextmanager
    def lease(self) -> Iterator["Gathered"]:
        """Keep the part's memory from being freed or reused. Raises if it has gone, or a file of it has changed."""
        if self.checkpoint is None:
            yield self
            return
        with self.checkpoint.lease():
            self.checkpoint.check_files()
            yield self
