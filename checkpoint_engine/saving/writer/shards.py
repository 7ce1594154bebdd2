"""Write a checkpoint as sharded safetensors. Rank 0 makes the files, and each rank writes its pieces into them."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.boxes import is_dense, row_major
from checkpoint_engine.saving.messages import SaveSpec
from checkpoint_engine.saving.writer.files import FileWriter, Heartbeat, compact, header, write_file, writing
from checkpoint_engine.saving.writer.mapped import MappedCheckpoint

_MOST_ROWS = 100_000  # The most tensors and pieces in one shard, which keeps its header within safetensors' limit.
_ALIGN_BYTES = 64
_STEP_BYTES = 1 << 20  # What has been hashed is still in the core's cache when it is written.


class ShardWriter:
    """Writes a whole checkpoint. Every rank works out the same shards and offsets from the layout.

    Rank 0 calls `create_files`, all ranks `write`, and rank 0 `finish`. Each rank leaves its pieces' digests in a file
    of the staging folder, from which `finish` puts them in the headers.
    """

    def __init__(self, spec: SaveSpec, checkpoint: MappedCheckpoint, folder: Path, heartbeat: Heartbeat) -> None:
        self._spec, self._checkpoint, self._folder, self._heartbeat = spec, checkpoint, folder, heartbeat
        _require_storable(checkpoint)
        self._nbytes = checkpoint.nbytes
        rows = 1 + np.bincount(checkpoint.pieces.tensor, minlength=len(checkpoint.names))
        weights = np.maximum(self._nbytes / spec.shard_bytes, rows / _MOST_ROWS).tolist()
        firsts, load = [0], 0.0
        for tensor, weight in enumerate(weights):
            if load and load + weight > 1:
                firsts.append(tensor)
                load = 0
            load += weight
        self._bounds = list(pairwise([*firsts, len(weights)]))
        self._offset = np.zeros(len(weights), np.int64)  # Within its shard's data.
        for low, high in self._bounds:
            order = low + np.argsort(-checkpoint.itemsize[low:high], kind="stable")  # So each is aligned, with no gaps.
            self._offset[order] = self._nbytes[order].cumsum() - self._nbytes[order]
        count = len(firsts)
        self.files = [f"model-{spec.tag}-{shard + 1:05}-of-{count:05}.safetensors" for shard in range(count)]

    def create_files(self) -> None:
        """Create each shard at its final size. Digests have a fixed width, so a header's length is already known."""
        unknown = [0] * len(self._checkpoint.pieces)
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            with writing(self._folder / file, self._heartbeat) as shard:
                os.ftruncate(shard.fd, len(self._header(low, high, unknown)) + int(self._nbytes[low:high].sum()))

    def write(self) -> None:
        checkpoint, found = self._checkpoint, []
        mine = np.flatnonzero(checkpoint.pieces.owner == self._spec.rank)
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            rows = mine[slice(*np.searchsorted(checkpoint.pieces.tensor[mine], [low, high]))]
            if len(rows):
                with writing(self._folder / file, self._heartbeat, create=False) as shard:
                    found += self._write(shard, rows, os.fstat(shard.fd).st_size - int(self._nbytes[low:high].sum()))
        write_file(self._folder.parent / f"digests-{self._spec.rank}", np.array(found, "<u8").tobytes())

    def _write(self, shard: FileWriter, rows: Any, data_at: int) -> list[int]:
        """Write these pieces into a shard, and return each one's digest."""
        checkpoint = self._checkpoint
        pieces = checkpoint.pieces.take(rows)
        stride = row_major(checkpoint.shape[pieces.tensor], checkpoint.itemsize[pieces.tensor])
        one_run = is_dense(pieces.size, pieces.stride) & is_dense(pieces.size, stride)
        target = data_at + self._offset[pieces.tensor] + one_run * (pieces.start * stride).sum(1)
        columns = (rows, pieces.tensor, pieces.segment, pieces.offset, pieces.nbytes, target, one_run)
        found = []
        for row, tensor, segment, source, nbytes, at, simple in zip(*(c.tolist() for c in columns), strict=True):
            state = xxhash.xxh3_64()
            if simple:
                piece = checkpoint.segments[segment][source : source + nbytes]
                for done in range(0, nbytes, _STEP_BYTES):
                    state.update(data := piece[done : done + _STEP_BYTES])
                    shard.write(data, at + done)
            else:
                view, itemsize = checkpoint.view(row), checkpoint.itemsize.item(tensor)
                for block in view.region.blocks(itemsize):
                    state.update(data := view.dense(block).data)
                    offsets, length = block.runs(checkpoint.shapes[tensor], itemsize)
                    for number, offset in enumerate(offsets):
                        shard.write(data[number * length : (number + 1) * length], at + offset)
            found.append(state.intdigest())
        return found

    def finish(self) -> dict[str, Any]:
        """Write the headers. Returns what the index says besides our record."""
        checkpoint = self._checkpoint
        by_rank = b"".join((self._folder.parent / f"digests-{r}").read_bytes() for r in range(self._spec.world_size))
        digests = np.empty(len(checkpoint.pieces), np.uint64)
        digests[np.argsort(checkpoint.pieces.owner, kind="stable")] = np.frombuffer(by_rank, "<u8")
        listed, weight_map = digests.tolist(), {}
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            with writing(self._folder / file, self._heartbeat, create=False) as shard:
                shard.write(self._header(low, high, listed), 0)
            weight_map.update(dict.fromkeys(checkpoint.names[low:high], file))
        return {"metadata": {"total_size": int(self._nbytes.sum())}, "weight_map": weight_map}

    def _header(self, low: int, high: int, digests: list[int]) -> bytes:
        checkpoint, entries = self._checkpoint, {}
        for tensor in range(low, high):
            dtype, shape, offset = checkpoint.dtypes[tensor], checkpoint.shapes[tensor], self._offset.item(tensor)
            entries[checkpoint.names[tensor]] = {
                "dtype": dtype,
                "shape": (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape,
                "data_offsets": (offset, offset + self._nbytes.item(tensor)),
            }
        pieces: dict[str, list[Any]] = {name: [] for name in entries}
        for row in range(*np.searchsorted(checkpoint.pieces.tensor, [low, high]).tolist()):
            pieces[checkpoint.names[checkpoint.pieces.tensor.item(row)]].append(
                (*checkpoint.regions[row], f"{digests[row]:016x}")
            )
        return header(self._spec, {"digests": compact(pieces)}, entries, _ALIGN_BYTES)


def _require_storable(checkpoint: MappedCheckpoint) -> None:
    for name, dtype, shape in zip(checkpoint.names, checkpoint.dtypes, checkpoint.shapes, strict=True):
        if dtype == "C128" or name == "__metadata__" or (dtype == "F4" and not shape):
            raise SourceError(f"safetensors cannot hold tensor {name!r}, which is {dtype} {list(shape)}")
