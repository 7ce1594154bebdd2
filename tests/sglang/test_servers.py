"""Servers that were started so that they cannot take an update, or not every one."""

from contextlib import closing

import pytest

from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.scene import DUMMY, Scene
from tests.sglang.servers import Server


@pytest.mark.parametrize(
    ("flags", "cause"), [(("--pp-size", "2"), "2 pipeline stages"), (("--admin-api-key", ""), "start it with --admin")]
)
def test_a_server_that_cannot_be_updated_is_left_alone(launcher, tmp_path, ps, flags, cause):
    scene = Scene(launcher, tmp_path, "llama")
    with closing(Server(launcher, tmp_path, scene.model, *flags)) as server:
        before = server.wait().answer()
        with pytest.raises(CheckpointEngineError, match=cause):
            ps.publish("a", scene.other, server.engine)
        assert (server.answer(), server.version) == (before, "default")


def test_dummy_weights_must_all_be_replaced_once(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama").running(*DUMMY) as scene:
        before = scene.observe()
        for left_out, parameter in [("lm_head", "lm_head.weight"), ("k_proj", "qkv_proj.weight")]:
            part = {name: tensor for name, tensor in scene.weights.items() if left_out not in name}
            with pytest.raises(CheckpointEngineError, match=f"{parameter}.* would be left without real weights"):
                scene.publish("part", part)
            assert scene.observe() == before
        scene.publish("all", scene.weights)
        assert len(scene.publish("part", part).missing) == 2
        assert scene.observe() == scene.normal
