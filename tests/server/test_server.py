"""The server's own promises: the pool, leases, publishing, the order of an update's end, and its lifetime."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, errors, update_weights_from_ipc
from checkpoint_engine.cli.bench.measuring import resident_bytes
from checkpoint_engine.devices import cpu, host
from checkpoint_engine.layout import plan as planner
from tests.support.actors import resources, wait_until
from tests.support.jobs import delivered, free_port, load, update
from tests.support.tensors import fingerprints, model


@pytest.fixture
def costs(monkeypatch):
    """The names of the costly things done so far."""
    done = []
    for owner, name in [
        (os, "posix_fallocate"),
        (cpu.CpuDevice, "pin"),
        (host.Mapping, "__init__"),
        (planner, "divide"),
    ]:
        original = getattr(owner, name)

        def counting(*args, name=name, original=original, **kwargs):
            done.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)
    return done


def publish(ps, name, source, **options):
    got = {}
    ps.publish(name, source, lambda paths: got.update(load(paths[ps.rank][1])), **options)
    return got


@pytest.mark.parametrize("form", [dict, iter])
def test_a_steady_step_allocates_pins_maps_and_plans_nothing(ps, route, costs, form):
    for step in range(6):
        if step == 2:
            assert costs
            costs.clear()
        assert publish(ps, f"step-{step}", form(model(step).items())) == fingerprints(model(step))
    assert costs == []

    larger = model(9, 30, (100, 100))
    assert publish(ps, "larger", form(larger.items())) == fingerprints(larger)
    assert "posix_fallocate" in costs
    assert delivered(ps, "step-5") == fingerprints(model(5))
    with pytest.raises(errors.UsageError):
        delivered(ps, "step-4")


def test_files_in_memory_are_not_copied_unless_asked(ps, route, shm, costs):
    save_file(model(), path := shm / "a.safetensors")
    ps.register_checkpoint("in place", files=[path])
    assert "posix_fallocate" not in costs
    ps.register_checkpoint("copied", files=[path], use_inplace_pin_memory=False)
    os.truncate(path, 0)
    ps.gather_metas("copied")
    assert delivered(ps, "copied") == fingerprints(model())


def test_leased_memory_is_not_reused(ps):
    ps.register_checkpoint("a", named_tensors={"w": torch.ones(99)}, use_shared_memory_pool=True)
    checkpoint = ps._runtime.registry.entries["a"].part
    with checkpoint.lease():
        ps.unregister_checkpoint("a")
        ps.register_checkpoint("a", named_tensors={"w": torch.zeros(99)}, use_shared_memory_pool=True)
        assert checkpoint.segments[0].memory[:396].view(torch.float32).tolist() == [1] * 99
    assert not checkpoint.segments


def test_freeing_the_pool_frees_it_in_workers_too(job):
    alone, nbytes = job(1, "direct"), 64 << 20
    alone.register("a", lambda rank: {"w": torch.ones(nbytes, dtype=torch.uint8)}, use_shared_memory_pool=True)
    alone.update("a")

    def shared():
        return [
            actor.run(lambda _: resident_bytes(fields=["RssShmem"])) >= nbytes for actor in alone.ranks + alone.workers
        ]

    alone.each(lambda state: state.ps.unregister_checkpoint("a"))
    assert shared() == [True, True]
    alone.register("b", lambda rank: {})
    alone.each(lambda state: state.ps.unregister_checkpoint("b", force=True))
    assert shared() == [False, False]


def test_publish_takes_modules_files_and_folders(ps, tmp_path):
    module = torch.nn.Linear(3, 4)
    save_file(module.state_dict(), path := tmp_path / "model.safetensors")
    for number, source in enumerate([module, module.named_parameters(), path, str(tmp_path), [path]]):
        assert publish(ps, str(number), source) == fingerprints(module.state_dict())


def test_a_failed_publish_frees_its_name_and_keeps_the_last(ps):
    publish(ps, "a", model(0))
    with pytest.raises(errors.RemoteError, match="ZeroDivisionError"):
        ps.publish("b", model(1), lambda paths: 1 / 0)
    assert delivered(ps, "a") == fingerprints(model(0))
    assert publish(ps, "b", model(1)) == fingerprints(model(1))


def test_mistakes_in_the_order_of_calls(ps, caplog):
    with caplog.at_level(logging.WARNING):
        ps.unregister_checkpoint("a")
    assert "none of that name" in caplog.text
    ps.gather_metas("a")
    with pytest.raises(errors.UsageError, match="no rank has registered"):
        delivered(ps, "a")
    ps.register_checkpoint("a", named_tensors=model())
    with pytest.raises(errors.UsageError, match="call gather_metas again"):
        delivered(ps, "a")
    ps.gather_metas("a")
    with pytest.raises(errors.UsageError, match="ranks of this job are 0 to 0"):
        delivered(ps, "a", ranks=[1])
    assert delivered(ps, "a", ranks=[]) == fingerprints(model())
    ps.close()
    with pytest.raises(errors.UsageError, match="closed"):
        ps.gather_metas("a")


def test_one_rank_may_ask_for_all_workers_and_they_may_call_twice(job, route):
    pair = job(2, route)
    pair.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    workers = pair.workers

    def twice(state):
        got = []

        def req_func(paths):
            assert [device_id for device_id, _ in paths] == ["CPU-0", "CPU-1"]
            state.paths = paths
            for _ in range(2 * (state.rank == 0)):
                replies = [w.submit(lambda _, a: len(load(a)), a) for w, (_, a) in zip(workers, paths, strict=True)]
                got.extend(reply.result() for reply in replies)

        return got, [worker.rank for worker in state.ps.update("a", req_func).workers]

    assert pair.each(twice) == [([24] * 4, [0, 0, 1, 1]), ([], [0, 0, 1, 1])]
    with pytest.raises(errors.CheckpointEngineError, match="it has ended"):
        load(pair.ranks[0].run(lambda state: state.paths[0][1]))


@pytest.mark.slow
def test_one_worker_alone_may_call_again(job, route):
    pair = job(2, route)
    pair.register("a", lambda rank: model(rank, prefix=f"r{rank}."))

    def run(state):
        def req_func(paths):
            for _ in range(1 + state.rank):
                assert state.worker.run(lambda _, address: len(load(address)), paths[state.rank][1]) == 24

        return [worker.rank for worker in state.ps.update("a", req_func, timeout=3).workers]

    assert pair.each(run) == [[0, 1, 1]] * 2


def test_req_func_may_return_at_once(ps, route):
    ps.register_checkpoint("a", named_tensors=model())
    ps.gather_metas("a")
    futures = []
    with ThreadPoolExecutor() as pool:
        ps.update("a", lambda paths: futures.append(pool.submit(load, paths[0][1])))
    assert futures[0].result() == fingerprints(model())


def test_no_worker_returns_before_every_post_hook_has_run(job, route, tmp_path):
    pair = job(2, route)
    pair.register("a", lambda rank: model())

    def take(state, address, rank):
        def post_hook():
            wait_until(lambda: rank == 0 or (tmp_path / "0").exists())
            (tmp_path / str(rank)).touch()

        update_weights_from_ipc(None, address, run=len, post_hook=post_hook)
        assert sorted(os.listdir(tmp_path)) == ["0", "1"]

    reports = pair.each(lambda s: s.ps.update("a", lambda paths: s.worker.run(take, paths[s.rank][1], s.rank)))
    assert len(reports[0].workers) == 2


def test_calls_from_many_threads_take_turns(ps):
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda seed: publish(ps, str(seed), model(seed)), range(12)))
    assert got == [fingerprints(model(seed)) for seed in range(12)]


def test_two_servers_share_a_process_and_a_port_and_leave_the_default_group_alone(job):
    pair, port = job(2, "streamed"), free_port()

    def run(state):
        options = {"rank": state.rank, "world_size": 2, "master_port": port, "device": "cpu"}
        with ParameterServer(**options) as one, ParameterServer(**options) as other:
            assert publish(one, "a", model(1), replicated=True) == fingerprints(model(1))
            assert not dist.is_initialized()
            one.init_process_group()
            one.init_process_group()
            dist.all_reduce(total := torch.ones(1))
            assert publish(other, "a", model(2), replicated=True) == fingerprints(model(2))
        return total.item(), dist.is_initialized()

    assert pair.each(run) == [(2, False)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_server_leaves_nothing_behind(job, route, ending):
    pair = job(2, route)
    ports = [free_port() for _ in range(3)]

    def run(state):
        counts = []
        for port in ports:
            state.ps = ParameterServer(rank=state.rank, world_size=2, master_port=port, device="cpu")
            state.ps.register_checkpoint("a", named_tensors=model(), use_shared_memory_pool=True)
            state.ps.gather_metas("a")
            update(state, "a")
            state.ps.close() if ending == "closed" else delattr(state, "ps")
            gc.collect()
            counts.append(resources(state))
        assert [thread.name for thread in threading.enumerate()] == ["MainThread"]
        wait_until(lambda: all(now <= then for now, then in zip(resources(state), counts[0], strict=True)))
        return counts[-1][2]

    assert pair.each(run) == [0, 0]


@pytest.mark.slow
def test_a_forked_child_that_exits_frees_nothing():
    program = """
