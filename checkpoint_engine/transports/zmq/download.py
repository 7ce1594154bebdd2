"""Bring blocks of a mirror up to date. Workers that want the same ones share the work, so each crosses once."""

import time
from collections import deque

import numpy as np

from checkpoint_engine.base.deadline import Deadline, Waiter
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.replication.batch import Batch, window
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import digest
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.transports.zmq.mirror import Mirror

_PATIENCE_S = 30.0
_POLL_S = 0.002


class Stuck(Exception):
    """Another worker keeps a batch locked, and seems to be frozen."""


class Download:
    """One worker's share in one delivery to a mirror."""

    def __init__(self, source: SourceClient, layout: BlockLayout, mirror: Mirror, serial: int, waiter: Waiter) -> None:
        self.network_bytes = 0
        self._source, self._layout, self._mirror, self._serial, self._waiter = source, layout, mirror, serial, waiter

    def run(self, requests: list[Ints]) -> None:
        """Returns when these blocks are current, whoever fetched them. Each request lies within one batch."""
        layout, mirror = self._layout, self._mirror
        waiting = deque(blocks for blocks in requests if len(mirror.stale(blocks, self._serial)))
        if not waiting:
            return
        mirror.require_room(np.concatenate(waiting))
        self._source.hold(owners := {layout.block_owner.item(blocks[0]) for blocks in waiting})
        asked: dict[int, list[int]] = {}  # By batch, oldest first.
        patience = Deadline(min(_PATIENCE_S, self._waiter.timeout_s / 2))
        try:
            while waiting or asked:
                left = len(waiting) + len(asked)
                self._ask_ahead(waiting, asked, window(len(owners)))
                if asked:
                    self._take(asked.pop(batch := next(iter(asked))))
                    mirror.unlock(batch)
                if len(waiting) + len(asked) < left:
                    patience.renew()
                elif patience.expired:
                    raise Stuck
                else:
                    time.sleep(_POLL_S)
                self._waiter.progress()
        finally:
            mirror.unlock_all()

    def _ask_ahead(self, waiting: deque[Ints], asked: dict[int, list[int]], most: int) -> None:
        """It never waits for a lock, since it may hold others."""
        mirror = self._mirror
        for _ in range(len(waiting)):
            if len(asked) >= most:
                return
            blocks = waiting.popleft()
            if (batch := self._layout.block_batch.item(blocks[0])) in asked or not mirror.try_lock(batch):
                waiting.append(blocks)
            elif stale := mirror.stale(blocks, self._serial).tolist():
                bases = [mirror.digests.item(block) if mirror.serials[block] > 0 else None for block in stale]
                self._source.ask(self._layout.block_owner.item(stale[0]), verb="read", blocks=stale, bases=bases)
                asked[batch] = stale
            else:
                mirror.unlock(batch)

    def _take(self, blocks: list[int]) -> None:
        mirror = self._mirror
        batch = Batch(self._source, self._layout.block_owner.item(blocks[0]), self._layout, blocks)
        if batch.reply.addresses:
            raise batch.connection.malformed()
        targets = list(map(mirror.block, blocks))
        mirror.serials[blocks] = -self._serial
        batch.write(targets, mirror.block)
        mirror.digests[blocks] = np.array(batch.reply.digests, np.uint64)
        mirror.serials[blocks] = self._serial
        self.network_bytes += len(batch.patch) + sum(map(len, batch.whole(targets)))

    def verify(self, requests: list[Ints]) -> None:
        """Hash the blocks again: they may have come long ago. One that fails is fetched whole next time."""
        mirror = self._mirror
        for block in (block for blocks in requests for block in blocks.tolist()):
            if digest(mirror.block(block)) != mirror.digests[block]:
                mirror.serials[block] = -self._serial
                name = self._layout.regions[self._layout.block_piece[block]][0]
                raise VerificationError(f"the bytes of {name!r} differ from their owner's, and were not loaded")
            self._waiter.progress()
