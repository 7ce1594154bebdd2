"""Ask an inference server to take an update."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint_engine.errors import RemoteError, WorkerError

Handles = Mapping[str, str] | Sequence[Sequence[str]]
"""From device ids to addresses: a dict, or a list of pairs."""

_SECRET = re.compile(r"(?<=secret=)[0-9a-f]+|(?<=://)[^/\s]+(?=@)")


class HttpError(RemoteError):
    status: int | None = None  # None if nothing answered.


def request_inference_to_update(
    url: str, socket_paths: Handles, timeout: float = 300.0, uds: str | None = None
) -> None:
    """POST to vLLM's `/collective_rpc`, or a route like it, and return when its workers have. Raises if they failed.

    Args:
        url: The route's full URL.
        socket_paths: From device ids to addresses, for this server's workers.
        timeout: In seconds.
        uds: A Unix socket to send the request through.
    """
    body = {"method": "update_weights_from_ipc", "args": [socket_paths], "timeout": timeout}
    rpc_results(send("POST", url, body, timeout, uds))


def send(
    method: str,
    url: str,
    body: object,
    timeout_s: float | None,
    uds: str | None,
    headers: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The JSON object that a server answers with, or an empty one."""
    import httpx  # Workers import this module, and need no HTTP client.

    # Loading certificates takes longer than most of these requests, and an engine is paused meanwhile.
    transport = httpx.HTTPTransport(uds=uds, verify=not url.startswith("http://"))
    try:
        with httpx.Client(transport=transport, timeout=timeout_s, headers=headers) as client:
            response = client.request(method, json=body, **split_credentials(url))
    except httpx.LocalProtocolError:  # Its text quotes the header.
        raise RemoteError(redact(f"{method} {url} cannot be sent: a header is malformed")) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise HttpError(redact(f"{method} {url} failed: {error!r}")) from error
    if not response.is_success:
        refusal = HttpError(redact(f"{method} {url} answered {response.status_code}: {response.text[:2000]}"))
        refusal.status = response.status_code
        raise refusal
    try:
        answer = response.json()
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}


def split_credentials(url: str) -> dict[str, Any]:
    """As arguments for httpx, which would log a password that is in the URL."""
    import httpx

    whole = httpx.URL(url)
    return {"url": whole.copy_with(userinfo=b""), "auth": (whole.username, whole.password) if whole.userinfo else None}


def rpc_results(answer: Mapping[str, Any]) -> list[Any]:
    """What each worker returned from `/collective_rpc`. Their errors come as values, and are raised here."""
    results = list(answer.get("results") or ())
    for result in results:
        if isinstance(result, dict) and result.get("error"):
            raise WorkerError(redact(str(result["error"])))
    return results


def redact(text: str) -> str:
    """Without the secrets of addresses, which a server may echo, and the passwords of URLs."""
    return _SECRET.sub("***", text)
