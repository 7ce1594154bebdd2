"""How the plug-in's frontend calls a method of all workers, in the messages of SGLang's `update_weights_from_ipc`.

SGLang passes a request to all its schedulers, but only those that lead a group of the first pipeline stage answer.
So a group gathers its results, and later stages leave theirs in the torch store, for the frontend to ask again.
"""

import asyncio
import secrets
from typing import Any

from sglang.srt.managers.io_struct import UpdateWeightsFromIPCReqInput

from checkpoint_engine.base import wire
from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.sglang.flags import why_no_updates
from checkpoint_engine.errors import RemoteError, UsageError

_POLL_S = 0.002
_IN_USE = "_checkpoint_engine_in_use"  # A manager has this attribute once the workers have answered a call of its.


class NoPluginError(RemoteError):
    """The schedulers lack the plug-in that the tokenizer manager has."""


class WorkerCall(wire.Message):
    id: str
    method: str | None  # None asks again for the results of the call with this id.
    arguments: list[Any]


class WorkerResult(wire.Message):
    position: int
    value: Any = None
    error: str = ""


class Reply(wire.Message):
    results: list[WorkerResult]  # Those that have come since the last reply.
    workers: int  # How many the whole engine has.


async def call_workers(manager: Any, method: str, *arguments: object) -> list[Any]:
    """What a method of `worker.Worker` has returned in each worker. `manager` is SGLang's tokenizer manager."""
    if refusal := why_no_updates():
        raise UsageError(refusal)
    # The call outlives a caller that is cancelled, or SGLang would take its answer for the next call's.
    return await asyncio.shield(_call(manager, method, *arguments))


async def call_if_updated(manager: Any, method: str, *arguments: object) -> list[Any]:
    """The same, from a hook on one of SGLang's own requests. There are no results if no update can have come.

    One of several managers cannot know what the others have been asked, so it always calls.
    """
    if why_no_updates() or (manager.tokenizer_ipc_name is None and _IN_USE not in vars(manager)):
        return []
    try:
        return await call_workers(manager, method, *arguments)
    except NoPluginError:
        return []


async def _call(manager: Any, method: str, *arguments: object) -> list[Any]:
    manager.auto_create_handle_loop()
    call, results = WorkerCall(id=secrets.token_hex(8), method=method, arguments=[*arguments]), {}
    while True:
        request = UpdateWeightsFromIPCReqInput(zmq_handles={PLUGIN: call.encode().decode()}, flush_cache=False)
        for answer in await manager.update_weights_from_ipc_communicator(request):
            if not answer.success:
                raise NoPluginError(
                    "its workers lack this package's plug-in: start SGLang without --use-ray, which loads no plug-ins "
                    f"in them, or see its log ({answer.message})"
                )
            vars(manager)[_IN_USE] = True
            reply = wire.decode(Reply, answer.message.encode())
            results.update({result.position: result for result in reply.results})
        if len(results) == reply.workers:
            break
        await asyncio.sleep(_POLL_S)
        call = WorkerCall(id=call.id, method=None, arguments=[])
    if errors := [result.error for result in results.values() if result.error]:
        raise RemoteError(errors[0])
    return [results[position].value for position in sorted(results)]
