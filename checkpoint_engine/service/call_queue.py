"""Runs the requests that change a rank, one at a time, and keeps the rank in step when a request is lost.

Ranks pair collective calls by their order, and a request can reach some ranks and not others. If the other ranks
abandoned a call while this rank was idle, its request counts as lost and the call is skipped, so that a retry pairs up
on all ranks. A request that was waiting in the queue is only late, and fails as it did on the other ranks.

A request that was delayed in the network looks like a retry. That is harmless for an update, since ranks compare its
version. But a gather could join an old part with other ranks' newer ones, so after a skip the ranks compare how often
they have registered the name.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.errors import DisagreementError, require_same
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.service.metrics import Metrics

T = TypeVar("T")


class _Registrations(wire.Message):
    name: str
    count: int | None  # None if this rank has no part.
    skipped: bool


class CallQueue:
    """One thread that does all of the service's work on its server, in order of arrival.

    The event loop calls `change` and `read`. `register` and `gather` are for the work that is given to `change`.
    """

    def __init__(self, ps: ParameterServer, metrics: Metrics) -> None:
        self._ps = ps
        self._runtime = runtime_of(ps)
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "service")
        self._last: Future[Any] | None = None
        self._registered: Counter[str] = Counter()  # This and `_skipped` count from the last gather.
        self._skipped = False

    async def change(self, label: str, work: Callable[[], T]) -> T:
        """Queue work that changes the server, and await its result. The metrics count it under `label`."""
        idle = self._last is None or self._last.done()

        def measured() -> T:
            start, outcome = time.perf_counter(), "ok"
            try:
                with self._runtime.in_use():
                    self._skipped |= idle and self._runtime.cluster.skip_missed_calls()
                    return work()
            except Exception as error:
                outcome = type(error).__name__
                raise
            finally:
                self._metrics.called(label, outcome, time.perf_counter() - start)

        self._last = future = self._thread.submit(measured)
        # Shielded: a rank must not leave out a collective call because its client has gone.
        return await asyncio.shield(asyncio.wrap_future(future))

    async def read(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def register(self, name: str, files: Iterable[Path]) -> None:
        self._ps.register_checkpoint(name, files)
        self._registered[name] += 1

    def gather(self, name: str, timeout: Timeout) -> None:
        entry = self._runtime.registry.entries.get(name)
        count = self._registered[name] if entry and entry.part else None
        with self._runtime.cluster.call("gather_metas", timeout) as call:
            replies = call.exchange(_Registrations(name=name, count=count, skipped=self._skipped))
            require_same("the checkpoint's name", [reply.name for reply in replies])
            if any(reply.skipped for reply in replies) and len({reply.count for reply in replies} - {None}) > 1:
                raise DisagreementError(
                    f"a rank has missed a request, and ranks have not registered {name!r} equally often since, so its "
                    "parts may be of different versions: register it on all ranks under a new name"
                )
        self._skipped = False
        del self._registered[name]
        self._runtime.gather(name, timeout, must_exist=True)
