"""A small dense model and a small mixture of experts at TP=2. The reference server has the native backend."""

import json
import os
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine, request_inference_to_update
from checkpoint_engine.errors import WorkerError
from tests.support import tiny
from tests.support.actors import Actors
from tests.support.doctor import doctor
from tests.support.engines import A, B
from tests.support.jobs import Job, free_port
from tests.support.scenarios import Rig, Scenarios
from tests.vllm import models
from tests.vllm.scene import MIDWAY, Ranks, cut_short
from tests.vllm.servers import DUMMY, WITH_BACKEND, WITH_EXTENSION

EXAMPLES = Path(__file__).parents[2] / "examples"


def _scene(serve, folder):
    flags = ("-tp", "2", "--dtype", "float32")
    native, server = serve(folder, (*flags, *WITH_BACKEND), (*flags, *DUMMY, *WITH_EXTENSION))
    a = native.answer()
    assert server.answer() != a
    with closing(Actors()) as actors:
        yield SimpleNamespace(folder=folder, native=native, server=server, a=a, ranks=Ranks(actors, folder))


@pytest.fixture(scope="module")
def dense(serve, tmp_path_factory):
    yield from _scene(serve, models.dense(tmp_path_factory.mktemp("dense")))


@pytest.fixture(scope="module")
def mixture(serve, tmp_path_factory):
    yield from _scene(serve, models.mixture(tmp_path_factory.mktemp("mixture")))


