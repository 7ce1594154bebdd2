"""The string that a worker is given: where its rank listens, what the worker is called for, and their secret."""

import base64
import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

from checkpoint_engine.base import wire
from checkpoint_engine.errors import UsageError

Operation = Literal["update", "open", "survey", "check", "load", "restore", "visit"]
"""What one call into a worker does. "update" is a whole session. The others are steps of one that spans calls."""
OPENING = ("open", "visit")
"""The operations that only begin such a session, and need nothing of the engine."""

_FORM = re.compile(
    r"(?P<endpoint>ipc://[@/].*|tcp://(?:[0-9.]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5})"
    r"\?server=(?P<server>[0-9a-f]{8})&ticket=(?P<ticket>[0-9a-f]{8})"
    r"&timeout=(?P<timeout>\d+(?:\.\d+)?(?:e[-+]\d+)?)"
    rf"&operation=(?P<operation>{'|'.join(get_args(Operation))})&engine=(?P<engine>\d+)"
    r"(?:&contact=(?P<contact>[\w=-]+))?&secret=(?P<secret>[0-9a-f]{32})",
    re.DOTALL,
)


class Contact(wire.Message):
    """How the trainer reaches an engine's HTTP server.

    The headers may hold a key, so this travels in the request to that server, and never over a session.
    """

    url: str
    headers: dict[str, str]
    uds: str | None


@dataclass(frozen=True)
class Address:
    """A rank's listener, and a ticket that admits some workers to one update there."""

    endpoint: str  # A Unix socket for a worker on the rank's device, and TCP for remote workers.
    server: str
    timeout_s: float
    ticket: str = field(default_factory=lambda: secrets.token_hex(4))
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    operation: Operation = "update"
    engine: int = 0  # The position in the update of the engine that was sent this address.
    contact: Contact | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not isinstance(text, str) or not (match := _FORM.fullmatch(text)):
            raise UsageError(
                "zmq_handle must be one of the addresses that ParameterServer.update gave to req_func, and the "
                "server must run this package too, in the same release (the checkpoint-engine on PyPI speaks "
                "another protocol)"
            )
        return cls(
            endpoint=match["endpoint"],
            server=match["server"],
            timeout_s=float(match["timeout"]),
            ticket=match["ticket"],
            secret=match["secret"],
            operation=cast(Operation, match["operation"]),
            engine=int(match["engine"]),
            contact=wire.decode(Contact, base64.urlsafe_b64decode(match["contact"])) if match["contact"] else None,
        )

    def reveal(self) -> str:
        contact = f"&contact={base64.urlsafe_b64encode(self.contact.encode()).decode()}" if self.contact else ""
        return (
            f"{self.endpoint}?server={self.server}&ticket={self.ticket}&timeout={self.timeout_s:g}"
            f"&operation={self.operation}&engine={self.engine}{contact}&secret={self.secret}"
        )

    @property
    def paired(self) -> bool:
        """Whether this address is for the worker on the rank's own device."""
        return self.endpoint.startswith("ipc://")

    def inbox(self, token: str) -> str:
        """The name of a paired worker's socket for receiving descriptors."""
        return re.sub("^@", "\0", f"{self.endpoint.removeprefix('ipc://')}.{token}")

    def proof(self, side: Literal["rank", "worker"], nonce: str) -> str:
        return hmac.new(self.secret.encode(), f"{side} {nonce}".encode(), "sha256").hexdigest()

    def proves(self, side: Literal["rank", "worker"], nonce: str, proof: str) -> bool:
        return hmac.compare_digest(self.proof(side, nonce).encode(), proof.encode())
