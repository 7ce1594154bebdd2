"""What an update needs of an inference server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import PositiveInt

from checkpoint_engine import api
from checkpoint_engine.base import wire
from checkpoint_engine.errors import UsageError

INITIAL = "default"
"""An engine's weight version before its first update."""
INCOMPLETE = "incomplete"
"""An engine's weight version during an update, and after one that could not be undone."""
REMOTE = "remote-"
"""With a number, what stands in place of a device id beside a ticket for remote workers."""


class Status(wire.Message):
    workers: PositiveInt
    device_ids: list[str]  # Of the first workers, as far as the engine tells them.
    version: str
    paused: bool
    can_pause: bool = True
    can_dry_run: bool = False
    quantised: bool = False  # Then a dry run can tell which tensors it needs in FP8.
    can_be_remote: bool = False  # Its workers find a ticket under `REMOTE`, not only under their devices' ids.
    elsewhere: bool = False  # No rank is to serve any of its workers.

    @property
    def serving(self) -> bool:
        return not self.paused and self.version != INCOMPLETE


class Engine(ABC):
    """The methods are called in the order given here. Each blocks, and raises if the server refuses."""

    def __init__(self, url: str, *, headers: Mapping[str, str] | None = None, uds: str | None = None) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
            raise UsageError(api.redact(f"an engine's URL is like 'http://localhost:8000', not {url!r}"))
        self._url = url.rstrip("/")
        self._headers = dict(headers or {})
        self._uds = None if uds is None else str(uds)

    def __repr__(self) -> str:
        uds = f", uds={self._uds!r}" if self._uds else ""
        return f"{type(self).__name__}({api.redact(self._url)!r}{uds})"

    @property
    def is_local(self) -> bool:
        """Whether the same URL means another server on another host."""
        host = urlsplit(self._url).hostname or ""
        return bool(self._uds) or host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")

    def check_thread(self, background: bool) -> None:  # noqa: B027
        """Raises if it cannot be updated while the calling thread waits or, with `background`, while that goes on."""

    @abstractmethod
    def status(self, timeout_s: float) -> Status:
        """Raises a `NoAnswerError`, or an `HttpError` of 500 or more, if the server is not up yet."""

    def check_adapter(self, name: str, timeout_s: float) -> None:
        """Raises unless it can serve a LoRA adapter under this name."""
        raise UsageError("it takes no adapters: leave out adapter=, and the adapter is merged into the weights")

    def dry_run(self, handles: dict[str, str]) -> None:
        """Have the workers answer a dry run, while the server serves. Called only if its status says that it can."""
        raise NotImplementedError

    @abstractmethod
    def pause(self, status: Status, timeout_s: float) -> None:
        """Stop answering requests, and make the weights writable."""

    @abstractmethod
    def load(self, handles: dict[str, str]) -> None:
        """Have the workers take the update. No timeout: it lasts while ranks see progress, and they keep watch."""

    def serve_adapter(self, name: str, timeout_s: float) -> None:
        """Let requests name the adapter that the workers have been given."""
        raise NotImplementedError

    def undo_adapter(self, name: str, timeout_s: float) -> None:
        """After a failure: go back to what it served under this name."""
        raise NotImplementedError

    @abstractmethod
    def flush(self, timeout_s: float) -> None:
        """Drop all that was computed from other weights."""

    @abstractmethod
    def set_version(self, version: str, timeout_s: float) -> None: ...

    @abstractmethod
    def resume(self, timeout_s: float) -> None: ...

    def _send(self, route: str, timeout_s: float | None, body: object = None, optional: bool = False) -> dict[str, Any]:
        """`route` is like "GET /health". An `optional` one may be absent, as from an older release."""
        method, path = route.split()
        try:
            return api.send(method, self._url + path, body, timeout_s, self._uds, self._headers)
        except api.HttpError as error:
            if optional and error.status == 404:
                return {}
            raise
