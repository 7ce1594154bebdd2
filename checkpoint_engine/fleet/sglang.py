"""The client of an SGLang server."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from checkpoint_engine.api import HttpError
from checkpoint_engine.engines.contract import INITIAL
from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.engine import Engine, Handles, Status
from checkpoint_engine.fleet.http_client import HttpClient
from checkpoint_engine.update.messages import HttpStep, ResumePlan

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"

_SEND_KEY = f"pass headers={{'Authorization': 'Bearer <key>'}}, or set {KEY_VARIABLE} for a command"
# These fields of `/server_info` tell servers apart. Even replicas with one seed differ in their start-up times.
_IDENTIFYING = ("host", "port", "random_seed", "startup_time")
_RESUME = HttpStep(route="POST /continue_generation", body={})


class SglangEngine(Engine):
    """An SGLang server, as a target of `publish` and `update`. Requests in flight start again on the new weights.

    Args:
        url: The server's root.
        headers: Sent with every request. From SGLang 1.0 on, `Authorization` must carry its `--admin-api-key`.
        uds: A Unix socket to send requests through.
    """

    def __init__(self, url: str, *, headers: Mapping[str, str] | None = None, uds: str | None = None) -> None:
        self._http = HttpClient(url, headers, uds)
        self.contact = self._http.contact

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._http})"

    @property
    def is_local(self) -> bool:
        return self._http.is_local

    def status(self, timeout_s: float) -> Status:
        # SGLang's health routes answer 503 until it has weights, and it may be waiting for this update's.
        version, server = self._version(timeout_s), _info(self._http, "server_info", timeout_s)
        if (stages := server.get("pp_size", 1)) > 1:
            raise UsageError(
                f"it has {stages} pipeline stages, and SGLang passes an update to a stage only when the one before has "
                "finished, while ranks update all workers together: start it without --pp-size"
            )
        self._require_access(timeout_s)
        return Status(
            workers=server["tp_size"], device_ids=[], version=version, paused=False, identity=_identity(server)
        )

    def _version(self, timeout_s: float) -> str:
        return _info(self._http, "model_info", timeout_s).get("weight_version") or INITIAL

    def _require_access(self, timeout_s: float) -> None:
        """SGLang checks the key before the method, so a GET tells whether a POST would be let in, and does nothing."""
        with suppress(HttpError):
            self._send_as_admin("GET /update_weights_from_ipc", timeout_s)

    def _send_as_admin(self, route: str, timeout_s: float, body: object = None) -> None:
        try:
            self._http.send(route, timeout_s, body)
        except HttpError as error:
            if error.status == 401:
                raise UsageError(f"it answers 401 without its --admin-api-key: {_SEND_KEY}") from None
            if error.status == 403:
                raise UsageError(f"it answers 403 to updates: start it with --admin-api-key, and {_SEND_KEY}") from None
            raise

    def require_single(self, status: Status, timeout_s: float) -> None:
        self._http.require_single(status.identity, lambda http: _identity(_info(http, "server_info", timeout_s)))

    def refresh(self, status: Status, timeout_s: float) -> Status:
        return status.model_copy(update={"version": self._version(timeout_s)})

    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        self._update(handles, timeout_s, flush_cache=False)

    def pause(self, status: Status, timeout_s: float) -> None:
        self._send_as_admin("POST /pause_generation", timeout_s, {"mode": "retract"})

    def load(self, status: Status, handles: Handles) -> None:
        self._update(handles, None, flush_cache=True)

    def _update(self, handles: Handles, timeout_s: float | None, flush_cache: bool) -> None:
        body = {"zmq_handles": handles, "flush_cache": flush_cache, "weight_version": None}
        self._http.send("POST /update_weights_from_ipc", timeout_s, body)

    def set_version(self, status: Status, version: str, timeout_s: float) -> None:
        self._http.take([_labelling(version)], timeout_s)

    def resume(self, status: Status, timeout_s: float) -> None:
        self._http.take([_RESUME], timeout_s)

    def resume_plan(self, status: Status, version: str, resume: bool) -> ResumePlan:
        probe, steps = HttpStep(route="GET /server_info"), [_labelling(version), *[_RESUME] * resume]
        return ResumePlan(
            probe=probe, expected=json.loads(status.identity), covers_all_workers=False, resumes=resume, steps=steps
        )


def _labelling(version: str) -> HttpStep:
    return HttpStep(route="POST /update_weight_version", body={"new_version": version, "abort_all_requests": False})


def _identity(server_info: Mapping[str, Any]) -> str:
    return json.dumps({key: server_info.get(key) for key in _IDENTIFYING})


def _info(http: HttpClient, route: str, timeout_s: float) -> dict[str, Any]:
    try:
        return http.send(f"GET /{route}", timeout_s)
    except HttpError as error:
        if error.status == 401:
            raise UsageError(
                f"it answers 401 without its --api-key: {_SEND_KEY}. An --admin-api-key must be the same key"
            ) from None
        if error.status == 404:
            raise UsageError(
                f"it has no route /{route}, so it is no SGLang server, or one as old as 0.5.5: upgrade it"
            ) from None
        raise
