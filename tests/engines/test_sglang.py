"""SGLang's ways of calling this package, and the client for it."""

import os
import pickle

import httpx
import pytest
import torch.distributed as dist

from checkpoint_engine import SglangEngine
from checkpoint_engine.errors import CheckpointEngineError, WorkerError
from checkpoint_engine.ps import ParameterServer
from tests.support.jobs import free_port
from tests.support.tensors import fingerprints, model

A, B = model(1), model(2)


def test_a_failure_is_rolled_back_through_a_socket_and_with_a_key(ps, sglang, tmp_path):
    uds = str(tmp_path / "s")
    server = sglang(uds=uds, admin_key="sesame")
    engine = SglangEngine(server.url, uds=uds, headers={"Authorization": "Bearer sesame"})
    version = ps.publish("a", A, engine).version
    server.fail_once_on("w3")
    with pytest.raises(WorkerError, match=r"(?s)cannot load w3.*was restored to 'a', and serves"):
        ps.publish("b", B, engine)
    assert (server.served, server.version) == ([[fingerprints(A)]] * 2, version)


def test_a_failure_says_that_the_users_pause_stays(ps, sglang):
    engine = SglangEngine((server := sglang()).url)
    ps.publish("a", A, engine)
    server.paused = True
    server.fail_once_on("w3")
    with pytest.raises(WorkerError, match="was restored to 'a', and stays paused, as its user left it"):
        ps.publish("b", B, engine)
    assert (server.weights, server.paused) == ([fingerprints(A)], True)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"admin_key": "sesame"}, "401 without its --admin-api-key"),
        ({"admin_key": ""}, "start it with --admin-api-key"),
    ],
)
def test_a_lacking_key_is_found_before_the_pause(ps, sglang, keys, advice):
    server = sglang(**keys)
    with pytest.raises(CheckpointEngineError, match=advice) as caught:
        ps.publish("a", A, SglangEngine(server.url, headers={"Authorization": "Bearer hunter2"}))
    assert "hunter2" not in str(caught.value)
    assert "paused" not in str(caught.value)
    assert not server.routes


@pytest.mark.parametrize(
    ("answer", "advice"),
    [((404, {"detail": "Not Found"}), "lacks this package's plug-in"), ((200, {"release": "1"}), "another release")],
)
def test_a_server_without_this_release_of_the_plug_in_is_refused(ps, sglang, answer, advice):
    server = sglang()
    server.before["describe"] = lambda body: answer
    with pytest.raises(CheckpointEngineError, match=advice):
        ps.publish("a", A, SglangEngine(server.url))
    assert server.routes == ["describe"]


def script(state, url, metas=None):
    """The calls of SGLang's update script, in its order. With `metas` it joins; without, it returns its own."""
    rank = int(os.environ["RANK"])

    def req_func(paths):
        if rank == 0:
            body = {"zmq_handles": dict(paths[:2]), "flush_cache": True, "weight_version": None}
            httpx.post(f"{url}/update_weights_from_ipc", json=body, timeout=60, trust_env=False).raise_for_status()

    ps = state.ps = ParameterServer(auto_pg=True)
    ps._p2p_store = None
    if metas is None:
        ps.register_checkpoint("step", files=[], named_tensors=model(rank, prefix=f"{rank}."))
    ps.init_process_group()
    dist.barrier()
    ps.gather_metas("step")
    if metas is None:
        metas = pickle.dumps(ps.get_metas()) if rank == 0 else None
        ps.update("step", req_func)
    else:
        ps.load_metas(pickle.loads(metas))
    ps.update("step", req_func, ranks=[0, 1])
    return metas


def test_its_own_script_updates_one_server_and_joins_another(actors, sglang):
    def launch(server, *args):
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}
        ranks = [actors.start({**env, "RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""}) for rank in range(2)]
        return [reply.result() for reply in [rank.submit(script, server.url, *args) for rank in ranks]]

    first, second = sglang(2), sglang(2)
    launch(second, launch(first)[0])
    expected = [fingerprints({**model(0, prefix="0."), **model(1, prefix="1.")})] * 2
    assert first.weights == first.drafts == second.weights == second.drafts == expected
    assert (first.flushes, second.flushes) == (2, 1)
