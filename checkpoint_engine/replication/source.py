"""A joining rank's connections to the ranks of the source."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import zmq

from checkpoint_engine import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.deadline import Deadline, timed_out
from checkpoint_engine.errors import PeerDiedError, PeerTimeoutError, ProtocolError
from checkpoint_engine.replication.messages import Reply, Request
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.sockets import Dealer

_LINGER_MS = 1000


class Source:
    def __init__(self, call: Call, context: "zmq.Context[zmq.Socket[bytes]]", metas: Metas) -> None:
        self._call = call
        self._context = context
        self._metas = metas
        self._lease = secrets.token_hex(8)
        self._dealers: dict[int, Dealer] = {}

    def name(self, rank: int) -> str:
        return f"rank {rank} of the source ({self._metas.ranks[rank]})"

    def ask(self, rank: int, verb: str, **fields: Any) -> None:
        if rank not in self._dealers:
            try:
                self._dealers[rank] = Dealer(self._context, self._metas.ranks[rank] or "")
            except zmq.ZMQError as error:
                raise ProtocolError(f"cannot connect to {self.name(rank)}: {error.strerror}") from error
        fields |= {"secret": self._metas.secret, "key": self._metas.key, "lease": self._lease, "verb": verb}
        self._dealers[rank].send([Request(**fields).encode()])

    def reply(self, rank: int) -> tuple[Reply, list[memoryview]]:
        """To the oldest request that a rank has not answered."""
        dealer, poller = self._dealers[rank], self._call.control.poller

        def arrived() -> bool:
            return bool(int(dealer.socket.get(zmq.EVENTS)) & zmq.POLLIN)

        with ExitStack() as watching:
            for socket in (dealer.socket, dealer.monitor):
                poller.register(socket, zmq.POLLIN)
                watching.callback(poller.unregister, socket)
            self.wait(rank, arrived)
        header, *frames = dealer.socket.recv_multipart(copy=False)
        reply = wire.decode(Reply, header.bytes)
        if reply.refusal is not None:
            raise ProtocolError(f"{self.name(rank)} refused: {reply.refusal[:2000]}")
        return reply, [frame.buffer for frame in frames]

    def wait(self, rank: int, ready: Callable[[], bool]) -> None:
        """For something that a rank of the source must do. This job's other ranks wait as long."""
        call, deadline = self._call, Deadline(self._call.timeout_s)

        def done() -> bool:
            lost = self._dealers[rank].lost
            if ready():
                return True
            if lost:
                raise PeerDiedError(f"{self.name(rank)} has exited, or cannot be reached from here")
            if deadline.expired:
                raise PeerTimeoutError(timed_out(f"{self.name(rank)} did not answer", deadline.seconds))
            call.progress()
            return False

        call.wait(done)
        call.progress()

    def close(self) -> None:
        for rank, dealer in self._dealers.items():
            if not dealer.lost:
                with suppress(zmq.ZMQError):
                    self.ask(rank, "release")
            dealer.close(0 if dealer.lost else _LINGER_MS)
