"""What workers want, and which parts of which pieces that comes to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, ProtocolError
from checkpoint_engine.layout.boxes import Boxes, group_starts, padded
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.layout import Layout

Slices = tuple[slice, ...] | slice | None


@dataclass(frozen=True, eq=False)
class Want:
    """At most one region of each tensor, sorted by tensor."""

    tensor: Ints
    start: Ints
    size: Ints

    @classmethod
    def everything(cls, catalogue: Catalogue) -> "Want":
        return cls(np.arange(len(catalogue)), np.zeros_like(catalogue.shape), catalogue.shape)

    @classmethod
    def of(cls, catalogue: Catalogue, regions: Mapping[str, Slices]) -> "Want":
        tensor = catalogue.find(regions)
        spans = [
            _spans(name, slices, catalogue.shapes[number])
            for number, (name, slices) in zip(tensor.tolist(), regions.items(), strict=True)
        ]
        width = catalogue.shape.shape[1]
        start = padded([[span.start for span in row] for row in spans], width, 0)
        size = padded([[len(span) for span in row] for row in spans], width, 1)
        order = np.argsort(tensor)
        return cls(tensor[order], start[order], size[order])

    def encode(self) -> bytes:
        return wire.pack(wire.Message(), tensor=self.tensor, start=self.start, size=self.size)

    @classmethod
    def decode(cls, blob: bytes, catalogue: Catalogue) -> "Want":
        """No bytes at all stand for everything."""
        if not blob:
            return cls.everything(catalogue)
        _, columns = wire.unpack(blob, wire.Message, tensor=1, start=2, size=2)
        want = cls(columns["tensor"], columns["start"], columns["size"])
        if not catalogue.holds(want.tensor, want.start, want.size) or (np.diff(want.tensor) <= 0).any():
            raise ProtocolError("a worker asked for regions that the checkpoint does not have")
        return want


def _spans(name: str, slices: Slices, shape: tuple[int, ...]) -> list[range]:
    slices = () if slices is None else slices if isinstance(slices, tuple | list) else (slices,)
    if len(slices) > len(shape) or not all(isinstance(s, slice) and s.step in (None, 1) for s in slices):
        raise MismatchError(f"want[{name!r}] must be at most {len(shape)} slices of step 1, not {slices!r}")
    slices = (*slices, *[slice(None)] * (len(shape) - len(slices)))
    for part, length in zip(slices, shape, strict=True):
        if any(bound is not None and abs(bound) > length for bound in (part.start, part.stop)):
            raise MismatchError(f"want[{name!r}] reaches outside the tensor's shape {list(shape)}: {part}")
    return [range(length)[part] for part, length in zip(slices, shape, strict=True)]


@dataclass(frozen=True, eq=False)
class Demand:
    """An item is a distinct region that some workers want. A fragment is the part of an item in one piece."""

    layout: Layout
    targets: tuple[int, ...]
    items: Want  # Here a tensor may have several regions.
    audience: Ints  # For each item, an index into `audiences`.
    audiences: list[tuple[int, ...]]
    fragments: Boxes  # Sorted by item.
    item: Ints  # For each fragment.

    @cached_property
    def item_bytes(self) -> Ints:
        nbytes: Ints = self.items.size.prod(1) * self.layout.catalogue.itemsize[self.items.tensor]
        return nbytes

    @cached_property
    def fragment_counts(self) -> Ints:
        """For each item."""
        return np.bincount(self.item, minlength=len(self.items.tensor))

    @cached_property
    def bundle_bytes(self) -> Ints:
        """What all workers together want of each bundle, by the number of its first tensor."""
        return np.bincount(self.layout.catalogue.bundle[self.items.tensor], self.item_bytes, 1).astype(np.int64)

    @cached_property
    def largest_bytes(self) -> int:
        return int(self.bundle_bytes.max())

    @cached_property
    def total_bytes(self) -> int:
        return int(self.item_bytes.sum())

    def wanted_by(self, rank: int) -> "np.typing.NDArray[np.bool_]":
        return np.array([rank in ranks for ranks in self.audiences], bool)[self.audience]


def demand(layout: Layout, wants: Mapping[tuple[int, ...], Want], only: Ints | None = None) -> Demand:
    """`wants` maps each set of ranks whose workers want the same to what that is."""
    rows = np.concatenate([np.column_stack([want.tensor, want.start, want.size]) for want in wants.values()])
    asker = np.repeat(np.arange(len(wants)), [len(want.tensor) for want in wants.values()])
    order = np.lexsort(rows.T[::-1])
    if only is not None:
        order = order[np.isin(rows[order, 0], only)]
    rows, asker = rows[order], asker[order]
    firsts = group_starts(*rows.T)
    start, size = np.hsplit(rows[firsts, 1:], 2)
    items = Want(rows[firsts, 0], start, size)

    # Items have the same audience if the hashes of their askers have the same sum.
    marks = np.array([xxhash.xxh3_64_intdigest(repr(ranks).encode()) for ranks in wants], np.uint64)
    sums = np.add.reduceat(marks[asker], firsts)
    _, examples, audience = np.unique(sums, return_index=True, return_inverse=True)
    ends, askers = np.append(firsts[1:], len(rows)), list(wants)
    audiences = [
        tuple(sorted(rank for index in asker[firsts[item] : ends[item]] for rank in askers[index])) for item in examples
    ]

    bounds = np.searchsorted(layout.pieces.tensor, np.arange(len(layout.catalogue) + 1))
    counts = np.diff(bounds)[items.tensor]
    item = np.repeat(np.arange(len(firsts)), counts)
    piece = np.arange(len(item)) + (bounds[items.tensor] - (np.cumsum(counts) - counts))[item]
    fragments = layout.pieces.take(piece).clip(items.start[item], items.size[item])
    met = fragments.nbytes > 0
    targets = tuple(sorted(rank for ranks in wants for rank in ranks))
    return Demand(layout, targets, items, audience, audiences, fragments.take(met), item[met])
