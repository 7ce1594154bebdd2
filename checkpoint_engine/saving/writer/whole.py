"""Write a checkpoint as sharded safetensors. Rank 0 makes the files, and each rank writes its pieces into them."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.boxes import is_dense, row_major
from checkpoint_engine.layout.regions import blocks, runs
from checkpoint_engine.saving.writer.job import Job, Progress, Tensors
from checkpoint_engine.saving.writer.output import Output, compact, header, write_file, writing

_MOST_ROWS = 100_000  # Of tensors and pieces in one shard, which keeps its header within the format's limit.
_ALIGN_BYTES = 64
_STEP_BYTES = 1 << 20  # What has been hashed is still in the core's cache when it is written.


class Whole:
    def __init__(self, job: Job, tensors: Tensors, folder: Path, progress: Progress) -> None:
        self._job, self._tensors, self._folder, self._progress = job, tensors, folder, progress
        self._nbytes = tensors.shape.prod(1) * tensors.itemsize
        rows = 1 + np.bincount(tensors.pieces.tensor, minlength=len(tensors.names))
        weights = np.maximum(self._nbytes / job.shard_bytes, rows / _MOST_ROWS).tolist()
        firsts, load = [0], 0.0
        for tensor, weight in enumerate(weights):
            if load and load + weight > 1:
                firsts.append(tensor)
                load = 0
            load += weight
        self._bounds = list(pairwise([*firsts, len(weights)]))
        self._offset = np.zeros(len(weights), np.int64)  # Within its shard's data.
        for low, high in self._bounds:
            order = low + np.argsort(-tensors.itemsize[low:high], kind="stable")  # So each is aligned, with no gaps.
            self._offset[order] = self._nbytes[order].cumsum() - self._nbytes[order]
        count = len(firsts)
        self.files = [f"model-{job.tag}-{shard + 1:05}-of-{count:05}.safetensors" for shard in range(count)]

    def check(self) -> None:
        for name, dtype, shape in zip(self._tensors.names, self._tensors.dtypes, self._tensors.shapes, strict=True):
            if dtype == "C128" or name == "__metadata__" or (dtype == "F4" and not shape):
                raise SourceError(f"safetensors cannot hold tensor {name!r}, which is {dtype} {list(shape)}")

    def prepare(self) -> None:
        """Digests have a fixed width, so a header's length is known before they are."""
        unknown = [0] * len(self._tensors.pieces)
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            with writing(self._folder / file, self._progress) as output:
                os.ftruncate(output.fd, len(self._header(low, high, unknown)) + int(self._nbytes[low:high].sum()))

    def write(self) -> None:
        tensors, found = self._tensors, []
        mine = np.flatnonzero(tensors.pieces.owner == self._job.rank)
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            rows = mine[slice(*np.searchsorted(tensors.pieces.tensor[mine], [low, high]))]
            if len(rows):
                with writing(self._folder / file, self._progress, create=False) as output:
                    found += self._write(output, rows, os.fstat(output.fd).st_size - int(self._nbytes[low:high].sum()))
        write_file(self._folder.parent / f"digests-{self._job.rank}", np.array(found, "<u8").tobytes())

    def _write(self, output: Output, rows: Any, data_at: int) -> list[int]:
        """Returns each piece's digest."""
        tensors = self._tensors
        pieces = tensors.pieces.take(rows)
        stride = row_major(tensors.shape[pieces.tensor], tensors.itemsize[pieces.tensor])
        one_run = is_dense(pieces.size, pieces.stride) & is_dense(pieces.size, stride)
        target = data_at + self._offset[pieces.tensor] + one_run * (pieces.start * stride).sum(1)
        columns = (rows, pieces.tensor, pieces.segment, pieces.offset, pieces.nbytes, target, one_run)
        found = []
        for row, tensor, segment, source, nbytes, at, simple in zip(*(c.tolist() for c in columns), strict=True):
            state = xxhash.xxh3_64()
            if simple:
                piece = tensors.segments[segment][source : source + nbytes]
                for done in range(0, nbytes, _STEP_BYTES):
                    state.update(data := piece[done : done + _STEP_BYTES])
                    output.write(data, at + done)
            else:
                part, itemsize = tensors.part(row), tensors.itemsize.item(tensor)
                for block in blocks(part.region, itemsize):
                    state.update(data := part.dense(block).data)
                    offsets, length = runs(block, tensors.shapes[tensor], itemsize)
                    for number, offset in enumerate(offsets):
                        output.write(data[number * length : (number + 1) * length], at + offset)
            found.append(state.intdigest())
        return found

    def finish(self) -> dict[str, Any]:
        """Write the headers. Returns what the index says besides our record."""
        tensors = self._tensors
        by_rank = b"".join((self._folder.parent / f"digests-{r}").read_bytes() for r in range(self._job.world_size))
        digests = np.empty(len(tensors.pieces), np.uint64)
        digests[np.argsort(tensors.pieces.owner, kind="stable")] = np.frombuffer(by_rank, "<u8")
        listed, weight_map = digests.tolist(), {}
        for file, (low, high) in zip(self.files, self._bounds, strict=True):
            with writing(self._folder / file, self._progress, create=False) as output:
                output.write(self._header(low, high, listed), 0)
            weight_map.update(dict.fromkeys(tensors.names[low:high], file))
        return {"metadata": {"total_size": int(self._nbytes.sum())}, "weight_map": weight_map}

    def _header(self, low: int, high: int, digests: list[int]) -> bytes:
        tensors, entries = self._tensors, {}
        for tensor in range(low, high):
            dtype, shape, offset = tensors.dtypes[tensor], tensors.shapes[tensor], self._offset.item(tensor)
            entries[tensors.names[tensor]] = {
                "dtype": dtype,
                "shape": (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape,
                "data_offsets": (offset, offset + self._nbytes.item(tensor)),
            }
        pieces: dict[str, list[Any]] = {name: [] for name in entries}
        for row in range(*np.searchsorted(tensors.pieces.tensor, [low, high]).tolist()):
            pieces[tensors.names[tensors.pieces.tensor.item(row)]].append(
                (*tensors.regions[row], f"{digests[row]:016x}")
            )
        return header(self._job, {"digests": compact(pieces)}, entries, _ALIGN_BYTES)
