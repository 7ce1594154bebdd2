"""Set SGLang's weight version. With several tokenizer managers, its own request reaches only the one that gets it."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import PauseGenerationReqInput, UpdateWeightVersionReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.sglang.hooking import around


async def set_version(manager: Any, version: str) -> None:
    """SGLang broadcasts only pauses to all its managers. So the version travels in the id of a repeated pause."""
    await manager.update_weight_version(UpdateWeightVersionReqInput(new_version=version))
    if manager.tokenizer_ipc_name is not None and manager.is_pause:
        control_id = f"{PLUGIN} {secrets.token_hex(8)} {version}"
        passed_on = manager._pause_continue_waiters[control_id] = asyncio.get_running_loop().create_future()
        manager._dispatch_to_scheduler(PauseGenerationReqInput(mode="abort", control_id=control_id))
        await passed_on


@around(TokenizerManager, "_handle_pause_continue_broadcast")
def _take_version(original: Callable[..., Any], manager: Any, broadcast: Any) -> Any:
    if (broadcast.control_id or "").startswith(f"{PLUGIN} "):
        manager._update_weight_version_if_provided(broadcast.control_id.split(" ", 2)[2])
    return original(manager, broadcast)
