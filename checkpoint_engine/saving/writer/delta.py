"""Write one rank's file of a delta."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_engine.formats.delta import GROUPS, HEADER_BYTES, TABLE, Change, TensorSpec, encode
from checkpoint_engine.layout.regions import RegionView
from checkpoint_engine.saving.messages import SaveSpec
from checkpoint_engine.saving.writer.files import Heartbeat, header, writing
from checkpoint_engine.saving.writer.mapped import MappedCheckpoint


class DeltaWriter:
    """Compares this rank's pieces with those that it holds of the base, and writes the changes to a file of its own."""

    def __init__(
        self, spec: SaveSpec, checkpoint: MappedCheckpoint, base: MappedCheckpoint, folder: Path, heartbeat: Heartbeat
    ) -> None:
        self._spec, self._checkpoint, self._base = spec, checkpoint, base
        self._folder, self._heartbeat = folder, heartbeat
        count = spec.world_size
        self.files = [f"delta-{spec.tag}-{rank + 1:05}-of-{count:05}.safetensors" for rank in range(count)]

    def write(self) -> None:
        spec, checkpoint = self._spec, self._checkpoint
        rows = np.flatnonzero(checkpoint.pieces.owner == spec.rank)
        empty = np.flatnonzero(~checkpoint.shape.all(1) & (spec.rank == 0))
        listed = np.union1d(checkpoint.pieces.tensor[rows], empty).tolist()
        tensors = {checkpoint.names[tensor]: checkpoint.spec(tensor) for tensor in listed}
        with writing(self._folder / self.files[spec.rank], self._heartbeat) as file:
            end = 0

            def emit(data: bytes) -> None:
                nonlocal end
                file.write(data, HEADER_BYTES + end)
                end += len(data)
                self._heartbeat()

            table = encode(tensors, self._changes(rows.tolist(), {t: n for n, t in enumerate(listed)}), emit)
            entries = {GROUPS: _entry(0, end), TABLE: _entry(end, len(table))}
            emit(table)
            opening = header(spec, {"base": str(spec.base)}, entries, HEADER_BYTES)
            if len(opening) > HEADER_BYTES:
                raise ValueError("the versions' ids are too long for a delta's header")
            file.write(opening, 0)

    def _changes(self, rows: list[int], position: dict[int, int]) -> Iterator[Change]:
        checkpoint, base = self._checkpoint, self._base
        of_base: dict[tuple[str, TensorSpec], list[RegionView]] = {}
        for row in np.flatnonzero(base.pieces.owner == self._spec.rank).tolist():
            tensor = base.pieces.tensor.item(row)
            of_base.setdefault((base.names[tensor], base.spec(tensor)), []).append(base.view(row))
        for row in rows:
            tensor, new = checkpoint.pieces.tensor.item(row), checkpoint.view(row)
            olds = of_base.get((checkpoint.names[tensor], checkpoint.spec(tensor)), [])
            for block in new.region.blocks(new.itemsize):
                old = next((old.dense(block) for old in olds if old.region.contains(block)), None)
                yield Change(position[tensor], block, old, new.dense(block), new.itemsize)

    def finish(self) -> dict[str, Any]:
        """What the index says besides our record: no `weight_map`, so that no loader takes the folder for a model."""
        return {"metadata": {"total_size": int(self._checkpoint.nbytes.sum())}}


def _entry(offset_bytes: int, nbytes: int) -> dict[str, Any]:
    return {"dtype": "U8", "shape": [nbytes], "data_offsets": [offset_bytes, offset_bytes + nbytes]}
