"""`publish_async`: take a snapshot on the caller's thread, and publish the snapshots in order on another."""

import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property, partial

from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.narration import narrated
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.side import SideCluster
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.errors import CheckpointEngineError, RemoteError, UsageError, require_name
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.rollout import is_refusal
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.models.source import Source
from checkpoint_engine.publishing.intake import Destination, Placed, PublishOptions, open_for, place
from checkpoint_engine.publishing.publisher import Publisher
from checkpoint_engine.publishing.stopwatch import Stopwatch
from checkpoint_engine.registry.gather import Entry, Gathering
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.sources.options import Options
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.req_func import checked_req_func
from checkpoint_engine.update.rank.resources import Resources
from checkpoint_engine.update.rank.values import require_finite
from checkpoint_engine.update.report import Report, logged

logger = logging.getLogger(__name__)

InUse = Callable[[], AbstractContextManager[None]]


class Backlog:
    """A rank's snapshots that have yet to be published.

    Taking a snapshot needs neither the server's lock nor its cluster, so it never waits for an engine. The thread that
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
        # Each job that is queued or running has a future here, called its turn.
        # After Ctrl-C, `turn.cancel()` says for certain whether the job will never run.
        self._pending: set[Future[None]] = set()
        self._calls = 0
        self._behind = False  # Whether the backlog has been warned of since it was last empty.
        self._closed = False
        self._dropped = threading.Event()
        self._pid = os.getpid()
        # A child of multiprocessing closes the saver before it waits for threads, and a save may be waiting for these.
        self._at_exit = multiprocessing.util.Finalize(None, self.finish_at_exit, exitpriority=1)

    def add(
        self,
        name: str,
        source: Source,
        asked: PublishOptions,
        target: Destination,
        options: UpdateOptions,
        in_use: InUse,
    ) -> "Future[Report]":
        """Take a snapshot and queue it for publishing. Collective. `in_use` gives the server's lock."""
        if os.getpid() != self._pid or self._on_own_thread:
            raise UsageError("publish_async cannot be called from a forked child, or from a callback of its future")
        watch, device, turn = Stopwatch(), self._resources.device, Future[None]()

        def on_failure(undo: Callable[[BaseException], object]) -> None:
            """Have `undo` called if this call fails before the thread has taken the snapshot."""

            def on_exit(_: object, error: BaseException | None, __: object) -> None:
                if error is not None and turn.cancel():
                    undo(error)

            unless_queued.push(on_exit)

        def note_missed(error: BaseException) -> None:
            if asked.adapter is None and not is_refusal(error):
                self._submit(Future(), partial(self._note_missed, target, options, in_use))

        with self._taking, ExitStack() as unless_queued:
            if self._closed:
                raise UsageError("this ParameterServer has been closed")
            on_failure(note_missed)
            if self._cluster is None:
                with in_use():
                    self._cluster = SideCluster(self._resources.cluster, device, options.timeout)
                self._cluster.default_timeout = self._resources.cluster.default_timeout
                _backlogs.add(self)
            with self._cluster.call("publish_async", options.timeout) as call:
                self._calls += 1
                options = options.checked(self._cluster.world_size)
                if call.rank in options.targets and not isinstance(target, Engine | Sequence):
                    checked_req_func(target)
                opened = open_for(call, source, asked, target, background=True)
                require_name(name)
                self._wait_for_room(call)
                call.step = "register"
                part = self._registry.new_part(Options.of({"use_shared_memory_pool": True, **asked.registering}))
                on_failure(lambda _: part.release())
                placed = place(call, self._registry, name, part, opened, asked, options)
                if part.unconsumed:
                    part.fill(call.progress)
                layout = Gathering(self._cluster, device, call, name, Entry(part), self._layouts).join(call).layout
                placed.options.selected(layout.catalogue)
                call.step = "snapshot"
                part.fill(call.progress, find_flaws=options.check_finite)
                require_finite(call, name, part, placed.options)
                on_failure(partial(self._forfeit_if, call.next_round(), in_use))
                call.barrier()
            nbytes = part.nbytes
            outcome = self._queue(turn, placed, target, watch.lap("snapshot"), in_use)
            unless_queued.pop_all()
            if len(self._pending) < call.settings.max_pending_publishes:
                self._registry.pool.prepare(nbytes)
        return outcome

    def _forfeit_if(self, others_have_queued: Callable[[], bool], in_use: InUse, error: BaseException) -> None:
        if others_have_queued():
            self.forfeit(error, in_use)

    def _note_missed(self, target: Destination, options: UpdateOptions, in_use: InUse) -> None:
        with suppress(CheckpointEngineError), in_use():
            self._publisher.note_missed(target, options)

    def _wait_for_room(self, call: Call) -> None:
        most = call.settings.max_pending_publishes
        if len(self._pending) >= most and not self._behind:
            self._behind = True
            logger.warning(
                "the engines have fallen behind: %d versions are waiting, and each keeps its memory, so "
                "publish_async() now waits for the oldest. Publish less often, or raise PS_MAX_PENDING_PUBLISHES",
                most,
            )
        while len(self._pending) >= most:
            call.step = "wait for room"
            with self._changed:
                self._changed.wait_for(lambda: len(self._pending) < most, TICK_S)
            call.progress()

    def _queue(
        self, turn: "Future[None]", placed: Placed, target: Destination, watch: Stopwatch, in_use: InUse
    ) -> "Future[Report]":
        outcome = Future[Report]()
        outcome.set_running_or_notify_cancel()  # The future cannot be cancelled: all ranks must publish alike.
        if isinstance(target, list):
            target = list(target)  # The caller may change its fleet meanwhile.

        def fail_if_cancelled(_: object) -> None:
            if turn.cancelled():
                outcome.set_exception(RemoteError("publish_async was interrupted"))

        turn.add_done_callback(fail_if_cancelled)
        self._registry.promise(placed.name, outcome)
        self._submit(turn, partial(self._publish, placed, self._calls, target, watch, in_use, outcome))
        return outcome

    def _submit(self, turn: "Future[None]", job: Callable[[], None]) -> None:
        """Run a job on the thread, unless its turn is cancelled first. Ctrl-C may strike anywhere in here."""

        def run() -> None:
            self._thread = threading.current_thread()
            if turn.set_running_or_notify_cancel():
                try:
                    job()
                finally:
                    turn.set_result(None)

        try:
            turn.add_done_callback(self._end_turn)
            self._pending.add(turn)
            self._executor.submit(run)
        except BaseException:
            turn.cancel()
            raise

    def _end_turn(self, turn: "Future[None]") -> None:
        with self._changed:
            self._pending.discard(turn)
            self._behind &= bool(self._pending)
            self._changed.notify_all()

    def _publish(
        self,
        placed: Placed,
        number: int,
        target: Destination,
        watch: Stopwatch,
        in_use: InUse,
        outcome: "Future[Report]",
    ) -> None:
        rank = self._resources.cluster.rank
        try:
            with narrated("the background publish of", placed.name, rank), in_use(), self._stream.current():
                report = self._publisher.publish_snapshot(placed, number, target, watch, self._dropped)
        except BaseException as error:  # Nobody may be looking at the future.
            logger.error("publishing %r failed: %s", placed.name, error)
            outcome.set_exception(error)
        else:
            outcome.set_result(logged(report, rank))

    def forfeit(self, interruption: BaseException, in_use: InUse) -> None:
        """Queue a failing call in the place of a collective one that was interrupted before it could begin.

        Ranks pair their calls by order alone, so the others would otherwise pair that call with this rank's next.
        """
        reason = f"it was interrupted by {type(interruption).__name__} before the call could begin"

        def fail() -> None:
            with suppress(CheckpointEngineError), in_use(), self._resources.cluster.call("publish", None):
                raise RemoteError(reason)

        self._submit(Future(), fail)

    @cached_property
    def _stream(self) -> Stream:
        """The background thread's own stream.

        On the trainer's default stream, each wait for a copy would last as long as a training step.
        """
        return self._resources.device.new_stream()

    @property
    def _on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def drain(self) -> None:
        """Wait until all queued snapshots have been published, or have failed. Each of their waits has a deadline."""
        if self._pending and not self._on_own_thread and os.getpid() == self._pid:
            with self._changed:
                self._changed.wait_for(lambda: not self._pending)

    def finish(self, drop: bool) -> None:
        """Refuse new snapshots, and wait for the queued ones.

        With `drop`, or on Ctrl-C, the versions that have not begun to write weights fail.
        """
        if os.getpid() != self._pid:
            return
        if self._on_own_thread:
            raise UsageError("a callback of a future of publish_async cannot close the server")
        if drop:
            self._dropped.set()
        try:
            with self._taking:
                self._closed = True
            self.drain()
        except BaseException:
            self._dropped.set()
            raise

    def finish_at_exit(self) -> None:
        """A program that ends by an exception does not wait for its queue."""
        error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        self.finish(drop=is_failure(error))

    def close(self) -> None:
        self._at_exit.cancel()
        self._executor.shutdown(wait=False)
        if self._cluster is not None:
            self._cluster.close()


def is_failure(error: BaseException | None) -> bool:
    """Whether a program that ends with this exception has failed."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


_backlogs = weakref.WeakSet[Backlog]()


def _finish_all() -> None:
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for backlog in _backlogs:
            stack.callback(backlog.finish_at_exit)


# The interpreter waits for executors' threads before it runs `atexit`. This hook runs before that wait.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
