"""A delta as a safetensors file for each rank: parcels of changes, then a table of what they hold.

Blocks are regions of tensors, so the ranks that apply a delta need not be sharded like those that wrote it.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard
from pydantic import NonNegativeInt
from xxhash import xxh3_64_hexdigest

from checkpoint_engine.base import wire
from checkpoint_engine.formats import patching
from checkpoint_engine.layout.regions import BLOCK_BYTES, Bytes, Part, blocks, common
from checkpoint_engine.layout.tiling import Region
from checkpoint_engine.saving.writer.job import Job, Progress, Tensors
from checkpoint_engine.saving.writer.output import header, writing

HEADER_BYTES = 1024  # The header is written last, into this much room.
_LIGHTEST_BYTES = 1024  # What a block counts for at least, which bounds their number in a parcel.

_Counts = tuple[NonNegativeInt, ...]


class TensorSpec(NamedTuple):
    dtype: str
    shape: _Counts


class Block(NamedTuple):
    tensor: NonNegativeInt  # Its position in the table's `tensors`.
    start: _Counts
    size: _Counts
    base_digest: str | None  # None if the base lacked the region.
    digest: str
    patched: bool


class Parcel(NamedTuple):
    """A patch, then the blocks that it does not cover, as they are."""

    patch_bytes: NonNegativeInt
    nbytes: NonNegativeInt
    digest: str
    blocks: list[Block]


class Table(wire.Message):
    tensors: dict[str, TensorSpec]
    parcels: list[Parcel]


class Change(NamedTuple):
    tensor: int
    region: Region
    old: Bytes | None
    new: Bytes
    itemsize: int


def encode(forms: dict[str, TensorSpec], changes: Iterable[Change], emit: Callable[[Any], object]) -> bytes:
    """Gives the parcels' bytes to `emit`, and returns the table's."""
    parcels = []
    for batch in _batches(changes):
        covered, patch = patching.encode(
            [patching.Patched(c.old, c.new, c.itemsize) for c in batch if c.old is not None]
        )
        inside = iter(covered)
        listed = [
            Block(tensor, *region, None if old is None else digest(old), digest(new), old is not None and next(inside))
            for tensor, region, old, new, _ in batch
        ]
        payload = b"".join([patch, *(c.new.data for c, block in zip(batch, listed, strict=True) if not block.patched)])
        parcels.append(Parcel(len(patch), len(payload), xxh3_64_hexdigest(payload), listed))
        emit(payload)
    table = Table.model_construct(tensors=forms, parcels=parcels)
    return zstandard.ZstdCompressor(write_checksum=True).compress(table.encode())


def digest(data: Bytes) -> str:
    return xxh3_64_hexdigest(data.data)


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


class Delta:
    """Writes this rank's file."""

    def __init__(self, job: Job, tensors: Tensors, base: Tensors, folder: Path, progress: Progress) -> None:
        self._job, self._tensors, self._base, self._folder, self._progress = job, tensors, base, folder, progress
        count = job.world_size
        self.files = [f"delta-{job.tag}-{rank + 1:05}-of-{count:05}.safetensors" for rank in range(count)]

    def check(self) -> None:
        pass  # It holds any tensor.

    def prepare(self) -> None:
        pass

    def write(self) -> None:
        job, tensors = self._job, self._tensors
        rows = np.flatnonzero(tensors.pieces.owner == job.rank)
        empty = np.flatnonzero(~tensors.shape.all(1) & (job.rank == 0))
        listed = np.union1d(tensors.pieces.tensor[rows], empty).tolist()
        forms = {tensors.names[tensor]: _form(tensors, tensor) for tensor in listed}
        with writing(self._folder / self.files[job.rank], self._progress) as output:
            end = 0

            def emit(data: bytes) -> None:
                nonlocal end
                output.write(data, HEADER_BYTES + end)
                end += len(data)
                self._progress()

            table = encode(forms, self._changes(rows.tolist(), {t: n for n, t in enumerate(listed)}), emit)
            entries = {"parcels": _entry(0, end), "table": _entry(end, len(table))}
            emit(table)
            opening = header(job, {"base": str(job.base)}, entries, HEADER_BYTES)
            if len(opening) > HEADER_BYTES:
                raise ValueError("the versions' ids are too long for a delta's header")
            output.write(opening, 0)

    def _changes(self, rows: list[int], position: dict[int, int]) -> Iterator[Change]:
        tensors, base = self._tensors, self._base
        held: dict[tuple[str, TensorSpec], list[Part]] = {}
        for row in np.flatnonzero(base.pieces.owner == self._job.rank).tolist():
            tensor = base.pieces.tensor.item(row)
            held.setdefault((base.names[tensor], _form(base, tensor)), []).append(base.part(row))
        for row in rows:
            tensor, part = tensors.pieces.tensor.item(row), tensors.part(row)
            olds, itemsize = held.get((tensors.names[tensor], _form(tensors, tensor)), []), part.data.shape[-1]
            for block in blocks(part.region, itemsize):
                old = next((old.dense(block) for old in olds if common(old.region, block) == block), None)
                yield Change(position[tensor], block, old, part.dense(block), itemsize)

    def finish(self) -> dict[str, Any]:
        """No `weight_map`, so that no loader takes the folder for a model."""
        return {"metadata": {"total_size": int((self._tensors.shape.prod(1) * self._tensors.itemsize).sum())}}


def _form(tensors: Tensors, tensor: int) -> TensorSpec:
    return TensorSpec(tensors.dtypes[tensor], tensors.shapes[tensor])


def _entry(offset_bytes: int, nbytes: int) -> dict[str, Any]:
    return {"dtype": "U8", "shape": [nbytes], "data_offsets": [offset_bytes, offset_bytes + nbytes]}
