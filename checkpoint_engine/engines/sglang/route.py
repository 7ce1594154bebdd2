"""The plug-in's route in SGLang's HTTP server. It needs the same key as SGLang's own updates."""

from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel
from sglang.srt.entrypoints import http_server
from sglang.srt.utils.auth import AUTH_LEVELS

from checkpoint_engine.engines.sglang.contract import ENTRY, ROUTE
from checkpoint_engine.errors import CheckpointEngineError


class Request(BaseModel):
    method: str
    arguments: list[Any]


async def answer(request: Request) -> Response:
    call = getattr(http_server._global_state.tokenizer_manager, ENTRY)
    try:
        return JSONResponse({"result": await call(request.method, *request.arguments)})
    except CheckpointEngineError as error:
        return PlainTextResponse(str(error), status_code=409)


AUTH_LEVELS[ROUTE] = AUTH_LEVELS["/update_weights_from_ipc"]
http_server.app.add_api_route(ROUTE, answer, methods=["POST"], include_in_schema=False)
