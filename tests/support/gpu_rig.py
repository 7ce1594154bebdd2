"""Processes on a GPU or over the stub, that must end with nothing open."""

import os
import signal
import threading

from tests import cuda_stub
from tests.support.actors import wait_until
from tests.support.jobs import Job, bucket_setting
from tests.support.ledger import Ledger

BUCKET_BYTES = 10_000


def prepare(state):
    """In `state` are then `runtime`, which is CuPy's, and `ledger`."""
    if not hasattr(state, "ledger"):
        import cupy

        state.runtime = cupy.cuda.runtime
        state.ledger = Ledger(state.runtime)


def await_aborts(state):
    """Neither a failed call nor `close` waits long for NCCL to let go."""
    names = {"checkpoint-engine-network", "checkpoint-engine-abort", "checkpoint-engine-nccl-watchdog"}
    wait_until(lambda: not any(thread.name in names for thread in threading.enumerate()), "NCCL to be aborted")


def _close(state):
    if hasattr(state, "ps"):
        state.ps.close()
    if hasattr(state, "ledger"):
        await_aborts(state)
        assert not state.ledger.left_open(), state.ledger.left_open()
        if cuda_stub.ACTIVE:
            assert not cuda_stub.communicators(), "an NCCL communicator is left"
            assert len(cuda_stub.contexts()) <= getattr(state, "gpus_used", 1), "it made a context on another's GPU"


class Rig:
    """Starts a test's processes. Over the stub, it fails the test if any did what CUDA leaves undefined."""

    def __init__(self, actors, folder):
        # Not the first GPU where there is a choice: a call that forgets to choose its device then shows.
        self.device = "cuda:1" if cuda_stub.ACTIVE else "cuda:0"
        self._violations = folder / "violations"
        self.env = {"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_STUB_VIOLATIONS": str(self._violations)}
        if not cuda_stub.ACTIVE:
            self.env = {}
        self._actors = actors
        self._living = {}

    def start(self, env=None):
        actor = self._actors.start({**self.env, **(env or {})})
        self._living[actor.pid] = actor
        return actor

    def process(self, env=None):
        actor = self.start(env)
        actor.run(prepare)
        return actor

    def job(self, size, env=None, **options):
        env = {**bucket_setting(BUCKET_BYTES), **(env or {})}
        return Job(self, size, env=env, prepare=prepare, **{"device": self.device, **options})

    def kill(self, *actors):
        """Returns when they are dead."""
        for actor in actors:
            os.kill(self._living.pop(actor.pid).pid, signal.SIGKILL)
        wait_until(lambda: not any(os.path.exists(f"/proc/{actor.pid}") for actor in actors), "the processes to die")

    def forget(self, actor):
        """For one that has died by itself."""
        del self._living[actor.pid]

    def ranks(self):
        return [actor for actor in self._living.values() if actor.run(lambda state: hasattr(state, "ps"))]

    def finish(self):
        """Workers go first: a rank rightly keeps its ring for one that was slow to leave a failed update."""
        ranks = self.ranks()
        workers = [actor for actor in self._living.values() if actor not in ranks]
        for worker in workers:
            worker.run(_close)
        self.kill(*workers)
        for reply in [rank.submit(_close) for rank in ranks]:
            reply.result()
        violations = take_violations(self._violations)
        assert not violations, violations


def take_violations(log):
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines
