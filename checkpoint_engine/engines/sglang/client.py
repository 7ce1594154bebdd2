"""The client of an SGLang server. Its workers need nothing from here: SGLang has its own code for them."""

from checkpoint_engine.engines.engine import Engine, Status


class SglangEngine(Engine):
    """An SGLang server, as a target of `publish` and `update`. Requests in flight start again on the new weights.

    Args:
        url: The server's root.
        headers: Sent with every request, such as `Authorization`.
        uds: A Unix socket to send requests through.
    """

    def status(self, timeout_s: float) -> Status:
        # Its health routes answer 503 until it has weights, and it may be waiting for these.
        version = self._send("GET /model_info", timeout_s).get("weight_version")
        server = self._send("GET /server_info", timeout_s)
        workers = server["tp_size"] * server.get("pp_size", 1)
        return Status(workers=workers, device_ids=[], version=version or "default", paused=False)

    def pause(self, status: Status, timeout_s: float) -> None:
        self._send("POST /pause_generation", timeout_s, {"mode": "retract"})

    def load(self, handles: dict[str, str]) -> None:
        body = {"zmq_handles": handles, "flush_cache": True, "weight_version": None}
        self._send("POST /update_weights_from_ipc", None, body)

    def flush(self, timeout_s: float) -> None:
        """It has, in `load`."""

    def set_version(self, version: str, timeout_s: float) -> None:
        self._send("POST /update_weight_version", timeout_s, {"new_version": version, "abort_all_requests": False})

    def resume(self, timeout_s: float) -> None:
        self._send("POST /continue_generation", timeout_s, {})
