"""Servers that were started so that they cannot take an update, or not every one."""

from contextlib import closing

import pytest

from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.scene import DUMMY, Scene
from tests.sglang.servers import Server
from tests.support.actors import wait_until


def test_a_server_with_no_admin_key_is_left_alone(launcher, tmp_path, ps):
    scene = Scene(launcher, tmp_path, "llama")
    with closing(Server(launcher, tmp_path, scene.model, "--admin-api-key", "")) as server:
        before = server.wait().answer()
        with pytest.raises(CheckpointEngineError, match="start it with --admin"):
            ps.publish("a", scene.other, server.engine)
        assert (server.answer(), server.version) == (before, "default")


@pytest.mark.parametrize(
    ("flags", "env", "remedy"),
    [
        ((), {"WORKERS_LACK_PLUGIN": "1"}, "without --use-ray"),
        (
            ("--offload-group-size", "4", "--offload-prefetch-step", "0"),
            {"SGLANG_RUN_ID": "0"},
            "without --offload-group-size",
        ),
    ],
)
def test_a_server_that_can_take_no_update_still_obeys_its_user(launcher, tmp_path, ps, flags, env, remedy):
    scene = Scene(launcher, tmp_path, "llama")
    with closing(Server(launcher, tmp_path, scene.model, *flags, env=env)) as server:
        before = server.wait().answer()
        with pytest.raises(CheckpointEngineError, match=remedy):
            ps.publish("a", scene.other, server.engine)
        server.post("/pause_generation", mode="retract")
        server.post("/continue_generation")
        assert server.answer() == before


def test_the_storage_tier_forgets_the_old_weights_cache(launcher, tmp_path, ps):
    scene, store = Scene(launcher, tmp_path, "llama", workers=1), tmp_path / "store"
    flags = ("--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--hicache-io-backend", "direct")
    flags += ("--hicache-mem-layout", "layer_first")
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
    with closing(Server(launcher, tmp_path, scene.model, *flags, env=env)) as server:
        ps.publish("other", scene.other, server.wait().engine)
        wait_until(lambda: server.sample() and any(store.iterdir()))
        ps.publish("a", scene.weights, server.engine)
        assert not any(store.iterdir())
        assert server.answer() == scene.normal[1]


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
