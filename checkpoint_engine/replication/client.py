"""A joining rank's connections to the ranks of the source. While it waits on them, its job's other ranks wait too."""

import secrets
from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import PeerTimeoutError, ProtocolError
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.messages import BlockRequest, Reply
from checkpoint_engine.replication.metas import Metas


class SourceClient:
    """Asks the source's ranks for one checkpoint, under one lease on each, which `close` ends.

    Requests may be sent ahead; each rank's replies come in their order.
    """

    def __init__(self, call: Call, metas: Metas) -> None:
        self.ranks: dict[int, Connection] = {}
        self._call = call
        self._metas = metas
        self._common: dict[str, Any] = {"secret": metas.secret, "key": metas.key, "lease": secrets.token_hex(8)}

    def hold(self, ranks: Collection[int]) -> None:
        """Connect, and take a lease on the checkpoint."""
        new = [rank for rank in ranks if rank not in self.ranks]
        for rank in new:
            endpoint = self._metas.ranks[rank] or ""
            name = f"rank {rank} of the source ({endpoint})"
            self.ranks[rank] = Connection(endpoint, name, self._call)
        for rank in new:
            self.ranks[rank].greet()
        for rank in new:
            self.ranks[rank].await_greeting()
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

    def wait(self, rank: int, work: "Future[None]") -> None:
        """For work that depends on a rank of the source."""
        deadline = Deadline(self._call.timeout_s)
        while not wait([work], TICK_S).done:
            if deadline.expired:
                raise PeerTimeoutError(timed_out(f"{self.ranks[rank].name} did not answer", deadline.seconds))
            self._call.progress()
            for other in self.ranks:  # Addresses that they have given are good only under the same lease.
                self.ask(other, verb="renew")
        work.result()

    def close(self) -> None:
        for connection in self.ranks.values():
            connection.close(BlockRequest(**self._common, verb="release").encode())
