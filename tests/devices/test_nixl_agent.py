"""The real NIXL, over UCX's shared memory."""

import logging
import os
import signal
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from checkpoint_engine.base.process import Process
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.devices import nixl, rdma
from tests.support.actors import wait_until


def share(state):
    state.memory = torch.arange(200, dtype=torch.uint8)
    state.agent = nixl.Agent([state.memory])
    return state.agent.contact, state.memory.data_ptr()


def read(state, contact, address):
    runs = np.array([[address + 100, state.memory.data_ptr(), 3]]).T
    read = state.agent.prepare(contact, *runs)
    read.start()
    while not read.is_done():
        time.sleep(nixl.POLL_S)
    return state.memory[:4].tolist()


def close_after_a_failed_read(state, *shared):
    native = weakref.ref(state.agent._agent)
    with pytest.raises(nixl.ReadError) as caught:
        read(state, *shared)
    state.agent.close()
    assert native() is None, f"the agent has outlived its closing, through {caught.value!r}"


def listening_ports(state):
    own = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path("/proc/net", table).read_text().splitlines()[1:]]
    return [row[1] for row in rows if f"socket:[{row[9]}]" in own]


def threads_that_run(state):
    tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    return [task.name for task in tasks if (task / "stat").read_text().rpartition(")")[2].split()[0] == "R"]


def test_an_agent_opens_no_port_sleeps_while_idle_and_leaves_the_users_log_and_settings(actors, tmp_path):
    owner, reader = (actors.start({"UCX_TLS": "all", "UCX_NET_DEVICES": "lo"}) for _ in range(2))
    owner.run(lambda state: logging.basicConfig(filename=tmp_path / "log", filemode="w", force=True))
    started = reader.submit(share)
    shared, _ = owner.run(share), started.result()
    assert reader.run(read, *shared) == [100, 101, 102, 3]
    assert owner.run(listening_ports) == []
    owner.run(lambda state: wait_until(lambda: not threads_that_run(state), "the progress thread to sleep"))
    assert owner.run(lambda state: logging.warning("still here") or os.environ["UCX_TLS"]) == "all"
    assert "still here" in (tmp_path / "log").read_text()

    process = owner.run(lambda state: Process.current())
    os.kill(owner.pid, signal.SIGKILL)
    wait_until(lambda: process.dead)
    reader.run(close_after_a_failed_read, *shared)


@pytest.mark.parametrize(
    ("given", "used"),
    [("all", "^tcp"), ("", "^tcp"), ("tcp", "^tcp"), ("rc, tcp,cuda_copy", "rc,cuda_copy"), ("^ud", "^ud,tcp")],
)
def test_tcp_is_taken_out_of_the_users_transports(given, used):
    assert nixl.without_tcp(given) == used


@pytest.mark.parametrize(
    ("named", "rule", "cards"),
    [
        (None, "", ["mlx5_0", "mlx5_1", "mlx5_10"]),
        (None, "mlx5_1", ["mlx5_1", "mlx5_10"]),
        (None, "=mlx5_1:1,mlx5_0", ["mlx5_0", "mlx5_1"]),
        (None, "^mlx5_1", ["mlx5_0"]),
        (None, "^=mlx5_1", ["mlx5_0", "mlx5_10"]),
        ("mlx5_10, mlx5_0", "=mlx5_1", ["mlx5_10", "mlx5_0"]),
    ],
)
def test_rdma_cards_are_chosen_by_the_variables(tmp_path, monkeypatch, named, rule, cards):
    for card in ("mlx5_0", "mlx5_1", "mlx5_10"):
        (tmp_path / card).mkdir()
    monkeypatch.setattr(rdma, "CARDS", tmp_path)
    monkeypatch.setenv("NCCL_IB_HCA", rule)
    assert rdma.rdma_cards(Settings(p2p_store_rdma_devices=named)) == cards


def test_ranks_share_out_the_cards():
    assert [rdma.share_of(list("ab"), rank, 4) for rank in range(4)] == [["a"], ["a"], ["b"], ["b"]]
    assert [rdma.share_of(list("abcde"), rank, 2) for rank in range(2)] == [list("ab"), list("cde")]
