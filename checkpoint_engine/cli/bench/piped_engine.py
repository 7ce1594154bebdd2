"""An engine for benchmarks, with no server in front of its workers."""

import threading
from itertools import count
from typing import Any

from checkpoint_engine.cli.launch import Child
from checkpoint_engine.fleet.engine import INITIAL, Engine, Status

_ports = count(1)


class PipedEngine(Engine):
    """Worker processes that are called through pipes. Its URL only names it."""

    def __init__(self, workers: list[Child], **status: Any) -> None:
        """`status` has the fields of its `Status` that differ from those of a plain engine on the CPU."""
        self._status = {"device_ids": [], "can_dry_run": True, "can_be_remote": True, **status}
        super().__init__(f"http://localhost:{next(_ports)}")
        self.workers, self._version = workers, INITIAL
        self.pausing, self.may_pause = threading.Event(), threading.Event()
        self.may_pause.set()

    def status(self, timeout_s: float) -> Status:
        return Status(workers=len(self.workers), version=self._version, paused=False, **self._status)

    def pause(self, status: Status, timeout_s: float) -> None:
        self.pausing.set()
        self.may_pause.wait(timeout_s)

    def load(self, handles: dict[str, str]) -> None:
        for worker, address in zip(self.workers, handles.values(), strict=True):
            worker.start("load", address)
        for worker in self.workers:
            worker.result()

    dry_run = load

    def flush(self, timeout_s: float) -> None:
        """It has no cache."""

    def set_version(self, version: str, timeout_s: float) -> None:
        self._version = version

    def resume(self, timeout_s: float) -> None:
        self.pausing.clear()
