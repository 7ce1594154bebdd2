"""The client of a vLLM server."""

import re
from collections.abc import Mapping
from typing import Any

from checkpoint_engine import api
from checkpoint_engine.engines.contract import INCOMPLETE, Pause, state_of
from checkpoint_engine.engines.vllm.contract import (
    BACKEND,
    DISPATCHER,
    EXTENSION,
    FREE_ADAPTERS,
    IN_MEMORY,
    PAUSE,
    Description,
)
from checkpoint_engine.errors import RemoteError, UsageError
from checkpoint_engine.fleet.engine import Engine, Handles, Status, UnfitError, checked_pause
from checkpoint_engine.fleet.http_client import HttpClient
from checkpoint_engine.fleet.vllm.common import (
    PAUSES_IN_CORE,
    UNTESTED,
    descriptions,
    identity_of,
    replicas_served,
    status_of,
)
from checkpoint_engine.fleet.vllm.releases import require_supported
from checkpoint_engine.update.messages import HttpStep, ResumePlan

KEY_VARIABLE = "VLLM_API_KEY"

_IF_SGLANG = "If it is SGLang, use SglangEngine, or --engine sglang for a command"
_REFUSALS = {
    401: f"it needs its key: pass headers={{'Authorization': 'Bearer <key>'}}, or set {KEY_VARIABLE} for a command",
    404: f"it lacks vLLM's routes: pass the root of a vLLM server, such as 'http://localhost:8000'. {_IF_SGLANG}",
}
_DISPATCHED = "its workers are called through the plug-in"
_LABELLED = "it keeps a weight version"
_UNFINISHED = re.compile(rb"^vllm:num_requests_(?:running|waiting)\{.*\} (\S+)$", re.MULTILINE)


