"""`VllmEngine`: the client of a server, unless its argument needs the client of an object."""

from typing import Any, cast

from typing_extensions import Self

from checkpoint_engine.fleet.vllm.objects import ObjectClient
from checkpoint_engine.fleet.vllm.server import ServerClient


class VllmEngine(ServerClient):
    """A vLLM engine, as a target of `publish` and `update`. This package must be installed beside it.

    Args:
        url: A server's root, with or without `/v1`. Or an `LLM`, an `AsyncLLM`, or a Ray actor that acts as either.
        pause: Requests in flight finish on the old weights ("wait"), go on with the new ("keep"), or end ("abort").
        wake: The server may be asleep. Its weights are woken before the update, and the rest after.
        headers: Sent with every request, such as `Authorization`.
        uds: A Unix socket to send requests through.
    """

    def __new__(cls, url: Any = None, **options: Any) -> Self:
        if hasattr(url, "collective_rpc"):
            return cast("Self", ObjectClient(url, **options))
        return super().__new__(cls)


VllmEngine.register(ObjectClient)
