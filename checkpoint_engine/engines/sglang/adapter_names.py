"""How SGLang's tokenizer managers learn the names of adapters from memory.

Each manager has a registry of its own, and evicts from it. So the workers are the authority, and a manager asks them
whenever a request names an adapter that it does not list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import TENSOR_LORA_PATH, UnloadLoRAAdapterReqOutput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from checkpoint_engine.engines.sglang.calls import call_if_updated, call_workers
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.errors import UsageError


class Found(NamedTuple):
    """What the workers say of an adapter from memory."""

    lora_id: str
    pinned: bool
    is_new: bool  # An update that has not ended has added the name, and a failure would take it away.


async def check(manager: Any, name: str) -> None:
    if name == manager.served_model_name:
        raise UsageError(f"{name!r} is the name of its base model: give the adapter another")
    await call_workers(manager, "adapters.require_servable", name)


async def serve(manager: Any, name: str) -> None:
    """List the adapter at once, unless `undo` may reach another manager or an unloading is under way."""
    found = await _find(manager, name)
    if found and _is_alone(manager) and not manager.lora_update_lock.locked():
        await _register(manager, name, found)


async def undo(manager: Any, name: str) -> None:
    found = await _find(manager, name)
    await call_workers(manager, "adapters.undo")
    if found and found.is_new and _is_listed(manager, name):
        await manager.lora_registry.unregister(name)


@around(TokenizerManager, "_resolve_lora_path")
async def _list_on_demand(original: Callable[..., Any], manager: Any, obj: Any) -> None:
    for name in {obj.lora_path} if isinstance(obj.lora_path, str) else set(obj.lora_path) - {None}:
        if not _is_listed(manager, name):
            async with manager.lora_update_lock:
                found = await _find(manager, name)
                if found and not (found.is_new and manager.is_pause):
                    await _register(manager, name, found)
    await original(manager, obj)


@around(TokenizerManager, "unload_lora_adapter")
async def _unload(original: Callable[..., Any], manager: Any, obj: Any, request: object = None) -> Any:
    """Only a user's unloading frees an adapter from memory. It waits for the requests that use the adapter."""
    name = obj.lora_name
    if not manager.enable_lora or not await _find(manager, name):
        return await original(manager, obj, request)
    if not _is_alone(manager):
        refusal = f"{name!r} cannot be unloaded, since the other tokenizer workers may be using it: publish over it"
        return UnloadLoRAAdapterReqOutput(success=False, error_message=refusal)
    async with manager.lora_update_lock:
        registry = manager.lora_registry
        if _is_listed(manager, name):
            await registry.wait_for_unload(await registry.unregister(name))
        manager.lora_ref_cache.pop(name, None)  # A request would bring back the file that the adapter has replaced.
        manager.pending_lora_unloads.pop(name, None)
        await call_workers(manager, "adapters.unload", name)
    left = {name: ref.lora_path for name, ref in registry.get_all_adapters().items()}
    return UnloadLoRAAdapterReqOutput(success=True, loaded_adapters=left)


def _is_alone(manager: Any) -> bool:
    return manager.tokenizer_ipc_name is None


def _is_listed(manager: Any, name: str) -> bool:
    return name in manager.lora_registry.get_all_adapters()


async def _find(manager: Any, name: str) -> Found | None:
    answers = await call_if_updated(manager, "adapters.find", name)
    return Found(*answers[0]) if answers and all(answers) else None


async def _register(manager: Any, name: str, found: Found) -> None:
    if not _is_listed(manager, name):
        ref = LoRARef(lora_id=found.lora_id, lora_name=name, lora_path=TENSOR_LORA_PATH, pinned=found.pinned)
        await manager.lora_registry.register(ref)
