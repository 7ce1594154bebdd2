"""Two workers that quantise layers themselves, and compare their scales as they do."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine
from tests.support import tiny
from tests.support.actors import Actors
from tests.support.engines import A, B
from tests.vllm import models
from tests.vllm.scene import MIDWAY, Ranks
from tests.vllm.trained import SMALL


@pytest.fixture(scope="module")
def scene(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write(folder, "qwen3", hidden_size=256, head_dim=128, num_hidden_layers=3)
    extension = ("--worker-extension-cls", "tests.vllm.comparing.Extension")
    (server,) = serve(folder, (*SMALL, "-tp", "2", "--quantization", "fp8_per_block", *extension))
    server.post("/collective_rpc", method="compare_scales")
    return SimpleNamespace(folder=folder, server=server, a=server.answer())


def test_a_worker_that_gets_no_bucket_leaves_none_waiting(scene):
    server = scene.server
    with closing(Actors()) as actors:
        ranks = Ranks(actors, scene.folder)
        ranks.publish(B, server, keep=2)
        b = server.answer()
        assert b != scene.a
        for fails_at in range(MIDWAY, MIDWAY + 8):  # One of these buckets ends a layer.
            assert "was restored to" in str(ranks.error(A, server, fails_at=fails_at, keep=2))
        assert server.answer() == b
        ranks.publish(A, server)
    assert server.answer() == scene.a


def test_workers_with_unequal_buckets_process_layers_in_one_order(scene, ps):
    server = scene.server
    server.post("/collective_rpc", method="use_unequal_buckets")
    server.post("/collective_rpc", method="layers_compared")
    report = ps.publish("a", dict(reversed(models.weights(scene.folder).items())), VllmEngine(server.url))
    assert len({worker.buckets for worker in report.workers}) == 2
    first, second = server.post("/collective_rpc", method="layers_compared")["results"]
    assert first == second
    assert len(first) == 3 * 4
    assert server.answer() == scene.a
