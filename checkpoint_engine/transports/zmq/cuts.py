"""Cut a checkpoint's pieces along the edges of workers' slices, into *cells*: a worker wants all of one, or none.

A mirror stores each cell densely, and a block lies within one cell. So a host fetches only what its workers want, and
a cell that several of them want is fetched once. All hosts use the same cuts, so they can serve blocks to each other.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import zstandard

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.boxes import row_hashes, row_major, spans
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.replication.block_layout import BlockLayout, Origins

_SMALLEST_CELL_BYTES = 4096  # A piece whose cells would be smaller on average costs less to send whole.


def _axis_starts(catalogue: Catalogue) -> Ints:
    """All dimensions of all tensors are laid end to end on one line. Returns where each begins."""
    lengths = catalogue.shape + 1
    starts: Ints = lengths.cumsum().reshape(lengths.shape) - lengths
    return starts


@dataclass(frozen=True, eq=False)
class Cuts:
    """Planes through tensors. Each is one number, which gives its tensor, its dimension and its place."""

    planes: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # Ascending.

    @classmethod
    def of(cls, want: Want | None, catalogue: Catalogue) -> "Cuts":
        """The edges of a want. Where one of its regions ends and a like one begins, as experts do, there is no edge."""
        if want is None:
            return cls()
        want = want.take(want.size.all(1))
        axes, shape, found = _axis_starts(catalogue)[want.tensor], catalogue.shape[want.tensor], []
        for dim in range(shape.shape[1]):
            face = row_hashes(want.tensor, *np.delete(want.start, dim, 1).T, *np.delete(want.size, dim, 1).T)
            place = np.concatenate([want.start[:, dim], want.start[:, dim] + want.size[:, dim]])
            inside = (place > 0) & (place < np.tile(shape[:, dim], 2))
            planes, plane = np.unique((np.tile(axes[:, dim], 2) + place)[inside], return_inverse=True)
            balance = np.zeros(len(planes), np.uint64)
            np.add.at(balance, plane, np.concatenate([face, -face])[inside])
            found.append(planes[balance != 0])
        return cls(np.sort(np.concatenate(found)))

    def __or__(self, other: "Cuts") -> "Cuts":
        return self if self.include(other) else Cuts(np.union1d(self.planes, other.planes))

    def include(self, other: "Cuts") -> bool:
        return bool(np.isin(other.planes, self.planes, assume_unique=True).all())

    @cached_property
    def encoded(self) -> bytes:
        """Layers and experts repeat their cuts, so this is small."""
        return zstandard.compress(np.diff(self.planes, prepend=0).tobytes(), 1)

    @classmethod
    def decode(cls, blob: bytes) -> "Cuts":
        try:
            if not 0 <= zstandard.frame_content_size(blob) <= wire.MAX_MESSAGE_BYTES:
                raise ValueError("they are too many")
            steps = np.frombuffer(zstandard.decompress(blob), np.int64)
        except (zstandard.ZstdError, ValueError) as error:
            raise ProtocolError(f"malformed cuts: {error}") from None
        return cls(np.unique(steps.cumsum()))

    def cells(self, layout: Layout) -> BlockLayout:
        """A block layout whose pieces are the cells. The n-th slices of all tensors lie together."""
        pieces, catalogue = layout.pieces, layout.catalogue
        axes = _axis_starts(catalogue)[pieces.tensor]
        first_plane = np.searchsorted(self.planes, axes + pieces.start, "right")
        counts = np.searchsorted(self.planes, axes + pieces.start + pieces.size) - first_plane + 1
        # With cuts in only one dimension besides the first, a cell is runs at even distances in its piece.
        counts[:, 1:][(counts[:, 1:] > 1).cumsum(1) > 1] = 1
        counts[pieces.nbytes < _SMALLEST_CELL_BYTES * counts.prod(1)] = 1

        piece, number = spans(np.zeros_like(pieces.tensor), counts.prod(1))
        whole, counts, axes = pieces.take(piece), counts[piece], axes[piece]
        index = number[:, None] // row_major(counts, np.ones_like(piece)) % counts
        plane, bounds = first_plane[piece] + index, np.concatenate([[0], self.planes, [0]])
        slice_start = np.maximum(bounds[plane] - axes, 0)  # In the whole tensor, which may have many pieces.
        start = np.where(index > 0, slice_start, whole.start)
        size = np.where(index < counts - 1, bounds[plane + 1] - axes, whole.start + whole.size) - start

        stride, cell = row_major(whole.size, whole.stride[:, -1]), np.arange(len(piece))
        inner = np.where(counts > 1, np.arange(counts.shape[1]), 0).max(1)  # The last dimension that is cut.
        runs = np.where(np.arange(size.shape[1]) < inner[:, None], size, 1).prod(1)
        pitch = np.where(runs > 1, stride[cell, inner - 1], 0)
        origins = Origins(piece, ((start - whole.start) * stride).sum(1), runs, pitch)
        order = np.argsort((slice_start / catalogue.shape[whole.tensor])[cell, inner], kind="stable")
        tensor, owner, start, size = (column[order] for column in (whole.tensor, whole.owner, start, size))
        origins = Origins(*(column[order] for column in origins))
        return BlockLayout(
            wire.digest(layout.key, self.planes.tobytes()), catalogue, tensor, owner, start, size, origins
        )
