"""The plug-in's part in SGLang's tokenizer manager, through which a trainer reaches a server and an `Engine` alike."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import sglang
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.contract import BUILD, INITIAL, OTHER_RELEASE, PLUGIN, Pause, state_of
from checkpoint_engine.engines.sglang import adapter_names, pausing, versions
from checkpoint_engine.engines.sglang.calls import NoPluginError, call_if_updated, call_workers
from checkpoint_engine.engines.sglang.contract import ENTRY, Description, WorkerDescription
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.errors import CheckpointEngineError, UsageError


class Frontend:
    """The methods that a trainer calls. It keeps no state, since a server may have several tokenizer managers."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def describe(self) -> dict[str, Any]:
        """The fields of a `Description`."""
        workers = await _describe_workers(self._manager)
        version, paused = self._manager.config_value("weight_version") or INITIAL, self._manager.is_pause
        return Description(
            release=sglang.__version__, build=BUILD, version=version, paused=paused, workers=workers
        ).model_dump()

    async def states(self) -> list[str]:
        """Who each worker is, and whether its weights are whole."""
        return [state_of(w.holding.worker, w.holding.is_whole) for w in await _describe_workers(self._manager)]

    async def ask(self, handles: dict[str, str]) -> None:
        await call_workers(self._manager, "ask", handles)

    async def pause(self, mode: Pause, wake: bool, timeout_s: float) -> None:
        await pausing.pause(self._manager, mode, Deadline(timeout_s))
        if wake:
            await self._manager.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=[GPU_MEMORY_TYPE_WEIGHTS]))

    async def load(self, handles: dict[str, str]) -> None:
        await call_workers(self._manager, "load", handles)
        self._manager.initial_weights_loaded = True

    async def check_adapter(self, name: str) -> None:
        await adapter_names.check(self._manager, name)

    async def serve_adapter(self, name: str) -> None:
        await adapter_names.serve(self._manager, name)

    async def undo_adapter(self, name: str) -> None:
        await adapter_names.undo(self._manager, name)

    async def set_version(self, version: str) -> None:
        await versions.set_version(self._manager, version)

    async def resume(self, wake: bool) -> None:
        if wake:
            await self._manager.resume_memory_occupation(ResumeMemoryOccupationReqInput())
        await pausing.resume(self._manager)


async def _describe_workers(manager: Any) -> list[WorkerDescription]:
    return [WorkerDescription.model_validate(worker) for worker in await call_workers(manager, "describe")]


async def _call(manager: Any, method: str, *arguments: object) -> Any:
    if method.startswith("_") or method not in vars(Frontend):
        raise UsageError(OTHER_RELEASE)
    return await getattr(Frontend(manager), method)(*arguments)


@around(TokenizerManager, "pause_generation")
async def _note_users_pause(original: Callable[..., Any], manager: Any, obj: Any) -> None:
    """No update ends a pause of the user's, not even an update that had paused the engine first."""
    await original(manager, obj)
    if obj.rid != PLUGIN:
        await call_if_updated(manager, "drop_hold")


@around(TokenizerManager, "continue_generation")
async def _refuse_torn_weights(original: Callable[..., Any], manager: Any, obj: Any) -> None:
    """An engine whose weights are not whole stays paused. SGLang's route answers 400 to the `ValueError`."""
    if manager.is_pause and obj.rid != PLUGIN:
        try:
            await call_if_updated(manager, "allow_resuming")
        except CheckpointEngineError as error:
            raise ValueError(str(error)) from None
    await original(manager, obj)


@around(TokenizerManager, "update_weights_from_ipc")
async def _take_whole_update(original: Callable[..., Any], manager: Any, obj: Any, request: object = None) -> Any:
    """The update that a `req_func` asks for, as SGLang's script does. It waits for the requests that are running."""
    try:
        async with nullcontext() if manager.is_pause else manager.model_update_lock.writer_lock:
            deadline = Deadline(Settings.read().timeout_seconds)
            if refusals := [worker.refusal for worker in await _describe_workers(manager) if worker.refusal]:
                return False, refusals[0]
            if obj.flush_cache and manager.is_pause:
                await call_workers(manager, "prepare_flush")
            await call_workers(manager, "load", obj.zmq_handles)
            if obj.flush_cache:
                await pausing.empty_caches(manager, deadline)
            if obj.weight_version is not None:
                await versions.set_version(manager, obj.weight_version)
    except NoPluginError:
        return await original(manager, obj, request)
    except CheckpointEngineError as error:
        return False, str(error)
    return True, "The weights have been updated."


setattr(TokenizerManager, ENTRY, _call)  # This comes last, so that a trainer is answered only if all the hooks fit.
