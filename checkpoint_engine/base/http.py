"""The one HTTP client: for engines and for other jobs' services. No secret gets into its errors or into a log."""

import json
import re
from collections.abc import Mapping
from typing import Any

from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError

_SECRET = re.compile(r"(?<=secret=)[0-9a-f]+|(?<=://)[^/\s]+(?=@)")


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

    # Loading certificates takes longer than most of these requests, and an engine is paused meanwhile.
    transport = httpx.HTTPTransport(uds=uds, verify=not url.startswith("http://"))
    try:
        whole = httpx.URL(url)
    except httpx.InvalidURL:  # Its text may quote a password.
        raise UsageError(f"cannot {method} {url.rpartition('@')[2].partition('?')[0]!r}: malformed URL") from None
    shown = f"{method} {shown_url(url)}"
    auth = (whole.username, whole.password) if whole.userinfo else None  # In the URL, httpx would log them.
    try:
        with httpx.Client(transport=transport, timeout=timeout_s, headers=headers, auth=auth) as client:
            response = client.request(method, whole.copy_with(userinfo=b""), json=body)
    except (httpx.LocalProtocolError, UnicodeError):  # Their texts quote the header.
        raise UsageError(f"{shown} cannot be sent: the host's name or a header is malformed") from None
    except httpx.HTTPError as error:
        raise NoAnswerError(redact(f"{shown} failed: {error!r}")) from error
    if not response.is_success:
        refusal = HttpError(redact(f"{shown} answered {response.status_code}: {response.text[:2000]}"))
        refusal.status = response.status_code
        raise refusal
    return response.content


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
    """Fit for an error: without its password and its query."""
    return redact(url.partition("?")[0])


def redact(text: str) -> str:
    """Without the secrets of addresses, which a server may echo, and the passwords of URLs."""
    return _SECRET.sub("***", text)