class ServerClient(Engine):
    """The client of a vLLM server.

    The plug-in pauses the server with one request. Otherwise the server sleeps at level 0, which queues new requests.

    `VllmEngine` describes the arguments.
    """

    stop_draining_step = HttpStep(route="POST /pause?mode=keep&clear_cache=false")

    def __init__(
        self,
        url: Any,
        *,
        pause: Pause = "wait",
        wake: bool = False,
        headers: Mapping[str, str] | None = None,
        uds: str | None = None,
    ) -> None:
        self._http, self._pause, self._wake = HttpClient(url, headers, uds), checked_pause(pause), wake
        self.contact = self._http.contact
        self._adapter_is_new = False  # This and the next are as of the last `check_adapter`.
        self._keeps_unloaded = False
        self._drains_stopped = 0

    def __repr__(self) -> str:
        return f"VllmEngine({self._http})"

    @property
    def is_local(self) -> bool:
        return self._http.is_local

    def status(self, timeout_s: float) -> Status:
        try:
            return self._status(timeout_s)
        except api.HttpError as error:
            if error.status in _REFUSALS:
                raise UnfitError(f"{_REFUSALS[error.status]} ({error})") from None
            raise

    def _status(self, timeout_s: float) -> Status:
        http = self._http
        http.send("GET /health", timeout_s)
        require_supported(http.send("GET /version", timeout_s, optional=True).get("version", ""))
        # Calling a method that workers lack can kill the engine, so first see how it was started.
        config = http.send("GET /server_info?config_format=json", timeout_s, optional=True).get("vllm_config")
        if not isinstance(config, dict):
            raise UnfitError(
                f"it does not tell its configuration: start vLLM with VLLM_SERVER_DEV_MODE=1. {_IF_SGLANG}"
            )
        parallel = config["parallel_config"]
        extension = parallel.get("worker_extension_cls")
        dispatched = extension != EXTENSION and self._has_plugin(timeout_s)
        if not (extension or dispatched):
            raise UnfitError(
                f"its workers cannot take updates: install this package beside vLLM, and name {BACKEND} in "
                f"VLLM_PLUGINS if that is set; or start vLLM with --worker-extension-cls {EXTENSION}",
                "plug-in",
            )
        described = _describe(http, dispatched, timeout_s)
        version = http.send("GET /weight_info", timeout_s, optional=True)
        features = [_DISPATCHED] * dispatched + [_LABELLED] * bool(version)
        workers = parallel["world_size"] * replicas_served(parallel)
        return status_of(described, workers, self._is_paused(timeout_s), features, version.get("weight_version") or "")

    def _has_plugin(self, timeout_s: float) -> bool:
        """Whether the workers have the plug-in. Every worker has `__dir__`, so this call cannot crash the engine."""
        answer = self._http.send("POST /collective_rpc", timeout_s, {"method": "__dir__"})
        return any(DISPATCHER in (names or ()) for names in api.rpc_results(answer))

    def _is_paused(self, timeout_s: float) -> bool:
        """vLLM counts a pause as a sleep."""
        return bool(self._http.send("GET /is_sleeping", timeout_s, optional=True).get("is_sleeping"))

    def require_single(self, status: Status, timeout_s: float) -> None:
        dispatched = _DISPATCHED in status.features
        self._http.require_single(status.identity, lambda http: identity_of(_describe(http, dispatched, timeout_s)))

    def refresh(self, status: Status, timeout_s: float) -> Status:
        return status.model_copy(update={"paused": self._is_paused(timeout_s)})

    def check_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        parents = {model["id"]: model.get("parent") for model in self._http.send("GET /v1/models", timeout_s)["data"]}
        self._adapter_is_new = name not in parents
        if name in parents and not parents[name]:
            raise UsageError(f"{name!r} is the name of its base model: give the adapter another")
        try:
            if self._adapter_is_new:  # An empty request shows whether the route is there.
                self._http.send("POST /v1/load_lora_adapter", timeout_s, {"lora_name": "", "lora_path": ""})
        except api.HttpError as error:
            if error.status == 404:
                raise UsageError(
                    f"it serves no adapter {name!r}, and can add none: start vLLM with --enable-lora and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                ) from None
            if error.status != 400:
                raise
        self._keeps_unloaded = any(self._rpc(status, timeout_s, FREE_ADAPTERS, [*parents, name], False))

    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        self._rpc(status, timeout_s, "update_weights_from_ipc", handles)

    def pause(self, status: Status, timeout_s: float) -> None:
        dispatched, routes = _DISPATCHED in status.features, []
        if self._wake:
            if status.version == INCOMPLETE:  # Waking a server with no memory left asleep makes it serve.
                routes.append("POST /sleep?level=1&mode=keep")
            routes.append("POST /wake_up?tags=weights")
        steps = [HttpStep(route=route) for route in routes]
        if PAUSES_IN_CORE in status.features:
            steps.append(_rpc_step(dispatched, PAUSE, self._pause))
        else:
            steps.append(HttpStep(route=f"POST /sleep?level=0&mode={self._pause}"))
            if self._pause == "wait" and status.version != INCOMPLETE:
                steps.append(_rpc_step(dispatched, "checkpoint_engine_drained"))
            steps.append(HttpStep(route="POST /pause?mode=keep&clear_cache=true"))
        stopped_before = self._drains_stopped
        for step in steps:
            if self._drains_stopped == stopped_before:  # Or this step could pause the engine after its resume.
                api.rpc_results(self._http.send(step.route, timeout_s, step.body))

    def stop_draining(self, timeout_s: float) -> None:
        self._drains_stopped += 1
        self._http.take([self.stop_draining_step], timeout_s)

    def load(self, status: Status, handles: Handles) -> None:
        """Load, then reset the prefix cache unless the plug-in did: vLLM's own pause can hide a failed reset."""
        self._rpc(status, None, "update_weights_from_ipc", handles)
        if PAUSES_IN_CORE not in status.features:
            route = "POST /reset_prefix_cache?reset_running_requests=true&reset_external=true"
            if not self._http.send(route, None).get("success", True):
                raise RemoteError("it could not reset its prefix cache")

    def serve_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        if self._adapter_is_new:
            self._http.send("POST /v1/load_lora_adapter", timeout_s, {"lora_name": name, "lora_path": IN_MEMORY})
        if self._keeps_unloaded and status.serving and self._is_idle(timeout_s):
            self._rpc(status, timeout_s, FREE_ADAPTERS, None, True)

    def _is_idle(self, timeout_s: float) -> bool:
        """Whether its last step left no request unfinished. False if it keeps no statistics."""
        try:
            counts = _UNFINISHED.findall(self._http.read("/metrics", timeout_s))
        except api.HttpError:
            return False
        return bool(counts) and not any(map(float, counts))

    def undo_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        if self._adapter_is_new:
            self._http.send("POST /v1/unload_lora_adapter", timeout_s, {"lora_name": name}, optional=True)
        self._rpc(status, timeout_s, "checkpoint_engine_undo_adapter")

    def set_version(self, status: Status, version: str, timeout_s: float) -> None:
        self._http.take(_labelling(status, version), timeout_s)

    def resume(self, status: Status, timeout_s: float) -> None:
        self._http.take(self._resuming(status), timeout_s)

    def _resuming(self, status: Status) -> list[HttpStep]:
        """Waking also resumes, in all tested releases. A second resume can hang replicas that step in lockstep."""
        resume = HttpStep(route="POST /resume")
        if PAUSES_IN_CORE in status.features and not self._wake:
            return [resume]
        wake = HttpStep(route="POST /wake_up" if self._wake else "POST /wake_up?tags=scheduling")
        return [wake, resume] if UNTESTED in status.features else [wake]

    def resume_plan(self, status: Status, version: str, resume: bool) -> ResumePlan:
        return ResumePlan(
            probe=_rpc_step(_DISPATCHED in status.features, "checkpoint_engine_state"),
            expected={"results": [state_of(worker, is_whole=True) for worker in status.worker_ids]},
            covers_all_workers=len(status.worker_ids) == status.workers and not status.lockstep,
            resumes=resume,
            steps=_labelling(status, version) + self._resuming(status) * resume,
        )

    def _rpc(self, status: Status, timeout_s: float | None, method: str, *args: object) -> list[Any]:
        step = _rpc_step(_DISPATCHED in status.features, method, *args)
        return api.rpc_results(self._http.send(step.route, timeout_s, step.body))


def _rpc_step(dispatched: bool, method: str, *args: object) -> HttpStep:
    body = {"method": DISPATCHER, "args": [method, *args]} if dispatched else {"method": method, "args": [*args]}
    return HttpStep(route="POST /collective_rpc", body=body)


def _labelling(status: Status, version: str) -> list[HttpStep]:
    """The request that sets the weight version, if there is one. Before vLLM 0.27, only workers' records have it."""
    step = HttpStep(route="POST /update_weight_version", body={"new_version": version})
    return [step] * (_LABELLED in status.features)


def _describe(http: HttpClient, dispatched: bool, timeout_s: float) -> list[Description]:
    step = _rpc_step(dispatched, "checkpoint_engine_describe")
    try:
        results = api.rpc_results(http.send(step.route, timeout_s, step.body))
    except api.HttpError as error:
        if error.status != 500:
            raise
        # An `HttpError` would be tried again, and each such call puts the workers' replies out of step.
        raise UnfitError(
            f"its workers lack this package's extension: install the package beside vLLM, in place of any other "
            f"of its name, and start vLLM with --worker-extension-cls {EXTENSION} or a subclass ({error})",
            "plug-in",
        ) from error
    return descriptions(results)
