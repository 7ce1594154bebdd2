"""Bring blocks of a mirror up to date. Workers that want the same ones share the work, so each crosses once."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from checkpoint_engine.base.deadline import Deadline, Waiter
from checkpoint_engine.base.narration import metered
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.replication.batch import Batch
from checkpoint_engine.replication.client import name_of_rank
from checkpoint_engine.replication.messages import BlockRequest, Encoding
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.transports.zmq.arrangement import Requests
from checkpoint_engine.transports.zmq.connections import Connections
from checkpoint_engine.transports.zmq.crew import Crew, crew_size, run_together
from checkpoint_engine.transports.zmq.messages import Company
from checkpoint_engine.transports.zmq.mirror import Mirror
from checkpoint_engine.transports.zmq.pace import Pace
from checkpoint_engine.transports.zmq.peers import Peer, Peers

_PATIENCE_S = 30.0  # A worker that holds a lock and shows no sign of life for so long counts as frozen.
_POLL_S = 0.002
_REQUESTS_FOR_A_RANK = 64  # In flight from all workers together. Each costs the rank a thread and a connection.


class Stuck(Exception):
    """Another worker keeps a batch locked, and seems to be frozen."""


@dataclass
class Download:
    """One worker's share in one delivery to a mirror. Several threads each take a batch at a time."""

    metas: Metas
    serial: int
    connections: Connections
    pace: Pace = field(default_factory=Pace)
    company: Company = field(default_factory=Company)
    lease: str | None = None  # None while the ranks themselves keep the checkpoint on offer.
    on_written: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._peers = Peers(self.company, self.connections, self.metas.secret, self.serial)
        self._received: list[int] = []
        self._done: set[int] = set()  # The batches that are current.

    @property
    def network_bytes(self) -> int:
        return sum(self._received)

    def run(self, mirror: Mirror, requests: Requests, waiter: Waiter) -> None:
        """Returns when these blocks are current, whoever fetched them."""
        if not len(mirror.stale(requests.blocks, self.serial)):
            return
        mirror.require_room(requests.blocks)
        batches = mirror.cells.block_batch[[blocks[0] for blocks in requests.each]]
        patience, works = Deadline(min(_PATIENCE_S, waiter.timeout_s / 2)), list[Callable[[Crew], None]]()
        threads = min(crew_size(), max(2, _REQUESTS_FOR_A_RANK * len(self.metas.owners) // self.company.crowd))
        # The batches that this host seeds have threads of their own, which never wait for another seed.
        for rows in self._peers.assign(batches):
            waiting = deque((batches.item(row), requests.each[row], peer) for row, peer in rows)
            works += [partial(self._work, mirror, waiting, patience)] * min(threads, len(waiting))
        try:
            with metered("fetching the weights", lambda: len(self._done) / len(batches)):
                run_together(works, waiter)
        finally:
            mirror.unlock_all()
            self.connections.trim()

    def _work(
        self, mirror: Mirror, waiting: deque[tuple[int, Ints, Peer | None]], patience: Deadline, crew: Crew
    ) -> None:
        """Fetch batches until none is left. One that another worker has locked goes to the back of the queue."""
        passed_over = 0
        while True:
            crew.progress()
            try:
                batch, blocks, peer = entry = waiting.popleft()
            except IndexError:
                return
            if mirror.try_lock(batch):
                if stale := mirror.stale(blocks, self.serial).tolist():
                    self._take(mirror, stale, peer, crew.calling(partial(mirror.touch, batch)))
                mirror.unlock(batch)
                self._done.add(batch)
                patience.renew()
                passed_over = 0
                continue
            waiting.append(entry)
            passed_over += 1
            if passed_over >= len(waiting):
                if patience.expired and mirror.untouched_s(batch) >= patience.seconds:
                    raise Stuck
                time.sleep(_POLL_S)

    def _take(self, mirror: Mirror, blocks: list[int], peer: Peer | None, crew: Crew) -> None:
        start, sizes = time.perf_counter(), mirror.cells.block_bytes[blocks]
        stamps = zip(mirror.digests[blocks].tolist(), mirror.serials[blocks].tolist(), strict=True)
        bases = [digest if serial > 0 else None for digest, serial in stamps]
        patches = bases.count(None) < len(bases) and self.pace.choose_patches(int(sizes.sum()))
        peer = None if peer is None or self._peers.has_failed(peer) else peer
        batch = self._ask_owner(mirror, blocks, bases, crew, self._peers.patch_share if patches else 0, peer is None)
        batch.rebuild(mirror.block)
        whole = [blocks[row] for row in batch.whole]
        if peer and whole and not self._peers.fill(peer, mirror.cells.key, whole, batch, crew):
            self._ask_owner(mirror, whole, [None] * len(whole), crew, 0, True).rebuild(mirror.block)
        mirror.digests[blocks] = np.array(batch.reply.digests, np.uint64)
        mirror.serials[blocks] = self.serial
        self.on_written()
        self._received.append(len(batch.patch) + int(sizes[batch.whole].sum()))
        changed_bytes = int(sizes[np.array(batch.reply.forms) != Encoding.SAME].sum())
        self.pace.record(patches, changed_bytes, time.perf_counter() - start)

    def _ask_owner(
        self, mirror: Mirror, blocks: list[int], bases: list[int | None], crew: Crew, patch_share: float, whole: bool
    ) -> Batch:
        """Request blocks from their owner, and read the whole reply. `BlockRequest` explains the last two arguments."""
        metas, owner = self.metas, mirror.cells.block_owner.item(blocks[0])
        request = BlockRequest(
            secret=metas.secret,
            verb="read",
            key=metas.key,
            lease=self.lease,
            blocks=mirror.cells.extents(blocks),
            bases=bases,
            patch_share=patch_share,
            whole=whole,
        )
        with self.connections.borrow(metas.ranks[owner] or "", name_of_rank(owner, metas), crew) as connection:
            connection.send(request.encode())
            batch = Batch(connection, mirror.cells, blocks, list(map(mirror.block, blocks)))
            mirror.serials[blocks] = -self.serial
            if whole:
                batch.receive(connection)
        return batch
