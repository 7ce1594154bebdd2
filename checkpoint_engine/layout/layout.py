"""Join the holdings of all ranks into one layout, in which every element is served by exactly one rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError, SourceError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import Boxes, padded, row_major
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.layout.holdings import MAX_TENSORS, Holdings, Kind
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.tiling import Tiling, tile


@dataclass(frozen=True, eq=False)
class Layout:
    """The part of a manifest that stays the same from one training step to the next."""

    key: str
    catalogue: Catalogue
    pieces: Boxes  # Non-empty, disjoint, sorted by tensor. Segments are numbered across ranks, in rank order.
    twins: Boxes  # Each copy of the regions that are held more than once.
    twin_pairs: Ints  # Pairs of rows in `twins` whose bytes must agree.

    @cached_property
    def encoded_pieces(self) -> bytes:
        return wire.pack(wire.Message(), **vars(self.pieces))

    @classmethod
    def decode_pieces(cls, key: str, catalogue: Catalogue, blob: bytes) -> "Layout":
        """The layout without its twins, which only gathering needs."""
        _, columns = wire.unpack(blob, wire.Message, tensor=1, owner=1, segment=1, offset=1, start=2, size=2, stride=2)
        pieces = Boxes(**columns)
        if not catalogue.holds(pieces.tensor, pieces.start, pieces.size):
            raise ProtocolError("malformed table of pieces")
        return cls(key, catalogue, pieces, pieces.take(slice(0)), np.zeros((0, 2), np.int64))


def join(key: str, holdings: Sequence[Holdings]) -> Layout:
    index: dict[str, int] = {}
    tensor = np.array([index.setdefault(n, len(index)) for held in holdings for n in held.names], np.int64)
    if len(index) > MAX_TENSORS:
        raise SourceError(f"the checkpoint has {len(index):,} tensors; the limit is {MAX_TENSORS:,}")
    numbers: dict[Kind, int] = {}
    kind_columns, segment_columns, segments = [], [], 0
    for held in holdings:
        renumbered = np.array([numbers.setdefault(kind, len(numbers)) for kind in held.kinds], np.int64)
        kind_columns.append(renumbered[np.array(held.kind, np.int64)])
        segment_columns.append(np.array(held.segment, np.int64) + segments)
        segments += held.segments
    kinds = list(numbers)
    width = max([1, *(len(kind.shape) for kind in kinds)])
    dtype = np.array([kind.dtype for kind in kinds], np.int64)
    size = padded([kind.size for kind in kinds], width, 1)

    order = np.argsort(tensor, kind="stable")
    kind = np.concatenate(kind_columns)[order]
    held_pieces = Boxes(
        tensor=tensor[order],
        owner=np.repeat(np.arange(len(holdings)), [len(held.names) for held in holdings])[order],
        segment=np.concatenate(segment_columns)[order],
        offset=np.concatenate([np.array(held.offset, np.int64) for held in holdings])[order],
        start=padded([kind.start for kind in kinds], width, 0)[kind],
        size=size[kind],
        stride=row_major(size, dtypes.ITEMSIZE[dtype])[kind],
    )
    first = kind[np.searchsorted(held_pieces.tensor, np.arange(len(index)))]
    catalogue = Catalogue(
        names=list(index),
        dtype=dtype[first],
        ndim=np.array([len(kind.shape) for kind in kinds], np.int64)[first],
        shape=padded([kind.shape for kind in kinds], width, 1)[first],
        config=next((held.config for held in holdings if held.config != ModelConfig()), ModelConfig()),
    )
    return Layout(key, catalogue, *_resolve(catalogue, held_pieces, kind, kinds))


def _resolve(catalogue: Catalogue, held: Boxes, kind: Ints, kinds: list[Kind]) -> tuple[Boxes, Boxes, Ints]:
    """Choose which rank serves each element. Among replicas, the rank that serves the fewest bytes so far is chosen."""
    bounds = np.searchsorted(held.tensor, np.arange(len(catalogue) + 1))
    whole = (np.diff(bounds) == 1) & (held.size[bounds[:-1]] == catalogue.shape).all(1)
    as_held = np.ones(len(catalogue), bool)
    tilings: dict[bytes, tuple[list[list[int]], Tiling, bool]] = {}
    burden: Counter[int] = Counter()
    kept: list[tuple[int, Region]] = []
    twins: list[tuple[int, Region]] = []
    for tensor in np.flatnonzero(~whole).tolist():
        low, high = int(bounds[tensor]), int(bounds[tensor + 1])
        signature = kind[low:high].tobytes()
        if signature not in tilings:
            own_kinds = [kinds[number] for number in kind[low:high]]
            tilings[signature] = _tile(catalogue.names[tensor], own_kinds, held.owner[low:high])
        copies, tiling, disjoint = tilings[signature]
        if disjoint:
            continue
        as_held[tensor] = False
        owners = held.owner[low:high].tolist()
        chosen = []
        for rows in copies:
            row = min(rows, key=lambda row: burden[owners[row]])
            piece = kinds[kind[low + row]]
            burden[owners[row]] += piece.nbytes
            chosen.append(low + row)
            region = Region(piece.start, piece.size)
            twins += [(low + twin, region) for other in rows[1:] for twin in (rows[0], other)]
        kept += [(chosen[index], region) for index, region in tiling.kept]
        twins += [(chosen[index], region) for *pair, region in tiling.overlaps for index in pair]

    plain = np.flatnonzero(as_held[held.tensor] & (held.nbytes > 0))
    pieces = _cut(held, kept, plain)
    distinct: dict[tuple[int, Region], int] = {}
    pairs = np.array([distinct.setdefault(twin, len(distinct)) for twin in twins], np.int64).reshape(-1, 2)
    return pieces.take(np.argsort(pieces.tensor, kind="stable")), _cut(held, list(distinct), plain[:0]), pairs


def _tile(name: str, kinds: list[Kind], owners: Ints) -> tuple[list[list[int]], Tiling, bool]:
    """The rows of each distinct region, how those regions tile the tensor, and whether no two rows meet."""
    copies: dict[Region, list[int]] = {}
    for row, kind in enumerate(kinds):
        if kind[:2] != kinds[0][:2]:
            one, other = (f"{dtypes.NAMES[k.dtype]} {list(k.shape)}" for k in (kinds[0], kind))
            raise SourceError(f"tensor {name!r} is {one} on rank {owners[0]} but {other} on rank {owners[row]}")
        if prod(kind.size):
            copies.setdefault(Region(kind.start, kind.size), []).append(row)
    tiling = tile(kinds[0].shape, list(copies))
    if tiling.gap is not None:
        raise SourceError(f"no rank holds region {tiling.gap} of tensor {name!r}")
    disjoint = not tiling.overlaps and all(len(rows) == 1 for rows in copies.values())
    return list(copies.values()), tiling, disjoint


def _cut(held: Boxes, parts: list[tuple[int, Region]], uncut: Ints) -> Boxes:
    width = held.size.shape[1]
    rows = np.concatenate([uncut, np.array([row for row, _ in parts], np.int64)])
    start = np.concatenate([held.start[uncut], padded([region.start for _, region in parts], width, 0)])
    size = np.concatenate([held.size[uncut], padded([region.size for _, region in parts], width, 1)])
    return held.take(rows).clip(start, size)
