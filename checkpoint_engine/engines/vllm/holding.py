"""Middleware for a vLLM server that starts on dummy weights."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL

Scope = MutableMapping[str, Any]
App = Callable[[Scope, Any, Any], Awaitable[None]]

_POLL_S = 0.05
_CONTROL = (  # The path prefixes of the POST routes that do not run the model.
    *("/collective_rpc", "/pause", "/resume", "/sleep", "/wake_up", "/reset_", "/release_", "/abort_"),
    *("/init_weight", "/start_", "/stop_", "/update_weight", "/finish_weight"),
    *("/ping", "/tokenize", "/detokenize", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
)


class HoldUntilUpdated:
    """For vLLM's `--middleware`: requests that would run the model wait until the first update has succeeded.

    It watches the engine's weight version, so it works in each of several API servers. It needs vLLM 0.27 or later.
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._updated = False
        self._asking = asyncio.Lock()  # One waiting request asks for all.

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if not self._updated and scope["type"] != "lifespan":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if scope.get("method", "POST") == "POST" and not path.startswith(_CONTROL):
                await self._until_updated(scope["app"].state.engine_client)
        await self._app(scope, receive, send)

    async def _until_updated(self, engine: Any) -> None:
        async with self._asking:
            while not self._updated:
                self._updated = await engine.get_weight_version() not in (INITIAL, INCOMPLETE)
                await asyncio.sleep(0 if self._updated else _POLL_S)
