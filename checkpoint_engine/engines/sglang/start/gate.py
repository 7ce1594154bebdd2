"""A tokenizer manager's part in a start: it admits no request until the workers have told it that they have weights.

A manager may start at any time, as one of several does, and it can ask the workers only once it has an event loop.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.tokenizer_manager import TokenizerManager

from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL
from checkpoint_engine.engines.sglang import pausing
from checkpoint_engine.engines.sglang.calls import call_workers
from checkpoint_engine.engines.sglang.contract import ENTRY, WorkerDescription
from checkpoint_engine.engines.sglang.frontend import Frontend  # The hooks below must wrap those of this module.
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.start import is_started_by_us

_ASKING = "_checkpoint_engine_start"  # The manager's task that asks the workers, or None until it has a loop.


@around(TokenizerManager, "init_weight_update")
def _close(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if is_started_by_us():
        manager.is_pause, vars(manager)[_ASKING] = True, None


@around(TokenizerManager, "auto_create_handle_loop")
def _begin_asking(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if is_gated(manager) and vars(manager)[_ASKING] is None:
        vars(manager)[_ASKING] = manager.event_loop.create_task(_follow_workers(manager))


def is_gated(manager: Any) -> bool:
    return _ASKING in vars(manager)


async def catch_up(manager: Any) -> None:
    """Wait until the manager reports the workers' version, and is paused only if they are."""
    if is_gated(manager):
        manager.auto_create_handle_loop()
        await asyncio.shield(vars(manager)[_ASKING])


async def is_empty(manager: Any) -> bool:
    await catch_up(manager)
    return is_gated(manager) and manager.is_pause and any(await call_workers(manager, "is_empty"))


async def _follow_workers(manager: Any) -> None:
    if (version := await _version_held(manager)) != INITIAL:
        manager._update_weight_version_if_provided(version)
    if not any(await call_workers(manager, "is_paused")):
        async with manager.is_pause_cond:
            manager.is_pause, manager.initial_weights_loaded = False, True
            manager.is_pause_cond.notify_all()


async def _version_held(manager: Any) -> str:
    holdings = [WorkerDescription.model_validate(worker).holding for worker in await call_workers(manager, "describe")]
    return (holdings[0].label or INITIAL) if all(holding.is_whole for holding in holdings) else INCOMPLETE


async def _catch_up_first(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    await catch_up(manager)
    return await original(manager, *args, **kwargs)


async def _follow_update(original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """An update that neither resumes the engine nor sets a version, as a `req_func`'s, must still end the start."""
    if not is_gated(manager):
        return await original(manager, obj, *args, **kwargs)
    was_empty, before = await is_empty(manager), await _version_held(manager)
    follows = obj.weight_version is None and (manager.config_value("weight_version") or INITIAL) == before
    result = await original(manager, obj, *args, **kwargs)
    if follows and (version := await _version_held(manager)) != before:
        await Frontend(manager).set_version(version)
    if was_empty and result[0] and not await is_empty(manager):
        await pausing.resume(manager)
    return result


for _name in (ENTRY, "pause_generation", "continue_generation"):
    around(TokenizerManager, _name)(_catch_up_first)
for _name in ("update_weights_from_ipc", "update_weights_from_disk"):
    around(TokenizerManager, _name)(_follow_update)
