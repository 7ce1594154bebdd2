"""Turn an update's callbacks into buckets that are pulled, for a framework whose loader takes an iterator."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

from checkpoint_engine.base.threads import Background
from checkpoint_engine.errors import WorkerError
from checkpoint_engine.transports.buckets import Weights


class Handover:
    """Runs `update(run)` on a thread, and passes on copies of the buckets that `run` is called with.

    A bucket counts as loaded when the next is asked for, so the ranks' timeout covers whoever takes them.
    """

    def __init__(self, update: Callable[[Callable[[Weights], None]], object]) -> None:
        self._buckets = SimpleQueue[Weights | None]()
        self._asked = threading.Semaphore(0)
        self._taken: Weights | None = None
        self._closed = False
        self._outcome = Background("handover", lambda: update(self._run)).future
        self._outcome.add_done_callback(lambda _: self._buckets.put(None))

    def _run(self, weights: Weights) -> None:
        copies = [(name, tensor.clone()) for name, tensor in weights]
        if copies and (device := copies[0][1].device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # The copies will be read on another thread's stream.
        self._buckets.put(copies)
        self._asked.acquire()
        if self._closed:
            raise WorkerError("the framework stopped taking weights before the last")

    def take(self) -> Weights | None:
        """The next bucket, or None once the update has succeeded. Raises its error.

        The list from the previous call is emptied. Its tensors may be kept; on CUDA, read them on the default stream.
        """
        if self._taken is not None:
            self._taken.clear()  # The ring leaves room on a GPU for one bucket beside it, not for two.
            self._asked.release()
        self._taken = self._buckets.get()
        if self._taken is None:
            self._outcome.result()
        return self._taken

    def close(self) -> None:
        """Make the update fail, unless it has already ended."""
        self._closed = True
        self._asked.release()
