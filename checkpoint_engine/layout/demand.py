"""The workers' wants that concern one rank, resolved into regions of the pieces that the ranks own.

An *item* is a distinct region that some workers want, and those workers are its *audience*. A *fragment* is the part
of an item in one piece. Tensors of which each worker wants the same regions are *alike*: a large model has a few dozen
kinds. So wants are read one at a time, items and audiences are worked out for one example of each kind, and a rank
spells out only the fragments that it takes or owns.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import ALIGN_BYTES, Boxes, aligned, group_starts, matches, row_hashes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.wants import Want

Wants = Mapping[tuple[int, ...], bytes]
"""For each set of ranks whose workers want the same, that want, encoded."""


@dataclass(frozen=True, eq=False)
class Totals:
    """What all workers together want of each tensor. The same on all ranks."""

    layout: Layout
    tensors: Ints  # Those of which any worker wants anything.
    nbytes: Ints
    room: Ints  # For each tensor, the most bytes that it can occupy in any rank's slot.

    @cached_property
    def bundle_bytes(self) -> Ints:
        """The wanted bytes of each bundle, indexed by the number of the bundle's first tensor."""
        return np.bincount(self.layout.catalogue.bundle[self.tensors], self.nbytes, 1).astype(np.int64)

    @cached_property
    def largest_bytes(self) -> int:
        return int(self.bundle_bytes.max())

    @cached_property
    def total_bytes(self) -> int:
        return int(self.nbytes.sum())


@dataclass(frozen=True, eq=False)
class Demand:
    """All fragments of the items that one rank's worker wants, and the rank's own fragments of all other items."""

    rank: int
    targets: tuple[int, ...]
    totals: Totals
    ignored: tuple[str, ...]  # The tensors on offer of which no worker wants anything.
    audiences: list[tuple[int, ...]]  # The same on all ranks.
    items: Want
    audience: Ints  # For each item, an index into `audiences`.
    wanted: "np.typing.NDArray[np.bool_]"  # For each item, whether this rank's worker is in its audience.
    fragments: Boxes  # Sorted by item.
    item: Ints  # For each fragment.
    is_piece: "np.typing.NDArray[np.bool_]"  # For each fragment, whether it is all of its piece.
    in_fragments: "np.typing.NDArray[np.bool_]"  # For each item, whether this rank's worker takes it unassembled.

    @cached_property
    def item_bytes(self) -> Ints:
        nbytes: Ints = self.items.size.prod(1) * self.totals.layout.catalogue.itemsize[self.items.tensor]
        return nbytes

    @cached_property
    def fragment_counts(self) -> Ints:
        """The number of fragments of each item."""
        return np.bincount(self.item, minlength=len(self.items.tensor))


class _Kinds(NamedTuple):
    kind: Ints  # For each tensor.
    items: Want  # The items of one example tensor of each kind. The `tensor` column holds the kind's number.
    audience: Ints
    audiences: list[tuple[int, ...]]


