"""A joining rank's connections to the ranks of the source. While it waits on them, its job's other ranks wait too."""

import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, Waiter, timed_out
from checkpoint_engine.errors import PeerTimeoutError, VerificationError
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.messages import BlockRequest, Reply
from checkpoint_engine.replication.metas import Metas


def name_of_rank(rank: int, metas: Metas) -> str:
    return f"rank {rank} of the source ({metas.ranks[rank]})"


class SourceClient:
    """Asks the source's ranks for one checkpoint, under one lease on each, which `close` ends.

    Requests may be sent ahead; each rank's replies come in their order.
    """

    def __init__(self, waiter: Waiter, metas: Metas) -> None:
        self.ranks: dict[int, Connection] = {}
        self.lease = secrets.token_hex(8)
        self._waiter = waiter
        self._metas = metas

    def hold(self, ranks: Collection[int]) -> None:
        """Connect, and take a lease on the checkpoint."""
        new = [rank for rank in ranks if rank not in self.ranks]
        for rank in new:
            self.ranks[rank] = Connection(self._metas.ranks[rank] or "", name_of_rank(rank, self._metas), self._waiter)
        for rank in new:
            self.ranks[rank].greet()
        for rank in new:
            self.ranks[rank].await_greeting()
            self.ask(rank, verb="hold")
        for rank in new:
            self.ranks[rank].reply(Reply)

    def ask(self, rank: int, **fields: Any) -> None:
        self.ranks[rank].send(self._request(**fields))

    def _request(self, **fields: Any) -> bytes:
        return BlockRequest(secret=self._metas.secret, key=self._metas.key, lease=self.lease, **fields).encode()

    def wait(self, rank: int, is_done: Callable[[], bool], poll_s: float) -> None:
        """Poll `is_done` for work that depends on a rank of the source, and renew the leases meanwhile."""
        deadline, tick = Deadline(self._waiter.timeout_s), Deadline(TICK_S)
        while not is_done():
            if deadline.expired:
                raise PeerTimeoutError(timed_out(f"{self.ranks[rank].name} did not answer", deadline.seconds))
            if tick.expired:
                tick.renew()
                self._waiter.progress()
                self.renew()  # Addresses that the ranks have given are good only under the same lease.
            time.sleep(poll_s)

    def describe(self, rank: int) -> BlockLayout:
        """Ask a rank for the checkpoint's layout. `hold` must have been called for that rank."""
        self.ask(rank, verb="describe")
        connection, metas = self.ranks[rank], self._metas
        reply = connection.reply(Reply)
        frames = [bytes(connection.receive()) for _ in range(2) if connection.more]
        if wire.digest(*frames) != reply.checksum:
            raise VerificationError(f"the list of tensors differs from the digest of {connection.name}")
        return BlockLayout.decode(metas.layout, frames, metas.owners, metas.total_bytes)

    def renew(self) -> None:
        """Keep the leases from expiring. Any thread may call this, and it never waits."""
        for connection in list(self.ranks.values()):
            connection.send_if_possible(self._request(verb="renew"))

    def close(self) -> None:
        for connection in self.ranks.values():
            connection.send_if_possible(self._request(verb="release"))
            connection.close()
