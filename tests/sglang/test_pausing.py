"""What becomes of requests, pauses and released memory, and of weights that SGLang changes by its own means."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from checkpoint_engine import SglangEngine
from checkpoint_engine.errors import CheckpointEngineError, RemoteError
from tests.sglang.scene import Scene
from tests.sglang.servers import AUTHORISED
from tests.support.actors import wait_until
from tests.support.engines import losing_one_answer

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def running(launcher, tmp_path_factory):
    """Its scheduler launches a step before it has read the last one's result, as is the default on a GPU."""
    scene = Scene(launcher, tmp_path_factory.mktemp("scene"), "llama", 1)
    with scene.running("--enable-memory-saver", overlap=True):
        yield scene


@pytest.fixture
def scene(running, ps):
    ps.publish("old", running.other, running.server.engine, version="old")
    return running


def engine_of(scene, **options):
    return SglangEngine(scene.server.url, headers=AUTHORISED, **options)


def is_paused(scene):
    return engine_of(scene, wake=True).status(60).paused


@contextmanager
def a_request_in_flight(server, until_called):
    """Within, a function waits for the request's end and gives its `meta_info`.

    The request is slow enough to outlast what comes before the engine's method `until_called`.
    """
    engine, method = until_called

    def hurry(*args, original=getattr(engine, method)):  # noqa: B008
        server.post("/slow_down", forward_sleep_time=None)
        return original(*args)

    server.post("/slow_down", forward_sleep_time=0.2)
    with server.http.stream("POST", "/generate", json=server.request(400, stream=True)) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        with patch.object(engine, method, hurry):
            yield lambda: [*events][-1]["meta_info"]


def versions_in(meta):
    return [span["version"] for span in meta["weight_versions"]]


@pytest.mark.parametrize(
    ("pause", "hurried_at", "ending", "versions"),
    [
        ("keep", "load", "length", ["old", "new"]),
        ("wait", "pause", "length", ["old"]),
        ("abort", "load", "abort", ["old"]),
    ],
)
def test_a_request_in_flight_goes_on_or_finishes_or_ends(scene, ps, pause, hurried_at, ending, versions):
    engine = engine_of(scene, pause=pause)
    with a_request_in_flight(scene.server, (engine, hurried_at)) as finish:
        ps.publish("new", scene.weights, engine, version="new")
        meta = finish()
    assert (meta["finish_reason"]["type"], versions_in(meta)) == (ending, versions)
    assert scene.observe() == scene.normal


def test_a_request_whose_grammar_is_being_compiled_does_not_block_the_pause(scene, ps, tmp_path):
    request, begun = scene.server.request(), tmp_path / "begun"
    request["sampling_params"]["regex"] = str(begun)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(scene.server.http.post, "/generate", json=request)
        wait_until(begun.exists)
        ps.publish("new", scene.weights, scene.server.engine, timeout=20)
        assert "compiled in the pause" in answer.result().text
    assert scene.observe() == scene.normal


def test_a_short_projection_is_not_filled_up_with_zeros(scene, ps):
    name = "model.layers.1.self_attn.v_proj.weight"
    with pytest.raises(CheckpointEngineError, match=r"(?s)v is smaller.*layers.1.self_attn.*is unchanged, and serves"):
        ps.publish("short", scene.weights | {name: scene.weights[name][:32]}, scene.server.engine)


def test_a_req_func_is_refused_a_flush_under_requests_that_are_paused_in_place(scene):
    with a_request_in_flight(scene.server, (engine_of(scene), "load")) as finish:
        scene.server.post("/pause_generation", mode="in_place")
        answer = scene.server.http.post("/update_weights_from_ipc", json={"zmq_handles": {}}, headers=AUTHORISED)
        scene.server.post("/slow_down", forward_sleep_time=None)
        scene.server.post("/continue_generation")
        assert ("paused in place" in answer.text, versions_in(finish())) == (True, ["old"])


def test_a_drain_that_times_out_leaves_it_serving(scene, ps):
    engine = engine_of(scene, pause="wait")
    with a_request_in_flight(scene.server, (engine, "resume")) as finish:
        with pytest.raises(CheckpointEngineError, match=r"(?s)at step 'pause'.*is unchanged, and serves"):
            ps.publish("new", scene.weights, engine, timeout=3)
        assert versions_in(finish()) == ["old"]


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_pause_of_the_users_outlasts_updates_and_failures(scene, ps, mode):
    engine = scene.server.engine
    scene.server.post("/pause_generation", mode=mode)
    ps.publish("new", scene.weights, engine)
    with losing_one_answer(engine), pytest.raises(RemoteError, match="stays paused, as its user left it"):
        ps.publish("undone", scene.other, engine)
    assert is_paused(scene)
    scene.server.post("/continue_generation")
    assert scene.observe() == scene.normal


