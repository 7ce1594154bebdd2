"""Agreement among the workers of a starting engine, which have no rank to referee them. They share a torch store."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S, Deadline, timed_out
from checkpoint_engine.errors import CheckpointEngineError, Failure, PeerTimeoutError, UsageError

_POLL_S = 0.01
_PREFIX = "checkpoint_engine/start"


class _Failed(wire.Message):
    failure: Failure


class UnexpectedError(CheckpointEngineError):
    """A worker has raised an error that is not one of this package's, as for lack of memory."""


class Meeting:
    """One worker's side. It is also the `Waiter` of that worker's load, which another worker's failure ends.

    Args:
        store: The same on all `size` workers.
        position: This worker's, from 0.
    """

    def __init__(self, store: Any, position: int, size: int, timeout_s: float) -> None:
        self.position, self.timeout_s = position, timeout_s
        self._store, self._size = store, size
        self._number = (store.add(f"{_PREFIX}/workers", 1) - 1) // size  # One engine after another may use the store.
        self._attempts = self._barriers = 0
        self._next_look = Deadline(TICK_S)

    def _key(self, name: str) -> str:
        return f"{_PREFIX}/{self._number}/{self._attempts}/{name}"

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises on any worker, all raise the error that came first."""
        self._attempts, self._barriers = self._attempts + 1, 0
        try:
            yield
            self.barrier()
        except Exception as error:
            own = _Failed(failure=Failure.caught(error, self.position, "rank", "start"))
            raise _error_of(self._store.compare_set(self._key("failure"), "", own.encode())) from error

    def progress(self) -> None:
        if self._next_look.expired:
            self._next_look.renew()
            if self._store.check([self._key("failure")]):
                raise _error_of(self._store.get(self._key("failure")))

    def barrier(self) -> None:
        self._barriers += 1
        key = self._key(f"barrier-{self._barriers}")
        self._store.add(key, 1)
        deadline = Deadline(self.timeout_s)
        while self._store.add(key, 0) < self._size:
            self.progress()
            if deadline.expired:
                raise PeerTimeoutError(timed_out("the engine's other workers did not catch up", deadline.seconds))
            time.sleep(_POLL_S)

    def broadcast(self, make: Callable[[], bytes]) -> bytes:
        """What the first worker makes once all have come. It may be a secret, so it is not left in the store."""
        key = self._key(f"value-{self._barriers}")
        self.barrier()
        try:
            if self.position == 0:
                self._store.set(key, make())
            self.barrier()
            value = bytes(self._store.get(key))
            self.barrier()
        except Exception:
            self._forget(key)
            raise
        self._forget(key)
        return value

    def _forget(self, key: str) -> None:
        if self.position == 0:
            self._store.set(key, b"")  # A worker that looked for a deleted key would wait for it.


def meeting_file(engine_id: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"checkpoint-engine-start-{engine_id}")


def file_store(path: str, size: int) -> Any:
    """A store for one host's workers that have no process group in common. The last to drop it removes the file."""
    descriptor = os.open(path, os.O_CREAT | os.O_NOFOLLOW, 0o600)  # The store would let anyone read the metas' secret.
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise UsageError(f"{path} belongs to another user: set TMPDIR to a folder of your own")
    finally:
        os.close(descriptor)
    return torch.distributed.FileStore(path, size)


def _error_of(encoded: bytes) -> CheckpointEngineError:
    failed = wire.decode(_Failed, encoded)
    if failed.failure.is_explained:
        return failed.failure.as_error()
    return UnexpectedError(f"worker {failed.failure.rank} raised:\n{failed.failure.traceback}")
