"""A worker's session with a rank, which lasts for one update and has a method for each operation."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
from torch.profiler import record_function

from checkpoint_engine import devices
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.errors import CheckpointEngineError, Failure, ProtocolError, explain
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.transports.read_back import ReadBack
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address, Operation
from checkpoint_engine.update.messages import Abort, Ack, Called, Commit, Confirm, Contents, Letter, ResumePlan, Wanted
from checkpoint_engine.update.record import Event, Record, ReplacedError
from checkpoint_engine.update.worker import links
from checkpoint_engine.update.worker.connection import Ended, RankConnection
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.resuming import resume_engine
from checkpoint_engine.update.worker.written import Written

WORKERS_FAILED = "Some workers failed to update weights"
TAKEOVER_S = 3.0
"""A rank pings its workers ten times a second. After a silence this long, another trainer may take its place."""


class Session:
    """A worker's session for one update. It is the writer of the worker's `Record` from its first call to its end.

    During a call it runs on the engine's thread. Between calls a thread of its own answers the rank, and watches it.
    """

    def __init__(
        self, address: Address, device_index: int | None, record: Record, written: Written, kept: bool
    ) -> None:
        """Connect to the rank. `kept` says that the record outlasts this session."""
        self.address, self.ended = address, threading.Event()
        self._record, self._written, self._device_index = record, written, device_index
        remote = None if address.paired else devices.for_remote_worker(device_index)
        self._link = links.borrow(address, remote.torch_device if remote else device_index, record if kept else None)
        try:
            self._rank = RankConnection(self._link.dealer, address)
            self._rank.greet(remote.device_id(0) if remote else "")
            self._wake_reader, self._wake_writer = socket.socketpair()
        except BaseException:
            self._link.reconnect()
            links.give_back(self._link)
            raise
        self._link.rank, self._remote_device = self._rank.rank.process, remote
        self._has_claimed = self._has_failed = self._has_written = self._has_committed = False
        self._was_serving = False
        self._loaded: set[Operation] = set()  # The operations that have been through the loader and the post-hook.
        self._others_may_be_written = False  # The engine's other workers may be loading, even if this one is not.
        self._resume_plan: ResumePlan | None = None
        self._in_use = threading.Lock()
        self._waiting_calls: set[object] = set()  # A token for each of the engine's calls that waits for `_in_use`.
        self._is_in_call = False

    def serve(self, operation: Operation, loader: Loader) -> str:
        """Answer one call of the engine's. Returns the version that was loaded, or nothing if the call loads none."""
        with self._during_call():
            if self.ended.is_set() or (self._has_failed and operation != "restore"):
                raise ProtocolError("the update that this call belongs to has failed")
            with self._reporting():
                self._rank.step = "open"
                if operation != "visit":
                    self._claim()
                self._device = self._remote_device or devices.for_worker(self._rank.rank.device_id, self._device_index)
                self._rank.send(
                    Called(
                        operation=operation,
                        holding=self._record.holding,
                        cached=self._link.cached,
                        fitting=[*self._link.fitting],
                        probed=self._link.probed,
                        was_serving=self._was_serving,
                    )
                )
                version: str | None = getattr(self, operation)(loader)
                return version or ""

    def open(self, loader: Loader) -> None:
        """No-op: the `Called` message has already told the rank what this worker holds."""

    def visit(self, loader: Loader) -> None:
        """The rank now knows that this worker can reach it. The record's writer, if it has one, stays so."""

    def survey(self, loader: Loader) -> None:
        """Say which tensors the worker needs in FP8."""
        _, order = self._read_contents()
        self._rank.send(Wanted(needs=loader.survey(order.catalogue, order.only)))

    def check(self, loader: Loader) -> None:
        """Say what the worker wants of a checkpoint, or refuse it. No weight changes."""
        self._choose(loader, "check")

    def load(self, loader: Loader) -> str:
        return self._load(loader, "load")

    def restore(self, loader: Loader) -> str:
        """Load the checkpoint that the worker held before a failed load."""
        return self._load(loader, "restore")

    def update(self, loader: Loader) -> str:
        """A whole update within one call, as a `req_func` asks for it."""
        version = self.load(loader)
        self._commit(self._rank.expect(Commit)[0])
        self._end()
        return version

    def _claim(self) -> None:
        if not self._has_claimed:
            rank = self.address.server
            if isinstance(rival := self._record.writer, Session) and not self._record.is_fenced(rank):
                rival.give_way(self)
            self._record.claim(self, rank)
            self._has_claimed = True
        self._record.require_writer(self)

    def give_way(self, newcomer: "Session") -> None:
        """Release the record, unless this session's rank may be at work. It waits little more than `TAKEOVER_S`.

        A session that is about to end is waited for: it may have resumed the engine just before the newcomer's pause.
        """
        since, same_rank = time.monotonic(), newcomer.address.server == self.address.server
        while self._record.writer is self and not (same_rank or self.ended.is_set()):
            if self._rank.silent_s >= TAKEOVER_S:
                break
            waited_s = time.monotonic() - since
            is_ending = (self._has_committed or self._has_failed) and waited_s < TAKEOVER_S
            # A worker that is busy, as with pinning memory, reads no pings, and so cannot tell whether they come.
            if (self._rank.pinged_at > since and not is_ending) or waited_s > TAKEOVER_S + 5 * TICK_S:
                return
            time.sleep(0.01)
        # During a call, its loader may be running on another of the engine's threads.
        if self._record.writer is self and not self._is_in_call:
            newcomer._resume_plan = self._usable_resume_plan
            newcomer._was_serving = self._resume_plan is not None and self._resume_plan.resumes
            if not same_rank:
                self._record.note_silence(self)
            self._record.release(self)

    @property
    def _usable_resume_plan(self) -> ResumePlan | None:
        resume_plan = self._resume_plan
        can_tell = resume_plan is not None and (resume_plan.covers_all_workers or not self._others_may_be_written)
        return resume_plan if can_tell and self._record.holding.is_whole and not self._has_written else None

    def _read_contents(self) -> tuple[Contents, Order]:
        contents, (blob, selected) = self._rank.expect(Contents)
        catalogue = self._link.catalogues.get(contents.catalogue, lambda: Catalogue.decode(blob))
        only = np.frombuffer(selected, np.int64) if contents.partial else None
        return contents, Order(contents.catalogue, catalogue, only, Choice())

    def _choose(self, loader: Loader, operation: Operation) -> tuple[Contents, Order]:
        contents, order = self._read_contents()
        order = order._replace(choice=loader.choose(order.catalogue, order.only))
        needs, names = order.choice.needs, order.catalogue.names
        if not (self._record.holding.is_whole or needs.fills_all or operation in self._loaded):
            # A loader that was not traced may have failed on a tensor that is not the model's. No later update has it.
            excuse = needs.fills_all is None and order.only is None and operation != "restore"
            sent = names if order.only is None else [names[tensor] for tensor in order.only.tolist()]
            self._written.require_overwritten_by(sent, excuse)
        self._link.orders.put(order.layout_key, order)
        self._link.fitting.discard(order.layout_key)
        self._link.fitting.intersection_update(self._link.orders.held)
        note, frames = self._link.inlet(contents.transport, self._device).describe(order)
        self._rank.send(Wanted(needs=needs, note=note, has_post_hook=loader.post_hook is not None), *frames)
        return contents, order

    def _load(self, loader: Loader, operation: Operation) -> str:
        contents, order = self._choose(loader, operation)
        self._others_may_be_written = True
        changes_weights = adapter_in(order.catalogue.names) is None
        read_back = ReadBack(self._device, self._rank) if contents.verify else None

        def begin_writing() -> None:
            if changes_weights:
                self._record.apply(self, Event.WRITE)
            self._rank.state, self._has_written = "partly written", True

        def run(bucket: Bucket) -> None:
            begin_writing()
            if changes_weights:
                self._written.add(order.catalogue, bucket.tensors)
            try:
                with record_function("checkpoint_engine.load"):
                    loader.run(bucket._replace(waiter=self._rank, read_back=read_back))
            except Exception:
                self._written.loader_raised(order.catalogue, bucket.tensors)
                raise
            if read_back and bucket.is_last:
                read_back.check()
            self._device.callers_stream().finish()  # The bucket's memory is reused as soon as this returns.

        self._link.inlet(contents.transport, self._device).load(self._rank, order, run)
        self._rank.expect(messages.Finish)
        self._rank.step = "post-hook"
        begin_writing()
        if loader.post_hook is not None:
            loader.post_hook()
            self._device.callers_stream().finish()
        if changes_weights:
            self._record.apply(self, Event.FINISH)
        self._rank.state = "complete"
        self._loaded.add(operation)
        if order.only is None and not (order.choice.needs.missing or order.choice.needs.differences):
            self._link.fitting.add(order.layout_key)
        self._rank.send(messages.Finished(proved_bytes=read_back.proved_bytes if read_back else 0))
        return contents.version

    def _commit(self, commit: Commit) -> None:
        self._record.commit(self, commit.change, commit.label)
        self._written.commit()
        self._has_committed = True
        self._resume_plan, self._others_may_be_written, self._has_written = commit.resume_plan, False, False

    def _answer(self, letter: Letter) -> None:
        """Handle a message that the rank sends between the engine's calls."""
        if letter.is_a(messages.Prefetch):
            prefetch = letter.read(messages.Prefetch)
            order = self._link.orders.held[prefetch.catalogue]
            self._link.inlet(prefetch.transport, self._device).prefetch(self._rank, order)
        elif letter.is_a(messages.Probe):
            transport = letter.read(messages.Probe).transport
            self._link.probed[transport] = self._link.inlet(transport, self._device).probe(self._rank)
        elif letter.is_a(Confirm):
            # A request that this worker sent for an earlier writer must not arrive after the rank's next one.
            while self._record.resuming.locked():
                self._rank.progress()
                time.sleep(0.01)
            self._record.require_writer(self)
            self._resume_plan = letter.read(Confirm).resume_plan or self._resume_plan
            self._rank.send(Ack())
        elif letter.is_a(Commit):
            self._commit(letter.read(Commit))
        elif letter.is_a(messages.Close):
            self._resume_plan = None
            self._end()
        else:
            raise ProtocolError(f"the rank sent {letter} out of turn")

    @contextmanager
    def _during_call(self) -> Iterator[None]:
        """Take the socket from the thread that answers between calls, and start another such thread afterwards."""
        token = object()
        try:
            self._waiting_calls.add(token)
            with suppress(OSError):
                self._wake_writer.send(b"\0")
            with self._in_use:
                self._waiting_calls.remove(token)
                self._is_in_call = True
                try:
                    yield
                finally:
                    self._is_in_call = False
        finally:
            self._waiting_calls.discard(token)
            if not self.ended.is_set():
                start_loop("session", self._between_calls)

    def _between_calls(self) -> None:
        with self._in_use:
            if self.ended.is_set():
                return
            with suppress(BlockingIOError):
                self._wake_reader.recv(64, socket.MSG_DONTWAIT)
            while not (self._waiting_calls or self.ended.is_set()):
                with suppress(CheckpointEngineError), self._reporting():  # Only the rank can act on an error here.
                    self._answer_next()

    def _answer_next(self) -> None:
        try:
            if self._has_claimed:
                self._record.require_writer(self)
            if letter := self._rank.next_letter(self._wake_reader):
                self._answer(letter)
        except ReplacedError as error:
            self._rank.send(messages.Left(reason=str(error)))
            self._end(rank_knows=False)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Tell the rank of an error in the block. Whoever failed, raise what all ranks have then agreed on."""
        own_error = None
        try:
            try:
                yield
                return
            except Ended:
                raise
            except BaseException as error:
                failure = Failure.caught(error, self._rank.rank.rank, "worker", self._rank.step)
                self._rank.send(messages.Failed(failure=failure))
                if not isinstance(error, Exception):
                    self._stop(None)
                    raise
                own_error = error
                self._rank.await_verdict()
        except Ended as ended:
            abort = ended.abort
            if ended.rank_is_gone and abort.failures[0].kind == "timeout":
                self._record.note_silence(self)
            self._stop(None if ended.rank_is_gone else abort)
        error_for_all = _error(abort, own_error)
        raise error_for_all from error_for_all.__cause__

    def _stop(self, abort: Abort | None) -> None:
        """Clean up after a failure. `abort` is the rank's message, or None if this worker gives up by itself."""
        self._has_failed = self._link.has_failed = True
        self._link.probed.clear()  # A link may have gone down, and the next update can then take another.
        for inlet in self._link.inlets.values():
            inlet.after_failure()
        if abort is not None:
            self._rank.send(messages.Stopped(has_written=self._has_written))
        if abort is None or abort.final or not self._has_claimed:
            self._end(rank_knows=abort is not None)

    def _end(self, rank_knows: bool = True) -> None:
        if not rank_knows:
            self._link.reconnect()
        self._wake_reader.close()
        self._wake_writer.close()
        links.give_back(self._link)
        if (contact := self.address.contact) and (resume_plan := self._usable_resume_plan):
            start_loop("resume-engine", partial(resume_engine, contact, resume_plan, self._record, self))
        else:
            self._record.release(self)
        self.ended.set()


def _error(abort: Abort, own_error: Exception | None) -> CheckpointEngineError:
    error = explain("The update failed", abort.failures, abort.workers)
    error.__cause__ = own_error
    if abort.failures[0].party != "worker":
        return error
    summary = type(error)(WORKERS_FAILED)
    summary.failures, summary.workers, summary.__cause__ = error.failures, error.workers, error
    return summary
