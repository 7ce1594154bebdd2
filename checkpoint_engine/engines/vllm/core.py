"""The plug-in's part in vLLM's engine core, the process that has the scheduler. There it pauses for an update.

vLLM's own pause makes new requests fail from 0.35 on, and its sleep at level 0 does not lend the KV cache's memory.
Neither waits for preempted requests. The core passes each `collective_rpc` on to the workers, so a trainer reaches this
code in the same way in a server, an `LLM` and an `AsyncLLM`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any

from checkpoint_engine.api import Handles
from checkpoint_engine.engines.vllm.contract import DISPATCHER, LOAD_UNPAUSED, PAUSE
from checkpoint_engine.engines.vllm.releases.lifecycle import offer_kv_cache, optional
from checkpoint_engine.engines.vllm.releases.scheduling import Drain, count_begun, prefill_here, require_none_begun
from checkpoint_engine.errors import CheckpointEngineError, RemoteError
from checkpoint_engine.update.address import Address

_UPDATE, _DESCRIBE = "update_weights_from_ipc", "checkpoint_engine_describe"


def install(core_class: Any) -> None:
    call_workers = core_class.collective_rpc

    @wraps(call_workers)
    def collective_rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = method in (DISPATCHER, PAUSE, _UPDATE, _DESCRIBE)  # vLLM makes some calls before it has a scheduler.
        if not (is_ours and isinstance(core.scheduler, optional("v1.core.sched.scheduler", "Scheduler"))):
            return call_workers(core, method, timeout, args, kwargs)

        def call(name: str, *arguments: object) -> Any:
            """Call the workers in the way that this call came: through the dispatcher, or the extension."""
            named = (method, timeout, (name, *arguments)) if method == DISPATCHER else (name, timeout, arguments)
            return call_workers(core, *named)

        name, *arguments = args if method == DISPATCHER else (method, *args)
        if name == _DESCRIBE:
            return [{**description, "pauses_in_core": True} for description in call(name)]
        try:
            if name == PAUSE:
                return _Control.of(core, call).pause(*arguments)
            if name == LOAD_UNPAUSED:
                return _Control.of(core, call).load_unpaused(*arguments)
            operations = (
                {found for handles in arguments for found in _operations_in(handles)} if name == _UPDATE else set()
            )
            if name == _UPDATE and "visit" not in operations:
                _Control.of(core, call)  # An update opens before it wakes the weights, and that may resume the core.
            # A `req_func` asks for the operation "update", and need not pause.
            if operations & {"load", "restore"} and not core.is_scheduler_paused():
                raise RemoteError("someone else has resumed it since this update paused it")
        except CheckpointEngineError as error:
            return _as_results(core, error)
        return call_workers(core, method, timeout, args, kwargs)

    core_class.collective_rpc = collective_rpc


def _as_results(core: Any, error: Exception) -> list[dict[str, str]]:
    """Return an error as a worker's result, since vLLM's server hides the text of exceptions.

    Later data-parallel replicas raise it instead, since only the first one's results reach the caller.
    """
    if getattr(core.vllm_config.parallel_config, "data_parallel_index", 0):
        raise error
    return [{"error": str(error)}]


def _operations_in(handles: Any) -> set[str]:
    """Empty for malformed addresses, which the workers report."""
    try:
        return {Address.parse(address).operation for address in dict(handles).values()}
    except (TypeError, ValueError):
        return set()


class _Control:
    """The pauses of one engine core. It also keeps anyone from resuming weights that an update left partly written."""

    def __init__(self, core: Any, call_workers: Callable[..., Any]) -> None:
        self._core, self._call_workers, self._drain = core, call_workers, Drain(core.scheduler)
        self._is_held = False  # An update has paused the core, and has dealt with the requests in flight.
        self._resume_scheduler, core.resume_scheduler = core.resume_scheduler, self._resume

    @classmethod
    def of(cls, core: Any, call_workers: Callable[..., Any]) -> "_Control":
        if "_checkpoint_engine_control" not in vars(core):
            core._checkpoint_engine_control = cls(core, call_workers)
        control: _Control = core._checkpoint_engine_control
        return control

    def pause(self, mode: str) -> object:
        """Queue new requests, deal with those in flight as `mode` says, and empty the caches.

        Returns results like those of workers, or a future of them. It refuses only once the scheduler has stopped,
        since replicas in lockstep wait for each other to stop.
        """
        core = self._core
        if mode == "wait" and self._is_held:  # Requests that an earlier update has kept must not run on torn weights.
            mode = "keep"
        self._drain.is_active = mode == "wait" and self._can_drain
        vllm_mode = "keep" if mode == "wait" and not self._can_drain else mode
        if (stopping := core.pause_scheduler(vllm_mode, False)) is None:
            return self._hold(mode)
        paused = Future[Any]()

        def stopped(stopping: "Future[None]") -> None:
            try:
                stopping.result()
                paused.set_result(self._hold(mode))
            except Exception as error:
                paused.set_exception(error)

        stopping.add_done_callback(stopped)
        return paused

    @property
    def _can_drain(self) -> bool:
        """Whether requests can finish during a pause.

        They cannot if the core sleeps or runs in its client's process.
        """
        has_own_loop = isinstance(self._core, optional("v1.engine.core", "EngineCoreProc"))
        return has_own_loop and not self._core.model_executor.is_sleeping

    def _hold(self, mode: str) -> list[dict[str, str]]:
        """Complete a pause once the scheduler has stopped. Someone else may have paused or resumed it meanwhile."""
        core, self._drain.is_active = self._core, False
        try:
            if mode == "wait" and not self._can_drain:
                require_none_begun(core.scheduler)
            if not core.is_scheduler_paused() or (mode == "wait" and count_begun(core.scheduler)):
                raise RemoteError("its pause was cut short while requests were finishing")
            self._is_held = True
            self._empty_caches()
        except CheckpointEngineError as error:
            return _as_results(core, error)
        return []

    def _resume(self) -> None:
        core = self._core
        if core.model_executor.is_sleeping:  # A step would use memory that is gone. Waking the rest resumes the core.
            return
        if not core.is_scheduler_paused():  # Here vLLM 0.32 makes an idle replica wait for others that may be busy.
            self._is_held = False
            return
        may_refuse = core.vllm_config.parallel_config.data_parallel_size == 1  # Replicas in lockstep resume together.
        if self._is_held and may_refuse and any(worker["is_torn"] for worker in self._call_workers(_DESCRIBE)):
            raise RemoteError("an update has failed halfway, so the engine stays paused until one succeeds")
        if self._is_held:
            prefill_here(core.scheduler)
        self._resume_scheduler()
        self._is_held = False

    def load_unpaused(self, mode: str, handles: Handles) -> Any:
        """Load within one call, during which no step runs. This is for an engine that cannot be left paused."""
        if mode == "wait":
            require_none_begun(self._core.scheduler)
        self._empty_caches()
        try:
            return self._call_workers(_UPDATE, handles)
        finally:
            offer_kv_cache(self._core, False)

    def _empty_caches(self) -> None:
        """Reset the prefix and encoder caches.

        The cache of multimodal inputs is kept, since it does not depend on the weights and queued requests may need it.
        """
        try:
            was_reset = self._core.reset_prefix_cache(True, True)
        except RuntimeError as error:
            raise RemoteError(
                f"it could not reset its prefix cache. If a KV connector is still loading, pass pause='wait' ({error})"
            ) from error
        if not was_reset:
            raise RemoteError("it could not reset its prefix cache, or its KV connector's")
        self._core.reset_encoder_cache()
        offer_kv_cache(self._core, True)
