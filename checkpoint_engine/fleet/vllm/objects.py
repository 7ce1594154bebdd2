"""The client of a vLLM that is a Python object, and has no HTTP server."""

import concurrent.futures
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from checkpoint_engine import api
from checkpoint_engine.engines.contract import INCOMPLETE, Pause
from checkpoint_engine.engines.vllm.contract import BACKEND, DISPATCHER, FREE_ADAPTERS, LOAD_UNPAUSED, PAUSE
from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError, name_some
from checkpoint_engine.fleet.engine import Engine, Handles, Status, checked_pause
from checkpoint_engine.fleet.vllm.callers import Step, caller_for
from checkpoint_engine.fleet.vllm.common import PAUSES_IN_CORE, descriptions, status_of

_STEPS_ON_DEMAND = "it steps on demand"  # A status's other features are the names of the methods that the object has.
_STATES = ["is_paused", "is_sleeping"]
_VERSION_SETTERS = {"update_weight_version": "new_version", "set_weight_version": "weight_version"}
_PAUSING = ["pause_generation", "resume_generation"]
_SLEEPING = ["sleep", "wake_up"]
_COUNTING = "get_num_unfinished_requests"
_METHODS = ["reset_prefix_cache", "reset_encoder_cache", _COUNTING, *_STATES, *_VERSION_SETTERS, *_PAUSING, *_SLEEPING]
_DEATHS = {"EngineDeadError", "RayActorError"}


