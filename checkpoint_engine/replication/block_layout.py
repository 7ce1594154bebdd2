"""A layout as it crosses between jobs: its pieces, cut into blocks, and those grouped into batches.

A block is the unit of digests and deltas, a batch that of requests. Both depend on the layout alone, so jobs of
any size ask for the same batches, and the source encodes each once.
"""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.boxes import group_starts, spans
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.holdings import Kind
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.replication.messages import Extent

BLOCK_BYTES = 1 << 20
BATCH_BYTES = 8 << 20
_FEWEST_BATCHES = 32  # So that ranks can split a small checkpoint too.
_LIGHTEST_BYTES = 4096  # A block counts as at least this many bytes, which bounds the number in a batch.


class Origins(NamedTuple):
    """For pieces that are cut out of the source's: where each lies in one of those, as in an `Extent`."""

    piece: Ints
    offset: Ints
    runs: Ints
    pitch_bytes: Ints


class BlockLayout:
    """Where each block of a checkpoint lies, as columns: `block_*` have a row for each block, the rest for each piece.

    Blocks are numbered in the order of their pieces, and run through a piece's bytes in row-major order. Where the
    source has those bytes in many runs, a block is some whole runs, or a stretch of one.
    """

    def __init__(
        self,
        key: str,
        catalogue: Catalogue,
        tensor: Ints,
        owner: Ints,
        start: Ints,
        size: Ints,
        origins: Origins | None = None,
    ) -> None:
        """Without `origins`, the pieces are the source's own."""
        self.key, self.catalogue = key, catalogue
        self.tensor, self.owner, self.start, self.size = tensor, owner, start, size
        self.itemsize: Ints = catalogue.itemsize[tensor]
        self.nbytes: Ints = size.prod(1) * self.itemsize
        zeros = np.zeros_like(tensor)
        self.origins = origins = origins or Origins(np.arange(len(tensor)), zeros, zeros + 1, zeros)
        run_bytes = self.nbytes // origins.runs
        runs_at_once, stretches = np.maximum(BLOCK_BYTES // run_bytes, 1), -(-run_bytes // BLOCK_BYTES)
        counts = -(-origins.runs // runs_at_once) * stretches
        self.first_block: Ints = counts.cumsum() - counts
        piece, number = spans(zeros, counts)
        first_run, within = number // stretches[piece] * runs_at_once[piece], number % stretches[piece] * BLOCK_BYTES
        runs = np.minimum(origins.runs[piece] - first_run, runs_at_once[piece])
        length, pitch = np.minimum(run_bytes[piece] - within, BLOCK_BYTES), origins.pitch_bytes[piece]
        offset = origins.offset[piece] + first_run * pitch + within
        self._extents = np.column_stack([origins.piece[piece], offset, length, runs, pitch])
        self.block_piece: Ints = piece
        self.block_offset: Ints = first_run * run_bytes[piece] + within
        self.block_bytes: Ints = runs * length
        self.block_owner: Ints = owner[piece]
        self.block_itemsize: Ints = self.itemsize[piece]
        self._lock = threading.Lock()
        self._counterparts: Recent[str, Ints] = Recent()

    @classmethod
    def of(cls, layout: Layout) -> "BlockLayout":
        boxes = layout.pieces
        return cls(layout.key, layout.catalogue, boxes.tensor, boxes.owner, boxes.start, boxes.size)

    def extents(self, blocks: Ints | list[int]) -> list[Extent]:
        """The extents by which a request names these blocks."""
        return list(map(Extent._make, self._extents[blocks].tolist()))

    def extent(self, block: int) -> Extent:
        return Extent._make(self._extents[block].tolist())

    def name_of(self, block: int) -> str:
        """The name of the block's tensor."""
        return self.catalogue.names[self.tensor.item(self.block_piece.item(block))]

    @cached_property
    def block_batch(self) -> Ints:
        """Each block's batch. A batch has a single owner, and batches are numbered in the order of their owners."""
        order = np.argsort(self.block_owner, kind="stable")
        weight = np.maximum(self.block_bytes[order], _LIGHTEST_BYTES)
        most = max(1, min(BATCH_BYTES, int(weight.sum()) // _FEWEST_BATCHES))
        stretch = (weight.cumsum() - weight) // most
        batch = np.empty_like(order)
        batch[order] = ((np.diff(stretch, prepend=0) > 0) | (np.diff(self.block_owner[order], prepend=0) > 0)).cumsum()
        return batch

    def requests(self, blocks: Ints, *apart: Ints) -> list[Ints]:
        """These blocks, grouped into a request for each batch. Their owners take turns.

        Each of `apart` has a value for every block of the layout, and a request also ends where that changes.
        """
        if not len(blocks):
            return []
        blocks = blocks[np.argsort(self.block_batch[blocks], kind="stable")]
        starts = group_starts(*(column[blocks] for column in (self.block_batch, *apart)))
        batches, owner = np.split(blocks, starts[1:]), self.block_owner[blocks[starts]]
        turn = (np.arange(len(owner)) - np.searchsorted(owner, owner)) / np.bincount(owner)[owner]
        return [batches[number] for number in np.argsort(turn, kind="stable").tolist()]

    @cached_property
    def regions(self) -> list[tuple[str, Kind]]:
        """The tensor's name and the `Kind` of each piece."""
        catalogue = self.catalogue
        names, shapes, dtypes = catalogue.names, catalogue.shapes, catalogue.dtype.tolist()
        return [
            (names[t], Kind(dtypes[t], shapes[t], tuple(start[: len(shapes[t])]), tuple(size[: len(shapes[t])])))
            for t, start, size in zip(self.tensor.tolist(), self.start.tolist(), self.size.tolist(), strict=True)
        ]

    def piece_counterparts(self, other: "BlockLayout") -> Ints:
        """For each piece, the number in `other` of the same region of the same tensor, or -1."""

        def match() -> Ints:
            if other.key == self.key:
                return np.arange(len(self.tensor))
            numbers = {region: number for number, region in enumerate(other.regions)}
            return np.array([numbers.get(region, -1) for region in self.regions], np.int64)

        with self._lock:
            return self._counterparts.get(other.key, match)

    def counterparts(self, other: "BlockLayout") -> Ints:
        """For each block, the number in `other` of the same stretch of the same region of the same tensor, or -1."""
        first = np.append(other.first_block, -1)[self.piece_counterparts(other)][self.block_piece]
        return np.where(first < 0, -1, first + self.block_offset // BLOCK_BYTES)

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
