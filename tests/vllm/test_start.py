"""`--load-format checkpoint_engine`, in a folder with no weight files. A normal server is the reference."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import uvicorn

from checkpoint_engine import ParameterServer, VllmEngine, errors, request_inference_to_update
from checkpoint_engine.replication.blocks import BlockIndex
from checkpoint_engine.service.access import Access
from checkpoint_engine.service.app import create_app
from tests.support.actors import wait_until
from tests.support.engines import A, B, losing_one_answer
from tests.support.jobs import free_port
from tests.vllm import models
from tests.vllm.objects import alike
from tests.vllm.servers import FROM_TRAINER, WITH_EXTENSION, WITH_INSPECTOR, Server

FLOAT32 = ("--dtype", "float32")
PATCH = ["model.norm.weight"]


@pytest.fixture(scope="module")
def scene(serve, tmp_path_factory):
    folder, bare = models.dense(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("bare")
    shutil.copy(folder / "config.json", bare)
    a, b = (models.weights(folder, seed) for seed in (A, B))
    (reference,) = serve(folder, FLOAT32)
    answers = {"a": reference.answer()}
    with ParameterServer(device="cpu") as ps:
        for name, weights in {"b": b, "patched": b | {name: a[name] for name in PATCH}}.items():
            ps.publish(name, weights, VllmEngine(reference.url))
            answers[name] = reference.answer()
    assert not any(alike(answers["b"], answers[other]) for other in ("a", "patched"))

    def version_of(answer):
        return next((name for name in answers if alike(answer, answers[name])), None)

    return SimpleNamespace(bare=bare, a=a, b=b, version_of=version_of)


@contextmanager
def serving(ps):
    """Yields the URL of a service of this server."""
    service = uvicorn.Server(uvicorn.Config(create_app(ps, Access()), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(service.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            service.should_exit = True


def test_an_engine_starts_and_restarts_from_the_running_job(scene, tmp_path):
    metas = tmp_path / "metas.json"

    def start(port=None):
        flags = "-tp", "2", *FLOAT32, *FROM_TRAINER, *WITH_INSPECTOR
        return closing(Server(tmp_path, scene.bare, *flags, port=port, PS_METAS=str(metas)))

    def state(server):
        return scene.version_of(server.answer()), server.get("/weight_info")

    with ParameterServer(device="cpu", metas_file=metas) as ps:
        with start() as server:
            wait_until(lambda: "waiting for a version to start from" in server.log(), seconds=800)
            ps.publish_async("0", scene.a, [], version="0")
            assert state(server.wait()) == ("a", "0")
            shares = server.post("/collective_rpc", method="bytes_loaded_at_start")["results"]
            assert max(map(int, shares)) < 0.53 * sum(tensor.nbytes for tensor in scene.a.values())
            engine = VllmEngine(server.url)
            with losing_one_answer(engine), pytest.raises(errors.RemoteError, match="was restored to '0'"):
                ps.publish("1", scene.b, engine)
            assert state(server) == ("a", "0")
            ps.publish("1", scene.b, engine, version="1")
            ps.publish("2", scene.a, engine, version="2", only=PATCH)
        with start(urlsplit(server.url).port) as server:
            assert state(server.wait()) == ("patched", "2")
            ps.publish("3", scene.b, engine, version="3", only=PATCH)
            assert state(server) == ("b", "3")
            ps.publish("4", scene.a, engine, version="4")
            assert state(server) == ("a", "4")


def test_an_engine_starts_for_a_first_publish_that_waits_for_it(scene, tmp_path):
    metas = tmp_path / "metas.json"
    with (
        ParameterServer(device="cpu", metas_file=metas) as ps,
        closing(Server(tmp_path, scene.bare, *FLOAT32, *FROM_TRAINER, PS_METAS=str(metas))) as server,
    ):
        ps.publish("b", scene.b, VllmEngine(server.url), version="b")
        assert (scene.version_of(server.answer()), server.get("/weight_info")) == ("b", "b")


def test_an_engine_that_started_from_a_service_reports_the_version_of_a_later_req_func(scene, ps, tmp_path):
    def req_func(paths):
        request_inference_to_update(f"{server.url}/collective_rpc", paths)

    ps.publish("a", scene.a, [], version="a")
    flags = *FLOAT32, *FROM_TRAINER, *WITH_EXTENSION
    with serving(ps) as url, closing(Server(tmp_path, scene.bare, *flags, PS_METAS=url)) as server:
        assert (scene.version_of(server.wait().answer()), server.get("/weight_info")) == ("a", "a")
        report = ps.publish("b", scene.b, req_func)
        assert (scene.version_of(server.answer()), server.get("/weight_info")) == ("b", report.version)


def test_an_engine_without_metas_holds_requests_while_it_has_no_weights(scene, serve, ps):
    (server,) = serve(scene.bare, (*FLOAT32, *FROM_TRAINER))
    engine = VllmEngine(server.url, pause="abort")

    def held_request(pool):
        request = pool.submit(server.answer)
        with pytest.raises(TimeoutError):
            request.result(1)
        assert server.get("/is_paused")
        return request

    with ThreadPoolExecutor() as pool:
        server.post("/resume")
        early = held_request(pool)
        with pytest.raises(errors.WorkerError, match=r"(?s)--load-format checkpoint_engine.*stays paused"):
            ps.publish("part", {name: scene.a[name] for name in PATCH}, engine)
        ps.publish("a", scene.a, engine, version="a")
        assert (scene.version_of(early.result()), server.get("/weight_info")) == ("a", "a")

        for route in ("/sleep?level=2", "/wake_up"):
            server.http.post(route).raise_for_status()
        discarded = held_request(pool)
        ps.publish("b", scene.b, VllmEngine(server.url))
        assert scene.version_of(discarded.result()) == "b"


def test_a_dense_models_replicas_start_from_one_version(scene, tmp_path):
    """The first lease is followed by a version that evicts the leased one, so replicas on their own would differ."""
    flags = "-dp", "2", "--api-server-count", "1", "--data-parallel-rpc-port", free_port(2), *FLOAT32, *FROM_TRAINER
    metas, hold, versions = tmp_path / "metas.json", BlockIndex.lease, iter([("b", scene.b)])

    def lease_and_publish(*args):
        blocks = hold(*args)
        for name, weights in versions:
            ps.publish(name, weights, [], keep=1, version=name)
        return blocks

    with ParameterServer(device="cpu", metas_file=metas) as ps, patch.object(BlockIndex, "lease", lease_and_publish):
        ps.publish("a", scene.a, [], version="a")
        with closing(Server(tmp_path, scene.bare, *flags, PS_METAS=str(metas))) as server:
            answers = [server.wait().answer(replica=replica) for replica in range(2)]
            assert (list(map(scene.version_of, answers)), server.get("/weight_info")) == (["b", "b"], "b")


def test_a_draft_model_with_its_own_checkpoint_is_read_from_its_files(serve, ps, tmp_path):
    weights, bare = models.weights(models.with_draft(tmp_path)), tmp_path / "bare"
    bare.mkdir()
    shutil.copy(tmp_path / "config.json", bare)
    draft = json.dumps({"method": "mtp", "model": str(tmp_path), "num_speculative_tokens": 1})
    (server,) = serve(bare, (*FLOAT32, *FROM_TRAINER, *WITH_INSPECTOR, "--speculative-config", draft))
    engine = VllmEngine(server.url, wake=True)
    ps.publish("model", {name: tensor for name, tensor in weights.items() if "mtp" not in name}, engine)
    started = server.weights()
    ps.publish("both", weights | {f"draft.{name}": tensor for name, tensor in weights.items()}, engine)
    assert any("mtp" in name for name in started)
    assert (server.weights(), server.get("/is_paused")) == (started, False)
