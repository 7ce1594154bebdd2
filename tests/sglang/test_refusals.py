"""Checkpoints that are refused with SGLang's weights unchanged, and partial ones that it must still take."""

import pytest
import torch

from checkpoint_engine import SglangEngine
from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.scene import Scene
from tests.sglang.servers import KEY
from tests.support.doctor import doctor

LAYER, EMBED = "model.layers.0", "model.embed_tokens.weight"
DOWN, UP = f"{LAYER}.mlp.down_proj.weight", f"{LAYER}.mlp.up_proj.weight"
NORM, LATENT = f"{LAYER}.input_layernorm.weight", f"{LAYER}.self_attn.kv_a_proj_with_mqa.weight"


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.fixture(scope="module")
def scene(launcher, tmp_path_factory):
    with Scene(launcher, tmp_path_factory.mktemp("scene"), "deepseek_v3").running(route="direct") as scene:
        yield scene


def refused(scene, tensors, cause, **options):
    before = scene.observe(), scene.server.version
    with pytest.raises(CheckpointEngineError, match=f"(?s){cause}.*is unchanged, and serves"):
        scene.publish("bad", tensors, **options)
    return (scene.observe(), scene.server.version) == before


FAULTS = {
    "a wrong shape": (lambda good: good | {NORM: good[NORM][:-1]}, f"fails on '{NORM}'"),
    "a tensor too large": (lambda good: good | {DOWN: good[DOWN].repeat(1, 2)}, f"'{DOWN}'.* is larger"),
    "a resized embedding": (lambda good: good | {EMBED: good[EMBED][:100]}, r"for 100 tokens, .* vocabulary has \d+"),
    "a wrapper's names": (lambda good: {f"module.{name}": t for name, t in good.items()}, "DistributedDataParallel"),
    "a misnamed tensor": (lambda good: without(good, DOWN) | {f"{LAYER}.mlp.w2.weight": good[DOWN]}, "skips.*mlp.w2"),
    "half of a fused pair": (lambda good: without(good, LATENT), "fuses.*q_a_proj"),
    "nothing that it takes": (lambda good: {"value_head.weight": good[NORM]}, "takes nothing"),
}


@pytest.mark.parametrize(("spoil", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(scene, spoil, cause):
    assert refused(scene, spoil(scene.other), cause)


def test_parts_of_layers_load_in_place_and_the_rest_is_reported(scene):
    extra = {"value_head.weight": torch.ones(3)}
    part = without(scene.other, UP, NORM) | extra
    assert refused(scene, part, "strict=True", strict=True)
    report = scene.publish("part", part)
    assert set(report.missing) == {NORM, f"{LAYER}.mlp.gate_up_proj.weight"}
    assert report.ignored == tuple(extra)
    assert scene.observe() != scene.normal
    scene.publish("back", without(scene.weights, UP, NORM))
    assert scene.observe() == scene.normal


def test_a_wrong_key_is_named(scene):
    with pytest.raises(CheckpointEngineError, match="401 without its --admin-api-key"):
        scene.publish("a", scene.other, SglangEngine(scene.server.url, headers={"Authorization": "Bearer other"}))
    assert scene.observe() == scene.normal


def test_the_doctor_passes_it_and_leaves_it_as_it_was(scene, monkeypatch):
    version = scene.publish("before", scene.weights).version
    assert doctor(scene.server.url)[1]["control routes"]["status"] == "failed"
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", KEY)
    status, findings = doctor(scene.server.url + "/v1")
    print(findings)
    assert (status, {finding["status"] for finding in findings.values()}) == (0, {"ok"})
    assert findings["release"]["detail"].startswith("SGLang 1.")
    assert findings["publish"]["detail"].startswith("zmq for 2 workers")
    assert scene.server.version == version
    scene.publish("after", scene.weights, only=[NORM])  # This is refused unless the workers' records are as they were.
    assert scene.observe() == scene.normal
