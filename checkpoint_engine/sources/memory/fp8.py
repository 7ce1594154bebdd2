"""Quantise a rank's pieces to FP8, with the very bits that quantising the whole tensors would give.

Scales are worked out first, and are small. The weights stay `Computed`, so that they are quantised as they are copied.
The arithmetic is that of vLLM's `per_block_cast_to_fp8`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.layout.boxes import row_hashes
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.memory.computed import Computed, read, tile_elements, tiles
from checkpoint_engine.sources.memory.forms import Form
from checkpoint_engine.sources.memory.stacks import Stack, entries, runs, stack_lazily
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.shards import Piece, Shards

AllGather = Callable[[bytes], list[bytes]]

_FP8 = torch.float8_e4m3fn
_MANTISSA = (1 << 23) - 1  # The bits of a float32 that are zero in a power of two.
_LEAST_MAXIMUM = 1e-4  # A block of zeros must not get a scale of zero.


class LocalTensor(NamedTuple):
    """One of a rank's tensors, with the name of each piece that it holds."""

    names: Sequence[str]
    form: Form
    tensor: Tensor

    @classmethod
    def all_of(cls, source: TensorSource) -> "Iterator[LocalTensor]":
        names = iter(source.holdings.names)
        return (cls(list(islice(names, form.pieces)), form, tensor) for form, tensor in source.held())

    @property
    def piece(self) -> Piece:
        """This tensor as a piece. For a stack, it is a piece of the stacked whole tensors."""
        kind, stacked = self.form.kind, self.form.entries is not None
        return Piece(self.tensor, (0,) * stacked + kind.start, (len(self.names),) * stacked + kind.shape)

    @property
    def is_cast(self) -> bool:
        return self.form.dtype != self.form.delivered_dtype

    def named(self, piece: Piece, suffix: str = "") -> tuple[str, Piece | Stack]:
        """`piece` under these names, as a source takes it. If this tensor is a stack, `piece` must be one too."""
        names = [name + suffix for name in self.names] if suffix else self.names
        return names[0], piece if self.form.entries is None else Stack(names, Shards([piece]))


def quantise(
    tensors: Iterable[LocalTensor], formats: Mapping[str, Fp8Format], all_gather: AllGather, progress: Progress
) -> tuple[list[LocalTensor], list[tuple[str, Piece | Stack]]]:
    """The tensors that stay as they are, and the FP8 weights and scales that replace those of `formats`. Collective.

    A weight is first cast to the dtype that it would be delivered in. A block may be divided among pieces. All its
    holders then share their largest magnitudes, and the one that has its first element gives the scale.
    """
    kept, blocked = [], []
    for local, format in _in_stacks(tensors, formats):
        if format is None:
            kept.append(local)
        else:
            blocked.append(_BlockedWeight(local, format))
            blocked[-1].measure(progress)
    _share_maxima(blocked, all_gather)
    return kept, [pair for weight in blocked for pair in weight.results()]


def _in_stacks(
    tensors: Iterable[LocalTensor], formats: Mapping[str, Fp8Format]
) -> Iterator[tuple[LocalTensor, Fp8Format | None]]:
    """Stacks cut into runs of one format, and small weights of one form stacked, so that each kernel serves many."""
    small: dict[tuple[Form, Fp8Format], list[LocalTensor]] = {}
    for local in tensors:
        names, form, tensor = local
        if form.entries is not None:
            for format, rows in runs(map(formats.get, names)):
                yield LocalTensor(names[rows], form._replace(entries=len(names[rows])), entries(tensor, rows)), format
        elif (
            (format := formats.get(names[0])) and form.strides and 0 < 2 * tensor.numel() <= tile_elements(form.device)
        ):
            small.setdefault((form, format), []).append(local)
        else:
            yield local, format
    for (form, format), alike in small.items():
        most = tile_elements(form.device) // alike[0].tensor.numel()  # Each stack is one tile.
        for some in (alike[low : low + most] for low in range(0, len(alike), most)):
            stacked = stack_lazily([local.tensor.detach() for local in some])
            yield LocalTensor([local.names[0] for local in some], form._replace(entries=len(some)), stacked), format


