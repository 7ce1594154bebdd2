"""The routes. Changes queue on one thread, in order of arrival; all else answers meanwhile."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from checkpoint_engine import __version__, errors
from checkpoint_engine.api import redact, request_inference_to_update
from checkpoint_engine.delivery.rank.req_func import Paths
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.service.access import Access, ForbiddenError
from checkpoint_engine.service.metrics import Metrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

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


class RegisterBody(BaseModel):
    files: list[str]


class UpdateBody(BaseModel):
    ranks: list[int] = []
    update_url: str | None = Field(None, description="null if another rank makes the request")
    inference_group_ranks: list[int] = Field([], description="whose addresses to send there; empty for all")
    timeout: float = Field(300, gt=0, allow_inf_nan=False)
    uds: str | None = None
    verify: bool = False


class _Service:
    def __init__(self, ps: ParameterServer, access: Access) -> None:
        self._ps = ps
        self._access = access
        self._queue = ThreadPoolExecutor(1, "service")
        self._metrics = Metrics(lambda: len(_overview(ps)))
        self._report: Report | None = None
        self._metas: dict[str, Any] | None = None

    async def _change(self, call: str, work: Callable[[], T]) -> T:
        def measured() -> T:
            start, outcome = time.perf_counter(), "ok"
            try:
                return work()
            except Exception as error:
                outcome = type(error).__name__
                raise
            finally:
                if call not in ("register", "update"):
                    self._metas = None
                self._metrics.called(call, outcome, time.perf_counter() - start)

        # Shielded: a rank must not skip a collective call because its client has gone.
        return await asyncio.shield(asyncio.wrap_future(self._queue.submit(measured)))

    async def register(self, name: str, body: RegisterBody) -> None:
        await self._change("register", lambda: self._ps.register_checkpoint(name, self._access.checked(body.files)))

    async def gather(self, name: str) -> None:
        await self._change("gather", lambda: self._ps.gather_metas(name))

    async def update(self, name: str, body: UpdateBody) -> dict[str, Any]:
        def ranks() -> Iterator[int]:
            """Read within the collective call, so that a mistake here fails it on all ranks."""
            if strays := [rank for rank in body.inference_group_ranks if not 0 <= rank < self._ps.world_size]:
                raise errors.UsageError(f"inference_group_ranks has {strays[0]}, which is no rank of this job")
            yield from body.ranks

        def req_func(paths: Paths) -> None:
            if body.update_url is not None:
                group = [paths[rank] for rank in body.inference_group_ranks or sorted(set(body.ranks))] or paths
                request_inference_to_update(body.update_url, dict(group), body.timeout, body.uds)

        def update() -> Report:
            self._report = self._ps.update(name, req_func, body.timeout, ranks(), verify=body.verify)
            self._metrics.updated(self._report)
            return self._report

        return _as_json(await self._change("update", update))

    async def unregister(self, name: str) -> None:
        await self._change("unregister", lambda: self._ps.unregister_checkpoint(name))

    async def get_metas(self) -> dict[str, Any]:
        """A follower that has asked before does not wait for an update, which cannot change them."""
        if self._metas is not None:
            return self._metas

        def read() -> dict[str, Any]:
            self._metas = self._ps.get_metas()
            return self._metas

        try:
            return await asyncio.wrap_future(self._queue.submit(read))
        except errors.UsageError as error:
            raise HTTPException(404, str(error)) from None

    async def load_metas(self, metas: dict[str, Any]) -> None:
        await self._change("load_metas", lambda: self._ps.load_metas(metas))

    async def checkpoints(self) -> list[dict[str, Any]]:
        return _overview(self._ps)

    async def report(self) -> dict[str, Any]:
        if self._report is None:
            raise HTTPException(404, "no update has succeeded yet")
        return _as_json(self._report)

    async def metrics(self) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> None:
        if runtime_of(self._ps).cluster.broken:
            raise HTTPException(503, "the job has lost a rank; restart it")


def _as_json(report: Report) -> dict[str, Any]:
    return {key: value for key, value in asdict(replace(report, spans={})).items() if key != "spans"}


def _overview(ps: ParameterServer) -> list[dict[str, Any]]:
    listed = []
    for name, entry in runtime_of(ps).registry.entries.items():
        row = {"name": name, "registered": entry.part is not None, "gathered": entry.manifest is not None}
        if manifest := entry.manifest:
            catalogue = manifest.layout.catalogue
            row.update(version=manifest.version, tensors=len(catalogue), total_bytes=catalogue.total_bytes)
        if entry.part or entry.manifest:
            listed.append(row)
    return listed


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, errors.CheckpointEngineError)
    detail = redact(str(error)).encode(errors="backslashreplace").decode()
    logger.warning("%s %r failed: %s", request.method, request.url.path, detail)
    status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    return JSONResponse({"detail": detail, "error": type(error).__name__, "workers": dict(error.workers)}, status)


def create_app(ps: ParameterServer, access: Access) -> FastAPI:
    service, guarded = _Service(ps, access), APIRouter(dependencies=[Depends(access.admit)])
    guarded.get("/v1/checkpoints")(service.checkpoints)
    guarded.post("/v1/checkpoints/{name}/files")(service.register)
    guarded.post("/v1/checkpoints/{name}/gather-metas")(service.gather)
    guarded.post("/v1/checkpoints/{name}/update")(service.update)
    guarded.delete("/v1/checkpoints/{name}")(service.unregister)
    guarded.get("/v1/metas")(service.get_metas)
    guarded.post("/v1/metas")(service.load_metas)
    guarded.get("/v1/report")(service.report)
    guarded.get("/metrics")(service.metrics)
    app = FastAPI(title="checkpoint-engine", version=__version__, docs_url=None, redoc_url=None)
    app.get("/v1/healthz")(service.health)
    app.include_router(guarded)
    app.add_exception_handler(errors.CheckpointEngineError, _refuse)
    return app
