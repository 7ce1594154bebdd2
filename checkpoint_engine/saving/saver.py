"""Queue saves. A thread takes them in order, directs the writer process and agrees with the other ranks."""

import logging
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.saving.backchannel import Backchannel
from checkpoint_engine.saving.coordinator import Held, SaveCoordinator, SaveOrder
from checkpoint_engine.store.checkpoint import Files, as_paths

logger = logging.getLogger(__name__)

Name = str | Future[Any]


class _Pending(NamedTuple):
    request: SaveOrder | Exception  # A save that was refused here must fail on the other ranks too.
    timeout_s: float | None
    leases: "list[Future[Held]]"
    outcome: "Future[Path] | None"


class Saver:
    def __init__(self, cluster: Cluster, device: Device, registry: Registry, timeout_s: float) -> None:
        """Collective."""
        self._registry = registry
        self._connect: Callable[[], Backchannel] = lambda: Backchannel(cluster, device, timeout_s)
        self._channel = self._connect() if cluster.world_size > 1 else None  # A rank alone can wait until it saves.
        self.coordinator = SaveCoordinator()
        self._queue: SimpleQueue[_Pending | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._pid = os.getpid()
        self._at_exit: Any = None

    def save(self, name: Name, folder: Any, base: Name | None, extra_files: Files, timeout: Timeout) -> "Future[Path]":
        """Safe from any thread, at any time: it takes leases, and leaves all else to the thread."""
        leases: list[Future[Held]] = []
        timeout_s = None
        with self._lock:
            if self._closed or os.getpid() != self._pid:
                raise UsageError(
                    "this ParameterServer has been closed" if self._closed else "a forked child cannot save"
                )
            if self._thread is None:
                self._thread = start_loop("save", self._serve)
                # A child of multiprocessing exits without running `atexit`.
                self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            try:
                timeout_s = Settings.read().seconds(timeout)
                if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
                    raise UsageError(f"folder must be a path, not {folder!r}")
                for named in [name] if base is None else [name, base]:
                    leases.append(self._lease(named))
                request = SaveOrder(as_paths(folder)[0], as_paths(extra_files), leases)
            except Exception as error:
                self._queue.put(_Pending(UsageError(str(error)), timeout_s, leases, None))
                raise
            outcome: Future[Path] = Future()
            outcome.set_running_or_notify_cancel()  # One rank alone cannot back out.
            self._queue.put(_Pending(request, timeout_s, leases, outcome))
        return outcome

    def _lease(self, name: Name) -> "Future[Held]":
        lease: Future[Held] = Future()

        def when_named(done: "Future[Any]") -> None:
            """On the thread that made the checkpoint, before that can go on to unregister it."""
            try:
                lease.set_result(self._hold(getattr(done.result(), "name", done.result())))
            except BaseException as error:
                lease.set_exception(error if isinstance(error, Exception) else UsageError(repr(error)))

        if isinstance(name, str):
            name = self._registry.awaited(name) or name
        if isinstance(name, Future):
            name.add_done_callback(when_named)
        else:
            lease.set_result(self._hold(name))
        return lease

    def _hold(self, name: object) -> Held:
        if not isinstance(name, str):
            raise UsageError(f"a checkpoint's name must be a string, or a Future of one, not {name!r}")
        manifest, checkpoint = self._registry.find(name)
        until = ExitStack()
        if checkpoint is not None:
            until.enter_context(checkpoint.lease())
        return Held(manifest, checkpoint, until)

    def _serve(self) -> None:
        try:
            while pending := self._queue.get():
                self._run(pending)
                del pending
        finally:
            self.coordinator.stop_writer()
            if self._channel is not None:
                self._channel.close()

    def _run(self, pending: _Pending) -> None:
        try:
            try:
                self._channel = self._channel or self._connect()
                folder = self.coordinator.save(self._channel, pending.request, pending.timeout_s)
            finally:
                for lease in pending.leases:
                    lease.add_done_callback(_release)
        except Exception as error:
            if pending.outcome is not None:
                logger.error("%s", str(error).partition("\n")[0])  # Nobody may be looking at the future.
                pending.outcome.set_exception(error)
        else:
            assert pending.outcome is not None
            pending.outcome.set_result(folder)

    def close(self) -> None:
        """Waits for pending saves while they make progress."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self.coordinator.hurry()
                self._queue.put(None)
                if self._thread is None and self._channel is not None:
                    self._channel.close()
        if self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join()  # Each of its waits has a deadline.
            self._at_exit.cancel()


def _release(lease: "Future[Held]") -> None:
    with suppress(Exception):
        lease.result().until.close()
