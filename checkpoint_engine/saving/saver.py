"""Queue saves. A thread takes them in order, directs the writer process and agrees with the other ranks."""

import logging
import multiprocessing.util
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checkpoint_engine.base.deadline import TICK_S, Deadline
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.side import SideCluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.saving.coordinator import SaveCoordinator, SaveRequest
from checkpoint_engine.store.checkpoint import Files, as_paths

logger = logging.getLogger(__name__)

Name = str | Future[Any]

_HANDOVER_S = 1.0  # Ranks that take longer to get from one save to the next count as waiting for a caller.


@dataclass(eq=False)
class _PendingSave:
    """A save in the queue. It owns the leases on its checkpoints."""

    # A save that this rank refused is queued as an exception, so that it fails on the other ranks too.
    request: SaveRequest | Exception = field(init=False)
    timeout_s: float | None = None
    leases: "list[tuple[Future[Gathered], ExitStack]]" = field(default_factory=list)
    outcome: "Future[Path] | None" = None

    @property
    def keeps(self) -> object:
        """A key that is equal for saves whose leases hold the same memory."""
        future = self.leases[0][0]
        known = future.done() and not future.exception()
        return tuple(future.result().manifest.registrations) if known else future

    def end_leases(self) -> None:
        """End the leases. A lease whose future is still pending ends as soon as it is taken."""
        for future, lease in self.leases:
            future.add_done_callback(lambda _, lease=lease: lease.close())  # type: ignore[misc]


class Saver:
    """A rank's queue of saves, and the thread that works through it. Creating it is collective.

    `save` and `close` are safe from any thread at any time, and need no lock of the server's.
    """

    def __init__(self, cluster: Cluster, device: Device, registry: Registry, timeout_s: float) -> None:
        self._registry, self._default_timeout = registry, cluster.default_timeout
        self._connect: Callable[[], SideCluster] = lambda: SideCluster(cluster, device, timeout_s)
        self._cluster = self._connect() if cluster.world_size > 1 else None  # A rank alone can wait until it saves.
        self.coordinator = SaveCoordinator()
        self._queue: deque[_PendingSave] = deque()  # The first is the one in progress.
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._behind = False  # Whether the backlog has been warned of since the queue was last empty.
        self._pid = os.getpid()
        self._at_exit: Any = None

    def save(self, name: Name, folder: Any, base: Name | None, extra_files: Files, timeout: Timeout) -> "Future[Path]":
        """Take the leases and queue the save. It returns at once, unless too many earlier ones are unwritten."""
        if os.getpid() != self._pid:
            raise UsageError("a forked child cannot save")
        pending = _PendingSave()
        with self._changed:
            if self._closed:
                raise UsageError("this ParameterServer has been closed")
            if self._thread is None:
                self._thread = start_loop("save", self._serve)
                # A child of multiprocessing exits without running `atexit`.
                self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            try:
                settings = Settings.read()
                pending.timeout_s = settings.seconds(self._default_timeout if timeout is None else timeout)
                if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
                    raise UsageError(f"folder must be a path, not {folder!r}")
                for named in [name] if base is None else [name, base]:
                    pending.leases.append(self._lease(named))
                checkpoints = [future for future, _ in pending.leases]
                pending.request = SaveRequest(as_paths(folder)[0], as_paths(extra_files), checkpoints)
            except BaseException as error:
                pending.request = UsageError(str(error) or repr(error))
                raise
            else:
                outcome = pending.outcome = Future[Path]()
                outcome.set_running_or_notify_cancel()  # A save is collective, so one rank must not cancel it.
            finally:
                self._queue.append(pending)
                self._changed.notify_all()
            self._wait_for_room(settings.max_pending_saves)
        return outcome

    def _wait_for_room(self, most: int) -> None:
        """Hold the caller while more than `most` checkpoints are waiting, so that it makes no more copies of the model.

        Only writers are waited for, and each of their waits has a deadline. A save that waits for a future, or for
        another rank's call, may be waiting for this very caller, so then the caller is not held.
        """
        handover = Deadline(_HANDOVER_S)
        while len(self._queue) > most and len({pending.keeps for pending in self._queue if pending.outcome}) > most:
            if not self._behind:
                self._behind = True
                logger.warning(
                    "saving has fallen behind: more than %d checkpoints are waiting to be written, and each keeps its "
                    "memory, so save() now waits for the writer. Save less often, or raise PS_MAX_PENDING_SAVES",
                    most,
                )
            named = all(future.done() for future, _ in self._queue[0].leases)
            if self.coordinator.writing:
                handover.renew()
            elif handover.expired or not named or threading.current_thread() is self._thread:
                return
            self._changed.wait(TICK_S)

    def _lease(self, name: Name) -> "tuple[Future[Gathered], ExitStack]":
        """The checkpoint, once it is leased, and what ends that lease."""
        gathered, lease = Future[Gathered](), ExitStack()

        def take(name: object, checkpoint_id: str = "") -> None:
            if not isinstance(name, str):
                raise UsageError(f"a checkpoint's name must be a string, or a Future of one, not {name!r}")
            found = self._registry.find_by_id(name, checkpoint_id) if checkpoint_id else self._registry.find(name)
            gathered.set_result(lease.enter_context(found.lease()))

        def when_named(done: "Future[Any]") -> None:
            """Runs on the thread that made the checkpoint, and takes the lease before that can unregister it."""
            try:
                result = done.result()  # A name, or a report. A report's name may mean a later version by now.
                take(getattr(result, "name", result), getattr(result, "checkpoint_id", ""))
            except BaseException as error:
                gathered.set_exception(error if isinstance(error, Exception) else UsageError(repr(error)))

        if isinstance(name, str):
            name = self._registry.awaited(name) or name
        if isinstance(name, Future):
            name.add_done_callback(when_named)
        else:
            take(name)
        return gathered, lease

    def _serve(self) -> None:
        try:
            while self._has_work():
                self._run(self._queue[0])
        finally:
            self.coordinator.stop_writer()
            if self._cluster is not None:
                self._cluster.close()

    def _has_work(self) -> bool:
        """Wait until a save is queued or the server is closed. Returns whether a save is queued."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            return bool(self._queue)

    def _run(self, pending: _PendingSave) -> None:
        try:
            try:
                self._cluster = self._cluster or self._connect()
                folder = self.coordinator.save(self._cluster, pending.request, pending.timeout_s)
            finally:
                pending.end_leases()
                with self._changed:
                    self._queue.popleft()
                    self._behind &= bool(self._queue)
                    self._changed.notify_all()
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
        with self._changed:
            if not self._closed:
                self._closed = True
                self.coordinator.hurry()
                self._changed.notify_all()
                if self._thread is None and self._cluster is not None:
                    self._cluster.close()
        if self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join()  # Each of its waits has a deadline.
            self._at_exit.cancel()
