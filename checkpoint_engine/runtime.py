"""The working parts of one `ParameterServer`, and the lock under which they are used."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.threads import in_background
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.default_group import DefaultGroup
from checkpoint_engine.cluster.identity import Identity
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError
from checkpoint_engine.publishing.backlog import Backlog
from checkpoint_engine.publishing.publisher import Publisher
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.metas import Location
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.saving.saver import Saver
from checkpoint_engine.update.rank.resources import Resources


class Runtime:
    """One rank's components, shared by `ParameterServer`, the DCP storage and the HTTP service.

    Creating it is collective. Use the components within `in_use`; only the saver, the backlog, `registry.entries` and
    `cluster.broken` are for any thread at any time.
    """

    def __init__(
        self,
        identity: Identity,
        device: Device,
        mem_fraction: float | None,
        timeout: Timeout,
        metas_file: Location | None,
    ) -> None:
        """`timeout` bounds the rendezvous of the ranks, and is the default of all later calls."""
        self.device, timeout_s = device, Settings.read().seconds(timeout)
        self._lock = threading.RLock()
        parts = ExitStack()  # They close in the reverse of this order.
        self._finalizer = weakref.finalize(self, _close, parts, os.getpid())
        self.default_group = parts.enter_context(closing(DefaultGroup()))
        cluster = Cluster(device, *identity, timeout_s)
        cluster.default_timeout = timeout
        self.registry = parts.enter_context(closing(Registry(cluster, device)))
        self.replicator = Replicator(cluster, self.registry)
        self.resources = Resources(cluster, device, mem_fraction, self.replicator)
        self.publisher = parts.enter_context(closing(Publisher(self.resources, self.registry, self.replicator)))
        parts.callback(self.resources.transports.close)
        self.cluster = parts.enter_context(closing(cluster))
        parts.callback(self.replicator.close)
        parts.callback(self.resources.listener.close)
        if cluster.world_size > 1 or metas_file is not None:
            try:
                self.replicator.open(timeout_s)
                self.publisher.newest.open_file(cluster, metas_file, timeout_s)
            except BaseException:
                self._finalizer()  # Otherwise the error's traceback would keep the ports bound during a retry.
                raise
        self.backlog = parts.enter_context(closing(Backlog(self.resources, self.registry, self.publisher)))
        self.saver = parts.enter_context(closing(Saver(cluster, device, self.registry, timeout_s)))

    @contextmanager
    def in_use(self, collective: bool = True) -> Iterator[None]:
        """Hold the server's lock for one public method, after waiting for all queued background publishes."""
        self.require_outside_req_func()
        try:
            self.backlog.drain()
        except BaseException as interruption:
            if collective:
                self.backlog.forfeit(interruption, self.in_use)
            raise
        with self._lock:
            if not self._finalizer.alive:
                raise UsageError("this ParameterServer has been closed")
            try:
                with self.cluster.sequence():
                    yield
            finally:
                self.publisher.newest.refresh_file()

    def require_outside_req_func(self) -> None:
        if self.resources.in_req_func.get():
            raise UsageError("req_func cannot call its own server, which is busy until req_func has returned")

    def gather(self, name: str, timeout: Timeout, must_exist: bool = False) -> None:
        """`gather_metas`. With `must_exist`, a name that no rank has registered is refused, and nothing changes."""
        with self.in_use(), self.cluster.call("gather_metas", timeout) as call:
            gathering = self.registry.begin_gather(call, name).join(call)
            if must_exist and not any(gathering.registrations):
                raise UsageError(
                    self.registry.why_absent(name) or f"no rank has registered a checkpoint named {name!r}"
                )
            self.replicator.forget_loaded()
            self.registry.commit(gathering, gathering.finish(call, self.registry.entries))
            call.barrier()

    def close(self, drop_backlog: bool = False) -> None:
        self.backlog.finish(drop_backlog)
        self.saver.close()  # Without the lock: a save may be waiting for a call on another thread.
        with self._lock:
            self._finalizer()


def _close(parts: ExitStack, pid: int) -> None:
    if os.getpid() != pid:
        return  # A forked child must not free its parent's memory.
    if in_background():  # The garbage collector ran on a thread that closing joins.
        threading.Thread(target=parts.close).start()
    else:
        parts.close()
