"""The routes. Changes queue on one thread, in order of arrival; all else answers meanwhile."""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, replace
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import AfterValidator, BaseModel, Field

from checkpoint_engine import __version__, errors
from checkpoint_engine.api import request_inference_to_update
from checkpoint_engine.base.http import redact
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.service.access import HEALTH_ROUTE, Access, ForbiddenError, Guard
from checkpoint_engine.service.call_queue import CallQueue
from checkpoint_engine.service.metrics import Metrics
from checkpoint_engine.update.rank.req_func import Paths
from checkpoint_engine.update.report import Report

logger = logging.getLogger(__name__)

_UPDATE_TIMEOUT_S = 300.0
_STATUS: dict[type, int] = {
    ForbiddenError: 403,
    errors.UsageError: 400,
    errors.SourceError: 400,
    errors.MismatchError: 400,
    errors.DisagreementError: 409,
    errors.ResourceError: 507,
    errors.PeerTimeoutError: 504,
    errors.CheckpointEngineError: 502,
}

Name = Annotated[str, AfterValidator(unquote)]  # `Guard` leaves the path escaped.
Json = dict[str, Any]
_INTERNAL = ("spans", "checkpoint_id")  # The fields of a report that the service does not give.
# Only a list's first wrong item is reported: an error for each would take a thousand times the body's size.
Strings = Annotated[list[str], Field(fail_fast=True)]
Ranks = Annotated[list[int], Field(fail_fast=True)]


class RegisterBody(BaseModel):
    files: Strings


class UpdateBody(BaseModel):
    ranks: Ranks = []
    update_url: str | None = Field(None, description="null if another rank makes the request")
    inference_group_ranks: Ranks = Field([], description="whose addresses to send there; empty for all")
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False, description="by default --timeout, or else 300")
    uds: str | None = None
    only: Strings | None = Field(None, description="deliver just the tensors of these names")
    verify: bool = False
    check_finite: bool = Field(True, description="refuse NaN and infinities")


class _Service:
    """A method for each route. They run on the event loop, so what may block goes to the queue."""

    def __init__(self, ps: ParameterServer, access: Access, timeout_s: float | None) -> None:
        self._ps = ps
        self._access = access
        self._timeout_s = timeout_s
        self._metrics = Metrics(lambda: len(_overview(ps)))
        self._queue = CallQueue(ps, self._metrics)
        self._report: Report | None = None
        self._metas: dict[bool, Json] = {}  # By the `newest` of `get_metas`.

    async def _change_metas(self, label: str, work: Callable[[], None]) -> None:
        def forgetting() -> None:
            try:
                work()
            finally:
                self._metas = {}

        await self._queue.change(label, forgetting)

    async def register(self, name: Name, body: RegisterBody, request: Request) -> Json | None:
        unknown = await _unknown_fields(request, RegisterBody.model_fields)
        await self._queue.change("register", lambda: self._queue.register(name, self._access.checked(body.files)))
        return unknown or None

    async def gather(self, name: Name, request: Request) -> Json | None:
        unknown = await _unknown_fields(request)
        await self._change_metas("gather", lambda: self._queue.gather(name, self._timeout_s))
        return unknown or None

    async def update(self, name: Name, body: UpdateBody, request: Request) -> Json:
        unknown = await _unknown_fields(request, UpdateBody.model_fields)
        timeout_s = body.timeout or self._timeout_s or _UPDATE_TIMEOUT_S

        def ranks() -> Iterator[int]:
            """Read within the collective call, so that a mistake here fails it on all ranks."""
            if strays := [rank for rank in body.inference_group_ranks if not 0 <= rank < self._ps.world_size]:
                raise errors.UsageError(f"inference_group_ranks has {strays[0]}, which is no rank of this job")
            yield from body.ranks

        def req_func(paths: Paths) -> None:
            if body.update_url is not None:
                group = [paths[rank] for rank in body.inference_group_ranks or sorted(set(body.ranks))] or paths
                request_inference_to_update(body.update_url, dict(group), Settings.read().seconds(timeout_s), body.uds)

        def update() -> Report:
            self._report = self._ps.update(
                name, req_func, timeout_s, ranks(), only=body.only, verify=body.verify, check_finite=body.check_finite
            )
            self._metrics.updated(self._report)
            self._metas.pop(True, None)
            return self._report

        return _as_json(await self._queue.change("update", update)) | unknown

    async def unregister(self, name: Name, request: Request) -> Json | None:
        unknown = await _unknown_fields(request)
        await self._change_metas("unregister", lambda: self._ps.unregister_checkpoint(name))
        return unknown or None

    async def get_metas(self, newest: bool = False) -> Json:
        """The metas of the checkpoint gathered last or, with `newest`, of the last weights delivered, if any.

        The answer is cached, so a repeated request does not wait for an update that is under way.
        """

        def read() -> Json:
            metas = self._ps.get_metas()
            delivered = self._ps._runtime.publisher.newest.metas() if newest else None
            self._metas[newest] = delivered.plain if delivered else metas
            return self._metas[newest]

        try:
            return self._metas.get(newest) or await self._queue.read(read)
        except errors.UsageError as error:
            raise HTTPException(404, str(error)) from None

    async def load_metas(self, metas: Json, request: Request) -> Json | None:
        unknown = await _unknown_fields(request, Metas.model_fields)
        await self._change_metas("load_metas", lambda: self._ps.load_metas(metas))
        return unknown or None

    async def checkpoints(self) -> list[Json]:
        return _overview(self._ps)

    async def report(self) -> Json:
        if self._report is None:
            raise HTTPException(404, "no update has succeeded yet")
        return _as_json(self._report)

    async def metrics(self) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> None:
        if runtime_of(self._ps).cluster.broken:
            raise HTTPException(503, "the job has lost a rank; restart it")


