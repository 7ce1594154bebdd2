"""The client of an SGLang server."""

from typing import Any

from checkpoint_engine.api import HttpError
from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.engine import INITIAL, Engine, Status

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"

_SEND_KEY = f"pass headers={{'Authorization': 'Bearer <key>'}}, or set {KEY_VARIABLE} for a command"


class SglangEngine(Engine):
    """An SGLang server, as a target of `publish` and `update`. Requests in flight start again on the new weights.

    Args:
        url: The server's root.
        headers: Sent with every request. From SGLang 1.0 on, `Authorization` must carry its `--admin-api-key`.
        uds: A Unix socket to send requests through.
    """

    def status(self, timeout_s: float) -> Status:
        # Its health routes answer 503 until it has weights, and it may be waiting for these.
        version = self._info("model_info", timeout_s).get("weight_version")
        server = self._info("server_info", timeout_s)
        if (stages := server.get("pp_size", 1)) > 1:
            raise UsageError(
                f"it has {stages} pipeline stages, and SGLang passes an update to a stage only when the one before has "
                "finished, while ranks update all workers together: start it without --pp-size"
            )
        self._require_access(timeout_s)
        return Status(workers=server["tp_size"], device_ids=[], version=version or INITIAL, paused=False)

    def _info(self, route: str, timeout_s: float) -> dict[str, Any]:
        """Early releases have these routes only under names that start with `get_`."""
        try:
            return self._send(f"GET /{route}", timeout_s, optional=True) or self._send(f"GET /get_{route}", timeout_s)
        except HttpError as error:
            if error.status == 401:
                raise UsageError(
                    f"it answers 401 without its --api-key: {_SEND_KEY}. An --admin-api-key must be the same key"
                ) from None
            raise

    def _require_access(self, timeout_s: float) -> None:
        """SGLang checks the key before the method, so a GET tells whether a POST would be let in, and does nothing."""
        try:
            self._send("GET /update_weights_from_ipc", timeout_s)
        except HttpError as error:
            if error.status == 401:
                raise UsageError(f"it answers 401 without its --admin-api-key: {_SEND_KEY}") from None
            if error.status == 403:
                raise UsageError(f"it answers 403 to updates: start it with --admin-api-key, and {_SEND_KEY}") from None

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
