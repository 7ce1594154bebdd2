"""`VllmEngine` for a vLLM that is a Python object, and has no HTTP server."""

import concurrent.futures
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from checkpoint_engine import api
from checkpoint_engine.engines.vllm.worker import Description
from checkpoint_engine.errors import NoAnswerError, RemoteError, UsageError, name_some
from checkpoint_engine.fleet.engine import INCOMPLETE, Status
from checkpoint_engine.fleet.vllm.callers import Step, caller_for
from checkpoint_engine.fleet.vllm.releases import Routes
from checkpoint_engine.fleet.vllm.server import BACKEND, DISPATCHER, Pause, VllmEngine, checked_pause

_STATES = ["is_paused", "is_sleeping"]
_VERSION_SETTERS = {"update_weight_version": "new_version", "set_weight_version": "weight_version"}
_PAUSING = ["pause_generation", "resume_generation"]
_SLEEPING = ["sleep", "wake_up"]
_METHODS = ["reset_prefix_cache", "reset_encoder_cache", *_STATES, *_VERSION_SETTERS, *_PAUSING, *_SLEEPING]
_DEATHS = {"EngineDeadError", "RayActorError"}


class InProcessEngine(VllmEngine):
    """What `VllmEngine(llm)` makes.

    An `AsyncLLM` pauses as a server does, and an `LLM` by sleeping at level 0. An actor that has only `LLM`'s methods
    is not paused, since a `generate` that came meanwhile would keep it busy for ever.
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
        self._methods: list[str] = []  # These are as of the last `status`.
        self._steps_on_demand = False

    def __repr__(self) -> str:
        return f"VllmEngine({self._caller})"

    @property
    def is_local(self) -> bool:
        return self._caller.is_local

    def check_thread(self, background: bool) -> None:
        self._caller.check_thread(background)

    def status(self, timeout_s: float) -> Status:
        with _absence_told():
            self._methods, replicas = self._caller.examine(_METHODS, timeout_s)
        if DISPATCHER not in self._call(timeout_s, ("collective_rpc", {"method": "__dir__"}))[0][0]:
            raise UsageError(
                f"its workers lack this package's plug-in: install the package beside vLLM 0.23 or later, and name "
                f"{BACKEND} in VLLM_PLUGINS if that is set"
            )
        workers = [Description(**worker) for worker in self._rpc("checkpoint_engine_describe", timeout_s)]
        first, self._steps_on_demand = workers[0], workers[0].steps_on_demand
        Routes(first.release).require(self._pause, in_process=True)
        self._require_methods(first.multimodal)
        states = self._call(timeout_s, *((name, {}) for name in _STATES if name in self._methods))
        return Status(
            workers=len(workers) * replicas,
            device_ids=[worker.device_id for worker in workers if worker.device_id],
            version=first.version,
            paused=first.asleep or any(states),
            can_pause=self._can_pause,
            can_dry_run=True,
            can_be_remote=True,
            quantised=first.quantised,
        )

    def _require_methods(self, multimodal: bool) -> None:
        needed = ["reset_prefix_cache", *(_PAUSING if self._caller.is_async else ["reset_encoder_cache"] * multimodal)]
        if self._wake or (self._can_pause and not self._caller.is_async):
            needed += _SLEEPING
        if lacking := [name for name in needed if name not in self._methods]:
            raise UsageError(f"it lacks the method {name_some(lacking)}, which an update needs")

    def check_adapter(self, name: str, timeout_s: float) -> None:
        """Each request names its adapter, and the workers refuse one that they cannot apply."""

    def serve_adapter(self, name: str, timeout_s: float) -> None:
        """It keeps no list of adapters."""

    def undo_adapter(self, name: str, timeout_s: float) -> None:
        self._rpc("checkpoint_engine_undo_adapter", timeout_s)

    def dry_run(self, handles: dict[str, str]) -> None:
        self._rpc("update_weights_from_ipc", None, handles)

    def pause(self, status: Status, timeout_s: float) -> None:
        steps: list[Step] = []
        if self._wake:
            if status.version == INCOMPLETE:  # Waking one with no memory left asleep makes it serve.
                steps.append(("sleep", {"level": 1, "mode": "keep"}))
            steps.append(("wake_up", {"tags": ["weights"]}))
        if self._caller.is_async:
            steps.append(("pause_generation", {"mode": self._pause}))
        elif self._can_pause:  # An engine that steps only within `generate` has nothing in flight to wait for.
            mode = "keep" if self._pause == "wait" and self._steps_on_demand else self._pause
            steps.append(("sleep", {"level": 0, "mode": mode}))
        self._call(timeout_s, *steps)

    def load(self, handles: dict[str, str]) -> None:
        resets = [] if self._can_pause else self._resets()
        api.rpc_results({"results": self._call(None, _rpc("update_weights_from_ipc", handles), *resets)[0]})

    def flush(self, timeout_s: float) -> None:
        if self._call(timeout_s, *self._resets())[0] is False:
            raise RemoteError("it could not reset its prefix cache")

    def _resets(self) -> list[Step]:
        """`pause_generation` resets the encoder's cache itself."""
        steps: list[Step] = [("reset_prefix_cache", {"reset_running_requests": True, "reset_connector": True})]
        if "reset_encoder_cache" in self._methods and not self._caller.is_async:
            steps.append(("reset_encoder_cache", {}))
        return steps

    def set_version(self, version: str, timeout_s: float) -> None:
        own = [(name, {argument: version}) for name, argument in _VERSION_SETTERS.items() if name in self._methods]
        self._call(timeout_s, _rpc("checkpoint_engine_version", version), *own[:1])

    def resume(self, timeout_s: float) -> None:
        steps: list[Step] = [("wake_up", {})] if self._wake else []
        if self._caller.is_async:
            steps.append(("resume_generation", {}))
        elif self._can_pause:
            steps.append(("wake_up", {"tags": ["scheduling"]}))
        self._call(timeout_s, *steps)

    def _rpc(self, method: str, timeout_s: float | None, *args: object) -> list[Any]:
        return api.rpc_results({"results": self._call(timeout_s, _rpc(method, *args))[0]})

    def _call(self, timeout_s: float | None, *steps: Step) -> list[Any]:
        with _absence_told():
            return self._caller.call(list(steps), timeout_s)


def _rpc(method: str, *args: object) -> Step:
    return "collective_rpc", {"method": DISPATCHER, "args": (method, *args)}


@contextmanager
def _absence_told() -> Iterator[None]:
    """An engine that is dead, or does not answer in time, fails as a server does that cannot be reached."""
    try:
        yield
    except concurrent.futures.TimeoutError as error:
        raise NoAnswerError("it did not answer in time") from error
    except Exception as error:
        if _DEATHS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
            raise
        raise NoAnswerError(api.redact(f"it has died: {error}")) from error
