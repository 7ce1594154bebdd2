"""Where one worker finds what it wants of a checkpoint: in the ranks' segments that it maps, or in a mirror's cells."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import Boxes, matches, row_major
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.zmq.cuts import Cuts
from checkpoint_engine.transports.zmq.mirror import piece_offsets
from checkpoint_engine.transports.zmq.pins import pages_to_pin


def order_key(order: Order) -> str:
    """Equal for orders of the same bytes of the same layout."""
    want, only = order.choice.want, order.only
    return wire.digest(order.layout_key, want.encoded if want else b"", "all" if only is None else only.tobytes())


class Requests:
    """The blocks that one worker needs in a mirror, and the requests for them: one for each batch."""

    def __init__(self, cells: BlockLayout, blocks: Ints) -> None:
        self.cells, self.blocks = cells, blocks
        self.key = wire.digest(cells.key, blocks.tobytes())
        self.each = cells.requests(blocks)


class Arrangement:
    """The checkpoint as one worker sees it locally: the trainer's segments that it has `mapped`, and then a mirror.

    `layout` describes that memory as if one rank owned it all, and has only the mirror's cells that the worker wants.
    `requests` is None if there are no such cells.
    """

    def __init__(self, trainers: "TrainerLayout", order: Order, mapped: tuple[int, ...], cuts: bytes) -> None:
        pieces, want = trainers.layout.pieces, order.choice.want or Want.everything(order.catalogue)
        if order.only is not None:
            want = want.take(np.isin(want.tensor, order.only))
        is_mapped, key = np.isin(pieces.segment, mapped), wire.digest(trainers.layout.key, repr(mapped))
        pieces = replace(pieces, owner=np.zeros_like(pieces.owner), segment=np.searchsorted(mapped, pieces.segment))
        region, piece = matches(want.tensor, pieces.tensor)
        fragments = pieces.take(piece).clip(want.start[region], want.size[region])
        met = fragments.size.all(1)
        kept, self._read = pieces.take(is_mapped), fragments.take(met & is_mapped[piece])
        self.requests: Requests | None = None
        if (unmapped := met & ~is_mapped[piece]).any():
            cells = trainers.cells(cuts)
            wanted = _cells_of(cells, fragments.take(unmapped), piece[unmapped])
            self.requests = Requests(cells, np.flatnonzero(np.isin(cells.block_piece, wanted)))
            boxes = _in_mirror(cells, wanted, len(mapped))
            kept, self._read, key = (
                _joined(kept, boxes),
                _joined(self._read, boxes),
                wire.digest(key, self.requests.key),
            )
        self.layout = replace(trainers.layout, key=key, pieces=kept.take(np.argsort(kept.tensor, kind="stable")))

    @cached_property
    def pages(self) -> dict[int, Ints | None]:
        """For each segment that the worker reads, its `pages_to_pin`."""
        segments = self._read.segment
        return {number: pages_to_pin(self._read.take(segments == number)) for number in np.unique(segments).tolist()}


class TrainerLayout:
    """One of the trainer's layouts, and what follows from it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.segments: list[int] = np.unique(layout.pieces.segment).tolist()
        self.cuts = Cuts().encoded  # The last that the trainer has sent.
        self._cells: Recent[bytes, BlockLayout] = Recent(1)
        self._arrangements: Recent[tuple[object, ...], Arrangement] = Recent()

    def cells(self, cuts: bytes) -> BlockLayout:
        return self._cells.get(cuts, lambda: Cuts.decode(cuts).cells(self.layout))

    def arrange(self, order: Order, mapped: tuple[int, ...], cuts: bytes) -> Arrangement:
        key = order_key(order), mapped, cuts
        return self._arrangements.get(key, lambda: Arrangement(self, order, mapped, cuts))


def _cells_of(cells: BlockLayout, fragments: Boxes, piece: Ints) -> Ints:
    """The cells that these fragments meet. `piece` is each fragment's number among the trainer's pieces."""
    by_piece = np.argsort(cells.origins.piece, kind="stable")
    row, found = matches(piece, cells.origins.piece[by_piece])
    cell, start = by_piece[found], fragments.start[row]
    meets = (cells.start[cell] < start + fragments.size[row]) & (start < cells.start[cell] + cells.size[cell])
    return np.unique(cell[meets.all(1)])


def _in_mirror(cells: BlockLayout, rows: Ints, segment: int) -> Boxes:
    size, zeros = cells.size[rows], np.zeros_like(rows)
    stride = row_major(size, cells.itemsize[rows])
    return Boxes(
        cells.tensor[rows], zeros, zeros + segment, piece_offsets(cells)[rows], cells.start[rows], size, stride
    )


def _joined(first: Boxes, second: Boxes) -> Boxes:
    return Boxes(**{name: np.concatenate([column, getattr(second, name)]) for name, column in vars(first).items()})
