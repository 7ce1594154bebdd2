"""Processes on a GPU, real or fake, that must end with nothing open."""

import os
import signal
import threading
from functools import partial

from tests.cuda import fake
from tests.gpu.ledger import Ledger
from tests.support.actors import wait_until
from tests.support.jobs import Job, bucket_setting

BUCKET_BYTES = 10_000


def prepare(state, machine):
    """In `state` are then `runtime`, CuPy's; `ledger`; and `driver`, which is None on a real GPU."""
    if not hasattr(state, "ledger"):
        state.driver = fake.install(machine) if machine else None
        import cupy

        state.runtime = cupy.cuda.runtime
        state.ledger = Ledger(state.runtime)


def await_aborts(state):
    """Neither a failed call nor `close` waits long for NCCL to let go."""
    names = {"checkpoint-engine-network", "checkpoint-engine-abort"}
    wait_until(lambda: not any(thread.name in names for thread in threading.enumerate()), "NCCL to be aborted")


def _close(state):
    if hasattr(state, "ps"):
        state.ps.close()
    if hasattr(state, "ledger"):
        await_aborts(state)
        assert not state.ledger.left_open(), state.ledger.left_open()
        if state.driver:
            assert not state.driver.left_open(), state.driver.left_open()
            assert len(state.driver.contexts) <= 1, "it made a context on a GPU that is not its own"


class Rig:
    def __init__(self, actors, machine):
        self.machine = machine
        # Not the first GPU where there is a choice: a call that forgets to choose its device then shows.
        self.device = "cuda:1" if machine else "cuda:0"
        self._actors = actors
        self._prepare = partial(prepare, machine=machine)
        self.env = {"CUDA_VISIBLE_DEVICES": "0,1"} if machine else {}
        self._living = {}

    def start(self, env=None):
        actor = self._actors.start({**self.env, **(env or {})})
        self._living[actor.pid] = actor
        return actor

    def process(self, env=None):
        actor = self.start(env)
        actor.run(self._prepare)
        return actor

    def job(self, size, env=None, **options):
        env = {**bucket_setting(BUCKET_BYTES), **(env or {})}
        return Job(self, size, env=env, prepare=self._prepare, **{"device": self.device, **options})

    def kill(self, *actors):
        """Returns when they are dead."""
        for actor in actors:
            os.kill(self._living.pop(actor.pid).pid, signal.SIGKILL)
        wait_until(lambda: not any(os.path.exists(f"/proc/{actor.pid}") for actor in actors), "the processes to die")

    def finish(self):
        """Workers go first: a rank rightly keeps its ring for one that was slow to leave a failed update."""
        ranks = [actor for actor in self._living.values() if actor.run(lambda state: hasattr(state, "ps"))]
        workers = [actor for actor in self._living.values() if actor not in ranks]
        for worker in workers:
            worker.run(_close)
        self.kill(*workers)
        for reply in [rank.submit(_close) for rank in ranks]:
            reply.result()
        violations = self.machine.take_violations() if self.machine else []
        assert not violations, violations
