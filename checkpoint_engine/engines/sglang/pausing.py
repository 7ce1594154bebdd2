"""Pause and resume SGLang for an update, from its tokenizer manager.

SGLang has two stops. The manager's *gate* holds new requests back, and a scheduler's pause runs no step. The workers
remember whether an update or a user has closed the gate, and an update opens only its own.
"""

import asyncio
from typing import Any, NamedTuple

from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.engines.contract import PLUGIN, Pause
from checkpoint_engine.engines.sglang.calls import call_workers
from checkpoint_engine.errors import RemoteError

_POLL_S = 0.01
_CUT_SHORT = "its pause was cut short while requests were finishing"


class Progress(NamedTuple):
    """The state of a scheduler's requests."""

    is_stopped: bool
    is_idle: bool
    has_begun: bool  # An unfinished request has tokens from the present weights.


async def pause(manager: Any, mode: Pause, deadline: Deadline) -> None:
    """Queue new requests, deal with those in flight as `mode` says, and empty the caches."""
    was_paused = manager.is_pause
    await _close_gate(manager)
    if any(await call_workers(manager, "hold", was_paused)) and all(p.is_stopped for p in await _progress(manager)):
        mode = "keep"  # An earlier update has left it paused, perhaps on torn weights, so its requests must not run.
    if mode == "wait":
        await _drain(manager, deadline)
    else:
        await _stop_schedulers(manager)
    if mode == "abort":
        manager.abort_request(abort_all=True)
    await empty_caches(manager, deadline)


async def resume(manager: Any) -> None:
    """An engine that its user has paused stays so."""
    if all(await call_workers(manager, "may_update_resume")):
        await _continue(manager)


async def empty_caches(manager: Any, deadline: Deadline) -> None:
    """Empty the prefix cache in memory, and then in storage. Releasing the KV cache's memory has done the former."""
    has_memory, has_storage = zip(*await call_workers(manager, "caches"), strict=True)
    if all(has_memory):
        await _flush(manager, deadline)
    if any(has_storage):
        await call_workers(manager, "clear_storage")
        if all(has_memory):  # A request that had passed the gate may have fetched from the storage meanwhile.
            await _flush(manager, deadline)


async def _flush(manager: Any, deadline: Deadline) -> None:
    """A scheduler refuses while it transfers KV cache or compiles a request's grammar."""
    while not (await manager.flush_cache()).success:
        if deadline.expired:
            raise RemoteError(timed_out("it could not reset its prefix cache", deadline.seconds))
        await asyncio.sleep(_POLL_S)
        await call_workers(manager, "prepare_flush")


async def _close_gate(manager: Any) -> None:
    if manager.tokenizer_ipc_name is None:
        manager.is_pause = True
    else:  # There are several managers. In this mode their router tells only them, and aborts nothing.
        await manager._pause_continue_through_router(PauseGenerationReqInput(mode="abort"))


async def _stop_schedulers(manager: Any) -> None:
    """Requests in flight go back to the queue, and keep their tokens."""
    if not manager.is_pause:  # The update has been given up, and the engine resumed.
        raise RemoteError(_CUT_SHORT)
    await manager.pause_generation(PauseGenerationReqInput(mode="retract", rid=PLUGIN))


async def _continue(manager: Any) -> None:
    await manager.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False, rid=PLUGIN))


async def _drain(manager: Any, deadline: Deadline) -> None:
    """Stop the schedulers at a moment when no request has begun."""
    while manager.is_pause and not deadline.expired:
        before = await _progress(manager)
        if all(worker.is_idle or worker.is_stopped for worker in before):
            await _stop_schedulers(manager)
            if not any(worker.has_begun for worker in await _progress(manager)):
                return
            if any(worker.is_stopped for worker in before):
                raise RemoteError("it is paused with unfinished requests: resume it first, or pass pause='keep'")
            # A request had passed the gate, and reached a scheduler only now.
            await _continue(manager)
            await _close_gate(manager)
        await asyncio.sleep(_POLL_S)
    raise RemoteError(timed_out("its requests did not finish", deadline.seconds) if manager.is_pause else _CUT_SHORT)


async def _progress(manager: Any) -> list[Progress]:
    return [Progress(*fields) for fields in await call_workers(manager, "progress")]
