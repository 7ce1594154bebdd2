"""What Ctrl-C and exceptions do to the versions that `publish_async` has queued."""

import signal
import subprocess
import sys
import threading

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.ps import runtime_of
from tests.engines.support import publish, state_of, whole
from tests.support.actors import wait_until
from tests.support.jobs import Job
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model


@pytest.fixture
def down(vllm):
    server = vllm()
    server.before["health"] = lambda body: (503, {})
    return server


def test_ctrl_c_on_a_rank_that_waits_for_the_backlog_fails_that_call_on_all(actors, vllm):
    job, server, go = Job(actors, 2, workers=[None] * 2), vllm(2), threading.Event()
    server.before["pause"] = lambda body: go.wait(60) and None
    engines = [client_of(server)] * 2

    def queue(state):
        state.ps.publish_async("first", model(1, 3, prefix=f"{state.rank}."), engines[0], version="1")

    def interrupted(state):
        changed = runtime_of(state.ps).backlog._changed

        def wait_for(predicate):
            del changed.wait_for
            signal.raise_signal(signal.SIGINT)

        changed.wait_for = wait_for
        publish(state, 2, engines)

    job.each(queue)
    other = job.ranks[1].submit(publish, 2, engines)
    assert isinstance(job.ranks[0].submit(interrupted).outcome()[1], KeyboardInterrupt)
    go.set()
    assert "interrupted by KeyboardInterrupt before the call could begin" in str(other.outcome()[1])
    assert state_of(server) == (whole(1, 2), "1", False)
    job.each(publish, 3, engines, version="3")
    assert state_of(server) == (whole(3, 2), "3", False)


def test_ctrl_c_just_before_a_snapshot_is_queued_joins_no_two_steps(actors, vllm):
    job, server = Job(actors, 2, workers=[None] * 2), vllm(2)

    def queue(state, seed, engine=client_of(server), interrupted=False):  # noqa: B008
        backlog = runtime_of(state.ps).backlog

        def interrupt(*_):
            del backlog._queue
            raise KeyboardInterrupt

        if interrupted and state.rank == 0:
            backlog._queue = interrupt
        source = model(seed, 3, prefix=f"{state.rank}.")
        state.ps.publish_async("latest", source, engine, version=str(seed)).result()

    raised = job.errors(queue, 1, interrupted=True)
    assert isinstance(raised[0], KeyboardInterrupt) and "before the call could begin" in str(raised[1])
    job.each(queue, 2)
    assert server.served == [[whole(2, 2)] * 2]


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_just_after_a_snapshot_is_queued_leaves_the_server_usable(ps, vllm, has_begun):
    engine, executor = client_of(server := vllm()), runtime_of(ps).backlog._executor

    def submit(job):
        del executor.submit
        if has_begun:
            executor.submit(job)
            wait_until(lambda: server.calls)
        raise KeyboardInterrupt

    executor.submit = submit
    with pytest.raises(KeyboardInterrupt):
        ps.publish_async("a", model(1), engine, version="1")
    ps.publish("b", model(2), engine, version="2")
    assert server.served == [[fingerprints(model(seed))] for seed in (1, 2)[not has_begun :]]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_drops_the_queue(down, error):
    with pytest.raises(error), ParameterServer(device="cpu") as ps:
        futures = [ps.publish_async(str(n), model(n), client_of(down)) for n in range(3)]
        raise error
    assert all("dropped from the queue" in str(future.exception(0)) for future in futures)


@pytest.mark.slow
def test_a_program_that_crashes_does_not_wait_for_a_dead_engine(down):
    program = (
        "import sys, torch, checkpoint_engine as ce\n"
        "ps = ce.ParameterServer(device='cpu')\n"
        "for n in range(3): ps.publish_async(str(n), {'w': torch.ones(9)}, ce.VllmEngine(sys.argv[1]))\n"
        "raise MemoryError"
    )
    ended = subprocess.run([sys.executable, "-c", program, down.url], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr.count("publishing '")) == (1, 3)
    assert "dropped from the queue" in ended.stderr


def test_the_servers_timeout_is_the_default_of_its_calls(down):
    with ParameterServer(device="cpu", timeout=0.3) as ps:
        with pytest.raises(errors.PeerTimeoutError, match=r"within 0\.3 s"):
            ps.publish("a", model(), client_of(down))
        assert "within 0.3 s" in str(ps.publish_async("a", model(), client_of(down)).exception(60))
        with pytest.raises(errors.PeerTimeoutError, match=r"within 0\.4 s"):
            ps.publish("a", model(), client_of(down), timeout=0.4)
