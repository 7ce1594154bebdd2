"""The snapshot of a `publish` that delivers from the caller's own tensors."""

import threading
from concurrent.futures import CancelledError
from contextlib import ExitStack

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.snapshot import BLOCK_BYTES


class BackgroundSnapshot:
    """Copies a part's borrowed tensors into its arena on a lane of its own, while the delivery reads them too.

    Few copies are queued at a time, because freeing the ring waits for all queued GPU work while engines are paused.
    """

    def __init__(self, part: Checkpoint, lane: Lane, timeout_s: float) -> None:
        self._part = part
        self._lane = lane
        self._timeout_s = timeout_s
        self._cancelled = threading.Event()
        self._copied_bytes = self._arrived_bytes = 0
        lease = ExitStack()  # A copy that is stuck keeps the arena from other uses.
        lease.enter_context(part.lease())
        self._job = lane.submit(self._copy)
        self._job.add_done_callback(lambda job: lease.close())

    def _copy(self, stream: Stream) -> None:
        def progress(nbytes: int) -> None:
            if self._cancelled.is_set():
                raise CancelledError
            self._copied_bytes += nbytes
            if self._copied_bytes - self._arrived_bytes >= BLOCK_BYTES // 2:
                stream.finish()
                self._arrived_bytes = self._copied_bytes

        self._part.copy_borrowed(stream, progress)

    def wait(self, call: Call) -> None:
        """Wait until the whole snapshot is in the arena."""
        self._job.add_done_callback(call.wake)
        while not self._job.done():
            seen = self._arrived_bytes
            call.wait(
                lambda seen=seen: self._job.done() or self._arrived_bytes != seen,  # type: ignore[misc]
                ("rank", "its snapshot made no progress"),
            )
            call.progress()
        self._job.result()

    def close(self) -> None:
        """The caller's tensors are no longer read when this returns."""
        if not self._job.done():
            self._cancelled.set()
            self._lane.stop(self._timeout_s)
        if self._job.done() and (self._job.cancelled() or self._job.exception()):
            self._lane.stop(0)  # After a failure, a lane runs nothing until it is stopped.
