"""The one HTTP client: for engines and for other jobs' services. No secret gets into its errors or into a log."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError

if TYPE_CHECKING:
    import httpx

_KEEP_ALIVE_S = 4.0  # vLLM and SGLang close a connection that has been idle for 5 s, which could cut off a request.
_SECRET = re.compile(r"(?<=secret=)[0-9a-f]+|(?<=contact=)[\w=-]+|(?<=://)[^/\s]+(?=@)")


class HttpError(RemoteError):
    """A request got an answer that is no success."""

    status: int


def request(
    method: str,
    url: str,
    body: object = None,
    timeout_s: float | None = None,
    uds: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> bytes:
    """Send `body` as JSON, through the Unix socket `uds` if there is one, and return the body of the answer."""
    import httpx  # Workers import this module, and need no HTTP client.

    try:
        whole = httpx.URL(url)
    except httpx.InvalidURL:  # Its text may quote a password.
        raise UsageError(f"cannot {method} {url.rpartition('@')[2].partition('?')[0]!r}: malformed URL") from None
    shown = f"{method} {shown_url(url)}"
    auth = (whole.username, whole.password) if whole.userinfo else None  # In the URL, httpx would log them.
    try:
        limits = {"timeout": httpx.Timeout(timeout_s).as_dict()}
        asking = httpx.Request(method, whole.copy_with(userinfo=b""), json=body, headers=headers, extensions=limits)
        response = _client(uds, whole.scheme == "https", os.getpid()).send(asking, auth=auth)
    except (httpx.LocalProtocolError, UnicodeError):  # Their texts quote the header.
        raise UsageError(f"{shown} cannot be sent: the host's name or a header is malformed") from None
    except httpx.HTTPError as error:
        raise NoAnswerError(redact(f"{shown} failed: {error!r}")) from error
    if not response.is_success:
        refusal = HttpError(redact(f"{shown} answered {response.status_code}: {response.text[:2000]}"))
        refusal.status = response.status_code
        raise refusal
    return response.content


@cache
def _client(uds: str | None, secure: bool, pid: int) -> "httpx.Client":
    """A pool of open connections. Each process has its own, since a forked child must not use its parent's."""
    import httpx

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEP_ALIVE_S)
    # Loading certificates takes longer than most of these requests, so it is done only where they are needed.
    return httpx.Client(transport=httpx.HTTPTransport(uds=uds, verify=secure, limits=limits))


def send(
    method: str,
    url: str,
    body: object,
    timeout_s: float | None,
    uds: str | None,
    headers: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Like `request`, but returns the JSON object that the server answers with, or else an empty one."""
    content = request(method, url, body, timeout_s, uds, headers)
    try:
        answer = json.loads(content)
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}


def shown_url(url: str) -> str:
    """The URL without its password and its query, safe to show in an error."""
    return redact(url.partition("?")[0])


def redact(text: str) -> str:
    """Mask the passwords of URLs and the secrets in workers' addresses, which a server may echo."""
    return _SECRET.sub("***", text)


def is_absence(error: BaseException) -> bool:
    """Whether a request's error may only mean that its server is not up."""
    return isinstance(error, NoAnswerError) or (isinstance(error, HttpError) and error.status >= 500)
