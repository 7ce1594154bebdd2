"""Who may call the service, how much they may send, and which files they may name."""

import hmac
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from checkpoint_engine.base.sockets import is_loopback
from checkpoint_engine.errors import SourceError, UsageError

HEALTH_ROUTE = "/v1/healthz"
MAX_BODY_BYTES = 16 << 20  # Room for an `only` that names 140,000 tensors.


class ForbiddenError(UsageError):
    """A file outside the folders that the service may read."""


@dataclass(frozen=True)
class Access:
    """The service's rules for callers and for files."""

    token: str | None = field(default=None, repr=False)
    folders: Sequence[Path] = ()  # Resolved paths. If there are none, any file may be read.
    on_tcp: bool = False

    def admit(self, headers: Headers) -> None:
        if self.token is not None:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), os.fsencode(self.token)):
                raise HTTPException(401, "a bearer token is needed", {"WWW-Authenticate": "Bearer"})
        elif self.on_tcp and ("Origin" in headers or not _names_loopback(headers.get("Host", "localhost"))):
            # Loopback is within reach of any web page that the host's browser shows.
            raise HTTPException(
                403, "without a token, only requests for localhost, and none from a browser, are served"
            )

    def checked(self, files: Sequence[str]) -> Iterator[Path]:
        """Yield each file's path, and raise for one that is forbidden or missing.

        The check is lazy so that a refusal counts as a failed registration. The other ranks' parts are then not sent
        alone.
        """
        for path in map(_as_path, files):
            for inner in _reachable(path) if self.folders else ():
                if not any(Path(os.path.realpath(inner)).is_relative_to(folder) for folder in self.folders):
                    raise ForbiddenError(f"{inner} lies outside the folders given by --allow-dir")
            try:
                path.stat()
            except OSError as error:
                raise SourceError(f"cannot read {path}: {error.strerror}") from None
            yield path


class Guard:
    """ASGI middleware that judges a request by its head, before it is routed and before any of its body is read.

    It also leaves each part of the path escaped, so that a slash in a checkpoint's name does not count in routing.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = "/".join(quote(unquote_to_bytes(part), safe="") for part in scope["raw_path"].split(b"/"))
        headers, received = Headers(scope=scope), 0
        try:
            if (scope["method"], path) != ("GET", HEALTH_ROUTE):
                self._access.admit(headers)
            _require_small(int(headers.get("Content-Length", 0)))
        except HTTPException as error:
            return await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)

        async def receive_counted() -> Message:
            """A chunked body has no length in its head."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _require_small(received)
            return message

        return await self._app({**scope, "path": path}, receive_counted, send)


def _require_small(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"a request's body may have at most {MAX_BODY_BYTES >> 20} MiB")


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False


def _as_path(file: str) -> Path:
    try:
        if b"\0" not in os.fsencode(file):
            return Path(file).expanduser()
    except UnicodeError:
        pass
    except RuntimeError:
        raise UsageError(f"{file!r} starts with the home folder of a user who does not exist") from None
    raise UsageError(f"{file!r} is not a path")


def _reachable(path: Path) -> Iterator[Path]:
    """A path and everything beneath it, following symbolic links: all that an index file in it could name."""
    yield path
    seen = set()
    for parent, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        seen.add(real)
        yield from (Path(parent, name) for name in folders + files)
