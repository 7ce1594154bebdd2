"""The plug-in's part in vLLM's engine core, the process that has the scheduler. There it pauses for an update.

vLLM's own pause makes new requests fail from 0.35 on, and its sleep at level 0 does not lend the KV cache's memory.
Neither waits for preempted requests. The core passes each `collective_rpc` on to the workers, so a trainer reaches this
code in the same way in a server, an `LLM` and an `AsyncLLM`.
"""

from concurrent.futures import Future
from functools import partial, wraps
from typing import Any

from checkpoint_engine.engines.vllm.contract import DISPATCHER, LOAD_UNPAUSED, PAUSE
from checkpoint_engine.engines.vllm.releases.lifecycle import optional
from checkpoint_engine.engines.vllm.releases.scheduling import Drain, require_none_begun
from checkpoint_engine.errors import RemoteError


def install(core_class: Any) -> None:
    call_workers = core_class.collective_rpc

    @wraps(call_workers)
    def collective_rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        name, *arguments = args if method == DISPATCHER else (method, *args)
        if name == PAUSE:
            return _pause(core, *arguments)
        if name == LOAD_UNPAUSED:
            mode, handles = arguments
            load = partial(call_workers, core, method, timeout, ("update_weights_from_ipc", handles), kwargs)
            return _load_unpaused(core, mode, load)
        results = call_workers(core, method, timeout, args, kwargs)
        if name == "checkpoint_engine_describe":
            is_stock = isinstance(core.scheduler, optional("v1.core.sched.scheduler", "Scheduler"))
            return [{**description, "pauses_in_core": is_stock} for description in results]
        return results

    core_class.collective_rpc = collective_rpc


def _pause(core: Any, mode: str) -> "Future[None] | None":
    """Queue new requests, deal with those in flight as `mode` says, and empty the caches."""
    is_serving, drain = not core.is_sleeping(), Drain.of(core.scheduler)
    if mode == "wait" and not isinstance(core, optional("v1.engine.core", "EngineCoreProc")):
        if is_serving:
            require_none_begun(core.scheduler)
        mode = "keep"
    # Requests that an earlier pause has kept must not run now, when the weights may be asleep or partly written.
    drain.is_active = mode == "wait" and (is_serving or drain.is_active)

    def finish() -> None:
        drain.is_active = False
        if not core.is_scheduler_paused():
            raise RemoteError("it was resumed while its requests were finishing")
        _empty_caches(core)

    if (stopping := core.pause_scheduler(mode, False)) is None:
        finish()
        return None
    paused = Future[None]()

    def stopped(stopping: "Future[None]") -> None:
        try:
            stopping.result()
            finish()
        except Exception as error:
            paused.set_exception(error)
        else:
            paused.set_result(None)

    stopping.add_done_callback(stopped)
    return paused


def _load_unpaused(core: Any, mode: str, load: "partial[Any]") -> Any:
    """For an engine that must not be left paused between two calls. No step runs during this one."""
    if mode == "wait" and not core.is_sleeping():
        require_none_begun(core.scheduler)
    _empty_caches(core)
    try:
        return load()
    finally:
        _offer_kv_cache(core, False)


def _empty_caches(core: Any) -> None:
    """The cache of multimodal inputs stays: it owes nothing to the weights, and queued requests may need it."""
    if not core.reset_prefix_cache(True, True):
        raise RemoteError("it could not reset its prefix cache, or its KV connector's")
    core.reset_encoder_cache()
    _offer_kv_cache(core, True)


def _offer_kv_cache(core: Any, offered: bool) -> None:
    """Tell the workers whether a load may borrow the KV cache's memory. vLLM withdraws the offer when it resumes."""
    if hasattr(core, "_set_kv_cache_reclaimable"):
        core._set_kv_cache_reclaimable(offered)