def test_so_does_one_that_comes_during_an_update(scene, ps):
    load = (engine := engine_of(scene)).load
    engine.load = lambda *args: scene.server.post("/pause_generation", mode="retract") and load(*args)
    ps.publish("new", scene.weights, engine)
    assert is_paused(scene)
    scene.server.post("/continue_generation")
    assert scene.observe() == scene.normal


def test_requests_that_the_user_has_kept_get_a_second_version_only_if_that_is_asked_for(scene, ps):
    engine = engine_of(scene)
    with a_request_in_flight(scene.server, (engine, "load")) as finish:
        scene.server.post("/pause_generation", mode="in_place")
        with pytest.raises(RemoteError, match="paused with unfinished requests"):
            ps.publish("new", scene.weights, engine_of(scene, pause="wait"))
        ps.publish("new", scene.weights, engine, version="new")
        scene.server.post("/continue_generation")
        assert versions_in(finish()) == ["old", "new"]


def test_a_server_that_someone_else_resumes_is_not_written(scene, ps):
    load, before = (engine := engine_of(scene)).load, scene.observe()
    engine.load = lambda *args: scene.server.post("/continue_generation") and load(*args)
    with pytest.raises(RemoteError, match=r"(?s)someone else has resumed it.*is unchanged, and serves"):
        ps.publish("new", scene.weights, engine)
    assert (scene.observe(), scene.server.version) == (before, "old")


def test_nobody_can_resume_a_torn_server(scene, ps):
    with losing_one_answer(engine := engine_of(scene)), pytest.raises(RemoteError, match="stays paused until"):
        ps.publish("new", scene.weights, engine, keep=0)
    answer = scene.server.http.post("/continue_generation", json={}, headers=AUTHORISED)
    assert (answer.status_code, "failed halfway" in answer.text, is_paused(scene)) == (400, True, True)
    ps.publish("new", scene.weights, engine)
    assert scene.observe() == scene.normal


@pytest.mark.parametrize("tags", [None, ["weights"]])
def test_released_weights_need_waking_and_then_all_tensors(scene, ps, tags):
    scene.server.post("/release_memory_occupation", tags=tags)
    with pytest.raises(CheckpointEngineError, match="pass wake=True"):
        ps.publish("new", scene.weights, scene.server.engine)
    with pytest.raises(CheckpointEngineError, match="without real weights: the engine has released their memory"):
        ps.publish("part", {NORM: scene.weights[NORM]}, engine_of(scene, wake=True))
    assert is_paused(scene)
    ps.publish("new", scene.weights, engine_of(scene, wake=True))
    ps.publish("part", scene.weights, scene.server.engine, only=[NORM])
    assert scene.observe() == scene.normal


def test_a_user_may_resume_the_weights_memory_first_and_the_rest_afterwards(scene, ps):
    scene.server.post("/release_memory_occupation")
    scene.server.post("/resume_memory_occupation", tags=["weights"])
    with pytest.raises(CheckpointEngineError, match="without real weights"):
        ps.publish("part", {NORM: scene.weights[NORM]}, scene.server.engine)
    ps.publish("new", scene.weights, scene.server.engine)
    scene.server.post("/resume_memory_occupation")
    assert scene.observe() == scene.normal


def test_a_part_is_refused_after_a_reload_or_a_reset_by_sglangs_own_routes(scene, ps):
    engine = scene.server.engine
    scene.server.post("/update_weights_from_disk", model_path=str(scene.model))
    with pytest.raises(CheckpointEngineError, match="does not hold the weights"):
        ps.publish("part", scene.other, engine, only=[NORM])
    assert scene.observe() == scene.normal
    scene.server.post("/weights_checker", action="reset_tensors")
    with pytest.raises(CheckpointEngineError, match="weights checker has reset them"):
        ps.publish("part", {NORM: scene.weights[NORM]}, engine)
    ps.publish("new", scene.weights, engine)
    assert scene.observe() == scene.normal


def test_an_open_update_by_sglangs_own_routes_is_named(scene, ps):
    scene.server.post("/begin_weight_update")
    with pytest.raises(CheckpointEngineError, match="end it with /end_weight_update"):
        ps.publish("new", scene.weights, scene.server.engine)
    scene.server.post("/end_weight_update")
