"""Which host a batch's whole blocks come from, so that they leave the trainer once however many hosts want them.

Of the hosts that fetch the same blocks, one is each batch's *seed*: the one with the highest hash of batch and host.
The seed takes the blocks from a host that had them earlier, or else from their owner, and the others take them from
the seed. A host only ever waits for one with a higher hash, so no two wait for each other.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.process import host_id
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import CheckpointEngineError, PeerTimeoutError
from checkpoint_engine.layout.boxes import row_hashes
from checkpoint_engine.replication.batch import Batch
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.transports.zmq.connections import Connections
from checkpoint_engine.transports.zmq.crew import Crew, run_together
from checkpoint_engine.transports.zmq.messages import Company
from checkpoint_engine.transports.zmq.peer_server import PeerReply, PeerRequest

logger = logging.getLogger(__name__)

_SILENCE_S = 2.0  # A peer that sends nothing for so long is given up.


class Peer(NamedTuple):
    endpoint: str
    is_fetching: bool


class Peers:
    """One worker's peers in one delivery. A peer that fails in any way is not asked again."""

    def __init__(self, company: Company, connections: Connections, secret: str, serial: int) -> None:
        self._company, self._connections, self._secret, self._serial = company, connections, secret, serial
        self._failed: set[str] = set()
        self._greeting = threading.Lock()
        self._has_greeted = False

    @property
    def patch_share(self) -> float:
        """The largest patch worth asking for, as a share of the whole blocks.

        Each host gets its patches from the owner, so the limit keeps those of all other hosts within half of one whole
        copy.
        """
        others = len(self._company.fetching.keys() | self._company.holding.keys())
        return 0.5 / others if others else 1

    def assign(self, batches: Ints) -> tuple[list[tuple[int, Peer | None]], list[tuple[int, Peer | None]]]:
        """The rows that this host seeds and the others, each with its peer, in the order in which to fetch them."""
        fetching, holding = self._company.fetching, self._company.holding
        seeds = _highest(batches, [host_id(), *fetching])
        peers = [None, *(Peer(endpoint, True) for endpoint in fetching.values())]
        holders: list[Peer | None] = [Peer(endpoint, False) for endpoint in holding.values()]
        holder = _highest(batches, list(holding) or [""])
        # Each host shuffles nearby rows in a way of its own, or all would ask the same few seeds at a time.
        shifts = _hashes(batches, host_id() * 2) % np.uint64(2 * len(peers))
        order = np.argsort(np.arange(len(batches)) + shifts.astype(np.int64), kind="stable").tolist()
        own = [(row, holders[holder[row]] if holders else None) for row in range(len(batches)) if not seeds[row]]
        return own, [(row, peers[seeds[row]]) for row in order if seeds[row]]

    def has_failed(self, peer: Peer) -> bool:
        return peer.endpoint in self._failed

    def fill(self, peer: Peer, cells: str, blocks: list[int], batch: Batch, crew: Crew) -> bool:
        """Receive and verify a batch's whole blocks. False if the owner must be asked for them after all."""
        with self._greeting:
            if not self._has_greeted:  # All at once, so that any number that are unreachable cost one delay.
                endpoints = {*self._company.fetching.values(), *self._company.holding.values()}
                run_together((partial(self._ask, endpoint, lambda _: True) for endpoint in endpoints), crew)
                self._has_greeted = True
        request = PeerRequest(
            secret=self._secret, cells=cells, serial=self._serial, blocks=blocks, waits=peer.is_fetching
        )
        deadline = Deadline(crew.timeout_s / 2)

        def receive(connection: Connection) -> bool:
            connection.send(request.encode())
            while not connection.reply(PeerReply).ready:
                if not request.waits:  # Its earlier fetch was cut short. It may still be the seed of other batches.
                    return False
                if deadline.expired:
                    raise PeerTimeoutError("it did not get the blocks in time")
                connection.send(request.encode())
            batch.receive(connection)
            return True

        return self._ask(peer.endpoint, receive, crew)

    def _ask(self, endpoint: str, talk: Callable[[Connection], bool], crew: Crew) -> bool:
        """What `talk` returns, or False if the peer fails, now or earlier."""
        if endpoint in self._failed:
            return False
        try:
            with self._connections.borrow(endpoint, "the peer", crew.with_timeout(_SILENCE_S)) as connection:
                return talk(connection)
        except CheckpointEngineError as error:
            if endpoint not in self._failed:
                self._failed.add(endpoint)
                logger.warning(
                    "fetching from the trainer instead of the worker at %s, which failed: %s", endpoint, error
                )
            return False


def _hashes(batches: Ints, host: str) -> "np.typing.NDArray[np.uint64]":
    return row_hashes(batches, np.full(len(batches), xxhash.xxh32_intdigest(host.encode())))


def _highest(batches: Ints, hosts: list[str]) -> list[int]:
    """For each batch, the position of the host with the highest hash."""
    return list(np.argmax([_hashes(batches, host) for host in hosts], 0).tolist())
