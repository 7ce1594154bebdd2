"""Where a rank listens for remote workers. They stay connected from one update to the next."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.sockets import KEEP_ALIVE, Router, tcp_endpoint
from checkpoint_engine.base.threads import Background, start_loop
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.update.messages import Credentials


class Listener:
    """A TCP socket beside the rank's block server, opened when first needed.

    Between updates a thread turns away those who come late, so that no engine is left waiting.
    """

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", replicator: Replicator) -> None:
        self.replicator = replicator
        self.endpoint = ""
        self._context = context
        self._router: Router | None = None
        self._in_use = threading.Lock()
        self._closed = threading.Event()
        self._thread: Background[None] | None = None

    @contextmanager
    def taken(self, call: Call) -> Iterator[Router]:
        """Within the block the socket is the caller's, and wakes the call."""
        router = self._router or self._open(self.replicator.address(call.settings))
        with self._in_use, call.woken_by(router.socket):
            yield router

    def _open(self, address: str) -> Router:
        router = Router(self._context, ipv6=":" in address)
        for option, value in KEEP_ALIVE.items():
            router.socket.set(option, value)
        try:
            router.socket.bind(tcp_endpoint(address, "*"))
        except zmq.ZMQError as error:
            router.close()
            raise ResourceError(f"cannot listen at {address}: {error.strerror}. See PS_SERVE_ADDRESS") from error
        self._router, self.endpoint = router, router.socket.get_string(zmq.LAST_ENDPOINT)
        self._thread = start_loop("listen", lambda: self._refuse_all(router))
        return router

    def _refuse_all(self, router: Router) -> None:
        while not self._closed.wait(TICK_S):
            with self._in_use:
                while received := router.receive():
                    refuse(router, *received[:2])

    def close(self) -> None:
        self._closed.set()
        if self._thread and self._router:
            self._thread.join()
            self._router.close()


def refuse(router: Router, identity: bytes, header: bytes) -> None:
    """Answer a Hello with no proof, and ignore anything else."""
    with suppress(ProtocolError):
        nonce = wire.decode(Credentials, header).nonce
        router.send(identity, [Credentials(protocol=wire.PROTOCOL, nonce=nonce, proof="").encode()])
