"""The client of a vLLM server."""

import logging
from collections.abc import Mapping
from typing import Any, Literal, get_args

from checkpoint_engine import api
from checkpoint_engine.errors import RemoteError, UsageError
from checkpoint_engine.fleet.engine import INCOMPLETE, INITIAL, Engine, Status
from checkpoint_engine.fleet.vllm.releases import Routes, config_from_text

logger = logging.getLogger(__name__)

Pause = Literal["wait", "keep", "abort"]

BACKEND = "checkpoint_engine"
EXTENSION = "checkpoint_engine.worker.VllmColocateWorkerExtension"
DISPATCHER = "checkpoint_engine_call"
"""The method through which the plug-in lets a worker be called that has no extension."""
IN_MEMORY = "checkpoint-engine:memory"
"""The path under which an adapter that has no files is registered."""


def checked_pause(pause: Pause) -> Pause:
    if pause not in get_args(Pause):
        raise UsageError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
    return pause


def replicas_served(parallel: Mapping[str, Any]) -> int:
    """From the fields of vLLM's `ParallelConfig`. Behind a load balancer, an engine serves only its host's."""
    shared = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
    return int(parallel["data_parallel_size_local" if shared else "data_parallel_size"])


class VllmEngine(Engine):
    """A vLLM, as a target of `publish` and `update`. This package must be installed beside it.

    Args:
        url: A server's root. Or an `LLM`, an `AsyncLLM`, or a Ray actor that has the methods of either.
        pause: Requests in flight finish on the old weights ("wait"), go on with the new ("keep"), or end ("abort").
        wake: The server may be asleep. Its weights are woken before the update, and the rest after.
        headers: Sent with every request, such as `Authorization`.
        uds: A Unix socket to send requests through.
    """

    def __new__(cls, url: object = None, *args: object, **options: object) -> "VllmEngine":
        from checkpoint_engine.fleet.vllm.objects import InProcessEngine

        return super().__new__(InProcessEngine if cls is VllmEngine and hasattr(url, "collective_rpc") else cls)

    def __init__(
        self,
        url: Any,
        *,
        pause: Pause = "wait",
        wake: bool = False,
        headers: Mapping[str, str] | None = None,
        uds: str | None = None,
    ) -> None:
        super().__init__(url, headers=headers, uds=uds)
        self._pause = checked_pause(pause)
        self._wake = wake
        self._native = False  # These are as of the last `status`.
        self._dispatched = False
        self._has_draft = False
        self._version_in_workers = False
        self._routes = Routes("")
        self._adapter_is_new = False  # As of the last `check_adapter`.

    def status(self, timeout_s: float) -> Status:
        self._send("GET /health", timeout_s)
        # Calling a method that workers lack can kill the engine, so first see how it was started.
        config = self._send("GET /server_info?config_format=json", timeout_s, optional=True).get("vllm_config")
        if isinstance(config, str):
            config = config_from_text(config, EXTENSION)
        if not isinstance(config, dict):
            raise UsageError("it does not tell its configuration: start vLLM with VLLM_SERVER_DEV_MODE=1")
        parallel = config["parallel_config"]
        extension = parallel.get("worker_extension_cls")
        self._native = extension != EXTENSION and (config.get("weight_transfer_config") or {}).get("backend") == BACKEND
        self._dispatched = extension != EXTENSION and not self._native and self._has_plugin(timeout_s)
        if not (extension or self._native or self._dispatched):
            raise UsageError(
                f"its workers cannot take updates: install this package beside vLLM, and name {BACKEND} in "
                f"VLLM_PLUGINS if that is set; or start vLLM with --worker-extension-cls {EXTENSION}"
            )
        self._routes = Routes(self._send("GET /version", timeout_s, optional=True).get("version", ""))
        self._routes.require(self._pause, self._native)
        speculates = self._native and bool(config.get("speculative_config"))
        self._has_draft = speculates and "True" in self._rpc("supports_draft_weight_updates", timeout_s)
        # Of data-parallel replicas, only the first one's answers come back.
        workers = [] if self._native else self._device_ids(timeout_s)
        version = self._send("GET /weight_info", timeout_s, optional=True)
        self._version_in_workers = not (version or self._native)
        if self._version_in_workers:
            version = {"weight_version": self._rpc("checkpoint_engine_version", timeout_s)[0]}
        states = ("is_paused", "is_sleeping")
        return Status(
            workers=parallel["world_size"] * replicas_served(parallel),
            device_ids=[device_id for device_id in workers if device_id],
            version=version.get("weight_version") or INITIAL,
            paused=any(self._send(f"GET /{state}", timeout_s, optional=True).get(state) for state in states),
            can_pause=self._routes.can_pause,
            can_dry_run=True,
            can_be_remote=True,
            quantised=bool((config.get("model_config") or {}).get("quantization")),
        )

    def _has_plugin(self, timeout_s: float) -> bool:
        """Every worker has `__dir__`, so asking harms none."""
        answer = self._send("POST /collective_rpc", timeout_s, {"method": "__dir__"})
        return any(DISPATCHER in (names or ()) for names in api.rpc_results(answer))

    def _device_ids(self, timeout_s: float) -> list[str | None]:
        try:
            return self._rpc("checkpoint_engine_device_id", timeout_s)
        except api.HttpError as error:
            if error.status < 500:
                raise
            # Not an `HttpError`, which would be tried again: each such call puts the workers' replies out of step.
            raise UsageError(
                f"its workers lack this package's extension: install the package beside vLLM, in place of any other "
                f"of its name, and start vLLM with --worker-extension-cls {EXTENSION} or a subclass ({error})"
            ) from error

    def check_adapter(self, name: str, timeout_s: float) -> None:
        if self._native:
            raise UsageError(f"the native backend unloads adapters: start vLLM with --worker-extension-cls {EXTENSION}")
        parents = {model["id"]: model.get("parent") for model in self._send("GET /v1/models", timeout_s)["data"]}
        self._adapter_is_new = name not in parents
        if name in parents and not parents[name]:
            raise UsageError(f"{name!r} is the name of its base model: give the adapter another")
        try:
            if self._adapter_is_new:  # An empty request shows whether the route is there.
                self._send("POST /v1/load_lora_adapter", timeout_s, {"lora_name": "", "lora_path": ""})
        except api.HttpError as error:
            if error.status == 404:
                raise UsageError(
                    f"it serves no adapter {name!r}, and can add none: start vLLM with --enable-lora and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                ) from None
            if error.status != 400:
                raise

    def dry_run(self, handles: dict[str, str]) -> None:
        if self._native:  # Its other routes would unload LoRA adapters.
            self._send("POST /init_weight_transfer_engine", None, {"init_info": {"zmq_handles": handles}})
        else:
            self._rpc("update_weights_from_ipc", None, handles)

    def pause(self, status: Status, timeout_s: float) -> None:
        if self._wake:
            if status.version == INCOMPLETE:  # Waking a server with no memory left asleep makes it serve.
                self._send("POST /sleep?level=1&mode=keep", timeout_s)
            self._send("POST /wake_up?tags=weights", timeout_s)
        if status.can_pause:
            self._send(f"POST /pause?{self._routes.pause_query(self._pause)}", timeout_s)
        elif self._pause != "keep":
            logger.warning("%r cannot pause before vLLM 0.12: requests in flight go on with the new weights", self)

    def load(self, handles: dict[str, str]) -> None:
        if not self._native:
            self._rpc("update_weights_from_ipc", None, handles)
            return
        self._transfer("start_weight_update", handles)
        if self._has_draft:
            self._transfer("start_draft_weight_update", handles)

    def _transfer(self, start: str, handles: dict[str, str]) -> None:
        self._send(f"POST /{start}", None)
        try:
            self._send("POST /update_weights", None, {"update_info": {"zmq_handles": handles}})
        finally:
            self._send("POST /finish_weight_update", None, {})

    def serve_adapter(self, name: str, timeout_s: float) -> None:
        if self._adapter_is_new:
            self._send("POST /v1/load_lora_adapter", timeout_s, {"lora_name": name, "lora_path": IN_MEMORY})

    def undo_adapter(self, name: str, timeout_s: float) -> None:
        if self._adapter_is_new:
            self._send("POST /v1/unload_lora_adapter", timeout_s, {"lora_name": name}, optional=True)
        self._rpc("checkpoint_engine_undo_adapter", timeout_s)

    def flush(self, timeout_s: float) -> None:
        route = "POST /reset_prefix_cache?reset_running_requests=true&reset_external=true"
        if not self._send(route, timeout_s).get("success", True):
            raise RemoteError("it could not reset its prefix cache")

    def set_version(self, version: str, timeout_s: float) -> None:
        if self._version_in_workers:
            self._rpc("checkpoint_engine_version", timeout_s, version)
        else:
            self._send("POST /update_weight_version", timeout_s, {"new_version": version}, optional=True)

    def resume(self, timeout_s: float) -> None:
        if self._wake:
            self._send("POST /wake_up", timeout_s)
        if self._routes.can_pause:
            self._send("POST /resume", timeout_s)

    def _rpc(self, method: str, timeout_s: float | None, *args: object) -> list[Any]:
        if self._dispatched:
            method, args = DISPATCHER, (method, *args)
        return api.rpc_results(self._send("POST /collective_rpc", timeout_s, {"method": method, "args": args}))
