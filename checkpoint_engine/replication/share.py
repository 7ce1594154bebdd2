"""Which pieces of another job's checkpoint a rank takes, where it puts them, and in what order it asks."""

from dataclasses import dataclass

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, group_starts
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.replication.pieces import Pieces


@dataclass(frozen=True, eq=False)
class Share:
    holdings: Holdings
    nbytes: int  # Of the arena.
    block_offset: Ints  # In the arena, for each block that is taken.
    block_base: Ints  # Each block's number in the base, or -1.
    parcels: list[Ints]  # The blocks of each request. All source ranks take turns from start to end.
    resharded: bool  # Whether the base has a tensor of the same dtype and shape, in other pieces.


def divide(pieces: Pieces, base: Pieces | None, rank: int, world_size: int) -> Share:
    """A piece goes to the rank that holds it in the base. The rest are cut into runs of about equal size."""
    counterparts = pieces.counterparts(base) if base else np.full(len(pieces.block_piece), -1)
    in_base = counterparts[pieces.first_block]
    free, taker = in_base < 0, np.zeros(len(in_base), np.int64)
    if base is not None:
        taker[~free] = base.block_owner[in_base[~free]]
    parcel = pieces.block_parcel[pieces.first_block[free]]
    weight = np.bincount(parcel, pieces.nbytes[free])
    taker[free] = ((weight.cumsum() - weight / 2) * world_size // max(1, weight.sum()))[parcel]

    mine = np.flatnonzero(taker == rank)
    room = aligned(pieces.nbytes[mine])
    offset = np.zeros(len(taker), np.int64)
    offset[mine] = room.cumsum() - room
    holdings, catalogue = Holdings(segments=1), pieces.catalogue
    for row, place in zip(mine.tolist(), offset[mine].tolist(), strict=True):
        name, kind = pieces.regions[row]
        holdings.add(name, holdings.number(kind), 0, place)
    for tensor in np.flatnonzero(~catalogue.shape.all(1)).tolist() if rank == 0 else ():  # These have no pieces.
        kind = Kind.whole(int(catalogue.dtype[tensor]), catalogue.shapes[tensor])
        holdings.add(catalogue.names[tensor], holdings.number(kind), 0, 0)

    forms = {(name, kind.dtype, kind.shape) for name, kind in base.regions} if base and free.any() else set()
    unmatched = (pieces.regions[row] for row in np.flatnonzero(free).tolist())
    return Share(
        holdings=holdings,
        nbytes=int(room.sum()),
        block_offset=offset[pieces.block_piece] + pieces.block_offset,
        block_base=counterparts,
        parcels=_requests(pieces, np.flatnonzero(taker[pieces.block_piece] == rank)),
        resharded=any((name, kind.dtype, kind.shape) in forms for name, kind in unmatched),
    )


def _requests(pieces: Pieces, blocks: Ints) -> list[Ints]:
    if not len(blocks):
        return []
    blocks = blocks[np.argsort(pieces.block_parcel[blocks], kind="stable")]
    # A piece that runs on into the next parcel may have another taker than the pieces that start there.
    starts = group_starts(
        pieces.block_parcel[blocks], pieces.block_parcel[pieces.first_block][pieces.block_piece[blocks]]
    )
    parcels, owner = np.split(blocks, starts[1:]), pieces.block_owner[blocks[starts]]
    turn = (np.arange(len(owner)) - np.searchsorted(owner, owner)) / np.bincount(owner)[owner]
    return [parcels[number] for number in np.argsort(turn, kind="stable").tolist()]
