"""The plug-in's part in each of SGLang's schedulers: it answers `calls.py`, and sees what else changes the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch.distributed
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import UpdateWeightsFromIPCReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Updater
from sglang.srt.runtime_context import get_parallel

from checkpoint_engine.base import wire
from checkpoint_engine.base.http import redact
from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.failures import log_failure
from checkpoint_engine.engines.sglang import building  # noqa: F401  Without its records, no update could be right.
from checkpoint_engine.engines.sglang.calls import Reply, WorkerCall, WorkerResult
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.worker import Worker
from checkpoint_engine.errors import UsageError

_deferred: list[WorkerCall] = []


@around(Updater, "update_weights_from_ipc")
def _answer(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    if PLUGIN not in request.zmq_handles:  # It has come from a frontend that runs no plug-in, such as the Rust server.
        return _note_reload(original, updater, request)
    if (worker := _worker_of(updater)) is None:
        return UpdateWeightsFromIPCReqOutput(success=False, message="the plug-in does not fit this scheduler")
    call = wire.decode(WorkerCall, request.zmq_handles[PLUGIN].encode())
    if get_parallel().pp_size == 1:
        reply = _run(worker, call)
    else:
        if call.method == "load":
            _deferred.append(call)
        elif call.method:
            _store(call, _run(worker, call))
        reply = Reply(results=_collect(call), workers=worker.engine_size)
    return UpdateWeightsFromIPCReqOutput(success=True, message=reply.encode().decode())


@around(Scheduler, "_pp_ingest_requests")
def _run_deferred(original: Callable[..., Any], scheduler: Any) -> Any:
    """All workers load together, but a pipeline stage passes a request on only after it has answered it."""
    while _deferred:
        call = _deferred.pop(0)
        _store(call, _run(Worker.of(scheduler), call))
    return original(scheduler)


def _worker_of(updater: Any) -> Worker | None:
    """None if the plug-in cannot work with this scheduler. An error in a request would end the server."""
    try:
        return Worker.of(updater.scheduler)
    except Exception as error:
        log_failure(error)
        return None


def _run(worker: Worker, call: WorkerCall) -> Reply:
    """The results of all the workers that get a request in the same step as this one."""
    try:
        own = WorkerResult(position=worker.position, value=attrgetter(call.method or "")(worker)(*call.arguments))
    except Exception as error:
        text = redact(str(error)) if isinstance(error, UsageError) else log_failure(error)
        own = WorkerResult(position=worker.position, error=text or repr(error))
    results = [wire.decode(WorkerResult, result) for result in control_request_all_gather_object(own.encode())]
    return Reply(results=results, workers=worker.engine_size)


def _key(call: WorkerCall, stage: int) -> str | None:
    """Where a pipeline stage stores its results of a call. None unless this worker leads its group."""
    parallel = get_parallel()
    is_leader = parallel.attn_tp_rank == parallel.attn_cp_rank == 0
    return f"{PLUGIN}/{call.id}/{stage}/{parallel.tp_rank}" if is_leader else None


def _store(call: WorkerCall, reply: Reply) -> None:
    if key := _key(call, get_parallel().pp_rank):
        torch.distributed.distributed_c10d._get_default_store().set(key, reply.encode().decode())


def _collect(call: WorkerCall) -> list[WorkerResult]:
    """In the first stage, take the results that any stage has stored by now."""
    store, parallel, results = torch.distributed.distributed_c10d._get_default_store(), get_parallel(), []
    for stage in range(parallel.pp_size) if parallel.pp_rank == 0 else ():
        if (key := _key(call, stage)) and store.check([key]):
            results += wire.decode(Reply, store.get(key)).results
            store.delete_key(key)
    return results


def _note_reload(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    """SGLang loads weights by its own means. If that fails, it may still have changed some."""
    answer = original(updater, request)
    if worker := _worker_of(updater):
        worker.note_reload(answer.success)
    return answer


around(Updater, "update_weights_from_disk")(_note_reload)
around(Updater, "end_weight_update")(_note_reload)


@around(Updater, "release_memory_occupation")
def _note_release(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    worker = _worker_of(updater)
    with worker.releasing_memory() if worker else nullcontext():
        return original(updater, request)


@around(Updater, "check_weights")
def _note_reset(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    if request.action == "reset_tensors" and (worker := _worker_of(updater)):
        for _, runner in updater._select_runners(request.selector):
            worker.state_of(runner).lose("SGLang's weights checker has reset them")
    return original(updater, request)
