"""`SglangEngine`, whose every request is a call of the plug-in's frontend."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from checkpoint_engine.engines.contract import INCOMPLETE, OTHER_RELEASE, Pause, state_of
from checkpoint_engine.engines.sglang.contract import Description
from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.engine import Engine, Handles, Status, UnfitError, checked_pause
from checkpoint_engine.fleet.sglang.callers import Caller, caller_for, step_of
from checkpoint_engine.update.messages import ResumePlan


class SglangEngine(Engine):
    """An SGLang engine, as a target of `publish` and `update`. This package must be installed beside it.

    Args:
        url: A server's root, with or without `/v1`, or an `sglang.Engine`.
        pause: Requests in flight go on with the new weights ("keep"), finish on the old ("wait"), or end ("abort").
        wake: The engine may have released its memory. Its weights are resumed before the update, and the rest after.
        headers: Sent with every request. `Authorization` must carry the server's `--admin-api-key`.
        uds: A Unix socket to send requests through.
    """

    def __init__(
        self,
        url: Any,
        *,
        pause: Pause = "keep",
        wake: bool = False,
        headers: Mapping[str, str] | None = None,
        uds: str | None = None,
    ) -> None:
        self._caller, self._pause, self._wake = caller_for(url, headers, uds), checked_pause(pause), wake
        self.contact = self._caller.contact

    def __repr__(self) -> str:
        return f"SglangEngine({self._caller})"

    @property
    def is_local(self) -> bool:
        return self._caller.is_local

    def check_thread(self, background: bool) -> None:
        self._caller.check_thread(background)

    def status(self, timeout_s: float) -> Status:
        """SGLang's health routes are not asked: they answer 503 until it has weights, perhaps from this update."""
        described = _describe(self._caller, timeout_s)
        workers = described.workers
        if refusal := next((worker.refusal for worker in workers if worker.refusal), None):
            raise UsageError(refusal)
        if (asleep := any(worker.asleep for worker in workers)) and not self._wake:
            raise UsageError("it has released its weights' memory: resume that first, or pass wake=True")
        return Status(
            workers=len(workers),
            device_ids=[worker.device_id for worker in workers if worker.device_id],
            version=described.version if all(worker.holding.is_whole for worker in workers) else INCOMPLETE,
            paused=described.paused or asleep,
            stays_paused=described.paused and not workers[0].is_held,
            is_empty=any(worker.is_empty for worker in workers),
            release=described.release,
            build=described.build,
            identity=workers[0].holding.worker,
            worker_ids=[worker.holding.worker for worker in workers],
            quantised=any(worker.quantised for worker in workers),
            shared_caches=workers[0].shared_caches,
        )

    def require_single(self, status: Status, timeout_s: float) -> None:
        self._caller.require_single(status.identity, lambda one: _describe(one, timeout_s).workers[0].holding.worker)

    def refresh(self, status: Status, timeout_s: float) -> Status:
        now = self.status(timeout_s)
        return status.model_copy(update=now.model_dump(include={"paused", "stays_paused", "shared_caches"}))

    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        self._caller.call(timeout_s, "ask", handles)

    def pause(self, status: Status, timeout_s: float) -> None:
        self._caller.call(timeout_s, "pause", self._pause, self._wake, timeout_s)

    def load(self, status: Status, handles: Handles) -> None:
        """Have the workers load. No cache is reset here, since the pause has done that."""
        self._caller.call(None, "load", handles)

    def check_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        self._caller.call(timeout_s, "check_adapter", name)

    def serve_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        self._caller.call(timeout_s, "serve_adapter", name)

    def undo_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        self._caller.call(timeout_s, "undo_adapter", name)

    def set_version(self, status: Status, version: str, timeout_s: float) -> None:
        self._caller.call(timeout_s, "set_version", version)

    def resume(self, status: Status, timeout_s: float) -> None:
        self._caller.call(timeout_s, "resume", self._wake)

    def resume_plan(self, status: Status, version: str, resume: bool) -> ResumePlan | None:
        if self.contact is None:
            return None
        return ResumePlan(
            probe=step_of("states"),
            expected={"result": [state_of(worker, is_whole=True) for worker in status.worker_ids]},
            covers_all_workers=True,
            resumes=resume,
            steps=[step_of("set_version", version), *[step_of("resume", self._wake)] * resume],
        )


def _describe(caller: Caller, timeout_s: float) -> Description:
    try:
        return Description.model_validate(caller.call(timeout_s, "describe"))
    except ValidationError:
        raise UnfitError(OTHER_RELEASE, "plug-in") from None
