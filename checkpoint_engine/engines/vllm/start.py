"""The engine core's part in `--load-format checkpoint_engine`: no request runs until the model has real weights."""

import logging
from functools import wraps
from typing import Any

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL
from checkpoint_engine.engines.vllm.contract import DISPATCHER, Description, is_started_by_us
from checkpoint_engine.engines.vllm.releases.lifecycle import after_each_call, offer_kv_cache, optional
from checkpoint_engine.errors import WorkerError

logger = logging.getLogger("vllm.checkpoint_engine")  # vLLM shows INFO lines only from its own loggers.

_MAY_LOAD = "update_weights_from_ipc", "update_weights", "finish_weight_update", "reload_weights"


def install(core_class: Any) -> None:
    core_class.scheduler = _StartsWhenSet()


class _StartsWhenSet:
    """A descriptor for `scheduler`, which a core's `__init__` sets after its workers' warm-up and before it is ready.

    Wrapping `__init__` would come too late in a spawned process, where that very call loads the plug-ins. This has no
    `__get__`, so reading the attribute runs no code.
    """

    def __set__(self, core: Any, scheduler: Any) -> None:
        is_first = "scheduler" not in vars(core)
        vars(core)["scheduler"] = scheduler
        if is_first and is_started_by_us(core.vllm_config):
            _start(core)


def _start(core: Any) -> None:
    import vllm.envs

    if getattr(vllm.envs, "VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", False):
        return  # A replica that joins a running engine copies its weights from the others.
    gate, settings = _Gate(core), Settings.read()
    label = settings.metas and _load(core, settings.metas, settings.timeout_seconds)
    if hasattr(core, "set_weight_version"):  # Before 0.27, only the workers' records have the version.
        _report_version(core, label or INITIAL)
    if label is None:
        gate.close_at_start()
        logger.info("The engine has no weights, and holds requests until its first update.")
    else:
        logger.info("The engine has started from version %s.", label)


def _load(core: Any, location: str, timeout_s: float) -> str | None:
    """Returns the label of the version that the workers now hold, or None if only an update can bring one."""
    offer_kv_cache(core, True)
    results = _call_workers(core, "checkpoint_engine_start", location, timeout_s)
    offer_kv_cache(core, False)
    if errors := [result["error"] for result in results if "error" in result]:
        raise WorkerError(f"the engine cannot start from PS_METAS: {errors[0]}")
    label: str | None = results[0].get("version")
    return label


def _report_version(core: Any, first: str) -> None:
    """Set the engine's weight version, and keep it true until someone else sets one, as a `VllmEngine` does.

    A `req_func`'s update and vLLM's own reload set none, so the first would otherwise outlive its weights.
    """
    reported: str | None = first

    def follow(method: object, timeout: object = None, args: Any = (), kwargs: object = None) -> None:
        nonlocal reported
        if core.get_weight_version() != reported:
            reported = None
        elif (args[0] if method == DISPATCHER else method) in _MAY_LOAD:
            holdings = [worker.holding for worker in _describe(core)]
            reported = (holdings[0].label or INITIAL) if all(holding.is_whole for holding in holdings) else INCOMPLETE
            core.set_weight_version(reported)

    core.set_weight_version(first)
    after_each_call(core, "collective_rpc", follow)


def _describe(core: Any) -> list[Description]:
    return [Description.model_validate(result) for result in _call_workers(core, "checkpoint_engine_describe")]


def _call_workers(core: Any, *method_and_arguments: object) -> Any:
    return core.model_executor.collective_rpc(DISPATCHER, args=method_and_arguments)


class _Gate:
    """Keeps the scheduler paused while the workers have no weights: at the start, and after a sleep at level 2.

    To a trainer it looks like any paused engine. A resume that comes too early is put off until the weights are there,
    so an update that neither pauses nor resumes, as a `req_func`'s, also opens the gate.
    """

    def __init__(self, core: Any) -> None:
        self._core, self._resume_scheduler = core, core.resume_scheduler
        self._is_closed = False
        self._has_never_run = False
        self._is_resume_due = False
        pause_scheduler, sleep = core.pause_scheduler, core.sleep

        @wraps(pause_scheduler)
        def pause(mode: str = "abort", *args: Any, **kwargs: Any) -> Any:
            """Before the first weights arrive, requests are only queued, so any pause keeps them."""
            self._is_resume_due = False
            return pause_scheduler("keep" if self._has_never_run else mode, *args, **kwargs)

        @wraps(sleep)
        def close_and_sleep(level: int = 1, *args: Any, **kwargs: Any) -> Any:
            self._is_closed |= level >= 2
            return sleep(level, *args, **kwargs)

        core.pause_scheduler, core.sleep, core.resume_scheduler = pause, close_and_sleep, self._resume
        after_each_call(core, "collective_rpc", lambda *args, **kwargs: self._resume_if_due())

    def close_at_start(self) -> None:
        """The core cannot pause itself yet, so this leaves it as its pause would."""
        self._is_closed = self._has_never_run = self._is_resume_due = True
        self._core.scheduler.set_pause_state(optional("v1.core.sched.interface", "PauseState").PAUSED_ALL)
        if hasattr(self._core, "ignore_start_dp_wave"):
            self._core.ignore_start_dp_wave = True

    def _resume(self) -> None:
        self._is_resume_due = True
        self._resume_if_due()
        if self._is_resume_due:
            logger.info("The engine has no weights, so it resumes only after an update.")

    def _resume_if_due(self) -> None:
        if not self._is_resume_due:
            return
        if self._is_closed and any(worker.is_empty or worker.is_torn for worker in _describe(self._core)):
            return
        self._is_closed = self._has_never_run = self._is_resume_due = False
        self._resume_scheduler()
