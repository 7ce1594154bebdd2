"""A trainer alone on one host, and two real servers on another. The hosts are network namespaces."""

import os
import signal
from unittest.mock import patch

import pytest

from checkpoint_engine import VllmEngine, errors
from tests.support.engines import A, B
from tests.support.hosts import two_hosts
from tests.support.jobs import Job, free_port
from tests.vllm import models
from tests.vllm.servers import DUMMY, WITH_EXTENSION, Server

FLAGS = ("--host", "0.0.0.0", "--dtype", "float32", *WITH_EXTENSION)  # Its namespace has no way out.


def start(state, folder, model, port, *flags):
    folder.mkdir()
    vars(state).setdefault("servers", []).append(Server(folder, model, *FLAGS, *flags, port=port))
    return state.servers[-1].pid


def answers(state, *which):
    return [state.servers[number].wait().answer() for number in which]


@pytest.fixture
def hosts(actors):
    near, far = two_hosts(actors)
    yield near, far
    far.keeper.run(lambda state: [server.close() for server in vars(state).get("servers", [])])


def test_updates_cross_once_and_a_killed_engine_is_taken_back(hosts, tmp_path):
    (near, far), model, ports = hosts, models.dense(tmp_path), [free_port(2), free_port(2)]
    far.keeper.run(start, tmp_path / "sound", model, ports[0], "-tp", "2")
    pid = far.keeper.run(start, tmp_path / "doomed", model, ports[1])
    trainer = Job(near, 1, env={"PS_SERVE_ADDRESS": near.address}, workers=[None]).ranks[0]
    engines = [VllmEngine(f"http://{far.address}:{port}") for port in ports]
    a = far.keeper.run(answers, 0, 1)

    def publish(state, name, seed, **changed):
        return state.ps.publish_async(name, models.weights(model, seed) | changed, engines, verify=True).result()

    report = trainer.run(publish, "b", B)
    assert (report.network_bytes, len(report.workers)) == (report.total_bytes, 3)
    assert all(new != old for new, old in zip(far.keeper.run(answers, 0, 1), a, strict=True))
    norm = {"model.norm.weight": -models.weights(model, B)["model.norm.weight"]}
    assert 0 < trainer.run(publish, "delta", B, **norm).network_bytes < 1000

    def kill_one_in_its_pause(state):
        load = VllmEngine.load

        def killing(engine, status, handles):
            if str(ports[1]) in repr(engine):
                os.killpg(pid, signal.SIGKILL)
            load(engine, status, handles)

        with patch.object(VllmEngine, "load", killing):
            publish(state, "a", A)

    with pytest.raises(errors.PeerDiedError, match=rf"(?s){ports[0]}'\) holds 'a', and serves.*was lost"):
        trainer.run(kill_one_in_its_pause)
    assert far.keeper.run(answers, 0) == a[:1]

    far.keeper.run(start, tmp_path / "again", model, ports[1], *DUMMY)
    assert far.keeper.run(answers, 2) != a[1:]
    assert trainer.run(publish, "a", A).network_bytes == 0  # Its neighbour's workers have it.
    assert far.keeper.run(answers, 0, 2) == a
