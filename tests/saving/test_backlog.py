"""Saves that fall behind keep a bounded amount of memory, and the pool gives it back."""

import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.store import pool as pools
from tests.saving.states import exact, hold, on_disk, pieces, saved
from tests.saving.support import writer_pid
from tests.support.actors import WAIT_S, wait_until
from tests.support.tensors import model


def arenas(ps):
    pool = ps._runtime.registry.pool
    return len(pool._idle) + len(pool._lent)


def step(ps, number, place=None):
    hold(ps, "step", model(number), use_shared_memory_pool=True)
    future = ps.save("step", place / str(number)) if place else None
    ps.unregister_checkpoint("step")
    return future


def test_a_stalled_writer_holds_up_the_trainer_and_loses_no_save(ps, tmp_path, caplog):
    step(ps, 0, tmp_path).result(WAIT_S)
    os.kill(pid := writer_pid(ps), signal.SIGSTOP)
    futures = []
    with ThreadPoolExecutor() as executor:
        training = executor.submit(lambda: futures.extend(step(ps, n, tmp_path) for n in range(1, 21)))
        try:
            wait_until(lambda: "PS_MAX_PENDING_SAVES" in caplog.text, "the warning")
            assert (len(futures), arenas(ps)) == (3, 4)
        finally:
            os.kill(pid, signal.SIGCONT)
        training.result(WAIT_S)
    assert arenas(ps) <= 4
    assert [on_disk(future.result(WAIT_S)) for future in futures] == [exact(model(n)) for n in range(1, 21)]
    for number in range(pools.IDLE_TAKES):
        step(ps, number)
    assert arenas(ps) == 1


def test_it_never_waits_for_what_its_caller_has_yet_to_do(ps, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PS_MAX_PENDING_SAVES", "1")
    gate, chained = Future(), []
    futures = [ps.save(gate, tmp_path / "gated"), step(ps, 1, tmp_path), step(ps, 2, tmp_path)]
    futures[0].add_done_callback(lambda _: chained.append(ps.save("late", tmp_path / "chained")))
    assert caplog.text.count("fallen behind") == 1
    gate.set_result(hold(ps, "late", model(0)))
    assert [on_disk(future.result(WAIT_S)) for future in futures] == [exact(model(n)) for n in range(3)]
    assert on_disk(chained[0].result(WAIT_S)) == exact(model(0))


@pytest.mark.slow
def test_nor_for_a_rank_that_waits_for_this_one(job, tmp_path):
    pair = job(2, env={"PS_MAX_PENDING_SAVES": "1"})
    for name in "01":
        pair.register(name, lambda rank, name=name: pieces(model(int(name)), 0, rank, 2))

    def save(state):
        if state.rank == 1:
            state.ps.store_based_barrier()
        futures = [state.ps.save(name, tmp_path / name) for name in "01"]
        if state.rank == 0:
            state.ps.store_based_barrier()
        return [on_disk(future.result(WAIT_S)) for future in futures]

    assert pair.each(save) == [[exact(model(0)), exact(model(1))]] * 2


def test_saves_of_one_checkpoint_count_once(ps, tmp_path, caplog):
    saved(ps, hold(ps, "a", model()), tmp_path)
    os.kill(pid := writer_pid(ps), signal.SIGSTOP)
    futures = [ps.save("a", tmp_path) for _ in range(6)]
    os.kill(pid, signal.SIGCONT)
    assert [future.result(WAIT_S) for future in futures] == [tmp_path] * 6
    assert "fallen behind" not in caplog.text


@pytest.fixture
def pool():
    pool = pools.Pool(CpuDevice())
    yield pool
    pool.clear()
    wait_until(lambda: pool._sweeper is None, "the pool's thread to end")


def use(pool, count):
    taken = [pool.take(100) for _ in range(count)]
    for arena in taken:
        arena.reserve(100)
        pool.give_back(arena)
    return taken


def test_time_frees_all_idle_arenas_but_the_last(pool, monkeypatch):
    monkeypatch.setattr(pools, "IDLE_S", 0.01)
    *others, last = use(pool, 3)
    wait_until(lambda: not any(len(arena.memory) for arena in others), "the arenas to be freed")
    assert use(pool, 1) == [last]


def test_an_arena_that_is_needed_now_and_then_comes_to_stay(pool):
    rounds = [{arena for count in [2, *[1] * 20] for arena in use(pool, count)} for _ in range(5)]
    assert rounds[0] != rounds[1]
    assert rounds[3] == rounds[4]
