"""A rank's pieces of a traced tensor, given its pieces of the inputs.

A piece is a view where its elements lie evenly in one shard. Otherwise it is `Computed`, so an interleaving or a
permutation is one piece, however many rows it has.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.layout.regions import Region, dense_strides
from checkpoint_engine.models.tracing.geometry import Geometry, compact, varying
from checkpoint_engine.models.tracing.origins import Origin, Step
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory.computed import Computed, copied_out, inputs_of, read
from checkpoint_engine.sources.shards import Piece

# All layers are cut alike, and at every step. A cut must not refer to its geometry, so that it ends with its trace.
_known_cuts: WeakKeyDictionary[Geometry, dict[object, list["Cut"]]] = WeakKeyDictionary()


class Held(NamedTuple):
    """Where one of a rank's pieces lies in the input of one slot."""

    slot: int
    start: tuple[int, ...]
    size: tuple[int, ...]
    full_shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it has no memory to take views of.

    @classmethod
    def of(cls, slot: int, piece: Piece) -> "Held":
        strides = piece.tensor.stride() if type(piece.tensor) in PLAIN_TENSORS else None
        return cls(slot, piece.offset, piece.tensor.shape, piece.full_shape, strides)

    def inside(self, terms: Sequence[Ints]) -> Iterator[Ints]:
        """For each dimension that the piece does not span, which elements lie within its stretch of that."""
        for term, low, count, length in zip(terms[1:], self.start, self.size, self.full_shape, strict=False):
            if count < length:
                yield compact((term >= low) & (term < low + count))

    def mask(self, terms: Sequence[Ints]) -> Ints:
        mask: Ints = compact(terms[0] == self.slot)
        for inside in self.inside(terms):
            mask = mask & inside
        return compact(mask)


def _within(terms: Sequence[Ints], slices: Sequence[slice | Ints]) -> list[Ints]:
    """Index each dimension of the terms independently, leaving alone those along which a term is broadcast."""
    cut = list(terms)
    for dim, index in enumerate(slices):
        cut = [term[(slice(None),) * dim + (index,)] if term.shape[dim] > 1 else term for term in cut]
    return cut


def _boxes(labels: Ints) -> Iterator[tuple[tuple[slice, ...], int]]:
    """Rectangles of one label each that cover an array."""
    if not labels.ndim:
        yield (), int(labels)
        return
    edges = [0, *(1 + np.flatnonzero((labels[1:] != labels[:-1]).any(tuple(range(1, labels.ndim))))), len(labels)]
    for low, high in pairwise(edges):
        yield from (((slice(low, high), *slices), label) for slices, label in _boxes(labels[low]))


def _cuts(geometry: Geometry, held: tuple[Held, ...], in_one: bool) -> list["Cut"]:
    """Cut the held elements into rectangles. With `in_one`, a rectangle is not split by input to obtain views."""
    # Which piece an element is in changes only at a few edges along each dimension. Those bound the cells of a grid.
    distinct = {piece[1:4]: piece for piece in held}.values()
    changing = [geometry.terms[0], *(inside for piece in distinct for inside in piece.inside(geometry.terms))]
    edges = []
    for dim, length in enumerate(geometry.shape):
        others = tuple(axis for axis in range(len(geometry.shape)) if axis != dim)
        found = (1 + np.flatnonzero(np.diff(term, axis=dim).any(others)) for term in changing)
        edges.append(np.unique(np.concatenate([[0, length], *found])))
    cells = _within(geometry.terms, [of_dim[:-1] for of_dim in edges])
    labels = np.full([len(of_dim) - 1 for of_dim in edges], -1)
    for number, piece in enumerate(held):
        labels = np.where(piece.mask(cells), number, labels)

    def region(slices: Sequence[slice], outer: Sequence[slice] = ()) -> Region:
        firsts = [part.start for part in outer] or [0] * len(slices)
        bounds = [
            (int(of[at + part.start]), int(of[at + part.stop]))
            for of, at, part in zip(edges, firsts, slices, strict=True)
        ]
        return Region.between((low for low, _ in bounds), (high for _, high in bounds))

    cuts = []
    for slices in (slices for slices, is_held in _boxes(np.asarray(labels >= 0)) if is_held):
        numbers = np.unique(labels[slices]).tolist()
        parts = list(islice(_boxes(np.asarray(labels[slices])), len(numbers) + 1))
        if len(parts) > len(numbers) or in_one:
            cuts.append(Cut(geometry, region(slices), {number: held[number] for number in numbers}))
        else:
            cuts += [Cut(geometry, region(inner, slices), {number: held[number]}) for inner, number in parts]
    return cuts


