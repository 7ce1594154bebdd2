"""A thread with a stream of its own: one stage of the pipeline."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch.profiler import record_function

from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.devices.interface import Device, Stream


class Worked(NamedTuple):
    """When a job ran, by `time.perf_counter`."""

    start: float
    end: float


Pending = Future[Worked]


class _Job(NamedTuple):
    work: Callable[[Stream], None]
    after: Pending | None
    future: Pending


class Lane:
    """Runs jobs in order, so that the caller stays free to watch for failures.

    A job's future resolves when its work on the device is done. Once a job has failed, all later ones are cancelled
    until `stop` is called: a collective that ran in the place of a failed one would give its peers the wrong bytes.
    """

    def __init__(self, device: Device, name: str) -> None:
        self._device = device
        self._name = name
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unfinished: list[Pending] = []

    def submit(self, work: Callable[[Stream], None], after: Pending | None = None) -> Pending:
        if self._thread is None:
            self._thread = start_loop(self._name, partial(_serve, self._jobs, self._device.new_stream()))
        future: Pending = Future()
        self._unfinished = [*(earlier for earlier in self._unfinished if not earlier.done()), future]
        self._jobs.put(_Job(work, after, future))
        return future

    def stop(self, wait_s: float) -> list[Pending]:
        """Drop waiting jobs and end the thread. Returns any that still runs; a later job gets a new thread."""
        running = [future for future in self._unfinished if not future.cancel()]
        thread, self._thread = self._thread, None
        self._jobs.put(None)
        self._jobs, self._unfinished = SimpleQueue(), []
        if thread is not None and thread is not threading.current_thread():
            thread.join(wait_s)
        return list(wait(running, 0).not_done)


def _serve(jobs: "SimpleQueue[_Job | None]", stream: Stream) -> None:
    failed = False
    while (job := jobs.get()) is not None:
        if failed:
            job.future.cancel()
        if job.future.set_running_or_notify_cancel():
            try:
                job.future.set_result(_run(job, stream))
            except BaseException as error:
                failed = True
                job.future.set_exception(error)
        del job  # Otherwise the job would keep its tensors alive while this thread waits for the next.


def _run(job: _Job, stream: Stream) -> Worked:
    if job.after is not None:
        job.after.result()
    start = time.perf_counter()
    with torch.no_grad(), stream.current(), record_function(threading.current_thread().name):
        try:
            job.work(stream)
        finally:
            stream.finish()
    return Worked(start, time.perf_counter())
