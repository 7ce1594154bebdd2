"""Which pieces of another job's checkpoint a rank takes, where it puts them, and in what order it asks."""

from dataclasses import dataclass

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.replication.block_layout import BlockLayout


@dataclass(frozen=True, eq=False)
class FetchPlan:
    """One rank's part of a fetch. It follows from the two layouts alone, so it is kept from fetch to fetch."""

    holdings: Holdings
    nbytes: int  # Of the arena.
    block_offset: Ints  # In the arena, for each block that is taken.
    block_base: Ints  # Each block's number in the base, or -1.
    batches: list[Ints]  # The blocks of each request. All source ranks take turns from start to end.
    resharded: bool  # Whether the base has a tensor of the same dtype and shape, in other pieces.


def plan_fetch(layout: BlockLayout, base: BlockLayout | None, rank: int, world_size: int) -> FetchPlan:
    """A piece goes to the rank that holds it in the base. The rest are cut into runs of about equal size."""
    counterparts = layout.counterparts(base) if base else np.full(len(layout.block_piece), -1)
    in_base = counterparts[layout.first_block]
    free, taker = in_base < 0, np.zeros(len(in_base), np.int64)
    if base is not None:
        taker[~free] = base.block_owner[in_base[~free]]
    batch = layout.block_batch[layout.first_block[free]]
    weight = np.bincount(batch, layout.nbytes[free])
    taker[free] = ((weight.cumsum() - weight / 2) * world_size // max(1, weight.sum()))[batch]

    mine = np.flatnonzero(taker == rank)
    room = aligned(layout.nbytes[mine])
    offset = np.zeros(len(taker), np.int64)
    offset[mine] = room.cumsum() - room
    holdings, catalogue = Holdings(segments=1, config=layout.catalogue.config), layout.catalogue
    for row, place in zip(mine.tolist(), offset[mine].tolist(), strict=True):
        name, kind = layout.regions[row]
        holdings.add(name, holdings.number(kind), 0, place)
    for tensor in np.flatnonzero(~catalogue.shape.all(1)).tolist() if rank == 0 else ():  # These have no pieces.
        kind = Kind.whole(int(catalogue.dtype[tensor]), catalogue.shapes[tensor])
        holdings.add(catalogue.names[tensor], holdings.number(kind), 0, 0)

    specs = {(name, kind.dtype, kind.shape) for name, kind in base.regions} if base and free.any() else set()
    unmatched = (layout.regions[row] for row in np.flatnonzero(free).tolist())
    # A piece that runs on into the next batch may have another taker than the pieces that start there.
    first_batch = layout.block_batch[layout.first_block][layout.block_piece]
    return FetchPlan(
        holdings=holdings,
        nbytes=int(room.sum()),
        block_offset=offset[layout.block_piece] + layout.block_offset,
        block_base=counterparts,
        batches=layout.requests(np.flatnonzero(taker[layout.block_piece] == rank), first_batch),
        resharded=any((name, kind.dtype, kind.shape) in specs for name, kind in unmatched),
    )
