"""A real server of whichever vLLM release is installed. The script runs it on several."""

from contextlib import closing

import pytest

from checkpoint_engine import VllmEngine
from tests.support.actors import Actors
from tests.vllm import models
from tests.vllm.kernels import release
from tests.vllm.scene import MIDWAY, A, B, Ranks
from tests.vllm.servers import WITH_BACKEND, WITH_INSPECTOR


@pytest.mark.parametrize("native", [False, True][: 1 + (release() >= 26)])
def test_updates_refusals_and_a_rollback(serve, tmp_path, native):
    (server,) = serve(models.dense(tmp_path), ("--dtype", "float32", *WITH_INSPECTOR, *WITH_BACKEND * native))

    def state():
        """Only some releases have stand-ins for all the kernels that answering needs."""
        return server.weights(), release() in (32, 35) and server.answer()

    a, engine = state(), VllmEngine(server.url)
    with closing(Actors()) as actors:
        ranks = Ranks(actors, tmp_path)
        version = ranks.publish(B, server).version
        b = state()
        assert a[0].items().isdisjoint(b[0].items())
        assert "is unchanged, and serves" in str(ranks.error(A, server, only=["model.layers.0.mlp.up_proj.weight"]))
        assert "was restored to" in str(ranks.error(A, server, fails_at=MIDWAY))
        assert (state(), engine.status(60).version) == (b, version)
        assert "until an update succeeds" in str(ranks.error(A, server, fails_at=MIDWAY, keep=1))
        assert not engine.status(60).serving
        ranks.publish(A, server)
    assert state() == a
