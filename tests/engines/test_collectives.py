"""The barrier before an engine's collective. tests/vllm has it around real ones."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from checkpoint_engine.engines.vllm.collectives import all_present
from checkpoint_engine.errors import PeerTimeoutError


def member(store, rank, size):
    return SimpleNamespace(get_group_store=lambda: store, rank=lambda: rank, size=lambda: size)


def test_a_worker_that_comes_alone_times_out_and_leaves_no_trace():
    store, waiter = dist.HashStore(), SimpleNamespace(timeout_s=0.05, progress=lambda: None)
    for rank in range(2):
        with (
            pytest.raises(PeerTimeoutError, match="did not reach mlp"),
            all_present(member(store, rank, 2), "mlp", waiter),
        ):
            pytest.fail("it went on alone")


def test_all_go_on_or_none_however_they_give_up():
    store, size, rounds = dist.HashStore(), 3, 150
    entered, next_round = [set() for _ in range(rounds)], threading.Barrier(size, timeout=60)

    def work(rank):
        chance = random.Random(rank)

        def progress():
            if number % 2 and chance.random() < 0.7:
                raise OSError("the update has failed")

        for number in range(rounds):
            try:
                with all_present(member(store, rank, size), "mlp", SimpleNamespace(timeout_s=60, progress=progress)):
                    entered[number].add(rank)
            except OSError:
                pass
            next_round.wait()

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(work, range(size)))
    assert {len(ranks) for ranks in entered[::2]} == {size}
    assert {len(ranks) for ranks in entered[1::2]} <= {0, size}
