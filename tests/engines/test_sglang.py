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


def test_publish_serves_the_second_call_for_a_draft_model(ps, sglang, route):
    server = sglang(draft=True)
    report = ps.publish("a", A, SglangEngine(server.url))
    assert server.served == [server.drafts] == [[fingerprints(A)]]
    assert (server.version, server.flushes, server.written_while_serving) == (report.version, 1, False)
    assert len(report.workers) == 2


def test_a_failure_in_the_draft_model_rolls_back_both(ps, sglang, tmp_path):
    uds = str(tmp_path / "s")
    server = sglang(draft=True, uds=uds, token="sesame")
    engine = SglangEngine(server.url, uds=uds, headers={"Authorization": "Bearer sesame"})
    version = ps.publish("a", A, engine).version

    def fail_once_in_the_draft(worker, weights):
        if server.drafts[0]["w3"] != fingerprints(A)["w3"]:
            assert server.weights == [fingerprints(B)]
            server.on_bucket = lambda worker, weights: None
            raise ValueError("no room for the draft")

    server.on_bucket = fail_once_in_the_draft
    with pytest.raises(WorkerError, match=r"(?s)no room for the draft.*was restored to 'a'"):
        ps.publish("b", B, engine)
    assert server.served == [[fingerprints(A)]] * 2
    assert (server.drafts, server.version) == ([fingerprints(A)], version)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"admin_key": "sesame"}, "401 without its --admin-api-key"),
        ({"admin_key": ""}, "start it with --admin-api-key"),
        ({"token": "sesame"}, "401 without its --api-key"),
    ],
)
def test_a_lacking_key_is_found_before_the_pause(ps, sglang, keys, advice):
    server = sglang(**keys)
    with pytest.raises(CheckpointEngineError, match=advice) as caught:
        ps.publish("a", A, SglangEngine(server.url, headers={"Authorization": "Bearer hunter2"}))
    assert "hunter2" not in str(caught.value)
    assert "paused" not in str(caught.value)
    assert set(server.routes) <= {"model_info", "server_info"}


def test_pipeline_stages_are_refused_before_the_pause(ps, sglang):
    server = sglang()
    server.stages = 2
    with pytest.raises(CheckpointEngineError, match="2 pipeline stages"):
        ps.publish("a", A, SglangEngine(server.url))
    assert server.routes == ["model_info", "server_info"]


def test_an_early_release_is_refused(ps, sglang):
    server = sglang()
    server.before["model_info"] = lambda body: (404, {"detail": "Not Found"})
    with pytest.raises(CheckpointEngineError, match=r"no route /model_info.*upgrade it"):
        ps.publish("a", A, SglangEngine(server.url))
    assert server.routes == ["model_info"]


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

    first, second = sglang(2, draft=True), sglang(2, draft=True)
    launch(second, launch(first)[0])
    expected = [fingerprints({**model(0, prefix="0."), **model(1, prefix="1.")})] * 2
    assert first.weights == first.drafts == second.weights == second.drafts == expected
    assert (first.flushes, second.flushes) == (2, 1)
