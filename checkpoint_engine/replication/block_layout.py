"""A layout as it crosses between jobs: its pieces, cut into blocks, and those grouped into batches.

A block is the unit of digests and deltas, a batch that of requests. Both depend on the layout alone, so jobs of
any size ask for the same batches, and the source encodes each once.
"""

import threading
from functools import cached_property

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.holdings import Kind
from checkpoint_engine.layout.layout import Layout

BLOCK_BYTES = 1 << 20
BATCH_BYTES = 8 << 20
_FEWEST_BATCHES = 32  # So that ranks can split a small checkpoint too.
_LIGHTEST_BYTES = 4096  # What a block counts for at least, which bounds their number in a batch.


class BlockLayout:
    """Where each block of a checkpoint lies, as columns: `block_*` have a row for each block, the rest for each piece.

    Blocks are numbered in the order of their pieces, and run through a piece's bytes in row-major order.
    """

    def __init__(self, key: str, catalogue: Catalogue, tensor: Ints, owner: Ints, start: Ints, size: Ints) -> None:
        self.key, self.catalogue = key, catalogue
        self.tensor, self.owner, self.start, self.size = tensor, owner, start, size
        self.nbytes: Ints = size.prod(1) * catalogue.itemsize[tensor]
        counts = -(-self.nbytes // BLOCK_BYTES)
        self.first_block: Ints = counts.cumsum() - counts
        self.block_piece: Ints = np.repeat(np.arange(len(tensor)), counts)
        self.block_offset: Ints = (np.arange(counts.sum()) - self.first_block[self.block_piece]) * BLOCK_BYTES
        self.block_bytes: Ints = np.minimum(self.nbytes[self.block_piece] - self.block_offset, BLOCK_BYTES)
        self.block_owner: Ints = owner[self.block_piece]
        self.block_itemsize: Ints = catalogue.itemsize[tensor][self.block_piece]
        self._lock = threading.Lock()
        self._counterparts: Recent[str, Ints] = Recent()

    @classmethod
    def of(cls, layout: Layout) -> "BlockLayout":
        boxes = layout.pieces
        return cls(layout.key, layout.catalogue, boxes.tensor, boxes.owner, boxes.start, boxes.size)

    @cached_property
    def block_batch(self) -> Ints:
        """Batches are numbered by owner, and have one each."""
        order = np.argsort(self.block_owner, kind="stable")
        weight = np.maximum(self.block_bytes[order], _LIGHTEST_BYTES)
        most = max(1, min(BATCH_BYTES, int(weight.sum()) // _FEWEST_BATCHES))
        stretch = (weight.cumsum() - weight) // most
        batch = np.empty_like(order)
        batch[order] = ((np.diff(stretch, prepend=0) > 0) | (np.diff(self.block_owner[order], prepend=0) > 0)).cumsum()
        return batch

    @cached_property
    def regions(self) -> list[tuple[str, Kind]]:
        """Of each piece."""
        catalogue = self.catalogue
        names, shapes, dtypes = catalogue.names, catalogue.shapes, catalogue.dtype.tolist()
        return [
            (names[t], Kind(dtypes[t], shapes[t], tuple(start[: len(shapes[t])]), tuple(size[: len(shapes[t])])))
            for t, start, size in zip(self.tensor.tolist(), self.start.tolist(), self.size.tolist(), strict=True)
        ]

    def counterparts(self, other: "BlockLayout") -> Ints:
        """For each block, the number in `other` of the same stretch of the same region of the same tensor, or -1."""

        def match() -> Ints:
            if other.key == self.key:
                return np.arange(len(self.block_piece))
            firsts = dict(zip(other.regions, other.first_block.tolist(), strict=True))
            first = np.array([firsts.get(region, -1) for region in self.regions], np.int64)[self.block_piece]
            return np.where(first < 0, -1, first + self.block_offset // BLOCK_BYTES)

        with self._lock:
            return self._counterparts.get(other.key, match)

    @cached_property
    def encoded(self) -> list[bytes]:
        columns = wire.pack(wire.Message(), tensor=self.tensor, owner=self.owner, start=self.start, size=self.size)
        return [self.catalogue.encoded, columns]

    @classmethod
    def decode(cls, key: str, frames: list[bytes], owners: list[int], total_bytes: int) -> "BlockLayout":
        if len(frames) != 2:
            raise ProtocolError("malformed description of a checkpoint")
        catalogue = Catalogue.decode(frames[0])
        _, columns = wire.unpack(frames[1], wire.Message, tensor=1, owner=1, start=2, size=2)
        tensor, owner, start, size = (columns[name] for name in ("tensor", "owner", "start", "size"))
        if (
            len(catalogue.index) != len(catalogue)
            or not catalogue.holds(tensor, start, size)
            or not size.all()
            or not np.isin(owner, owners).all()
            or (np.bincount(tensor, size.prod(1), len(catalogue)) != catalogue.shape.prod(1)).any()
            or catalogue.total_bytes != total_bytes
        ):
            raise ProtocolError("the source's description of the checkpoint is malformed, or does not fit the metas")
        return cls(key, catalogue, tensor, owner, start, size)
