"""Digests that show whether replicas which divide a model among them all have the first replica's values.

A piece that a later replica keeps is hashed twice: there, and by the first replica, which has it too but does not keep
it. The replicas are data-parallel ranks, or the copies of one folder on several hosts.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.digests import xxh3_digests
from checkpoint_engine.devices.interface import PLAIN_TENSORS, Device
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned, group_starts, row_hashes
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.files.reading import read_all
from checkpoint_engine.sources.files.stored import Read, StoredPiece
from checkpoint_engine.sources.memory.computed import values_by_tile
from checkpoint_engine.sources.memory.tensors import ReplicatedPiece, require_data

_READ_AT_ONCE_BYTES = 256 << 20
_TILE_ELEMENTS = 1 << 23


class ReplicaDigests:
    """One rank's digests. The attributes have an entry for each.

    Attributes:
        labels: A number for the piece, which is the same on all ranks.
        of_first: Whether the digest is the first replica's.
        folders: The folder that the piece lies in, or None for a tensor in memory.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.names: list[str] = []
        self.labels: list[int] = []
        self.digests: list[int] = []
        self.of_first: list[bool] = []
        self.folders: list[str | None] = []

    @property
    def balance(self) -> int:
        """If the replicas agree, all ranks' balances add up to a multiple of 2**64."""
        hashes = row_hashes(np.array(self.labels, np.int64), np.array(self.digests, np.int64))
        of_first = np.array(self.of_first, bool)
        return int(hashes[of_first].sum()) - int(hashes[~of_first].sum())

    @torch.no_grad()
    def add_tensors(self, pieces: Sequence[ReplicatedPiece], progress: Progress) -> None:
        """Hash a caller's tensors on the rank's device, with the values in which they are delivered."""
        if pieces:
            counts: list[int] = []
            of_tiles = self._device.digests((tile for piece in pieces for tile in _tiles(piece, counts)), progress)
            firsts = np.cumsum(counts) - counts
            places = np.arange(len(of_tiles)) - np.repeat(firsts, counts)
            digests = np.add.reduceat(row_hashes(places, of_tiles), firsts).view(np.int64)
            self._add([(p.name, p.start) for p in pieces], digests, [p.on_first_replica for p in pieces], None)

    def add_stored(self, folder: str, pieces: Sequence[StoredPiece], of_first: bool, progress: Progress) -> None:
        """Hash pieces of a folder as they are stored."""
        if pieces := [piece for piece in pieces if piece.nbytes]:
            digests = xxh3_digests(_read(pieces, progress), progress)
            self._add([(p.name, p.kind.start) for p in pieces], digests, [of_first] * len(pieces), folder)

    def _add(
        self, places: list[tuple[str, Sequence[int]]], digests: Ints, of_first: list[bool], folder: str | None
    ) -> None:
        self.names += [name for name, _ in places]
        self.labels += [xxhash.xxh3_64_intdigest(ascii((*place, bool(folder))).encode()) >> 1 for place in places]
        self.digests += digests.tolist()
        self.of_first += of_first
        self.folders += [folder] * len(places)


def _tiles(piece: ReplicatedPiece, counts: list[int]) -> Iterator[Tensor]:
    """A piece's values as delivered, in parts whose casts take little memory. It notes how many in `counts`."""
    require_data(piece.name, tensor := piece.tensor)
    counts.append(0)
    if type(tensor) not in PLAIN_TENSORS:
        tiles: Iterable[Tensor] = values_by_tile(tensor)
    elif tensor.numel() > _TILE_ELEMENTS:
        tiles = (tensor[tile.slices] for tile in Region.whole(tensor.shape).blocks(1, _TILE_ELEMENTS))
    else:
        tiles = [tensor]
    for tile in tiles if tensor.numel() else [torch.empty(0)]:
        counts[-1] += 1
        yield tile.to(piece.dtype)


def _read(pieces: Sequence[StoredPiece], progress: Progress) -> Iterator[Tensor]:
    """The bytes of each piece, in a buffer that is reused."""
    room = aligned(np.array([piece.nbytes for piece in pieces], np.int64))
    buffer = torch.empty(min(int(room.sum()), _READ_AT_ONCE_BYTES + int(room.max())), dtype=torch.uint8, device="cpu")
    offsets = np.cumsum(room) - room
    for rows in np.split(np.arange(len(pieces)), group_starts(offsets // _READ_AT_ONCE_BYTES))[1:]:
        batch = [(pieces[row], buffer[offsets[row] - offsets[rows[0]] :][: pieces[row].nbytes]) for row in rows]
        read_all(_reads(batch), progress)
        yield from (memory for _, memory in batch)


def _reads(batch: Iterable[tuple[StoredPiece, Tensor]]) -> Iterator[Read]:
    for piece, memory in batch:
        yield Read(piece, piece.region, memory.view(dtypes.TORCH[piece.kind.dtype]).view(piece.kind.size))
