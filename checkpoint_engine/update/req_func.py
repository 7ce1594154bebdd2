"""Run the caller's `req_func`, which may block until the update ends, or return at once."""

import asyncio
import inspect
from collections.abc import Callable
from typing import NamedTuple

from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import Failure, Fault, UsageError

Paths = list[tuple[str, str]]
ReqFunc = Callable[[Paths], object]


class Callers(NamedTuple):
    """Remote workers that one request brings: an engine's, or the one of a `req_func`."""

    engine: str | None
    workers: int
    request: Callable[[Paths, str], object]  # Given the ranks' addresses, and the ticket for these workers.
    expendable: bool = False  # Whether the update goes on without them.


def require_callable(req_func: object) -> None:
    if not callable(req_func):
        raise UsageError(f"req_func must be callable, not {req_func!r}")


def run_to_end(req_func: ReqFunc, paths: Paths) -> None:
    """An `async def` gets an event loop of its own."""
    if inspect.iscoroutine(result := req_func(paths)):
        asyncio.run(result)


class ReqFuncThread:
    """The thread that runs `req_func`, as a watcher of the call: its error fails the update."""

    def __init__(self, call: Call, work: Callable[[], None], check_worker: Callable[[], None]) -> None:
        self._call = call
        self._check_worker = check_worker
        self._thread = Background("req_func", work)
        self._thread.future.add_done_callback(call.wake)

    @property
    def returned(self) -> bool:
        return self._thread.future.done()

    def listen(self) -> None:
        if self.returned and (error := self._thread.future.exception()):
            self._check_worker()  # If that has died, this error is only the echo.
            raise Fault(Failure.caught(error, self._call.rank, "req_func", self._call.step)) from error

    def tick(self) -> None:
        pass

    def join(self) -> None:
        if self.returned:
            self._thread.join()
