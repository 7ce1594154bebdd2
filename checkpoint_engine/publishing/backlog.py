"""`publish_async`: take a snapshot on the caller's thread, and publish the snapshots in order on another."""

import logging
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property

from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.side import SideCluster
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.models.source import Source
from checkpoint_engine.publishing.intake import PublishOptions, Taken, Target, open_for, take
from checkpoint_engine.publishing.publisher import Publisher
from checkpoint_engine.publishing.stopwatch import Stopwatch
from checkpoint_engine.registry.gather import Entry, Gathering
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.sources.options import Options
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import Report

logger = logging.getLogger(__name__)

InUse = Callable[[], AbstractContextManager[None]]


class Backlog:
    """A rank's snapshots that have yet to be published.

    Taking one needs neither the server's lock nor its cluster, so it never waits for an engine. The thread that
    publishes them is an executor's, which the interpreter waits for while other threads can still be started.
    """

    def __init__(self, resources: Resources, registry: Registry, publisher: Publisher) -> None:
        self._resources, self._registry, self._publisher = resources, registry, publisher
        self._cluster: SideCluster | None = None
        self._layouts: Recent[str, Layout] = Recent()
        self._executor = ThreadPoolExecutor(1, "checkpoint-engine-publish")
        self._thread: threading.Thread | None = None
        self._taking = threading.Lock()
        self._changed = threading.Condition()
        self._pending = 0
        self._behind = False  # Whether the backlog has been warned of since it was last empty.
        self._closed = False
        self._pid = os.getpid()
        # A child of multiprocessing closes the saver before it waits for threads, and a save may be waiting for these.
        self._at_exit = multiprocessing.util.Finalize(None, self.drain, exitpriority=1)

    def add(
        self, name: str, source: Source, asked: PublishOptions, target: Target, options: UpdateOptions, in_use: InUse
    ) -> "Future[Report]":
        """Collective. `in_use` gives the server's lock."""
        if os.getpid() != self._pid or self._on_own_thread:
            raise UsageError("publish_async cannot be called from a forked child, or from a callback of its future")
        watch, device = Stopwatch(), self._resources.device
        with self._taking, ExitStack() as unless_queued:
            if self._closed:
                raise UsageError("this ParameterServer has been closed")
            if self._cluster is None:
                with in_use():
                    self._cluster = SideCluster(self._resources.cluster, device, options.timeout)
            with self._cluster.call("publish_async", options.timeout) as call:
                opened, options = open_for(call, source, asked, target, replace(options, all_remote=True))
                if not isinstance(name, str):
                    raise UsageError(f"a checkpoint's name must be a string, not {name!r}")
                self._wait_for_room(call)
                part = self._registry.new_part(Options.of({"use_shared_memory_pool": True, **asked.registering}))
                unless_queued.callback(part.release)
                taken = take(call, self._registry, name, part, opened, asked, options)
                if part.unconsumed:
                    part.fill(call.progress)
                layout = Gathering(self._cluster, device, call, name, Entry(part), self._layouts).layout
                taken.options.selected(layout.catalogue)
                call.step = "snapshot"
                part.fill(call.progress)
                call.barrier()
            nbytes = part.nbytes
            outcome = self._queue(taken, target, watch.lap("snapshot"), in_use)
            unless_queued.pop_all()
            if self._pending < call.settings.max_pending_publishes:
                self._registry.pool.prepare(nbytes)
        return outcome

    def _wait_for_room(self, call: Call) -> None:
        most = call.settings.max_pending_publishes
        if self._pending >= most and not self._behind:
            self._behind = True
            logger.warning(
                "the engines have fallen behind: %d versions are waiting, and each keeps its memory, so "
                "publish_async() now waits for the oldest. Publish less often, or raise PS_MAX_PENDING_PUBLISHES",
                most,
            )
        while self._pending >= most:
            with self._changed:
                self._changed.wait_for(lambda: self._pending < most, TICK_S)
            call.progress()

    def _queue(self, taken: Taken, target: Target, watch: Stopwatch, in_use: InUse) -> "Future[Report]":
        outcome = Future[Report]()
        outcome.set_running_or_notify_cancel()  # One rank alone cannot back out.
        if isinstance(target, list):
            target = list(target)  # The caller may change its fleet meanwhile.
        with self._changed:
            self._executor.submit(self._publish, taken, target, watch, in_use, outcome)
            self._registry.promise(taken.name, outcome)
            self._pending += 1
        return outcome

    def _publish(
        self, taken: Taken, target: Target, watch: Stopwatch, in_use: InUse, outcome: "Future[Report]"
    ) -> None:
        self._thread = threading.current_thread()
        try:
            with in_use(), self._stream.current():
                report = self._publisher.publish_snapshot(taken, target, watch)
        except BaseException as error:  # Nobody may be looking at the future.
            logger.error("publishing %r failed: %s", taken.name, error)
            outcome.set_exception(error)
        else:
            outcome.set_result(report)
        finally:
            with self._changed:
                self._pending -= 1
                self._behind &= self._pending > 0
                self._changed.notify_all()

    @cached_property
    def _stream(self) -> Stream:
        """On the default stream, which is the trainer's, each wait for a copy would last as long as a training step."""
        return self._resources.device.new_stream()

    @property
    def _on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def drain(self) -> None:
        """Wait until all have been published, or have failed. Each of their waits has a deadline."""
        if self._pending and not self._on_own_thread and os.getpid() == self._pid:
            with self._changed:
                self._changed.wait_for(lambda: not self._pending)

    def finish(self) -> None:
        """Take no more, and drain."""
        if os.getpid() != self._pid:
            return
        if self._on_own_thread:
            raise UsageError("a callback of a future of publish_async cannot close the server")
        with self._taking:
            self._closed = True
        self.drain()

    def close(self) -> None:
        self._at_exit.cancel()
        self._executor.shutdown(wait=False)
        if self._cluster is not None:
            self._cluster.close()