class ObjectClient(Engine):
    """The client of an `LLM`, an `AsyncLLM` or a Ray actor.

    The plug-in pauses the engine. In an untested release of vLLM, the engine sleeps at level 0 instead.

    An actor that has only `LLM`'s methods is not paused, since a `generate` that came meanwhile would keep it busy for
    ever. `VllmEngine` describes the arguments.
    """

    def __init__(
        self,
        url: Any,
        *,
        pause: Pause = "wait",
        wake: bool = False,
        headers: Mapping[str, str] | None = None,
        uds: str | None = None,
    ) -> None:
        if headers or uds:
            raise UsageError("headers= and uds= are for an engine that is given by its URL")
        self._caller, self._pause, self._wake = caller_for(url), checked_pause(pause), wake
        self._can_pause = self._caller.is_async or self._caller.is_local

    def __repr__(self) -> str:
        return f"VllmEngine({self._caller})"

    @property
    def is_local(self) -> bool:
        return self._caller.is_local

    def check_thread(self, background: bool) -> None:
        self._caller.check_thread(background)

    def status(self, timeout_s: float) -> Status:
        with _absence_told():
            methods, replicas = self._caller.examine(_METHODS, timeout_s)
        if DISPATCHER not in self._call(timeout_s, ("collective_rpc", {"method": "__dir__"}))[0][0]:
            raise UsageError(
                f"its workers lack this package's plug-in: install the package beside vLLM 0.23 or later, and name "
                f"{BACKEND} in VLLM_PLUGINS if that is set"
            )
        described = descriptions(self._rpc("checkpoint_engine_describe", timeout_s))
        first = described[0]
        features = methods + [_STEPS_ON_DEMAND] * first.steps_on_demand
        status = status_of(described, len(described) * replicas, first.asleep, features)
        resets_encoder = first.multimodal and not (self._caller.is_async or first.pauses_in_core)
        self._require_methods(status.features, ["reset_encoder_cache"] * resets_encoder)
        return self.refresh(status, timeout_s)

    def refresh(self, status: Status, timeout_s: float) -> Status:
        self._require_methods(status.features, [])
        if steps := [(name, dict[str, Any]()) for name in _STATES if name in status.features]:
            paused = any(self._call(timeout_s, *steps))
        else:
            paused = descriptions(self._rpc("checkpoint_engine_describe", timeout_s))[0].asleep
        return status.model_copy(update={"paused": paused})

    def _require_methods(self, features: list[str], also: list[str]) -> None:
        is_async, by_plugin = self._caller.is_async, PAUSES_IN_CORE in features
        needed = [*["reset_prefix_cache"] * (not by_plugin), *_PAUSING * is_async, *also]
        if self._wake or (self._can_pause and not (is_async and by_plugin)):
            needed += _SLEEPING
        if lacking := [name for name in needed if name not in features]:
            raise UsageError(f"it lacks the method {name_some(lacking)}, which an update needs")

    def check_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        """No-op: each request names its adapter, and the workers refuse one that they cannot apply."""

    def serve_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        """An object keeps no list of adapters. Between its calls, an `LLM` has no request that needs a removed one."""
        self._rpc(FREE_ADAPTERS, timeout_s, None, not self._caller.is_async)

    def undo_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        self._rpc("checkpoint_engine_undo_adapter", timeout_s)

    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        self._rpc("update_weights_from_ipc", timeout_s, handles)

    def pause(self, status: Status, timeout_s: float) -> None:
        steps: list[Step] = []
        if self._wake:
            if status.version == INCOMPLETE:  # Waking one with no memory left asleep makes it serve.
                steps.append(("sleep", {"level": 1, "mode": "keep"}))
            steps.append(("wake_up", {"tags": ["weights"]}))
        if PAUSES_IN_CORE in status.features:
            steps += [_rpc(PAUSE, self._pause)] * self._can_pause
        else:
            steps += self._sleeping(status, timeout_s)
        for (method, _), results in zip(steps, self._call(timeout_s, *steps), strict=True):
            if method == "collective_rpc":
                api.rpc_results({"results": results})

    def _sleeping(self, status: Status, timeout_s: float) -> list[Step]:
        """The steps of a pause by vLLM's own methods. An engine that steps only within `generate` cannot wait."""
        is_async, mode = self._caller.is_async, self._pause
        if mode == "wait" and not (is_async or (self._can_pause and _STEPS_ON_DEMAND not in status.features)):
            if _COUNTING in status.features and self._call(timeout_s, (_COUNTING, {}))[0]:
                raise UsageError(
                    "it has unfinished requests, and cannot wait for them: finish them, or pass pause='keep'"
                )
            mode = "keep"
        steps: list[Step] = [("sleep", {"level": 0, "mode": mode})]
        if mode == "wait" and status.version != INCOMPLETE:
            steps.append(_rpc("checkpoint_engine_drained"))
        if is_async:
            steps.append(("pause_generation", {"mode": "keep"}))
        return steps if self._can_pause else []

    def stop_draining(self, timeout_s: float) -> None:
        if self._caller.is_async:
            self._call(timeout_s, ("pause_generation", {"mode": "keep", "clear_cache": False}))

    def load(self, status: Status, handles: Handles) -> None:
        """An actor that cannot pause takes these steps in one task, so that no request comes between them."""
        load, resets = _rpc("update_weights_from_ipc", handles), list[Step]()
        if PAUSES_IN_CORE not in status.features:
            resets.append(("reset_prefix_cache", {"reset_running_requests": True, "reset_connector": True}))
            if "reset_encoder_cache" in status.features:
                resets.append(("reset_encoder_cache", {}))
        elif not self._can_pause:
            load = _rpc(LOAD_UNPAUSED, self._pause, handles)
        loaded, *were_reset = self._call(None, load, *resets)
        api.rpc_results({"results": loaded})
        if any(result is False for result in were_reset):
            raise RemoteError("it could not reset its prefix cache")

    def set_version(self, status: Status, version: str, timeout_s: float) -> None:
        setters = [
            (name, {argument: version}) for name, argument in _VERSION_SETTERS.items() if name in status.features
        ]
        self._call(timeout_s, *setters[:1])

    def resume(self, status: Status, timeout_s: float) -> None:
        """Waking also resumes, in all tested releases. A second resume can hang replicas that step in lockstep."""
        is_async, by_plugin = self._caller.is_async, PAUSES_IN_CORE in status.features
        steps: list[Step] = []
        if self._wake:
            steps.append(("wake_up", {}))
        elif self._can_pause and not (is_async and by_plugin):
            steps.append(("wake_up", {"tags": ["scheduling"]}))
        if is_async and not (self._wake and by_plugin):
            steps.append(("resume_generation", {}))
        self._call(timeout_s, *steps)

    def _rpc(self, method: str, timeout_s: float | None, *args: object) -> list[Any]:
        return api.rpc_results({"results": self._call(timeout_s, _rpc(method, *args))[0]})

    def _call(self, timeout_s: float | None, *steps: Step) -> list[Any]:
        with _absence_told():
            return self._caller.call(list(steps), timeout_s) if steps else []


def _rpc(method: str, *args: object) -> Step:
    return "collective_rpc", {"method": DISPATCHER, "args": (method, *args)}


@contextmanager
def _absence_told() -> Iterator[None]:
    """Raise `NoAnswerError` for an engine that is dead or does not answer in time, as for an unreachable server."""
    try:
        yield
    except concurrent.futures.TimeoutError as error:
        raise NoAnswerError("it did not answer in time") from error
    except Exception as error:
        if _DEATHS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
            raise
        raise NoAnswerError(api.redact(f"it has died: {error}")) from error