def demand(layout: Layout, wants: Wants, rank: int, only: Ints | None = None, in_fragments: bytes = b"") -> Demand:
    """`in_fragments` is a `fragment_mask`: the tensors whose items this rank's worker takes unassembled."""
    catalogue, pieces = layout.catalogue, layout.pieces
    kinds = _kinds(catalogue, wants)
    on_offer = np.arange(len(catalogue)) if only is None else only
    taken = np.isin(kinds.kind[on_offer], kinds.items.tensor)
    tensors = on_offer[taken]

    in_audience = np.array([rank in ranks for ranks in kinds.audiences], bool)[kinds.audience]
    own_pieces = np.flatnonzero(pieces.owner == rank)
    owned = np.intersect1d(tensors, pieces.tensor[own_pieces])
    found = []  # Each item as its tensor and its row of `kinds.items`.
    for among, rows in ((tensors, np.flatnonzero(in_audience)), (owned, np.flatnonzero(~in_audience))):
        left, right = matches(kinds.kind[among], kinds.items.tensor[rows])
        found.append((among[left], rows[right]))
    tensor, row = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((row, tensor))
    tensor, row = tensor[order], row[order]
    items, wanted = Want(tensor, kinds.items.start[row], kinds.items.size[row]), in_audience[row]

    found = []  # Each fragment as its item and its piece.
    for among, rows in ((np.flatnonzero(wanted), np.arange(len(pieces))), (np.flatnonzero(~wanted), own_pieces)):
        left, right = matches(tensor[among], pieces.tensor[rows])
        found.append((among[left], rows[right]))
    item, piece = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(item, kind="stable")
    item, piece = item[order], piece[order]
    fragments = pieces.take(piece).clip(items.start[item], items.size[item])
    met = fragments.nbytes > 0
    mask = np.frombuffer(in_fragments or b"\0", np.uint8)  # Tensors beyond its end count as zeros.
    return Demand(
        rank=rank,
        targets=tuple(sorted(target for ranks in wants for target in ranks)),
        totals=_totals(layout, kinds, tensors),
        ignored=tuple(catalogue.names[number] for number in on_offer[~taken].tolist()),
        audiences=kinds.audiences,
        items=items,
        audience=kinds.audience[row],
        wanted=wanted,
        fragments=fragments.take(met),
        item=item[met],
        is_piece=(fragments.nbytes == pieces.nbytes[piece])[met],
        in_fragments=np.unpackbits(mask, count=len(catalogue)).astype(bool)[tensor],
    )


def _kinds(catalogue: Catalogue, wants: Wants) -> _Kinds:
    """Group the tensors of which every worker wants the same regions. Sets are compared by summing their hashes."""
    sums = np.zeros(len(catalogue), np.uint64)
    for number, blob in enumerate(wants.values()):
        want = Want.decode(blob, catalogue)
        firsts = group_starts(want.tensor)
        hashes = row_hashes(np.full(len(want.tensor), number), *want.start.T, *want.size.T)
        sums[want.tensor[firsts]] += np.add.reduceat(hashes, firsts)
    _, examples, kind = np.unique(sums, return_index=True, return_inverse=True)

    listed = []
    for number, blob in enumerate(wants.values()):
        want = Want.decode(blob, catalogue)
        want = want.take(examples[kind[want.tensor]] == want.tensor)
        listed.append(np.column_stack([kind[want.tensor], want.start, want.size, np.full(len(want.tensor), number)]))
    rows = np.concatenate(listed)
    rows = rows[np.lexsort(rows.T[::-1])]
    firsts, asker = group_starts(*rows.T[:-1]), rows[:, -1]
    _, examples, audience = np.unique(np.add.reduceat(row_hashes(asker), firsts), True, True)
    ends, askers = np.append(firsts[1:], len(rows)), list(wants)
    audiences = [
        tuple(sorted(rank for index in asker[firsts[item] : ends[item]] for rank in askers[index])) for item in examples
    ]
    # Audiences are numbered in the order of their ranks, so that neighbouring slices get neighbouring places in a ring.
    order = sorted(range(len(audiences)), key=lambda number: (len(audiences[number]), audiences[number]))
    items = Want(rows[firsts, 0], *np.hsplit(rows[firsts, 1:-1], 2))
    return _Kinds(kind, items, np.argsort(order)[audience], [audiences[number] for number in order])


def _totals(layout: Layout, kinds: _Kinds, tensors: Ints) -> Totals:
    def over_items(values: Any) -> Ints:
        return np.bincount(kinds.items.tensor, values).astype(np.int64)[kinds.kind[tensors]]

    elements, items = kinds.items.size.prod(1), over_items(None)
    nbytes = over_items(elements) * layout.catalogue.itemsize[tensors]
    pieces = np.bincount(layout.pieces.tensor, minlength=len(layout.catalogue))[tensors]
    room = aligned(nbytes) + ALIGN_BYTES * (items - 1)
    # An item in several pieces comes as that many fragments, each aligned, and is then assembled beside them.
    return Totals(layout, tensors, nbytes, np.where(pieces > 1, 2 * room + ALIGN_BYTES * items * (pieces - 1), room))
