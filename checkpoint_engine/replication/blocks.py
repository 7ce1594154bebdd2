"""One rank's gathered checkpoints, seen as blocks."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from checkpoint_engine.errors import UsageError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.layout.boxes import is_dense
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.block_layout import BATCH_BYTES, BLOCK_BYTES, BlockLayout
from checkpoint_engine.replication.messages import Encoding, Extent
from checkpoint_engine.store.checkpoint import Checkpoint


def digest(data: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class CheckpointBlocks:
    """One rank's part of a checkpoint, from which others fetch blocks by their extents. Read it under a lease."""

    def __init__(self, layout: BlockLayout, manifest: Manifest, checkpoint: Checkpoint, rank: int) -> None:
        self.layout = layout
        self.digests: dict[Extent, int] = {}
        self.patches: dict[str, tuple[list[Encoding], bytes]] = {}  # By request.
        self.patch_bytes = 0
        boxes, memory = manifest.layout.pieces, manifest.memory_of(checkpoint, rank)
        own = self._own = boxes.owner == rank
        self.nbytes = int(layout.nbytes[own].sum())
        segment, offset = boxes.segment.copy(), boxes.offset.copy()
        # A piece that lost some columns to an overlapping one is no run of bytes, so it is served from a copy.
        strided = np.flatnonzero(own & ~is_dense(boxes.size, boxes.stride))
        self.memories: dict[int, Bytes] = {n: memory(n).numpy() for n in np.unique(segment[own]).tolist()}
        for row in strided.tolist():
            where = Strided.of_bytes(int(offset[row]), boxes.size[row].tolist(), boxes.stride[row].tolist())
            self.memories[-1 - row] = where.cut(memory(int(segment[row]))).contiguous().view(-1).numpy()
            segment[row], offset[row] = -1 - row, 0
        self._segment, self._offset = segment, offset

    def can_serve(self, extents: list[Extent]) -> bool:
        """Whether extents from the wire are whole elements within this rank's pieces, and no more than a batch."""
        for piece, offset, run_bytes, runs, pitch_bytes in extents:
            if not (
                0 <= piece < len(self._own)
                and self._own.item(piece)
                and min(offset, run_bytes - 1, runs - 1, pitch_bytes) >= 0
                and offset + (runs - 1) * pitch_bytes + run_bytes <= self.layout.nbytes.item(piece)
                and not run_bytes % self.layout.itemsize.item(piece)
            ):
                return False
        return sum(extent.nbytes for extent in extents) <= BATCH_BYTES + BLOCK_BYTES

    def view(self, extent: Extent) -> Bytes:
        """The block where it lies: one run of bytes, or a row for each of several."""
        piece, offset, run_bytes, runs, pitch_bytes = extent
        memory, offset = self.memories[self._segment.item(piece)], self._offset.item(piece) + offset
        if runs == 1:
            return memory[offset : offset + run_bytes]
        return np.ndarray((runs, run_bytes), np.uint8, memory, offset, (pitch_bytes, 1))

    def data(self, extent: Extent) -> Bytes:
        """The block as one run of bytes, which is a copy if it has several."""
        return self.view(extent).ravel()

    def digest(self, extent: Extent) -> int:
        if extent not in self.digests:
            self.digests[extent] = digest(self.data(extent))
        return self.digests[extent]

    def learn(self, digests: dict[int, int]) -> None:
        """Record the digests of a checkpoint that has just been fetched into one arena. They are keyed by offset."""
        layout = self.layout
        own = np.flatnonzero(self._own[layout.block_piece])
        offsets = self._offset[layout.block_piece[own]] + layout.block_offset[own]
        self.digests.update(zip(layout.extents(own), map(digests.__getitem__, offsets.tolist()), strict=True))


class BlockIndex:
    """Finds a rank's checkpoints as blocks, for any thread. What is computed of one is forgotten with it."""

    def __init__(self, registry: Registry, rank: int) -> None:
        self._registry = registry
        self._rank = rank
        self._lock = threading.RLock()
        self._offered: tuple[Gathered, ...] = ()
        self._layouts: WeakKeyDictionary[Layout, BlockLayout] = WeakKeyDictionary()
        self._blocks: WeakKeyDictionary[Checkpoint, CheckpointBlocks] = WeakKeyDictionary()

    @contextmanager
    def offering(self, gathered: Gathered) -> Iterator[None]:
        """Within the block, this checkpoint is found even if the registry does not have it."""
        self._offered = () if self._registry.look_up(gathered.manifest.name) == gathered else (gathered,)
        try:
            yield
        finally:
            self._offered = ()

    def with_parts(self) -> list[Gathered]:
        """The checkpoints of which this rank has a part, newest first."""
        return [gathered for gathered in (*self._offered, *self._registry.gathered().values()) if gathered.checkpoint]

    def block_layout(self, layout: Layout) -> BlockLayout:
        with self._lock:
            if layout not in self._layouts:
                self._layouts[layout] = BlockLayout.of(layout)
            return self._layouts[layout]

    def lease(self, gathered: Gathered, cleanup: ExitStack) -> CheckpointBlocks | None:
        """Lease a checkpoint until `cleanup` closes, and return its blocks. None if it has gone meanwhile."""
        manifest, checkpoint = gathered
        assert checkpoint is not None
        try:
            cleanup.enter_context(checkpoint.lease())
        except UsageError:
            return None
        with self._lock:
            blocks = self._blocks.get(checkpoint)
            if blocks is None or blocks.layout.key != manifest.layout.key:
                blocks = self._blocks[checkpoint] = CheckpointBlocks(
                    self.block_layout(manifest.layout), manifest, checkpoint, self._rank
                )
            return blocks
