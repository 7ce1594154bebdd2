"""A checkpoint as the writer process sees it."""

import mmap
import os
from collections.abc import Sequence
from functools import cached_property

from checkpoint_engine.base import wire
from checkpoint_engine.base.descriptors import require_descriptors
from checkpoint_engine.formats.delta import TensorSpec
from checkpoint_engine.layout.boxes import Boxes
from checkpoint_engine.layout.regions import Region, RegionView
from checkpoint_engine.saving.messages import CatalogueHeader, PiecesHeader


class MappedCheckpoint:
    """The layout of a whole checkpoint, and one rank's segments of it, mapped read-only."""

    def __init__(self, catalogue: bytes, pieces: bytes) -> None:
        header, columns = wire.unpack(catalogue, CatalogueHeader, dtype=1, itemsize=1, ndim=1, shape=2)
        self.names = header.names
        self.dtypes = [header.dtypes[code] for code in columns["dtype"].tolist()]
        self.itemsize, self.shape = columns["itemsize"], columns["shape"]
        self.nbytes = self.shape.prod(1) * self.itemsize
        self.shapes = [
            tuple(row[:ndim]) for row, ndim in zip(self.shape.tolist(), columns["ndim"].tolist(), strict=True)
        ]
        numbering, boxes = wire.unpack(
            pieces, PiecesHeader, tensor=1, owner=1, segment=1, offset=1, start=2, size=2, stride=2
        )
        self.pieces = Boxes(**boxes)
        self.segments: dict[int, memoryview] = {}
        self._first_segment = numbering.first_segment

    def map_segments(self, fds: Sequence[int]) -> None:
        """Map this rank's next segments, in the layout's order. Each mapping keeps a descriptor."""
        require_descriptors(len(fds), "the writer cannot map the checkpoint")
        for fd in fds:
            memory = mmap.mmap(fd, 0, prot=mmap.PROT_READ) if os.fstat(fd).st_size else b""
            self.segments[self._first_segment + len(self.segments)] = memoryview(memory)

    def spec(self, tensor: int) -> TensorSpec:
        return TensorSpec(self.dtypes[tensor], self.shapes[tensor])

    @cached_property
    def regions(self) -> list[Region]:
        """The region of each piece."""
        ndims = [len(self.shapes[tensor]) for tensor in self.pieces.tensor.tolist()]
        rows = zip(ndims, self.pieces.start.tolist(), self.pieces.size.tolist(), strict=True)
        return [Region(tuple(start[:ndim]), tuple(size[:ndim])) for ndim, start, size in rows]

    def view(self, row: int) -> RegionView:
        """One of this rank's pieces."""
        memory = self.segments[self.pieces.segment.item(row)]
        return RegionView.of(self.regions[row], memory, self.pieces.offset.item(row), self.pieces.stride[row].tolist())
