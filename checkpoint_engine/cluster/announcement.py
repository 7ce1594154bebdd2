"""How rank 0 tells the other ranks where it listens, through the store of torch's default process group.

Only the store is used, so there is no collective on the group. A store call can block for the group's whole timeout, so
each one runs on a background thread.
"""

import secrets
import socket
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.process import host_id
from checkpoint_engine.base.sockets import is_loopback
from checkpoint_engine.base.threads import Background
from checkpoint_engine.errors import PeerDiedError, ProtocolError

KEY = "checkpoint_engine/rendezvous"
LOOPBACK = "127.0.0.1"

_WITHDRAWAL_S = 5


@dataclass(frozen=True)
class StoreMaster:
    """A rendezvous whose port rank 0 chooses, and announces in `store`."""

    store: dist.Store
    address: str | None  # `master_addr` or MASTER_ADDR, if either is set.
    fallback_port: int | None  # MASTER_PORT + 1, for ranks that turn out not to share rank 0's store.

    def own_address(self) -> str:
        """On rank 0: the address at which the other ranks can reach it."""
        if self.address:
            return self.address
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if not isinstance(store, dist.TCPStore) or store.host in ("", "0.0.0.0", "::"):
            return socket.gethostname()
        if is_loopback(store.host):
            return LOOPBACK
        # The store may be on another host, so ask for the route to it. Connecting a datagram socket sends nothing.
        with suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                if not is_loopback(source := str(probe.getsockname()[0])):
                    return source
        return store.host

    def raise_if_stranded(self, store_call: "Future[None] | Future[bytes]") -> None:
        """A failed store ends the rendezvous, unless the ranks can still meet at the fallback port."""
        if self.fallback_port is None and store_call.done() and (error := store_call.exception()):
            raise PeerDiedError(
                f"the store of the default process group failed before all ranks had met: {error}. "
                "To meet without it, pass master_port="
            ) from error


class Announcement(wire.Message):
    address: str
    port: int
    host: str  # Rank 0's `host_id`.
    fallback_port: int | None
    token: str  # New for each rendezvous: a killed rank 0 leaves its announcement behind, and ports are reused.


class Announcer:
    """Keeps rank 0's announcement in the store until `close`."""

    def __init__(self, master: StoreMaster, address: str, port: int) -> None:
        self.token = secrets.token_hex(16)
        self._master, self._closed = master, threading.Event()
        text = Announcement(
            address=address, port=port, host=host_id(), fallback_port=master.fallback_port, token=self.token
        ).model_dump_json()

        def announce() -> None:
            master.store.set(KEY, text)
            self._closed.wait()
            master.store.compare_set(KEY, text, "")  # Unlike a deletion, this cannot remove a later announcement.

        self._future = Background("announcer", announce).future

    def check(self) -> None:
        self._master.raise_if_stranded(self._future)

    def close(self) -> None:
        self._closed.set()
        wait([self._future], _WITHDRAWAL_S)


class AnnouncementReader:
    """Polls the store on a rank other than rank 0."""

    def __init__(self, master: StoreMaster) -> None:
        self._master = master
        self._read: Future[bytes] | None = None

    def poll(self) -> Announcement | None:
        """The announcement in the store, which may be stale. None if there is none, or the store is slow to answer."""
        master = self._master
        # `get` would wait for a missing key. A comparison that never matches returns the current value at once.
        read = self._read = self._read or Background("store", lambda: master.store.compare_set(KEY, "-", "-")).future
        if not wait([read], TICK_S).done:
            return None
        if read.exception():
            master.raise_if_stranded(read)
            return None
        self._read = None
        with suppress(ProtocolError):
            found = wire.decode(Announcement, read.result())
            # Members of one group that were given different values of MASTER_PORT belong to different servers.
            if len({found.fallback_port, master.fallback_port} - {None}) < 2:
                return found
        return None
