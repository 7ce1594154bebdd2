"""Ask an inference server to take an update."""

from collections.abc import Mapping, Sequence

from checkpoint_engine.errors import RemoteError


def request_inference_to_update(
    url: str,
    socket_paths: Mapping[str, str] | Sequence[tuple[str, str]],
    timeout: float = 300.0,
    uds: str | None = None,
) -> None:
    """POST to vLLM's `/collective_rpc`, or a route like it, and return when its workers have.

    Args:
        url: The route's full URL.
        socket_paths: From device ids to addresses, for this server's workers.
        timeout: In seconds.
        uds: A Unix socket to send the request through.
    """
    import httpx  # Workers import this module's package, and need no HTTP client.

    body = {"method": "update_weights_from_ipc", "args": [socket_paths], "timeout": timeout}
    try:
        with httpx.Client(transport=httpx.HTTPTransport(uds=uds), timeout=timeout) as client:
            response = client.post(url, json=body)
    except httpx.HTTPError as error:
        raise RemoteError(f"POST {url} failed: {error!r}") from error
    if not response.is_success:
        raise RemoteError(f"POST {url} answered {response.status_code}: {response.text[:2000]}")