async def _unknown_fields(request: Request, known: Collection[str] = ()) -> Json:
    """The body's unknown fields, to list in the reply. A route that needs no body accepts any, JSON or not."""
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return {}
    unknown = sorted(body.keys() - known) if isinstance(body, dict) else []
    return {"unknown_fields": [_printable(name) for name in unknown]} if unknown else {}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _as_json(report: Report) -> Json:
    return {key: value for key, value in asdict(replace(report, spans={})).items() if key not in _INTERNAL}


def _overview(ps: ParameterServer) -> list[Json]:
    listed = []
    for name, entry in runtime_of(ps).registry.entries.items():
        row = {"name": name, "registered": entry.part is not None, "gathered": entry.manifest is not None}
        if manifest := entry.manifest:
            catalogue = manifest.layout.catalogue
            row.update(version=manifest.version, tensors=len(catalogue), total_bytes=catalogue.total_bytes)
        if entry.part or entry.manifest:
            listed.append(row)
    return listed


async def _failed(request: Request, error: Exception) -> Response:
    assert isinstance(error, errors.CheckpointEngineError)
    detail = _printable(redact(str(error)))
    logger.warning("%s %s failed: %s", request.method, request.scope["path"], detail)
    status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    return JSONResponse({"detail": detail, "error": type(error).__name__, "workers": dict(error.workers)}, status)


async def _malformed(request: Request, error: Exception) -> Response:
    """FastAPI's usual 422 reply, except that quoted input which JSON cannot hold, such as infinity, becomes text."""
    assert isinstance(error, RequestValidationError)
    detail = json.loads(json.dumps(error.errors(), default=str), parse_constant=str)
    return Response(json.dumps({"detail": detail}), 422, media_type="application/json")


def create_app(ps: ParameterServer, access: Access, timeout_s: float | None = None) -> FastAPI:
    """`timeout_s` bounds the waits of a gather, and of an update that names no timeout."""
    service = _Service(ps, access, timeout_s)
    app = FastAPI(title="checkpoint-engine", version=__version__, docs_url=None, redoc_url=None)
    app.get(HEALTH_ROUTE)(service.health)
    app.get("/v1/checkpoints")(service.checkpoints)
    app.post("/v1/checkpoints/{name}/files")(service.register)
    app.post("/v1/checkpoints/{name}/gather-metas")(service.gather)
    app.post("/v1/checkpoints/{name}/update")(service.update)
    app.delete("/v1/checkpoints/{name}")(service.unregister)
    app.get("/v1/metas")(service.get_metas)
    app.post("/v1/metas")(service.load_metas)
    app.get("/v1/report")(service.report)
    app.get("/metrics")(service.metrics)
    app.add_middleware(Guard, access=access)
    app.add_exception_handler(errors.CheckpointEngineError, _failed)
    app.add_exception_handler(RequestValidationError, _malformed)
    return app