import os, sys
from checkpoint_engine import ParameterServer
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, model
ps = ParameterServer(device="cpu")
ps.register_checkpoint("a", named_tensors=model())
if not os.fork():
    sys.exit()
os.wait()
ps.gather_metas("a")
print(delivered(ps, "a") == fingerprints(model()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_a_worker_holds_neither_written_pages_nor_a_killed_ranks_memory(job):
    alone, nbytes = job(1, "direct"), 64 << 20
    (worker,) = alone.workers

    def vandalise(state, address):
        update_weights_from_ipc(None, address, run=lambda weights: weights[0][1].zero_())

    def held(field):
        return worker.run(lambda _: resident_bytes(fields=[field]))

    before = held("RssAnon")
    alone.register("a", lambda rank: {"w": torch.ones(nbytes, dtype=torch.uint8)})
    alone.each(lambda state: state.ps.update("a", lambda paths: state.worker.run(vandalise, paths[0][1])))
    wait_until(lambda: held("RssAnon") - before < nbytes / 2)
    alone.update("a")
    assert held("RssShmem") >= nbytes
    os.kill(alone.ranks[0].pid, signal.SIGKILL)
    wait_until(lambda: held("RssShmem") < nbytes / 2)


def test_a_python_built_without_memfd_create_works(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with ParameterServer(device="cpu") as ps:
        assert publish(ps, "a", model()) == fingerprints(model())
        assert ps.save("a", tmp_path / "a").result() == tmp_path / "a"
