"""An `sglang.Engine`'s part in a start. Its tokenizer manager learns of the workers' state in the first call."""

from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints.engine import Engine

from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.start import gate
from checkpoint_engine.errors import UsageError


@around(Engine, "get_model_info")
def _catch_up_first(original: Callable[[Any], Any], engine: Any) -> Any:
    if gate.is_gated(manager := engine.tokenizer_manager) and manager.event_loop is None:
        if engine.loop.is_running():
            engine.loop.call_soon_threadsafe(manager.auto_create_handle_loop)
        else:
            engine.loop.run_until_complete(gate.catch_up(manager))
    return original(engine)


def _refuse_if_empty(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """A blocking call would wait for an update that its own thread has yet to make."""
    manager = engine.tokenizer_manager
    if gate.is_gated(manager) and manager.is_pause and engine.loop.run_until_complete(gate.is_empty(manager)):
        raise UsageError("the engine has no weights yet: first publish to it, or start it with PS_METAS")
    return original(engine, *args, **kwargs)


for _name in ("generate", "encode", "rerank", "score"):
    around(Engine, _name)(_refuse_if_empty)