class _BlockedWeight:
    """A piece of a weight or of a stack of weights, and the largest magnitude in each block that it touches."""

    def __init__(self, local: LocalTensor, format: Fp8Format) -> None:
        self._local, self._dtype, self._format = local, local.form.delivered_dtype, format
        self._piece = piece = local.piece if isinstance(local.tensor, Computed) else _detached(local.piece)
        shape = piece.full_shape
        self._block = (*[1] * len(shape[2:]), format.rows, format.columns or max(1, shape[-1]))
        self._grid = self._blocks_of(Region.whole(shape)).size
        self._touched = self._blocks_of(piece.region)
        self.maxima = torch.zeros(self._touched.size, dtype=torch.float32, device=piece.tensor.device)

    def _blocks_of(self, region: Region) -> Region:
        low = (start // length for start, length in zip(region.start, self._block, strict=True))
        return Region.between(low, (-(-stop // length) for stop, length in zip(region.stop, self._block, strict=True)))

    def _locate(self, tile: Region) -> tuple[Region, tuple[slice, ...]]:
        """A region of the piece as one of the whole tensor, and its blocks among those that the piece touches."""
        within = Region(tuple(map(sum, zip(tile.start, self._piece.offset, strict=True))), tile.size)
        return within, self._blocks_of(within).relative_to(self._touched).slices

    def measure(self, progress: Progress) -> None:
        for tile in tiles(self._piece.tensor):
            within, blocks = self._locate(tile)
            found = read(self._piece.tensor, tile).to(self._dtype).abs()
            for dim in (-1, -2):
                found = _in_blocks(found, dim, within.start[dim], self._block[dim])[0].amax(dim)
            self.maxima[blocks] = torch.maximum(self.maxima[blocks], found.float())
            progress(tile.numel)

    def divided(self) -> tuple[wire.Ints, wire.Ints]:
        """The blocks that this piece only partly covers: their positions in `maxima`, and labels equal on all ranks."""
        region, mask = self._piece.region, np.zeros(self._touched.size, bool)
        for dim in (-1, -2) if mask.size else ():
            edges = np.moveaxis(mask, dim, 0)
            edges[0] |= region.start[dim] % self._block[dim] > 0
            edges[-1] |= region.stop[dim] % self._block[dim] > 0 and region.stop[dim] < self._piece.full_shape[dim]
        if not len(positions := np.flatnonzero(mask)):
            return positions, positions
        index = [at + low for at, low in zip(np.nonzero(mask), self._touched.start, strict=True)]
        entry = np.zeros_like(positions) if self._local.form.entries is None else index.pop(0)
        names = np.array([xxhash.xxh3_64_intdigest(ascii(name).encode()) for name in self._local.names], np.uint64)
        return positions, row_hashes(names.view(np.int64)[entry], *index).view(np.int64)

    def results(self) -> list[tuple[str, Piece | Stack]]:
        piece, scales = self._piece, self.maxima.clamp(min=_LEAST_MAXIMUM) / torch.finfo(_FP8).max
        if self._format.powers_of_two:  # Any bit of the mantissa carries into the exponent.
            scales = ((scales.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32)
        weight = Computed(piece.tensor, partial(self._quantised, 1.0 / scales), dtype=_FP8)
        first = [-(-start // length) for start, length in zip(piece.offset, self._block, strict=True)]
        own = Region.between(first, self._touched.stop)
        own_scales = Piece(read(scales, own.relative_to(self._touched)), first, self._grid)
        weights = [self._local.named(Piece(weight, piece.offset, piece.full_shape))]
        return [*weights, self._local.named(own_scales, self._format.suffix)]

    def _quantised(self, inverses: Tensor, tile: Region) -> Tensor:
        within, blocks = self._locate(tile)
        low, height = within.start[-2], self._block[-2]
        rows = (torch.arange(tile.size[-2], device=inverses.device) + low % height) // height
        values = read(self._piece.tensor, tile).to(self._dtype)
        values, before = _in_blocks(values, -1, within.start[-1], self._block[-1])
        scaled = values * inverses[blocks].index_select(-2, rows).unsqueeze(-1)
        return scaled.to(_FP8).flatten(-2).narrow(-1, before, tile.size[-1])


def _detached(piece: Piece) -> Piece:
    return Piece(piece.tensor.detach(), piece.offset, piece.full_shape)


def _in_blocks(values: Tensor, dim: int, start: int, length: int) -> tuple[Tensor, int]:
    """One of the last two dimensions split into blocks, and how many zeros went before the values to align them."""
    before, count = start % length, values.shape[dim]
    if before + count <= length:
        return values.unsqueeze(dim - 1), 0
    if (after := -(before + count) % length) or before:
        values = pad(values, [0, 0] * (-1 - dim) + [before, after])
    return values.unflatten(dim, (-1, length)), before


def _share_maxima(blocked: list[_BlockedWeight], all_gather: AllGather) -> None:
    """Give each divided block its largest magnitude over all ranks. Magnitudes are sent and compared as int32 bits."""
    divided, keys, bits = [], [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    for local in blocked:
        positions, labels = local.divided()
        if len(positions):
            at = torch.from_numpy(positions).to(local.maxima.device)
            divided.append((local.maxima.view(-1).view(torch.int32), at))
            keys.append(labels)
            bits.append(divided[-1][0][at].cpu().numpy())
    blobs = all_gather(wire.pack(wire.Message(), key=np.concatenate(keys), bits=np.concatenate(bits)))
    tables = [wire.unpack(blob, wire.Message, key=1, bits=1)[1] for blob in blobs]
    known, rows = np.unique(np.concatenate([table["key"] for table in tables]), return_inverse=True)
    largest = np.zeros(len(known), np.int64)
    np.maximum.at(largest, rows, np.concatenate([table["bits"] for table in tables]))
    for (maxima, at), own in zip(divided, keys[1:], strict=True):
        maxima[at] = torch.from_numpy(largest[np.searchsorted(known, own)]).to(maxima)
