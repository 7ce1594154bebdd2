"""`publish_async`: the trainer goes on at once, and engines get whole versions in order."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, Piece, SglangEngine, VllmEngine, errors, read_checkpoint
from checkpoint_engine.ps import runtime_of
from checkpoint_engine.store import pool
from tests.engines.support import whole
from tests.support.actors import wait_until
from tests.support.fp8 import block_by_block
from tests.support.jobs import load
from tests.support.stand_ins import Fp8Vllm
from tests.support.tensors import fingerprints, model


@pytest.fixture
def stalled(vllm):
    """An engine that does not pause until `go` is set."""
    server = vllm(2)
    server.go = threading.Event()
    server.before["pause"] = lambda body: server.go.wait(60) and None
    yield server
    server.go.set()


def step(tensors, seed):
    for tensor, new in zip(tensors.values(), model(seed).values(), strict=True):
        tensor.copy_(new)
    return tensors


def test_the_source_may_change_at_once_and_versions_come_in_order(ps, stalled, route):
    tensors, engine = model(), VllmEngine(stalled.url)
    futures = [ps.publish_async(str(n), step(tensors, n), engine, version=n) for n in range(3)]
    step(tensors, 99)
    assert not any(future.done() or future.cancel() for future in futures)
    stalled.go.set()
    assert [future.result(60).version for future in futures] == ["0", "1", "2"]
    assert stalled.served == [[fingerprints(model(n))] * 2 for n in range(3)]
    assert runtime_of(ps).registry.published == ["1", "2"]


def test_the_backlog_is_bounded(ps, stalled, monkeypatch, caplog):
    monkeypatch.setenv("PS_MAX_PENDING_PUBLISHES", "2")
    engine = VllmEngine(stalled.url)
    for n in range(2):
        ps.publish_async(str(n), model(n), engine)
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(ps.publish_async, "2", model(2), engine)
        wait_until(lambda: "have fallen behind" in caplog.text)
        assert (third.done(), len(runtime_of(ps).registry.pool._lent)) == (False, 2)
        stalled.go.set()
        assert third.result(60).result(60).name == "2"


def test_a_spare_arena_is_made_ready_for_the_next_snapshot(ps, stalled):
    idle = runtime_of(ps).registry.pool._idle
    with patch.object(pool, "SPARE_AFTER_S", 0):
        ps.publish_async("0", model(0), VllmEngine(stalled.url))
        (spare,) = wait_until(lambda: list(idle))
    ps.publish_async("1", model(1), VllmEngine(stalled.url))
    assert spare not in idle
    stalled.go.set()
    ps.close()
    assert stalled.served[-1] == [fingerprints(model(1))] * 2


def test_a_failure_reaches_the_future_and_the_log_and_later_versions_go_on(ps, stalled, caplog):
    engine = VllmEngine(stalled.url)
    stalled.fail_once_on("w5")
    sources = [model(0), model(1), model(2)]
    ps.register_checkpoint("c", named_tensors=model(3))
    futures = [ps.publish_async(name, source, engine) for name, source in zip("abc", sources, strict=True)]
    stalled.go.set()
    assert [type(future.exception(60)) for future in futures] == [errors.WorkerError, type(None), errors.UsageError]
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert "publishing 'a' failed" in logged[0]
    assert "already registered" in logged[1]
    assert len(stalled.served) == 1


@pytest.mark.parametrize(
    ("source", "options"), [({"w": 1j}, {}), (model(), {"keep": -1}), (model(), {"only": ["x"]}), ("/absent", {})]
)
def test_a_bad_call_raises_at_once(ps, vllm, source, options):
    server = vllm()
    with pytest.raises(errors.CheckpointEngineError):
        ps.publish_async("a", source, VllmEngine(server.url), **options)
    assert not server.calls
    assert ps.publish_async("a", model(), VllmEngine(server.url)).result(60).name == "a"


@pytest.mark.parametrize("kind", ["iterator", "file in memory", "folder"])
def test_any_source_is_read_before_it_returns(ps, stalled, shm, tmp_path, kind):
    path = (shm if kind == "file in memory" else tmp_path) / "model.safetensors"
    save_file(model(), path)
    source = {"iterator": iter(model().items()), "file in memory": path, "folder": tmp_path}[kind]
    future = ps.publish_async("a", source, VllmEngine(stalled.url))
    path.write_bytes(b"gone")
    stalled.go.set()
    future.result(60)
    assert stalled.served == [[fingerprints(model())] * 2]


def test_save_takes_the_future_or_the_name_and_close_waits(stalled, tmp_path):
    engine = VllmEngine(stalled.url)
    with ParameterServer(device="cpu") as ps:
        ps.save(ps.publish_async("a", model(0), engine, keep=1), tmp_path / "0")
        ps.publish_async("a", model(1), engine, keep=1)
        ps.save("a", tmp_path / "1")
        ps.publish_async("a", model(2), engine, keep=1)
        stalled.go.set()
    assert len(stalled.served) == 3
    for n in range(2):
        assert fingerprints(read_checkpoint(tmp_path / str(n))[0]) == fingerprints(model(n))
    with pytest.raises(errors.UsageError, match="closed"):
        ps.publish_async("a", model(), engine)


def test_other_calls_come_after_the_backlog(ps, stalled):
    engine = VllmEngine(stalled.url)
    for n in range(2):
        ps.publish_async(str(n), model(n), engine)
    stalled.go.set()
    ps.publish("2", model(2), engine)
    assert stalled.served == [[fingerprints(model(n))] * 2 for n in range(3)]


@pytest.mark.slow
def test_a_normal_exit_waits(vllm):
    server = vllm()
    program = (
        "import sys, torch, checkpoint_engine as ce\n"
        "ps = ce.ParameterServer(device='cpu')\n"
        "for n in range(3): ps.publish_async(str(n), {'w': torch.ones(9)}, ce.VllmEngine(sys.argv[1]), version=n)"
    )
    ended = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr, server.version, len(server.served)) == (0, "", "2", 3)


@pytest.mark.slow
def test_a_child_of_multiprocessing_publishes_all_before_it_hurries_its_saves(vllm, tmp_path):
    server = vllm()
    program = (
        "import multiprocessing, sys, torch, checkpoint_engine as ce\n"
        "from checkpoint_engine.saving.coordinator import SaveCoordinator\n"
        "def main():\n"
        "    ps = ce.ParameterServer(device='cpu')\n"
        "    future = ps.publish_async('a', {'w': torch.ones(9)}, ce.VllmEngine(sys.argv[1]))\n"
        "    SaveCoordinator.hurry = lambda self: print(future.done(), flush=True)\n"
        "    ps.save(future, sys.argv[2])\n"
        "multiprocessing.get_context('fork').Process(target=main).start()"
    )
    command = [sys.executable, "-c", program, server.url, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.stdout, ended.stderr) == ("True\n", "")
    assert list(read_checkpoint(tmp_path)[0]) == ["w"]


@pytest.mark.slow
def test_fp8_is_made_from_the_snapshots_of_shards_that_meet_within_blocks(four):
    def weight(seed):
        return torch.randn(20, 10, generator=torch.Generator().manual_seed(seed))

    def others(seed):
        return {"steps": torch.tensor(seed), "empty": torch.empty(0, 3, dtype=torch.int32), **model(seed, 2)}

    def give(state, engine):
        top, shard, state.futures = 5 * state.rank, torch.empty(5, 10), []
        for seed in range(3):
            source = {"w": Piece(shard.copy_(weight(seed)[top : top + 5]), (top, 0), (20, 10))}
            source |= {} if state.rank else others(seed)
            state.futures.append(state.ps.publish_async(f"fp8-{seed}", source, engine, dtype=torch.bfloat16))
        shard.zero_()

    with closing(Fp8Vllm(2)) as server:
        go = threading.Event()
        server.before["health"] = lambda body: go.wait(60) and None
        four.each(give, VllmEngine(server.url))
        go.set()
        four.each(lambda state: [future.result(60).name for future in state.futures])
    expected = [block_by_block(weight(seed).bfloat16(), 4, 3) | others(seed) for seed in range(3)]
    assert server.served == [[fingerprints(tensors)] * 2 for tensors in expected]
    assert four.each(lambda state: len(runtime_of(state.ps).registry.pool._lent)) == [2] * 4


def test_a_req_func_is_given_tickets_and_cannot_call_its_server(ps):
    got = []

    def req_func(paths):
        with pytest.raises(errors.UsageError, match="req_func cannot call"):
            ps.publish_async("b", model(), req_func)
        got.extend(load(paths[0][1]) for _ in range(2))

    report = ps.publish_async("a", model(), req_func).result(60)
    assert (got, report.route, len(report.workers)) == ([fingerprints(model())] * 2, "remote", 2)


@pytest.mark.slow
def test_many_ranks_publish_while_an_engine_is_stalled(four, stalled, sglang):
    other = sglang(2)
    engines = [VllmEngine(stalled.url), SglangEngine(other.url)]

    def give(state):
        sources = [model(seed, 3, prefix=f"{state.rank}.") for seed in range(3)]
        state.futures = [state.ps.publish_async(f"async-{n}", source, engines) for n, source in enumerate(sources)]

    four.each(give)
    stalled.go.set()
    assert four.each(lambda state: [len(future.result(60).workers) for future in state.futures]) == [[4] * 3] * 4
    assert stalled.served == other.served == [[whole(seed)] * 2 for seed in range(3)]


def test_a_bad_source_on_one_rank_fails_the_call_on_all(four, vllm):
    engine = VllmEngine(vllm().url)
    raised = four.errors(lambda state: state.ps.publish_async("x", "/absent" if state.rank == 2 else None, engine))
    assert [type(error) for error in raised] == [errors.SourceError] * 4
