"""A worker serves the blocks of its mirror to workers on other hosts, which check them against the owner's digests."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import NonNegativeInt

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.sockets import is_loopback
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.replication.block_layout import BATCH_BYTES, BLOCK_BYTES
from checkpoint_engine.replication.connection import host_and_port
from checkpoint_engine.replication.listener import Frames, Listener, Work
from checkpoint_engine.replication.messages import ReplyHead, RequestHead
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.transports.zmq.mirror import Mirror

logger = logging.getLogger(__name__)

_WAIT_S = 0.5  # How long a request waits for its blocks, before the client is told to ask again.
_LOOK_S = 0.02  # Another worker of this host may write the blocks, and it gives no notice.
_PATIENCE_S = 10.0


class PeerRequest(RequestHead):
    cells: str  # The key of the mirror's layout.
    serial: int
    blocks: list[NonNegativeInt]
    waits: bool  # Whether blocks that the peer has yet to fetch are worth waiting for.


class PeerReply(ReplyHead):
    ready: bool = False  # If so, each block follows as a frame. If not, a client that `waits` asks again.


class PeerServer:
    """Serves blocks without taking their lock. A block that is overwritten meanwhile fails the client's check."""

    def __init__(self, mirrors: Callable[[], list[Mirror]]) -> None:
        self._mirrors = mirrors
        self._listener: Listener | None = None
        self._has_tried = False
        self._fetching: int | None = None  # The serial that this worker is fetching.
        self._changed = threading.Condition()

    def listen(self, metas: Metas) -> str | None:
        """Listen on the address by which this host reaches the trainer. None if no other host could connect there."""
        if not self._has_tried:
            self._has_tried = True
            host, port = host_and_port(next(filter(None, metas.ranks)))
            try:
                if not is_loopback(host):
                    self._listener = Listener(_address_towards(host, port), metas.secret, self._take, _PATIENCE_S)
            except (OSError, ResourceError) as error:
                logger.warning("this worker cannot share blocks with other hosts: %s", error)
        return self._listener.endpoint if self._listener else None

    @contextmanager
    def fetching(self, serial: int) -> Iterator[None]:
        """Within the block, clients may wait for this delivery's blocks."""
        self._fetching = serial
        try:
            yield
        finally:
            self._fetching = None
            self.notify()

    def notify(self) -> None:
        """Call this when blocks have been written."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _take(self, body: bytes) -> Work:
        return partial(self._answer, wire.decode(PeerRequest, body))

    def _answer(self, request: PeerRequest) -> Frames:
        deadline = Deadline(_WAIT_S)
        with self._changed:
            while True:
                may_come = request.waits and self._fetching == request.serial
                if mirror := self._mirror_with(request):
                    return [PeerReply(ready=True).encode(), *map(mirror.block, request.blocks)]
                if request.waits and not may_come:
                    raise ProtocolError("it does not have these blocks")
                if deadline.expired or not request.waits:
                    return [PeerReply(ready=False).encode()]
                self._changed.wait(_LOOK_S)

    def _mirror_with(self, request: PeerRequest) -> Mirror | None:
        for mirror in (mirror for mirror in self._mirrors() if mirror.cells.key == request.cells):
            sizes, blocks = mirror.cells.block_bytes, request.blocks
            if max(blocks, default=len(sizes)) >= len(sizes) or sizes[blocks].sum() > BATCH_BYTES + BLOCK_BYTES:
                raise ProtocolError("the request is for blocks that do not exist, or for too many")
            if (mirror.serials[blocks] == request.serial).all():
                return mirror
        return None


def _address_towards(host: str, port: int) -> str:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # This only looks up the route, and sends nothing.
        return str(probe.getsockname()[0])
