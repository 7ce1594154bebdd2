"""Draft models, judged by their weights: they cannot generate on the CPU."""

import json

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine.errors import WorkerError
from tests.sglang.scene import DUMMY, Scene


def drafting(algorithm, folder):
    return (
        *("--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(folder)),
        *("--speculative-num-steps", "1", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "2"),
    )


def write_eagle3(folder, scene):
    """One layer, which takes twice the width, and a head for 256 of the tokens."""
    layer = {n.replace("model.layers.0", "midlayer"): t for n, t in scene.weights.items() if "layers.0." in n}
    tensors = layer | {name: t.repeat(1, 2) for name, t in layer.items() if name[-13:-12] in "qkv" and "attn" in name}
    shapes = {"midlayer.hidden_norm.weight": (128,), "norm.weight": (128,), "fc.weight": (128, 384)}
    tensors |= {
        name: torch.randn(shape).bfloat16() for name, shape in (shapes | {"lm_head.weight": (256, 128)}).items()
    }
    tensors |= {"d2t": torch.arange(256) // 2, "t2d": torch.ones(500, dtype=torch.bool)}
    config = json.loads((scene.model / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 256}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return {f"draft.{name}": tensor for name, tensor in tensors.items()}


def changed(scene):
    """The names of the first worker's tensors that differ from a normal load's."""
    normal, now = scene.normal[0][0], scene.observe()[0][0]
    return {name for name in normal if now[name] != normal[name]}


def test_a_draft_model_from_the_same_checkpoint_gets_its_slices_in_the_same_pass(launcher, tmp_path):
    flags = drafting("STANDALONE", tmp_path / "model")
    with Scene(launcher, tmp_path, "llama", flags=flags, generates=False).running(*DUMMY) as scene:
        assert any(name.startswith("draft.") for name in changed(scene))
        report = scene.publish("a", scene.weights)
        assert scene.observe() == scene.normal
        assert [round(worker.delivered_bytes / report.total_bytes, 1) for worker in report.workers] == [0.5, 0.5]


def test_an_eagle3_draft_model_takes_only_its_own_tensors(launcher, tmp_path):
    scene = Scene(launcher, tmp_path, "llama", flags=drafting("EAGLE3", tmp_path / "draft"), generates=False)
    draft = write_eagle3(tmp_path / "draft", scene)
    other_draft = {name: tensor.flip(0) for name, tensor in draft.items()}
    with scene.running():
        scene.publish("main", scene.other)
        assert {name for name in changed(scene) if name.startswith("draft.")} == {"draft.model.embed_tokens.weight"}
        scene.publish("both", scene.weights | other_draft)
        assert {name.split(".")[0] for name in changed(scene)} == {"draft"}
        assert len(changed(scene)) == 10
        with pytest.raises(WorkerError, match=r"(?s)fc.weight.*is unchanged, and serves"):
            scene.publish("wrong", scene.weights | draft | {"draft.fc.weight": torch.ones(128, 128)})
        scene.publish("back", scene.weights | draft)
        assert scene.observe() == scene.normal