class _Gather(NamedTuple):
    """How to take a region's elements out of one piece: along some dimensions evenly, and along the rest by offsets."""

    number: int  # Of the piece.
    source: Region | None  # What to read first of a piece that has no memory.
    even: dict[int, int]  # The stride of each such dimension.
    first: int
    offsets: Tensor | None  # They count from `first`.
    span: int
    mask: Tensor | None  # Which elements this piece has, unless it has all.

    @classmethod
    def of(cls, number: int, piece: Held, terms: list[Ints], device: torch.device) -> "_Gather | None":
        """None if the piece has none of these elements."""
        if not (mask := piece.mask(terms)).any():
            return None
        places, source, strides = [t - low for t, low in zip(terms[1:], piece.start, strict=False)], None, piece.strides
        if strides is None:
            own = [place[np.broadcast_to(_spread_over(mask, place), place.shape)] for place in places]
            source = Region.between((int(o.min()) for o in own), (int(o.max()) + 1 for o in own))
            places, strides = [p - low for p, low in zip(places, source.start, strict=True)], dense_strides(source.size)
        parts = [np.zeros((1,) * mask.ndim, np.int64)]  # They sum to the addresses, and share no dimension.
        for part in (place * stride for place, stride in zip(places, strides, strict=True)):
            parts = [
                *(p for p in parts if not varying(p) & varying(part)),
                sum((p for p in parts if varying(p) & varying(part)), part),
            ]
        even = dict.fromkeys(set(range(mask.ndim)) - varying(mask), 0)
        for dim, addresses in ((dim, part) for part in parts for dim in varying(part) - varying(mask)):
            rises = np.diff(addresses, axis=dim)
            even[dim] = int(rises.flat[0])
            if even[dim] < 0 or (rises != even[dim]).any():
                del even[dim]
        firsts = [slice(1) if dim in even else slice(None) for dim in range(mask.ndim)]
        offsets, owned = np.broadcast_arrays(sum(_within(parts, firsts)), mask)
        first = int(offsets[owned].min())
        if len(even) == mask.ndim:
            return cls(number, source, dict(sorted(even.items())), first, None, 1, None)
        offsets = np.where(owned, offsets - first, 0).squeeze(tuple(even))
        partial = None if mask.all() else torch.tensor(mask, device=device)
        indices = torch.tensor(offsets, device=device)
        return cls(number, source, dict(sorted(even.items())), first, indices, int(offsets.max()) + 1, partial)

    def take(self, tensor: Tensor, size: tuple[int, ...]) -> Tensor:
        if self.source is not None:
            values = read(tensor, self.source)
            tensor = values.contiguous() if type(values) in PLAIN_TENSORS else copied_out(values)
        first = tensor.storage_offset() + self.first
        if self.offsets is None:
            return tensor.as_strided(size, tuple(self.even.values()), first)
        rows = tensor.as_strided((self.span, *(size[dim] for dim in self.even)), (1, *self.even.values()), first)
        if rows.itemsize == 1:  # Some 8-bit floats have no indexing kernel.
            rows = rows.view(torch.uint8)
        return rows[self.offsets].view(tensor.dtype).movedim(tuple(range(-len(self.even), 0)), tuple(self.even))


def _spread_over(mask: Ints, term: Ints) -> Ints:
    """For each entry of a term, whether any of its elements is in the mask."""
    return mask.any(tuple(varying(mask) - varying(term)), keepdims=True)  # type: ignore[return-value]


class Cut:
    """One piece of a traced tensor. It holds no weight, so it serves every step and every layer."""

    def __init__(self, geometry: Geometry, region: Region, held: dict[int, Held]) -> None:
        self._shape, self._terms, self._region, self._held = geometry.shape, geometry.terms, region, held
        self._gathers: dict[tuple[Region, torch.device], list[_Gather]] = {}
        self._view = None
        if len(held) == 1 and next(iter(held.values())).strides is not None:
            (whole,) = self._gathers_for(Region.whole(region.size), torch.device("cpu"))
            self._view = whole if whole.offsets is None else None

    def _gathers_for(self, tile: Region, device: torch.device) -> list[_Gather]:
        if (tile, device) not in self._gathers:
            terms = list(map(compact, _within(_within(self._terms, self._region.slices), tile.slices)))
            found = (_Gather.of(number, piece, terms, device) for number, piece in self._held.items())
            self._gathers[tile, device] = [gather for gather in found if gather is not None]
        return self._gathers[tile, device]

    def piece(self, tensors: Sequence[Tensor], steps: Sequence[Sequence[Step]], dtype: torch.dtype) -> Piece:
        """`tensors` and `steps` have an entry for each of the pieces that the cuts were made for."""
        (start, size), view = self._region, self._view
        if view is not None and not steps[view.number]:
            return Piece(view.take(tensors[view.number], size), start, self._shape)
        inputs = [tensors[number] for number in self._held]

        def compute(tile: Region) -> Tensor:
            result = None
            for gather in self._gathers_for(tile, inputs[0].device):
                values = gather.take(tensors[gather.number], tile.size)
                for step in steps[gather.number]:
                    values = step(values)
                values = values.to(inputs[0].device)
                result = values if result is None or gather.mask is None else torch.where(gather.mask, values, result)
            assert result is not None
            return result

        computed = Computed(inputs[0], compute, size, dtype)
        computed.inputs = [tensor for given in inputs for tensor in inputs_of(given)]
        return Piece(computed, start, self._shape)


def pieces_of(origin: Origin, inputs: Mapping[str, Weight], dtype: torch.dtype, in_one: bool = False) -> list[Piece]:
    """This rank's pieces of a tensor with this origin. `in_one` is as for `_cuts`."""
    held, tensors, steps = [], [], []
    for slot in origin.geometry.slots:
        source, of_slot = origin.slots[slot]
        for piece in () if source is None else inputs[source].pieces:
            held.append(Held.of(slot, piece))
            tensors.append(piece.tensor)
            steps.append(of_slot)
    known, key = _known_cuts.setdefault(origin.geometry, {}), (tuple(held), in_one)
    if held and key not in known:
        known[key] = _cuts(origin.geometry, *key)
    return [cut.piece(tensors, steps, dtype) for cut in known.get(key, ())]