@pytest.fixture(params=["dense", "mixture"])
def scene(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("which", ["server", "native"])
def test_a_then_b_then_a_equals_a_normal_load(scene, which, route):
    server, answers = getattr(scene, which), []
    for seed in (A, B, A):
        report = scene.ranks.publish(seed, server, route=route, verify=True)
        answers.append(server.answer())
    assert answers[0] == answers[2] == scene.a != answers[1]
    assert (report.route, server.get("/weight_info")) == (route, report.version)
    assert report.delivered_bytes / 2 <= 0.52 * report.total_bytes


@pytest.mark.parametrize("which", ["server", "native"])
def test_the_doctor_passes_it_and_leaves_it_as_it_was(dense, which):
    server = getattr(dense, which)
    version = dense.ranks.publish(A, server).version
    status, findings = doctor(server.url + "/v1")
    print(findings)
    assert (status, findings["plug-in"]["status"], findings["way back"]["status"]) == (0, "ok", "ok")
    assert findings["state"]["detail"] == f"2 workers, serving weight version {version!r}"
    assert findings["publish"]["detail"].startswith("zmq for 2 workers")
    dense.ranks.publish(A, server, only=["model.norm.weight"])  # This is refused unless the records are as they were.
    assert server.answer() == dense.a


def test_a_resized_embedding_is_refused_with_both_sizes(dense):
    name = "model.embed_tokens.weight"
    rows = len(models.weights(dense.folder, A)[name])
    error = dense.ranks.error(A, dense.native, lambda tensors: {**tensors, name: tensors[name].repeat(2, 1)})
    assert f"rows for {2 * rows} tokens, and the engine's vocabulary has {rows}" in str(error)
    assert "Traceback" not in str(error)


@pytest.mark.parametrize("which", ["server", "native"])
def test_what_does_not_fit_one_worker_is_refused_before_the_pause(dense, which):
    server = getattr(dense, which)
    version = dense.ranks.publish(A, server).version
    error = dense.ranks.error(B, server, cut_short)
    assert isinstance(error, WorkerError)
    assert "'model.layers.1.self_attn.v_proj.weight' of shape [32, 128]" in str(error)
    assert "is unchanged, and serves" in str(error)
    assert (server.answer(), server.get("/weight_info")) == (dense.a, version)


@pytest.mark.parametrize("which", ["server", "native"])
def test_a_sleeping_server_needs_waking_and_then_all_tensors(dense, which):
    server, some = getattr(dense, which), ["model.norm.weight"]
    dense.ranks.publish(A, server)
    server.http.post("/sleep?level=2").raise_for_status()
    assert "pass wake=True" in str(dense.ranks.error(B, server))
    error = dense.ranks.error(B, VllmEngine(server.url, wake=True), only=some)
    assert "a sleep at level 2 has discarded them" in str(error)
    assert server.get("/is_paused")
    dense.ranks.publish(A, VllmEngine(server.url, wake=True))
    dense.ranks.publish(A, server, only=some)
    assert server.answer() == dense.a


@pytest.mark.parametrize("which", ["server", "native"])
def test_a_failure_in_mid_update_is_rolled_back(scene, which):
    server = getattr(scene, which)
    version = scene.ranks.publish(A, server).version
    error = scene.ranks.error(B, server, fails_at=MIDWAY)
    assert "partly written" in error.workers.values()
    assert "was restored to" in str(error)
    assert (server.answer(), server.get("/weight_info")) == (scene.a, version)


def test_block_fp8_from_slices_answers_as_after_a_normal_load(serve, tmp_path):
    unquantised = tiny.write_fp8(tmp_path, "qwen3_moe")
    (server,) = serve(tmp_path, ("-tp", "2", "--max-model-len", "512", *WITH_EXTENSION))
    a = server.answer()
    with closing(Actors()) as actors:
        ranks = Ranks(actors, tmp_path)
        ranks.publish(A, server, lambda _: tiny.in_fp8({name: -tensor for name, tensor in unquantised.items()}))
        assert server.answer() != a
        report = ranks.publish(A, server)
    assert server.answer() == a
    assert report.delivered_bytes / 2 <= 0.52 * report.total_bytes


def test_without_a_snapshot_it_answers_as_after_a_normal_load(scene):
    scene.ranks.publish(B, scene.server, keep=0)
    assert scene.server.answer() != scene.a
    scene.ranks.publish(A, scene.server, keep=0, verify=True)
    assert scene.server.answer() == scene.a


def test_a_strict_update_is_rolled_back_to_one_that_was_not(dense):
    dense.ranks.publish(A, dense.server)
    dense.ranks.publish(A, dense.server, lambda tensors: {n: t for n, t in tensors.items() if "layers.1." not in n})
    assert "was restored to" in str(dense.ranks.error(B, dense.server, fails_at=1, strict=True))
    assert dense.server.answer() == dense.a


def test_a_version_that_lacks_a_written_tensor_is_not_restored(dense):
    server, name = dense.server, "model.layers.0.input_layernorm.weight"
    dense.ranks.publish(A, server, lambda tensors: {other: t for other, t in tensors.items() if other != name})
    error = str(dense.ranks.error(B, server, fails_at=MIDWAY))
    assert "stays paused" in error
    assert f"leaves out {name}, which a failed update has written" in error
    dense.ranks.publish(A, server)
    assert server.answer() == dense.a


@pytest.mark.parametrize("form", [dict, list])
def test_a_plain_req_func_works_and_its_failure_does_not_kill_the_engine(dense, form):
    url, leader = f"{dense.server.url}/collective_rpc", dense.ranks.job.ranks[0].pid

    def req_func(paths):
        if os.getpid() == leader:
            request_inference_to_update(url, form(paths))

    assert isinstance(dense.ranks.error(B, req_func, cut_short), WorkerError)
    assert dense.server.answer() == dense.a
    dense.ranks.error(B, req_func, fails_at=MIDWAY)
    assert dense.server.answer() != dense.a  # Nobody paused it, so it answers from what it has.
    dense.ranks.publish(A, req_func)
    assert dense.server.answer() == dense.a


@pytest.mark.parametrize("pause", ["keep", "abort"])
def test_a_request_in_flight_is_kept_or_aborted(dense, pause):
    server = dense.server
    with server.http.stream("POST", "/v1/completions", json=server.request(tokens=4000, stream=True)) as response:
        chunks = (json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line.startswith("data: {"))
        next(chunks)
        dense.ranks.publish(A, VllmEngine(server.url, pause=pause))
        assert server.post("/abort_requests")["aborted"] == (pause == "keep")
        assert list(chunks)[-1]["finish_reason"] == "abort"
    assert server.answer() == dense.a


def test_only_updates_whole_layers_and_refuses_part_of_one(dense):
    server, names = dense.server, list(models.weights(dense.folder))
    some = [name for name in names if "layers.0." in name]
    dense.ranks.publish(A, server)
    error = dense.ranks.error(B, server, only=["model.layers.0.self_attn.q_proj.weight"])
    assert "only part of model.layers.0.self_attn.qkv_proj" in str(error)
    assert server.answer() == dense.a
    dense.ranks.publish(B, server, only=some)
    assert server.answer() != dense.a
    dense.ranks.publish(A, server, only=some)
    assert server.answer() == dense.a


@pytest.mark.parametrize("first", [False, True])
def test_a_tied_head_may_come_too(dense, first):
    def with_head(tensors):
        head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
        return {**head, **tensors} if first else {**tensors, **head}

    dense.ranks.publish(B, dense.server, with_head)
    dense.ranks.publish(A, dense.server, with_head)
    assert dense.server.answer() == dense.a


def rig_of(scene):
    return Rig([scene.server, scene.native], VllmEngine, partial(models.weights, scene.folder), scene.a)


class TestFromOneRank(Scenarios):
    @pytest.fixture
    def rig(self, dense):
        return rig_of(dense)

    @pytest.fixture
    def each_rig(self, scene):
        return rig_of(scene)


def test_sidecars_still_serve_an_engine(dense):
    dense.ranks.publish(B, dense.server)
    weights, engine = models.weights(dense.folder, A), VllmEngine(dense.server.url)
    with closing(Actors()) as actors:
        job = Job(actors, 3, workers=[None] * 3)
        reports = job.each(lambda state: state.ps.publish("a", *((None, engine) if state.rank else (weights, []))))
    assert [(worker.rank, worker.engine) for worker in reports[0].workers] == [(1, None), (2, None)]
    assert dense.server.answer() == dense.a


def test_the_colocated_example(dense, tmp_path):
    dense.ranks.publish(B, dense.server)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port(2))]
    arguments = [dense.folder, "--url", dense.server.url, "--steps", "2", "--save", tmp_path]
    subprocess.run([sys.executable, *launch, EXAMPLES / "colocated.py", *arguments], check=True, timeout=400)
    trained = dense.server.answer()
    dense.ranks.publish(A, dense.native, lambda _: models.weights(tmp_path))
    assert trained == dense.native.answer() != dense.a
