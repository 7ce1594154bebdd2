"""The HTTP server's part in a start. While it has no weights, control routes answer and health routes say 503."""

import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from sglang.srt.entrypoints import http_server

from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.start import gate

logger = logging.getLogger(__name__)

_POLL_S = 0.1


@around(http_server.app.router, "lifespan_context")
@asynccontextmanager
async def _catch_up_before_listening(original: Callable[..., Any], app: Any) -> AsyncIterator[Any]:
    async with original(app) as state:
        await gate.catch_up(http_server._global_state.tokenizer_manager)
        yield state


@around(http_server, "_wait_and_warmup")
def _warm_up_with_weights(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """SGLang ends a server whose warm-up request times out. It also joins this thread as it shuts down."""
    manager = http_server._global_state.tokenizer_manager
    if not gate.is_gated(manager):
        return original(*args, **kwargs)

    def wait_and_warm_up() -> None:
        while manager.is_pause:
            time.sleep(_POLL_S)
        original(*args, **kwargs)

    return threading.Thread(target=wait_and_warm_up, name="warm-up", daemon=True).start()


@around(http_server, "execute_warmups")
async def _skip_if_empty(original: Callable[..., Any], mode: str, names: list[str], manager: Any) -> None:
    """These requests come before the server listens, so no update could end their wait."""
    if await gate.is_empty(manager):
        logger.warning("--warmups is skipped, since the engine has no weights yet")
    else:
        await original(mode, names, manager)
