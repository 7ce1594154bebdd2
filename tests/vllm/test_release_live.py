"""Real servers of whichever vLLM release is installed. The script runs it on several."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.errors import RemoteError, WorkerError
from tests.support.actors import Actors, wait_until
from tests.support.engines import A, B
from tests.vllm import models
from tests.vllm.kernels import release
from tests.vllm.scene import MIDWAY, Ranks
from tests.vllm.servers import PROMPT, WITH_BACKEND, WITH_INSPECTOR, a_long_request

ANSWERS = release() in (32, 35, 36)  # Only these have stand-ins for all the kernels that answering needs.
TOKENS = 500
# Nine blocks of 128 tokens hold two requests of `TOKENS`, so of four some are preempted.
CRAMPED = ("--num-gpu-blocks-override", "9", "--max-model-len", "1024", "--enable-scale-out")

answering = pytest.mark.skipif(not ANSWERS, reason="this release cannot answer without its kernels")


@pytest.fixture(scope="module", params=["plug-in", "extension alone"][: 1 + (release() >= 35)])
def scene(request, serve, tmp_path_factory):
    folder, has_plugin = models.dense(tmp_path_factory.mktemp("model")), request.param == "plug-in"
    flags = (
        "--dtype",
        "float32",
        *WITH_INSPECTOR,
        *WITH_BACKEND * (has_plugin and release() >= 26),
        *CRAMPED * ANSWERS,
    )
    (server,) = serve(folder, flags, **{} if has_plugin else {"VLLM_PLUGINS": "kernels,always_cpu"})
    return SimpleNamespace(folder=folder, server=server, has_plugin=has_plugin)


def test_updates_refusals_and_a_rollback(scene):
    server = scene.server

    def state():
        return server.weights(), ANSWERS and server.answer()

    a, engine = state(), VllmEngine(server.url)
    with closing(Actors()) as actors:
        ranks = Ranks(actors, scene.folder)
        version = ranks.publish(B, server).version
        b = state()
        assert a[0].items().isdisjoint(b[0].items())
        assert "is unchanged, and serves" in str(ranks.error(A, server, only=["model.layers.0.mlp.up_proj.weight"]))
        assert "was restored to" in str(ranks.error(A, server, fails_at=MIDWAY))
        assert (state(), engine.status(60).version) == (b, version)
        assert "until an update succeeds" in str(ranks.error(A, server, fails_at=MIDWAY, keep=1))
        assert not engine.status(60).serving
        if scene.has_plugin:
            assert "an update has failed halfway" in server.http.post("/resume").text
            assert server.get("/is_paused")
        ranks.publish(A, server)
    assert state() == a
    assert engine.status(60).serving


def metric(server, name):
    return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)", server.http.get("/metrics").text, re.MULTILINE)[1])


def versions_of_a_sample(server, tokens, first=PROMPT[0]):
    sampling = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    answer = server.post("/inference/v1/generate", token_ids=[first, *PROMPT[1:]], sampling_params=sampling)
    (choice,) = answer["choices"]
    assert len(choice["token_ids"]) == tokens
    return [span["version"] for span in choice["weight_versions"]]


@answering
def test_a_request_that_comes_in_the_pause_queues(scene, ps, monkeypatch):
    server, engine = scene.server, VllmEngine(scene.server.url)
    load, asked = engine.load, []
    with ThreadPoolExecutor() as pool:

        def ask_and_load(*args):
            asked.append(pool.submit(versions_of_a_sample, server, 2))
            with pytest.raises(TimeoutError):
                asked[0].result(1)
            load(*args)

        monkeypatch.setattr(engine, "load", ask_and_load)
        ps.publish("a", scene.folder, engine, version="new")
        assert asked[0].result() == ["new"]


def test_a_server_that_someone_else_resumes_is_not_written(scene, ps, monkeypatch):
    if not scene.has_plugin:
        pytest.skip("only the plug-in sees whether the scheduler is paused")
    server, engine = scene.server, VllmEngine(scene.server.url)
    load, before = engine.load, server.weights()
    monkeypatch.setattr(engine, "load", lambda *args: server.post("/resume") and load(*args))
    with pytest.raises(RemoteError, match=r"(?s)someone else has resumed it.*is unchanged, and serves"):
        ps.publish("b", models.weights(scene.folder, B), engine)
    assert server.weights() == before


@answering
def test_requests_that_a_sleep_has_kept_get_a_second_version_only_if_that_is_asked_for(scene, ps):
    if not scene.has_plugin:
        pytest.skip("only the plug-in sees the requests that a sleep has kept")
    server = scene.server
    with a_long_request(server):
        server.http.post("/sleep?level=1&mode=keep").raise_for_status()
        with pytest.raises(RemoteError, match=r"(?s)pass pause=.keep.*stays paused, as it was before"):
            ps.publish("a", scene.folder, VllmEngine(server.url, wake=True))
        ps.publish("a", scene.folder, VllmEngine(server.url, wake=True, pause="keep"))
        assert not server.get("/is_paused")


def test_a_server_whose_kv_cache_sleeps_is_resumed_only_by_waking_that(scene, ps):
    server = scene.server
    server.http.post("/sleep?level=1").raise_for_status()
    server.http.post("/wake_up?tags=weights").raise_for_status()
    ps.publish("a", scene.folder, VllmEngine(server.url))
    assert server.get("/is_paused")
    server.http.post("/wake_up?tags=kv_cache").raise_for_status()
    assert not server.get("/is_paused")


@answering
def test_a_preempted_request_never_gets_two_versions(scene, ps, monkeypatch):
    server, engine, stop = scene.server, VllmEngine(scene.server.url), threading.Event()
    ps.publish("a", scene.folder, engine, version="old")
    pause, samples, latecomers, before = engine.pause, [], [], metric(server, "num_preemptions_total")

    def keep_asking():
        while not stop.is_set():
            assert len(versions_of_a_sample(server, 2)) == 1

    def pause_after_a_preemption(*args):
        samples.extend(pool.submit(versions_of_a_sample, server, TOKENS, first) for first in range(4))
        wait_until(lambda: metric(server, "num_preemptions_total") > before)
        latecomers.append(pool.submit(keep_asking))
        pause(*args)

    monkeypatch.setattr(engine, "pause", pause_after_a_preemption)
    refusal = pytest.raises(WorkerError, match=r"(?s)were preempted.*is unchanged, and serves")
    with ThreadPoolExecutor(5) as pool:
        try:
            with nullcontext() if scene.has_plugin else refusal:
                ps.publish("b", models.weights(scene.folder, B), engine, version="new")
        finally:
            stop.set()
        assert [sample.result() for sample in samples] == [["old"]] * 4
        latecomers[0].result()
    ps.publish("again", scene.folder, VllmEngine(server.url))


@answering
def test_a_drain_that_times_out_leaves_it_serving(scene, ps):
    server, engine = scene.server, VllmEngine(scene.server.url)
    ps.publish("a", scene.folder, engine, version="old")
    with a_long_request(server):
        with pytest.raises(RemoteError, match=r"(?s)at step 'pause'.*is unchanged, and serves"):
            ps.update("a", engine, timeout=2)
        assert not server.get("/is_paused")
    assert versions_of_a_sample(server, 2) == ["old"]
