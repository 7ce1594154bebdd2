"""The string that a worker is given: where its rank listens, and the secret that both must know."""

import hmac
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from checkpoint_engine.errors import UsageError

_MAX_SOCKET_NAME_BYTES = 107
_INBOX_SUFFIX_BYTES = 9
_FORM = re.compile(
    r"(?:ipc://(?=[@/])|(?P<listener>tcp://(?:[0-9.]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5})/(?=[0-9a-f]))"
    r"(?P<name>(?:@checkpoint-engine-|/.*/|)(?P<server>[0-9a-f]{8})-[0-9a-f]{8})"
    r"\?timeout=(?P<timeout>\d+(?:\.\d+)?(?:e[-+]\d+)?)&secret=(?P<secret>[0-9a-f]{32})",
    re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    """A Unix socket for one update; or, for remote workers, a *ticket* to one update at a rank's TCP listener."""

    name: str  # Abstract if it starts with "@". Anyone on the host can list such names, so it is no secret.
    server: str
    timeout_s: float
    secret: str = field(repr=False)
    listener: str | None = None  # Of a ticket.

    @classmethod
    def new(cls, server: str, folder: Path | None, timeout_s: float) -> "Address":
        """Each update has its own, since ZeroMQ frees a name only some time after closing it."""
        name = ("@checkpoint-engine-" if folder is None else f"{folder}/") + f"{server}-{secrets.token_hex(4)}"
        if (excess := len(name.encode()) + _INBOX_SUFFIX_BYTES - _MAX_SOCKET_NAME_BYTES) > 0:
            raise UsageError(f"PS_SOCKET_DIR is {excess} bytes too long to hold a socket")
        return cls(name, server, timeout_s, secrets.token_hex(16))

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not isinstance(text, str) or not (match := _FORM.fullmatch(text)):
            raise UsageError(
                "zmq_handle must be one of the addresses that ParameterServer.update gave to req_func, and the "
                "server must run this package too (the checkpoint-engine on PyPI speaks another protocol)"
            )
        return cls(match["name"], match["server"], float(match["timeout"]), match["secret"], match["listener"])

    @property
    def endpoint(self) -> str:
        return self.listener or f"ipc://{self.name}"

    def reveal(self) -> str:
        place = f"{self.listener}/{self.name}" if self.listener else self.endpoint
        return f"{place}?timeout={self.timeout_s:g}&secret={self.secret}"

    def inbox(self, token: str) -> str:
        """The name of a worker's socket for receiving descriptors."""
        return re.sub("^@", "\0", f"{self.name}.{token}")

    def proof(self, side: Literal["rank", "worker"], nonce: str) -> str:
        return hmac.new(self.secret.encode(), f"{side} {nonce}".encode(), "sha256").hexdigest()

    def proves(self, side: Literal["rank", "worker"], nonce: str, proof: str) -> bool:
        return hmac.compare_digest(self.proof(side, nonce).encode(), proof.encode())
