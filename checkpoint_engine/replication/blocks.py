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
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.messages import Encoding
from checkpoint_engine.store.checkpoint import Checkpoint


def digest(data: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class CheckpointBlocks:
    """One rank's part of a checkpoint, cut into blocks that another job fetches by number. Read it under a lease."""

    def __init__(self, layout: BlockLayout, manifest: Manifest, checkpoint: Checkpoint, rank: int) -> None:
        self.layout = layout
        self.digests: dict[int, int] = {}  # By block.
        self.patches: dict[str, tuple[list[Encoding], bytes]] = {}  # By request.
        self.patch_bytes = 0
        boxes, memory = manifest.layout.pieces, manifest.memory_of(checkpoint, rank)
        own = boxes.owner == rank
        self.nbytes = int(layout.nbytes[own].sum())
        segment, offset = boxes.segment.copy(), boxes.offset.copy()
        # A piece that lost some columns to an overlapping one is no run of bytes, so it is served from a copy.
        strided = np.flatnonzero(own & ~is_dense(boxes.size, boxes.stride))
        self.memories: dict[int, Bytes] = {n: memory(n).numpy() for n in np.unique(segment[own]).tolist()}
        for row in strided.tolist():
            where = Strided.of_bytes(int(offset[row]), boxes.size[row].tolist(), boxes.stride[row].tolist())
            self.memories[-1 - row] = where.cut(memory(int(segment[row]))).contiguous().view(-1).numpy()
            segment[row], offset[row] = -1 - row, 0
        self._segment = segment[layout.block_piece]
        self._offset = offset[layout.block_piece] + layout.block_offset

    def data(self, block: int) -> Bytes:
        offset = self._offset.item(block)
        return self.memories[self._segment.item(block)][offset : offset + self.layout.block_bytes.item(block)]

    def digest(self, block: int) -> int:
        if block not in self.digests:
            self.digests[block] = digest(self.data(block))
        return self.digests[block]

    def learn(self, digests: dict[int, int]) -> None:
        """Of a checkpoint that has just been fetched into one arena, by offset."""
        own = np.flatnonzero(np.isin(self._segment, list(self.memories)))
        self.digests.update(zip(own.tolist(), map(digests.__getitem__, self._offset[own].tolist()), strict=True))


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
        return [gathered for gathered in (*self._offered, *self._registry.gathered()) if gathered.checkpoint]

    def block_layout(self, layout: Layout) -> BlockLayout:
        with self._lock:
            if layout not in self._layouts:
                self._layouts[layout] = BlockLayout.of(layout)
            return self._layouts[layout]

    def lease(self, gathered: Gathered, cleanup: ExitStack) -> CheckpointBlocks | None:
        """None if the checkpoint has gone meanwhile."""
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
