"""A thread with a stream of its own: one stage of the pipeline."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from checkpoint_engine.devices.interface import Device, Stream

T = TypeVar("T")


class Lane:
    """Runs jobs in order, so that the caller stays free to watch for failures.

    A job's future resolves when its work on the device is done. The thread is a daemon, unlike an executor's:
    one stuck in a driver must not keep the process from exiting.
    """

    def __init__(self, device: Device, name: str) -> None:
        self._device = device
        self._name = f"checkpoint-engine-{name}"
        self._jobs: SimpleQueue[tuple[Callable[[Stream], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unfinished: list[Future[Any]] = []

    def submit(self, job: Callable[[Stream], T]) -> "Future[T]":
        if self._thread is None:
            arguments = (self._jobs, self._device.new_stream())
            self._thread = threading.Thread(target=_work, args=arguments, name=self._name, daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._unfinished = [*(earlier for earlier in self._unfinished if not earlier.done()), future]
        self._jobs.put((job, future))
        return future

    def stop(self, wait_s: float) -> "list[Future[Any]]":
        """Drop waiting jobs and end the thread. Returns any that still runs; a later job gets a new thread."""
        running = [future for future in self._unfinished if not future.cancel()]
        thread, self._thread = self._thread, None
        self._jobs.put(None)
        self._jobs, self._unfinished = SimpleQueue(), []
        if thread is not None and thread is not threading.current_thread():
            thread.join(wait_s)
        return list(wait(running, 0).not_done)


def _work(jobs: "SimpleQueue[tuple[Callable[[Stream], Any], Future[Any]] | None]", stream: Stream) -> None:
    while (entry := jobs.get()) is not None:
        _run(*entry, stream)
        del entry


def _run(job: Callable[[Stream], T], future: "Future[T]", stream: Stream) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        with stream.current():
            try:
                result = job(stream)
            finally:
                stream.finish()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
