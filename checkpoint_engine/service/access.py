"""Who may call the service, and which files they may name."""

import hmac
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import HTTPException, Request

from checkpoint_engine.cluster.rendezvous import is_loopback
from checkpoint_engine.errors import UsageError


class ForbiddenError(UsageError):
    """A file outside the folders that the service may read."""


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    folders: Sequence[Path] = ()  # Resolved. None at all means any.
    on_tcp: bool = False

    async def admit(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.token.encode()):
                raise HTTPException(401, "a bearer token is needed", {"WWW-Authenticate": "Bearer"})
        elif self.on_tcp and ("Origin" in request.headers or not is_loopback(request.url.hostname or "")):
            # Loopback is within reach of any web page that the host's browser shows.
            raise HTTPException(
                403, "without a token, only requests for localhost, and none from a browser, are served"
            )

    def checked(self, files: Sequence[str]) -> Iterator[Path]:
        """Lazy, so that a refusal counts as a failed register, and the other ranks' parts do not ship alone."""
        for file in files:
            if "\0" in file:
                raise UsageError(f"{file!r} is not a path")
            path = Path(file).expanduser()
            for inner in _reachable(path) if self.folders else ():
                if not any(Path(os.path.realpath(inner)).is_relative_to(folder) for folder in self.folders):
                    raise ForbiddenError(f"{inner} lies outside the folders given by --allow-dir")
            yield path


def _reachable(path: Path) -> Iterator[Path]:
    """A path and, link by link, all that an index in it could name."""
    yield path
    seen = set()
    for parent, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        seen.add(real)
        yield from (Path(parent, name) for name in folders + files)
