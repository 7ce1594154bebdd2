"""A stored delta: for each rank that saved it, a safetensors file with groups of changed blocks and a table of them.

Blocks are regions of tensors, so the ranks that apply a delta need not be sharded like those that wrote it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import zstandard
from pydantic import Field, NonNegativeInt
from xxhash import xxh3_64, xxh3_64_hexdigest

from checkpoint_engine.base import wire
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.formats import patching
from checkpoint_engine.layout.regions import BLOCK_BYTES, Bytes, Region

HEADER_BYTES = 1024  # The header is written last, into this much room.
GROUPS, TABLE = "parcels", "table"  # The names of a file's two tensors. The first is also a key in the table.

_LIGHTEST_BYTES = 1024  # A block counts as at least this many bytes, which bounds the number in a group.

_Counts = tuple[NonNegativeInt, ...]


class TensorSpec(NamedTuple):
    dtype: str
    shape: _Counts


class DeltaBlock(NamedTuple):
    """A region of a tensor, with its digests before and after. It is stored either as a patch or as raw bytes."""

    tensor: NonNegativeInt  # Its position in the table's `tensors`.
    start: _Counts
    size: _Counts
    base_digest: str | None  # None if the base lacked the region.
    digest: str
    patched: bool

    @property
    def region(self) -> Region:
        return Region(self.start, self.size)


class BlockGroup(NamedTuple):
    """Blocks that are stored together: one patch, then the bytes of those that it does not cover."""

    patch_bytes: NonNegativeInt
    nbytes: NonNegativeInt
    digest: str
    blocks: list[DeltaBlock]


class DeltaTable(wire.Message):
    """What one file holds."""

    tensors: dict[str, TensorSpec]
    groups: list[BlockGroup] = Field(alias="parcels")

    @staticmethod
    def decompress(stored: bytes | bytearray) -> "DeltaTable":
        try:
            return wire.decode(DeltaTable, zstandard.ZstdDecompressor().decompressobj().decompress(stored))
        except zstandard.ZstdError as error:
            raise ProtocolError(str(error)) from None

    def blocks(self) -> Iterator[tuple[str, DeltaBlock]]:
        """Each block with its tensor's name."""
        names = list(self.tensors)
        return ((names[block.tensor], block) for group in self.groups for block in group.blocks)


def applies_after(later: Iterable[DeltaTable], earlier: Iterable[DeltaTable]) -> bool:
    """Whether the digests show that one delta's base is what another delta makes, whatever their versions say."""
    needed = {(name, b.region, b.base_digest) for table in later for name, b in table.blocks() if b.base_digest}
    made = {(name, b.region, b.digest) for table in earlier for name, b in table.blocks()}
    return bool(needed) and needed <= made


class Change(NamedTuple):
    """A block to encode. `old` is None if the base lacks it."""

    tensor: int
    region: Region
    old: Bytes | None
    new: Bytes
    itemsize: int


def encode(tensors: dict[str, TensorSpec], changes: Iterable[Change], emit: Callable[[bytes], object]) -> bytes:
    """Pass the bytes of each group of blocks to `emit`, and return the compressed table."""
    groups = []
    for batch in _batches(changes):
        covered, patch = patching.encode(
            [patching.Patched(c.old, c.new, c.itemsize) for c in batch if c.old is not None]
        )
        inside = iter(covered)
        listed = [
            DeltaBlock(tensor, *region, None, digest(new), False)
            if old is None
            else DeltaBlock(tensor, *region, digest(old), digest(new), next(inside))
            for tensor, region, old, new, _ in batch
        ]
        payload = b"".join([patch, *(c.new.data for c, block in zip(batch, listed, strict=True) if not block.patched)])
        groups.append(BlockGroup(len(patch), len(payload), xxh3_64_hexdigest(payload), listed))
        emit(payload)
    table = DeltaTable.model_construct(tensors=tensors, groups=groups)
    return zstandard.ZstdCompressor(write_checksum=True).compress(table.model_dump_json(by_alias=True).encode())


def digest(data: Bytes) -> str:
    return xxh3_64(data.data).hexdigest()


def _batches(changes: Iterable[Change]) -> Iterator[list[Change]]:
    batch, weight = [], 0
    for change in changes:
        batch.append(change)
        weight += max(len(change.new), _LIGHTEST_BYTES)
        if weight >= BLOCK_BYTES // 2:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
