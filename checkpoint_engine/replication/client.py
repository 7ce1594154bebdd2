"""A joining rank's connections to the ranks of the source. While it waits on them, its job's other ranks wait too."""

import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, Waiter, timed_out
from checkpoint_engine.errors import PeerTimeoutError, ProtocolError, VerificationError
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.messages import BlockRequest, Reply
from checkpoint_engine.replication.metas import Metas


class SourceClient:
    """Asks the source's ranks for one checkpoint, under one lease on each, which `close` ends.

    Requests may be sent ahead; each rank's replies come in their order. `kept` has connections by endpoint: those
    that are still open are used, and `keep_connections` puts them back.
    """

    def __init__(self, waiter: Waiter, metas: Metas, kept: dict[str, Connection] | None = None) -> None:
        self.ranks: dict[int, Connection] = {}
        self._waiter = waiter
        self._kept = {} if kept is None else kept
        self._metas = metas
        self._common: dict[str, Any] = {"secret": metas.secret, "key": metas.key, "lease": secrets.token_hex(8)}

    def hold(self, ranks: Collection[int]) -> None:
        """Connect, and take a lease on the checkpoint."""
        new = [rank for rank in ranks if rank not in self.ranks]
        strangers = []
        for rank in new:
            endpoint = self._metas.ranks[rank] or ""
            connection = self._kept.pop(endpoint, None)
            if connection is None or not connection.idle:
                if connection is not None:
                    connection.close()
                connection = Connection(endpoint, f"rank {rank} of the source ({endpoint})", self._waiter)
                strangers.append(connection)
            self.ranks[rank], connection.waiter = connection, self._waiter
        for connection in strangers:
            connection.greet()
        for connection in strangers:
            connection.await_greeting()
        for rank in new:
            self.ask(rank, verb="hold")
        for rank in new:
            self.reply(rank)

    def ask(self, rank: int, **fields: Any) -> None:
        self.ranks[rank].send(BlockRequest(**self._common, **fields).encode())

    def reply(self, rank: int) -> Reply:
        """To the oldest request that a rank has not answered. The caller reads the frames that follow."""
        connection = self.ranks[rank]
        if connection.more:
            raise connection.malformed()
        reply = wire.decode(Reply, bytes(connection.receive()))
        if reply.refusal is not None:
            raise ProtocolError(f"{connection.name} refused: {reply.refusal[:2000]}")
        return reply

    def wait(self, rank: int, is_done: Callable[[], bool], poll_s: float) -> None:
        """For work that depends on a rank of the source."""
        deadline, tick = Deadline(self._waiter.timeout_s), Deadline(TICK_S)
        while not is_done():
            if deadline.expired:
                raise PeerTimeoutError(timed_out(f"{self.ranks[rank].name} did not answer", deadline.seconds))
            if tick.expired:
                tick.renew()
                self._waiter.progress()
                for other in self.ranks:  # Addresses that they have given are good only under the same lease.
                    self.ask(other, verb="renew")
            time.sleep(poll_s)

    def describe(self, rank: int) -> BlockLayout:
        """Ask a rank that is held for the checkpoint's layout."""
        self.ask(rank, verb="describe")
        reply, connection, metas = self.reply(rank), self.ranks[rank], self._metas
        frames = [bytes(connection.receive()) for _ in range(2) if connection.more]
        if wire.digest(*frames) != reply.checksum:
            raise VerificationError(f"the list of tensors differs from the digest of {connection.name}")
        owners = [owner for owner, endpoint in enumerate(metas.ranks) if endpoint]
        return BlockLayout.decode(metas.layout, frames, owners, metas.total_bytes)

    def renew(self) -> None:
        """Keep the leases from expiring. Any thread may call this, and it never waits."""
        for connection in list(self.ranks.values()):
            connection.send_if_possible(BlockRequest(**self._common, verb="renew").encode())

    def keep_connections(self) -> None:
        """End the leases, once every reply has been read."""
        while self.ranks:
            rank, connection = self.ranks.popitem()
            self._kept[self._metas.ranks[rank] or ""] = connection
            self._release(connection)

    def close(self) -> None:
        for connection in self.ranks.values():
            self._release(connection)
            connection.close()

    def _release(self, connection: Connection) -> None:
        connection.send_if_possible(BlockRequest(**self._common, verb="release").encode())
