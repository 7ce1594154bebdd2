"""Requests to an engine's HTTP server."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from checkpoint_engine.base import http
from checkpoint_engine.errors import NoAnswerError, UsageError
from checkpoint_engine.fleet.engine import UnfitError
from checkpoint_engine.update.address import Contact
from checkpoint_engine.update.messages import HttpStep

LOAD_BALANCER = "several engines answer at this URL, as behind a load balancer: pass each replica's own URL"

_PROBES = 6


class HttpClient:
    def __init__(self, url: object, headers: Mapping[str, str] | None, uds: str | None) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")) or not urlsplit(url).hostname:
            raise UsageError(http.redact(f"an engine's URL is like 'http://localhost:8000', not {url!r}"))
        try:
            headers = dict(headers or {})
        except (TypeError, ValueError):  # The value stays out of the text, since it may be a key.
            raise UsageError("headers must be a dict, such as {'Authorization': 'Bearer <key>'}") from None
        url = url.rstrip("/")
        if urlsplit(url).path.endswith("/v1"):  # OpenAI's clients take such a URL. The control routes lie above it.
            url = url.removesuffix("/v1")
        self._url, self._headers, self._uds = url, headers, None if uds is None else str(uds)

    def __str__(self) -> str:
        return repr(http.redact(self._url)) + (f", uds={self._uds!r}" if self._uds else "")

    @property
    def contact(self) -> Contact:
        return Contact(url=self._url, headers=self._headers, uds=self._uds)

    @property
    def is_local(self) -> bool:
        host = urlsplit(self._url).hostname or ""
        return bool(self._uds) or host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")

    def send(self, route: str, timeout_s: float | None, body: object = None, optional: bool = False) -> dict[str, Any]:
        """`route` is like "GET /health". An `optional` one may be absent, and then gives an empty answer."""
        method, path = route.split()
        try:
            return http.send(method, self._url + path, body, timeout_s, self._uds, self._headers)
        except http.HttpError as error:
            if optional and error.status == 404:
                return {}
            raise

    def read(self, path: str, timeout_s: float) -> bytes:
        return http.request("GET", self._url + path, None, timeout_s, self._uds, self._headers)

    def take(self, steps: list[HttpStep], timeout_s: float | None) -> None:
        for step in steps:
            self.send(step.route, timeout_s, step.body)

    def require_single(self, identity: str, identify: "Callable[[HttpClient], str]") -> None:
        """Ask who answers, on one new connection after another, since a load balancer may choose by connection."""
        closing = HttpClient(self._url, {**self._headers, "Connection": "close"}, self._uds)
        found = {identify(closing) for _ in range(_PROBES)}
        if len(found) > 1:
            raise UnfitError(LOAD_BALANCER)
        if found != {identity}:
            raise NoAnswerError("it has just restarted")
