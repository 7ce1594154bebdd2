"""A rank's connection to the referee, and the thread on rank 0 that runs it."""

import secrets
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

import zmq
import zstandard

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.sockets import Dealer, Router, tcp_endpoint
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.cluster.messages import TO_RANK, TO_REFEREE, ToRank, ToReferee
from checkpoint_engine.cluster.referee import Referee
from checkpoint_engine.errors import ProtocolError

_STOP = b"stop"


class Link(Protocol):
    """Carries one rank's messages to and from the referee, in order. No method blocks."""

    @property
    def sockets(self) -> "list[zmq.Socket[bytes]]":
        """What to poll for input."""

    @property
    def lost(self) -> bool:
        """Whether the referee's end has closed."""

    def send(self, message: ToReferee) -> None: ...

    def receive(self) -> ToRank | None: ...

    def close(self) -> None: ...


class LoneLink:
    """The link of a job with a single rank, which runs the referee itself."""

    lost = False

    def __init__(self) -> None:
        self.sockets: list[zmq.Socket[bytes]] = []
        self._referee = Referee(1)
        self._inbox: deque[ToRank] = deque()

    def send(self, message: ToReferee) -> None:
        self._inbox += self._referee.hear(0, message, time.monotonic())

    def receive(self) -> ToRank | None:
        return self._inbox.popleft() if self._inbox else None

    def close(self) -> None:
        pass


class SocketLink:
    """A link to the `Hub`. The secret is part of its ZeroMQ identity, by which the hub tells ranks from strays."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", endpoint: str, secret: str, rank: int) -> None:
        self._dealer = Dealer(context, endpoint, _identity(secret, rank))
        self.sockets = [self._dealer.socket]
        self._decompressor = zstandard.ZstdDecompressor()

    @property
    def lost(self) -> bool:
        return self._dealer.lost

    def send(self, message: ToReferee) -> None:
        self._dealer.send([message.encode()])

    def receive(self) -> ToRank | None:
        frames = self._dealer.receive()
        return None if frames is None else wire.decode(TO_RANK, self._decompressor.decompress(frames[0]))

    def close(self) -> None:
        self._dealer.close(0 if self.lost else 1000)


def _identity(secret: str, rank: int) -> bytes:
    return f"{secret}/{rank}".encode()


class Hub:
    """The thread on rank 0 that feeds the `Referee` from a socket, and sends its replies to every rank.

    It runs whatever rank 0's caller is doing, so that a late rank 0 does not hide another rank's death.
    """

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", host: str, world_size: int) -> None:
        self.secret = secrets.token_hex(16)
        self.local_endpoint = f"inproc://hub-{id(self)}"
        self._context = context
        self._router = Router(context, ipv6=":" in host)
        self._router.socket.bind(self.local_endpoint)
        self._router.socket.bind(tcp_endpoint(host, "*"))
        self.port = int(self._router.socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._referee = Referee(world_size)
        self._ranks = {_identity(self.secret, rank): rank for rank in range(world_size)}
        self._compressor = zstandard.ZstdCompressor(1)
        self._heard: set[bytes] = set()
        self._thread = start_loop("hub", self._serve)

    def _serve(self) -> None:
        try:
            while True:
                self._router.socket.poll(int(TICK_S * 1000) if self._referee.deliberating else None)
                while frames := self._router.receive():
                    if frames[0] == _identity(self.secret, -1):
                        return
                    if frames[0] in self._ranks:
                        with suppress(ProtocolError):
                            self._hear(frames[0], wire.decode(TO_REFEREE, frames[1]))
                self._tell(self._referee.rule(time.monotonic()))
        finally:
            self._router.close()

    def _hear(self, identity: bytes, message: ToReferee) -> None:
        self._heard.add(identity)
        self._tell(self._referee.hear(self._ranks[identity], message, time.monotonic()))

    def _tell(self, messages: list[ToRank]) -> None:
        for message in messages:
            data = self._compressor.compress(message.encode())  # A result repeats much, and goes to every rank.
            # Rank 0 comes last: once it has the outcome, it may exit.
            for identity, rank in reversed(self._ranks.items()):
                if not self._router.send(identity, [data]) and identity in self._heard:
                    self._referee.lose(rank)

    def close(self) -> None:
        stopper = Dealer(self._context, self.local_endpoint, _identity(self.secret, -1))
        stopper.send([_STOP])
        self._thread.join()
        stopper.close()
