"""Data parallelism, and a draft model for speculative decoding. Each server is its own reference: it starts with A."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine, request_inference_to_update
from tests.support.actors import Actors
from tests.support.engines import A, B
from tests.support.jobs import free_port
from tests.vllm import models
from tests.vllm.scene import MIDWAY, Ranks
from tests.vllm.servers import WITH_BACKEND, WITH_EXTENSION, WITH_INSPECTOR


@pytest.fixture(scope="module")
def scene(serve, tmp_path_factory):
    folder = models.with_draft(tmp_path_factory.mktemp("model"))
    replicated, speculating = serve(
        folder,
        ("-dp", "2", "--api-server-count", "1", "--data-parallel-rpc-port", str(free_port(2)), *WITH_EXTENSION),
        (
            *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}', "--dtype", "float32"),
            *(*WITH_INSPECTOR, *WITH_BACKEND),
        ),
    )
    a = speculating.weights()
    return SimpleNamespace(folder=folder, replicated=replicated, speculating=speculating, a=a)


def test_every_replica_is_updated_and_rolled_back(scene):
    server = scene.replicated

    def answers():
        return [server.answer(replica=replica) for replica in range(2)]

    a = answers()
    with closing(Actors()) as actors:
        ranks = Ranks(actors, scene.folder)
        assert len(ranks.publish(B, server).workers) == 2
        b = answers()
        assert b[0] == b[1] != a[0]
        assert "was restored to" in str(ranks.error(A, server, fails_at=MIDWAY))
        assert answers() == b
        ranks.publish(A, server)
    assert answers() == a


def test_one_rank_updates_every_replica(scene, ps):
    server, answers = scene.replicated, []
    for step, seed in enumerate([A, B, A]):
        assert ps.publish(str(step), models.weights(scene.folder, seed), VllmEngine(server.url)).route == "remote"
        answers += [server.answer(replica=replica) for replica in range(2)]
    assert answers[0] == answers[1] == answers[4] == answers[5] != answers[2] == answers[3]


def test_a_draft_model_is_updated_in_the_background(scene, ps, route):
    server = scene.speculating
    ps.publish_async("b", models.weights(scene.folder, B), VllmEngine(server.url)).result()
    assert [name for name, weight in server.weights().items() if weight == scene.a[name]] == []
    ps.publish_async("a", scene.folder, VllmEngine(server.url)).result()
    assert server.weights() == scene.a


@pytest.fixture(params=["extension", "native"])
def target(request, scene):
    url = scene.speculating.url
    if request.param == "native":
        return VllmEngine(url)
    return lambda paths: request_inference_to_update(f"{url}/collective_rpc", paths)


def test_the_draft_model_is_updated_too(scene, ps, target, monkeypatch):
    monkeypatch.setenv("PS_MAX_BUCKET_SIZE_GB", "0.00004")
    ps.publish("b", models.weights(scene.folder, B), target)
    b = scene.speculating.weights()
    assert [name for name in b if name.startswith("draft.") and "qkv_proj" in name]
    assert [name for name in b if b[name] == scene.a[name]] == []
    ps.publish("a", scene.folder, target)
    assert scene.speculating.weights() == scene.a


def test_a_draft_model_can_have_tensors_of_its_own(scene, ps, target):
    a, b = models.weights(scene.folder), models.weights(scene.folder, B)
    ps.publish("mixed", {**a, **{f"draft.{name}": tensor for name, tensor in b.items()}}, target)
    mixed = scene.speculating.weights()
    # The embedding and the head are the target model's, which the draft's tensors must not overwrite.
    assert {name for name in mixed if mixed[name] != scene.a[name]} == {name for name in mixed if "mtp_layers" in name}
    ps.publish("a", a, target)
    assert scene.speculating.weights() == scene.a
