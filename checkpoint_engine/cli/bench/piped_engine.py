"""An engine for benchmarks, with no server in front of its workers."""

import threading
from collections.abc import Sequence
from itertools import count
from typing import Any, Protocol

from checkpoint_engine.engines.contract import INITIAL
from checkpoint_engine.fleet.engine import Engine, Handles, Status

_numbers = count(1)


class Piped(Protocol):
    """An object in another process, such as a `Child`."""

    def start(self, method: str, *args: object) -> None: ...

    def result(self) -> Any: ...

    def call(self, method: str, *args: object) -> Any: ...


class PipedEngine(Engine):
    """Worker processes that are called through pipes."""

    is_local = True

    def __init__(self, workers: Sequence[Piped], **status: Any) -> None:
        """`status` has the fields of its `Status` that differ from those of a plain engine on the CPU."""
        self._status = {"device_ids": [], **status}
        self.workers, self._version, self._number = workers, INITIAL, next(_numbers)
        self.pausing, self.may_pause = threading.Event(), threading.Event()
        self.may_pause.set()

    def __repr__(self) -> str:
        return f"PipedEngine({self._number})"

    def status(self, timeout_s: float) -> Status:
        return Status(workers=len(self.workers), version=self._version, paused=False, **self._status)

    def refresh(self, status: Status, timeout_s: float) -> Status:
        return status

    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        for worker, address in zip(self.workers, handles.values(), strict=True):
            worker.start("answer", address)
        for worker in self.workers:
            worker.result()

    def pause(self, status: Status, timeout_s: float) -> None:
        self.pausing.set()
        self.may_pause.wait(timeout_s)

    def load(self, status: Status, handles: Handles) -> None:
        self.call_workers(status, handles, None)

    def set_version(self, status: Status, version: str, timeout_s: float) -> None:
        self._version = version

    def resume(self, status: Status, timeout_s: float) -> None:
        self.pausing.clear()
