"""Call the plug-in's methods in SGLang: through a server's route, or in the event loop of an `Engine`."""

import asyncio
import concurrent.futures
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from checkpoint_engine.api import HttpError
from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.sglang.contract import ENTRY, ROUTE
from checkpoint_engine.errors import NoAnswerError, UsageError
from checkpoint_engine.fleet.engine import UnfitError
from checkpoint_engine.fleet.event_loops import running_loop
from checkpoint_engine.fleet.http_client import HttpClient
from checkpoint_engine.update.address import Contact
from checkpoint_engine.update.messages import HttpStep

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"

_SEND_KEY = f"pass headers={{'Authorization': 'Bearer <key>'}}, or set {KEY_VARIABLE} for a command"
_NO_PLUGIN = (
    f"it lacks this package's plug-in: install the package beside SGLang 1.0 or later, and name {PLUGIN} in "
    "SGLANG_PLUGINS if that is set"
)
_REFUSALS = {
    401: f"it answers 401 without its --admin-api-key: {_SEND_KEY}",
    403: f"it answers 403 to updates: start it with --admin-api-key, and {_SEND_KEY}",
    404: f"it is no SGLang server, or {_NO_PLUGIN}. SGLang's router and its Rust server run no plug-ins",
}


def step_of(method: str, *arguments: object) -> HttpStep:
    return HttpStep(route=f"POST {ROUTE}", body={"method": method, "arguments": [*arguments]})


class Caller(ABC):
    contact: Contact | None = None
    is_local = True

    def check_thread(self, background: bool) -> None:  # noqa: B027
        """As `Engine.check_thread`."""

    def require_single(self, identity: str, identify: "Callable[[Caller], str]") -> None:  # noqa: B027
        """Raises if calls go to several engines."""

    @abstractmethod
    def call(self, timeout_s: float | None, method: str, *arguments: object) -> Any: ...


class ServerCaller(Caller):
    def __init__(self, http: HttpClient) -> None:
        self._http, self.contact, self.is_local = http, http.contact, http.is_local

    def __str__(self) -> str:
        return str(self._http)

    def require_single(self, identity: str, identify: Callable[[Caller], str]) -> None:
        self._http.require_single(identity, lambda http: identify(ServerCaller(http)))

    def call(self, timeout_s: float | None, method: str, *arguments: object) -> Any:
        step = step_of(method, *arguments)
        try:
            return self._http.send(step.route, timeout_s, step.body).get("result")
        except HttpError as error:
            if error.status in _REFUSALS:
                raise UnfitError(
                    _REFUSALS[error.status], "plug-in" if error.status == 404 else "control routes"
                ) from None
            raise


class ObjectCaller(Caller):
    """An `Engine` has an event loop, which runs either all the time or only within the engine's own calls."""

    def __init__(self, engine: Any) -> None:
        if not hasattr(engine.tokenizer_manager, ENTRY):
            raise UsageError(f"SglangEngine cannot update this engine: {_NO_PLUGIN}")
        self._engine, self._manager = engine, engine.tokenizer_manager

    def __str__(self) -> str:
        return f"<{type(self._engine).__name__} {id(self._engine):x} in process {os.getpid()}>"

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The manager keeps to the loop in which it is first used."""
        loop: asyncio.AbstractEventLoop = self._manager.event_loop or self._engine.loop
        return loop

    def check_thread(self, background: bool) -> None:
        if background and not self._loop.is_running():
            raise UsageError(
                "an Engine whose event loop is not running cannot be called from two threads: use publish, or call "
                "publish_async from the loop in which you await async_generate"
            )
        if not background and running_loop() is self._loop:
            raise UsageError("this would block the Engine's event loop: await asyncio.to_thread(ps.publish, ...)")

    def call(self, timeout_s: float | None, method: str, *arguments: object) -> Any:
        async def run() -> Any:
            # A call that is given up on still goes on, or its workers' answer would be taken for the next call's.
            answer = asyncio.shield(getattr(self._manager, ENTRY)(method, *arguments))
            return await asyncio.wait_for(answer, timeout_s)

        try:
            if self._loop.is_running():
                return asyncio.run_coroutine_threadsafe(run(), self._loop).result(timeout_s)
            return self._loop.run_until_complete(run())
        except (asyncio.TimeoutError, concurrent.futures.TimeoutError) as error:
            raise NoAnswerError("it did not answer in time") from error


def caller_for(target: Any, headers: Mapping[str, str] | None, uds: str | None) -> Caller:
    if not hasattr(target, "tokenizer_manager"):
        return ServerCaller(HttpClient(target, headers, uds))
    if headers or uds:
        raise UsageError("headers= and uds= are for an engine that is given by its URL")
    return ObjectCaller(target)
