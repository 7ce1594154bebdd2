"""Several ranks and engines: who pairs with whom, and that all ranks see one outcome."""

import os
import signal
from types import SimpleNamespace

import pytest

from checkpoint_engine import SglangEngine, VllmEngine
from checkpoint_engine.cluster import cluster
from checkpoint_engine.errors import PeerDiedError, UsageError
from checkpoint_engine.fleet.engine import Status
from checkpoint_engine.fleet.pairing import pair
from tests.engines.support import publish, whole
from tests.support.jobs import Job


def test_every_rank_passes_the_same_engines(four, vllm, sglang):
    first, second = vllm(2), sglang(1)
    reports = four.each(publish, 1, [[VllmEngine(first.url), SglangEngine(second.url)]] * 4)
    assert (first.served, second.served) == ([[whole(1)] * 2], [[whole(1)]])
    assert [worker.rank for worker in reports[3].workers] == [0, 1, 2]  # The last only feeds.
    assert len({report.pause_seconds for report in reports}) == 1
    assert first.routes.count("pause") == 1


def test_each_rank_passes_the_engine_of_its_group(four, vllm):
    first, second = vllm(2), vllm(2)
    engines = [VllmEngine(first.url)] * 2 + [VllmEngine(second.url)] * 2
    four.each(publish, 2, engines)
    assert first.served == second.served == [[whole(2)] * 2]
    first.close()  # Outside `ranks`, it is not even asked.
    report = four.each(publish, 3, engines, ranks=[2, 3])[0]
    assert second.served[-1] == [whole(3)] * 2
    assert [worker.rank for worker in report.workers] == [2, 3]


def test_one_rank_passes_the_engine_and_the_next_ones_join_it(four, vllm):
    server = vllm(2)
    report = four.each(publish, 4, [[], VllmEngine(server.url), [], []])[0]
    assert server.served == [[whole(4)] * 2]
    assert [worker.rank for worker in report.workers] == [1, 2]


def test_after_a_failure_each_engine_gets_its_own_past_back(four, vllm):
    old, newer, fresh, dying = servers = [vllm() for _ in range(4)]
    engines = [VllmEngine(server.url) for server in servers]
    four.each(publish, 5, engines, ranks=[0, 3], keep=3)
    four.each(publish, 6, engines, ranks=[1], keep=3)

    def die(worker, weights):
        if "2.1" in dict(weights):
            dying.before["collective_rpc"] = lambda body: (503, "dead")
            raise RuntimeError("out of memory")

    dying.on_bucket = die
    errors = four.errors(publish, 7, engines, keep=3)
    assert len({str(error) for error in errors}) == 1
    outcomes = str(errors[0]).splitlines()[-4:]
    for engine, outcome in zip(engines, ["restored to 'v5'", "restored to 'v6'", "no earlier", "dead"], strict=True):
        assert [line for line in outcomes if line.startswith(repr(engine)) and outcome in line]
    assert (old.served, newer.served) == ([[whole(5)]] * 2, [[whole(6)]] * 2)
    assert [server.paused for server in servers] == [False, False, True, True]
    assert not fresh.served


def test_ranks_that_mix_engines_and_functions_fail_together(four, vllm):
    server = vllm()
    errors = four.errors(publish, 8, [VllmEngine(server.url), [], [], lambda paths: None])
    assert all("ranks made different calls" in str(error) for error in errors)
    assert not server.calls


def test_one_local_address_is_a_different_engine_on_each_host(actors, vllm, tmp_path):
    def move_to_own_host(state):
        cluster.host_id = lambda: str(os.getpid())
        os.chdir(tmp_path / str(os.getpid()))

    def start(env):
        actor = actors.start(env)
        (tmp_path / str(actor.pid)).mkdir()
        actor.run(move_to_own_host)
        return actor

    job = Job(SimpleNamespace(start=start), 2, "streamed", workers=[None] * 2)
    servers = [vllm(uds=tmp_path / str(rank.pid) / "s") for rank in job.ranks]
    job.each(publish, 1, [VllmEngine("http://localhost", uds="s")] * 2)
    assert [server.served for server in servers] == [[[whole(1, 2)]]] * 2


def test_when_a_rank_dies_the_engine_stays_paused(actors, vllm):
    job, server = Job(actors, 2, "streamed", workers=[None] * 2), vllm()
    engines = [VllmEngine(server.url), []]
    job.each(publish, 1, engines)

    def kill(worker, weights):
        server.on_bucket = lambda worker, weights: None
        os.kill(job.ranks[1].pid, signal.SIGKILL)

    server.on_bucket = kill
    error = job.errors(publish, 2, engines)[0]
    assert isinstance(error, PeerDiedError)
    assert "stays paused" in str(error)
    assert (server.paused, server.served) == (True, [[whole(1, 2)]])


def status(workers, *gpus, **more):
    return Status(workers=workers, device_ids=[f"GPU-{gpu}" for gpu in gpus], version="", paused=False, **more)


GPUS = {rank: f"GPU-{rank}" for rank in range(6)}
ALL = list(GPUS)


@pytest.mark.parametrize(
    ("statuses", "given_by", "expected"),
    [
        ({"a": status(2, 5, 3), "b": status(1, 0)}, {"a": ALL, "b": ALL}, {"a": [5, 3], "b": [0]}),
        # Data parallel: only the first replica's devices are known.
        ({"a": status(4, 2, 3)}, {"a": ALL}, {"a": [2, 3, 4, 5]}),
        ({"a": status(2, 0)}, {"a": [0, 4]}, {"a": [0, 4]}),
        ({"a": status(2), "b": status(1, 0)}, {"a": ALL, "b": ALL}, {"a": [1, 2], "b": [0]}),
        # Workers with no rank on their device are remote.
        ({"a": status(2, 9, 1), "b": status(1, 1)}, {"a": ALL, "b": ALL}, {"a": [1], "b": []}),
        ({"a": status(2, 0, 1, elsewhere=True)}, {"a": ALL}, {"a": []}),
        ({"a": status(5), "b": status(2)}, {"a": ALL, "b": ALL}, {"a": [], "b": []}),
    ],
)
def test_pairing_by_device_id(statuses, given_by, expected):
    assert pair(statuses, given_by, GPUS) == expected


def test_of_two_ranks_on_a_device_the_one_given_the_engine_serves_it():
    assert pair({"a": status(1, 0)}, {"a": [1]}, {0: "GPU-0", 1: "GPU-0"}) == {"a": [1]}


def test_an_engine_must_be_given_on_one_of_its_workers_ranks():
    with pytest.raises(UsageError, match="pair with ranks 4, 5: pass the engine there"):
        pair({"a": status(2, 4, 5)}, {"a": [0]}, GPUS)
