"""The pipeline on a device that punishes every missing wait. This checks logic; it proves nothing about a GPU."""

import copy
import inspect
import queue
import textwrap
import threading
from contextlib import contextmanager, suppress
from itertools import product

import pytest
import torch

from checkpoint_engine import Piece, devices, update_weights_from_ipc
from checkpoint_engine.base.threads import in_background
from checkpoint_engine.devices import cpu, lane
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.registry.background_snapshot import BackgroundSnapshot
from checkpoint_engine.transports.ring import pipeline
from checkpoint_engine.transports.ring.messages import Taken
from checkpoint_engine.update.worker.connection import RankConnection
from checkpoint_engine.update.worker.session import Session
from tests.support.jobs import bucket_setting
from tests.support.tensors import fingerprints, model

POISON = 0xA5
PATIENCE_S = 0.05
_thread = threading.local()


class LateStream(Stream):
    """Nothing happens until someone waits for it, and even then the other threads get to run ahead first."""

    def __init__(self):
        self.queued = []

    @contextmanager
    def current(self):
        _thread.stream = self
        yield

    def copy(self, target, source):
        self.queued.append(lambda: target.copy_(source))

    def finish(self):
        if self.queued and self.slow:
            threading.Event().wait(PATIENCE_S)
        while self.queued:
            self.queued.pop(0)()


class LateGloo(cpu.Gloo):
    def broadcast(self, parts):
        _thread.stream.queued.append(lambda: cpu.Gloo.broadcast(self, parts))

    def exchange(self, sends, receives):
        _thread.stream.queued.append(lambda: cpu.Gloo.exchange(self, sends, receives))


def late_device(slow_stage):
    class LateDevice(cpu.CpuDevice):
        caller = LateStream()

        def new_stream(self):
            return LateStream()

        def callers_stream(self):
            return self.caller

        def new_backend(self, *sizes):
            return LateGloo()

    def slow(stream):
        name = threading.current_thread().name
        return slow_stage == (name.removeprefix("checkpoint-engine-") if in_background() else "load")

    LateStream.slow = property(slow)
    cpu.CpuDevice = LateDevice


def take(state, address):
    """The loader only queues its reads, as one on a GPU does. A slot is poisoned as it is acknowledged."""
    stream, got, lent = devices.for_worker("CPU-0", None).callers_stream(), {}, queue.SimpleQueue()
    send = RankConnection.send

    def poisoning_send(line, message, *frames):
        with suppress(queue.Empty):
            for _, tensor in lent.get_nowait() if isinstance(message, Taken) else ():
                tensor.view(-1).view(torch.uint8).fill_(POISON)
        send(line, message, *frames)

    def run(weights):
        lent.put(weights)
        stream.queued.append(lambda: got.update(fingerprints(weights)))

    RankConnection.send = poisoning_send
    try:
        update_weights_from_ipc(None, address, run=run)
    finally:
        RankConnection.send = send
    stream.finish()
    return got


def remove(owner, name, line, replacement="pass"):
    source = textwrap.dedent(inspect.getsource(getattr(owner, name)))
    assert source.count(line) == 1, f"{name} no longer has the line {line!r}"
    scope = vars(inspect.getmodule(owner))
    made = {}
    exec(source.replace(line, replacement), scope, made)
    setattr(owner, name, made[name])


# Each wait, the stage that must be slow for its absence to show, and how to remove it.
WAITS = {
    "for the slot to be acknowledged": ("load", [(pipeline.Pipeline, "run", "self._wait_for_steps(step.slot.after)")]),
    "for the last acknowledgement": (
        "load",
        [(pipeline.Pipeline, "run", "self._wait_for_steps(len(self.plan.steps))")],
    ),
    "for the copy, before the broadcast": ("copy", [(lane, "_run", "job.after.result()")]),
    "for the slot to be filled, before the offer": (
        "network",
        [(pipeline.Pipeline, "_fill", "return jobs", "return {}")],
    ),
    "for a lane's stream": ("copy", [(lane, "_run", "stream.finish()")]),
    "for the loader's reads": ("load", [(Session, "_load", "self._device.callers_stream().finish()  #", "#")]),
}


def tensors_of(rank):
    """Whole tensors, and halves that must be assembled."""
    halves = {name: Piece(t[:, 16 * rank :][:, :16], (0, 16 * rank), t.shape) for name, t in SPLIT.items()}
    return {**model(rank, 4, prefix=f"r{rank}."), **halves}


SPLIT = model(7, 4, (8, 32), prefix="split")
EXPECTED = fingerprints({**model(0, 4, prefix="r0."), **model(1, 4, prefix="r1."), **SPLIT})


def deliver(job, slow_stage, removals, keep):
    """What the workers got: from an update if `keep` is None, or else from a publish, and then from its snapshot."""
    pair = job(2, "streamed", bucket_setting(5000), prepare=lambda state: late_device(slow_stage))
    if keep is None:
        pair.register("a", tensors_of)
    for actor in pair.ranks + pair.workers:
        for removal in removals:
            actor.run(lambda state, removal: remove(*removal), removal)

    def update(state):
        got = []

        def req_func(paths):
            got.append(state.worker.run(take, paths[state.rank][1]))

        if keep is not None:
            tensors = copy.deepcopy(tensors_of(state.rank))
            state.ps.publish("a", tensors, req_func, keep=keep, timeout=3)
            for value in tensors.values():  # The trainer's next step.
                getattr(value, "tensor", value).data.fill_(1)
        if keep != 0:
            state.ps.update("a", req_func, timeout=3)
        return all(weights == EXPECTED for weights in got)

    return [right for right, _ in pair.outcomes(update)]


@pytest.mark.parametrize(
    ("slow_stage", "keep"), [*product(["copy", "network", "assemble", "load"], [None, 0]), ("copy", 2), ("snapshot", 2)]
)
def test_late_work_and_poisoned_slots_do_no_harm(job, slow_stage, keep):
    assert deliver(job, slow_stage, [], keep) == [True, True]


@pytest.mark.parametrize("keep", [pytest.param(None, marks=pytest.mark.slow), 0])
@pytest.mark.parametrize("wait", WAITS)
def test_removing_any_one_wait_shows(job, wait, keep):
    assert deliver(job, *WAITS[wait], keep) != [True, True]


def test_removing_the_wait_for_the_snapshot_shows(job):
    removals = [
        (BackgroundSnapshot, "wait", "self._job.add_done_callback(call.wake)", "return self._part.end_borrowing()"),
        (BackgroundSnapshot, "close", "if not self._job.done():", "if False:"),
        (LateStream, "finish", "wait(PATIENCE_S)", "wait()"),  # Or it could be done in time by luck.
    ]
    assert deliver(job, "snapshot", removals, 2) == [False, False]
