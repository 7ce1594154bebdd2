"""The socket at which workers call a rank. They stay connected from one update to the next."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.sockets import KEEP_ALIVE, Router, tcp_endpoint
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import ProtocolError, ResourceError, UsageError
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Credentials, Letter, Ping

_MAX_SOCKET_NAME_BYTES = 107
_INBOX_SUFFIX_BYTES = 9


class Listener:
    """One ZeroMQ socket, with a Unix address for the paired worker and a TCP one for remote workers.

    Each address is bound when it is first needed. Between updates a thread refuses workers that call late, so that no
    engine is left waiting.
    """

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", serve_address: Callable[[Settings], str]) -> None:
        """`serve_address` gives the IP address at which remote workers reach this rank."""
        self.server = secrets.token_hex(4)
        self._context, self._serve_address = context, serve_address
        self._router: Router | None = None
        self._unix_endpoints: dict[Path | None, str] = {}  # By PS_SOCKET_DIR.
        self._tcp_endpoint = ""
        self._in_use = threading.Lock()
        self._cleanup = ExitStack()

    @property
    def router(self) -> Router:
        """The socket, which is created on first use. Use it only within `taken`."""
        if self._router is None:
            router, closed = Router(self._context), threading.Event()
            self._router = router
            for option, value in KEEP_ALIVE.items():
                router.socket.set(option, value)
            self._cleanup.callback(router.close)
            self._cleanup.callback(start_loop("listen", lambda: self._refuse_all(router, closed)).join)
            self._cleanup.callback(closed.set)
        return self._router

    @contextmanager
    def taken(self, call: Call) -> Iterator[None]:
        """Within the block the socket is the caller's, and its input wakes the cluster's calls."""
        with self._in_use, call.woken_by(self.router.socket):
            yield

    def new_address(self, call: Call, paired: bool) -> Address:
        endpoint = self._bind_unix(call.settings.socket_dir) if paired else self._bind_tcp(call.settings)
        return Address(endpoint, self.server, call.timeout_s)

    def _bind_unix(self, parent: Path | None) -> str:
        """Bind the Unix address, once. Its name is no secret, since anyone on the host can list abstract sockets."""
        if parent not in self._unix_endpoints:
            name = f"@checkpoint-engine-{self.server}" if parent is None else f"{self._folder_in(parent)}/{self.server}"
            if (excess := len(name.encode()) + _INBOX_SUFFIX_BYTES - _MAX_SOCKET_NAME_BYTES) > 0:
                raise UsageError(f"PS_SOCKET_DIR is {excess} bytes too long to hold a socket")
            self.router.socket.bind(f"ipc://{name}")
            self._unix_endpoints[parent] = f"ipc://{name}"
        return self._unix_endpoints[parent]

    def _folder_in(self, parent: Path) -> str:
        try:
            parent = parent.expanduser().absolute()
            parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="ce-", dir=parent)
        except OSError as error:
            raise UsageError(f"PS_SOCKET_DIR={str(parent)!r}: {error.strerror}") from error
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _bind_tcp(self, settings: Settings) -> str:
        if not self._tcp_endpoint:
            address, socket = self._serve_address(settings), self.router.socket
            socket.set(zmq.IPV6, ":" in address)
            try:
                socket.bind(tcp_endpoint(address, "*"))
            except zmq.ZMQError as error:
                raise ResourceError(f"cannot listen at {address}: {error.strerror}. See PS_SERVE_ADDRESS") from error
            self._tcp_endpoint = socket.get_string(zmq.LAST_ENDPOINT)
        return self._tcp_endpoint

    def reaches(self, identity: bytes, process: Process) -> bool:
        """Ping a worker. False if its connection is closed or its process has ended."""
        return self.router.send(identity, Letter.frames_of(Ping())) and not process.dead

    def refuse(self, identity: bytes, frame: bytes) -> None:
        """Refuse a Hello by replying with an empty proof. Any other message is ignored."""
        with suppress(ProtocolError):
            refusal = wire.decode(Credentials, frame).model_copy(update={"protocol": wire.PROTOCOL, "proof": ""})
            self.router.send(identity, [refusal.encode()])

    def _refuse_all(self, router: Router, closed: threading.Event) -> None:
        while not closed.wait(TICK_S):
            if self._in_use.acquire(blocking=False):
                try:
                    while received := router.receive():
                        self.refuse(*received[:2])
                finally:
                    self._in_use.release()

    def close(self) -> None:
        self._cleanup.close()
