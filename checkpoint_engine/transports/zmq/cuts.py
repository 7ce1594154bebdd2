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
from checkpoint_engine.layout.boxes import Boxes, group_starts, row_hashes, row_major, spans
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
        planes = np.sort(np.concatenate([self.planes, other.planes]), kind="stable")
        firsts = group_starts(planes)
        return self if len(firsts) == len(self.planes) else Cuts(planes[firsts])

    def include(self, other: "Cuts") -> bool:
        return self | other is self

    @cached_property
    def encoded(self) -> bytes:
        """The cuts, compressed. Layers and experts repeat their cuts, so this is small."""
        return zstandard.compress(np.diff(self.planes, prepend=0).tobytes())

    @classmethod
    def decode(cls, blob: bytes) -> "Cuts":
        try:
            if not 0 <= zstandard.frame_content_size(blob) <= wire.MAX_MESSAGE_BYTES:
                raise ValueError("they are too many")
            planes = np.frombuffer(zstandard.decompress(blob), np.int64).cumsum()
            if (np.diff(planes, prepend=0) <= 0).any():
                raise ValueError("they are out of order")
        except (zstandard.ZstdError, ValueError) as error:
            raise ProtocolError(f"malformed cuts: {error}") from None
        return cls(planes)

    def cells(self, layout: Layout) -> BlockLayout:
        """A block layout whose pieces are the cells."""
        pieces, catalogue = layout.pieces, layout.catalogue
        axes = _axis_starts(catalogue)[pieces.tensor]
        first_plane = np.searchsorted(self.planes, axes + pieces.start, "right")
        end_plane = np.searchsorted(self.planes, axes + pieces.start + pieces.size)
        counts = end_plane - first_plane + 1
        # With cuts in only one dimension besides the first, a cell is runs at even distances in its piece.
        counts[:, 1:][(counts[:, 1:] > 1).cumsum(1) > 1] = 1
        counts[pieces.nbytes < _SMALLEST_CELL_BYTES * counts.prod(1)] = 1

        piece, number = spans(np.zeros_like(pieces.tensor), counts.prod(1))
        whole, counts, shape = pieces.take(piece), counts[piece], catalogue.shape[pieces.tensor[piece]]
        index = number[:, None] // row_major(counts, np.ones_like(piece)) % counts
        below = first_plane[piece] + index
        above = np.where(counts > 1, below, end_plane[piece]) + 1
        bounds = np.concatenate([[0], self.planes, [np.iinfo(np.int64).max]])
        # The slice of the whole tensor in which each cell lies.
        low, high = (np.clip(bounds[plane] - axes[piece], 0, shape) for plane in (below, above))
        cells = whole.clip(low, high - low)

        # The n-th slices of all tensors lie together, so that a worker's cells are a few long ranges of a mirror.
        sliced = np.arange(len(piece)), _last_dimension(high - low < shape)
        order = np.lexsort((high[sliced] / shape[sliced], low[sliced] / shape[sliced]))
        origins = Origins(*(column[order] for column in _origins(cells, whole, piece)))
        cells, key = cells.take(order), wire.digest(layout.key, self.planes.tobytes())
        return BlockLayout(key, catalogue, cells.tensor, cells.owner, cells.start, cells.size, origins)


def _last_dimension(flags: "np.typing.NDArray[np.bool_]") -> Ints:
    """For each row, the last dimension whose flag is set, or 0."""
    found: Ints = np.where(flags, np.arange(flags.shape[1]), 0).max(1)
    return found


def _origins(cells: Boxes, whole: Boxes, piece: Ints) -> Origins:
    """Each cell is cut out of the box in the same row of `whole`, which is the source's piece of that number."""
    stride, cut = row_major(whole.size, whole.stride[:, -1]), _last_dimension(cells.size < whole.size)
    runs = np.where(np.arange(stride.shape[1]) < cut[:, None], cells.size, 1).prod(1)
    pitch_bytes = np.where(runs > 1, stride[np.arange(len(piece)), cut - 1], 0)
    return Origins(piece, ((cells.start - whole.start) * stride).sum(1), runs, pitch_bytes)
