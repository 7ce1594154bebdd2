"""Ask an inference server to take an update."""

from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint_engine.base.http import HttpError, redact, send
from checkpoint_engine.errors import WorkerError

__all__ = ["Handles", "HttpError", "redact", "request_inference_to_update", "rpc_results", "send"]

Handles = Mapping[str, str] | Sequence[Sequence[str]]
"""From device ids to addresses: a dict, or a list of pairs."""


def request_inference_to_update(
    url: str, socket_paths: Handles, timeout: float = 300.0, uds: str | None = None
) -> None:
    """POST to vLLM's `/collective_rpc`, or a route like it, and wait for the workers. Raises if any of them failed.

    Args:
        url: The route's full URL.
        socket_paths: Maps the device id of each of this server's workers to the address of its rank.
        timeout: In seconds.
        uds: A Unix socket to send the request through.
    """
    body = {"method": "update_weights_from_ipc", "args": [socket_paths], "timeout": timeout}
    rpc_results(send("POST", url, body, timeout, uds))


def rpc_results(answer: Mapping[str, Any]) -> list[Any]:
    """What each worker returned from `/collective_rpc`. Their errors come as values, and are raised here."""
    results = list(answer.get("results") or ())
    for result in results:
        if isinstance(result, dict) and result.get("error"):
            raise WorkerError(redact(str(result["error"])))
    return results
