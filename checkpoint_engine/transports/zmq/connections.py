"""A remote worker's connections to ranks and peers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.transports.zmq.crew import crew_size


class Connections:
    """A pool of connections, each lent to one thread at a time. They are made on demand, and outlast an update."""

    def __init__(self) -> None:
        self._idle: dict[str, list[Connection]] = {}

    @contextmanager
    def borrow(self, endpoint: str, name: str, waiter: Waiter) -> Iterator[Connection]:
        """Lend a connection for the `with` block, which must read every reply to its end."""
        kept = self._take(endpoint)
        connection = kept or Connection(endpoint, name, waiter)
        try:
            connection.waiter = waiter
            if kept is None:
                connection.greet()
                connection.await_greeting()
            yield connection
            if connection.more:
                raise connection.malformed()
        except BaseException:
            connection.close()
            raise
        self._idle.setdefault(endpoint, []).append(connection)

    def _take(self, endpoint: str) -> Connection | None:
        with suppress(KeyError, IndexError):
            while not (connection := self._idle[endpoint].pop()).idle:
                connection.close()
            return connection
        return None

    def trim(self) -> None:
        """Between downloads, close the connections whose other end has gone, and each endpoint's surplus ones."""
        most = -(-2 * crew_size() // max(1, len(self._idle)))
        for endpoint, connections in list(self._idle.items()):
            kept = [connection for connection in connections[-most:] if connection.idle]
            for connection in set(connections) - set(kept):
                connection.close()
            connections[:] = kept
            if not kept:
                del self._idle[endpoint]

    def close(self) -> None:
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()
