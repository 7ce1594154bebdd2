"""transformers' rules that its own `save_pretrained` does not undo."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from checkpoint_engine import errors, model_tensors
from checkpoint_engine.models.rules import in_files_order
from tests.support import tiny, trainers
from tests.support.tensors import fingerprints
from tests.support.tiny import as_released, vision_experts


def hybrid():
    """Its linear attention has values twice as wide as its keys."""
    config = transformers.OlmoHybridConfig(**tiny._TEXT, layer_types=["linear_attention", "full_attention"])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize("width", [48, 64, 128])
def test_a_transpose_that_depends_on_shapes_is_always_undone(width):
    model = vision_experts(width)
    assert fingerprints(model_tensors(model)) == fingerprints(as_released(model))
    assert fingerprints(in_files_order(model, model.state_dict().items())) == fingerprints(as_released(model))
    with_lora = trainers.adapted(model, trainers.EXPERTS)
    assert fingerprints(model_tensors(with_lora)) == fingerprints(as_released(trainers.merged(with_lora)))


@pytest.mark.parametrize("released", [False, True])
def test_the_layout_of_the_files_that_were_loaded_does_not_matter(tmp_path, released):
    (model := vision_experts()).save_pretrained(tmp_path)
    if released:
        save_file(as_released(model), tmp_path / "model.safetensors")
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert fingerprints(model_tensors(loaded)) == fingerprints(as_released(model))
    assert all(step.check_dims for rule in loaded._weight_conversions for step in rule.operations)


def test_a_quantised_model_keeps_its_own_names_only_if_they_cannot_be_mistaken(tmp_path):
    def without_reverse(model):
        model.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path)
        rule = transformers.core_model_loading.WeightRenaming("a", "b")
        rule.quantization_operation, loaded.hf_quantizer = object(), SimpleNamespace()
        loaded._weight_conversions.append(rule)
        return loaded

    model = without_reverse(tiny.build("mixtral"))
    assert fingerprints(model_tensors(model)) == fingerprints(model.state_dict())
    with pytest.raises(errors.SourceError, match="cannot turn this Qwen3VLMoe"):
        list(model_tensors(without_reverse(vision_experts(64))))


def test_a_concatenation_of_unequal_parts_is_cut_where_they_met():
    model = hybrid()
    tensors, at = dict(model_tensors(model)), "model.layers.0.linear_attn"
    parts = [tensors[f"{at}.{letter}_conv1d.weight"] for letter in "qkv"]
    assert list(map(len, parts)) == [96, 96, 192]
    assert torch.equal(torch.cat(parts), model.get_parameter(f"{at}.conv1d.weight"))
