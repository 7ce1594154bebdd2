"""Which differences between a checkpoint's config and an engine's count."""

import json

import pytest

from checkpoint_engine.layout.config import ModelConfig

NEW = {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}, "rms_norm_eps": 1e-6, "use_cache": True}
YARN = {"rope_parameters": {"rope_theta": 1e6, "rope_type": "yarn", "factor": 4.0}}


@pytest.mark.parametrize(
    ("sent", "engines", "differences"),
    [
        ({"rope_theta": 1_000_000, "rope_scaling": None, "use_cache": False, "dtype": "float32"}, NEW, []),
        ({"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4}}, YARN, []),
        ({"rope_theta": 1e6, "rope_scaling": {"type": "mrope"}}, {"text_config": NEW}, []),
        ({"sliding_window": 4096, "use_sliding_window": False}, {"sliding_window": 128}, []),
        ({"vision_config": {"rms_norm_eps": 1e-5}}, NEW, []),
        (YARN, {"rope_parameters": {**YARN["rope_parameters"], "rope_type": "deepseek_yarn"}}, []),
        ({"rope_theta": 1e4}, NEW, ["rope_theta (10000, but 1000000 in the engine)"]),
        ({"rope_theta": 1e6}, YARN, ["rope_type (default, but yarn in the engine)"]),
        ({"text_config": {"rms_norm_eps": 1e-5}}, NEW, ["rms_norm_eps (1e-05, but 1e-06 in the engine)"]),
    ],
)
def test_only_what_changes_answers_counts(sent, engines, differences):
    assert list(ModelConfig.of(sent).differences(engines)) == differences


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folders_config_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps({**NEW, "tie_word_embeddings": True}), encoding)
    assert ModelConfig.beside(tmp_path, whole=True) == ModelConfig.of(NEW, ties_head=True)
    assert ModelConfig.beside(tmp_path / "model.safetensors", whole=True) == ModelConfig.of(NEW)


@pytest.mark.parametrize("text", ["", "[1]", "{", '{"text_config": 3, "rope_scaling": "none"}'])
def test_a_file_of_that_name_that_is_no_config_says_nothing(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert ModelConfig.beside(tmp_path, whole=True) == ModelConfig()
