"""A server started with `--enable-lora`, which wraps its layers."""

import json

import torch
from safetensors.torch import save_file

from checkpoint_engine import VllmEngine
from tests.vllm import models
from tests.vllm.servers import WITH_EXTENSION


def test_the_base_model_is_updated_and_adapters_stay_loaded(serve, ps, tmp_path):
    folder, adapter = models.dense(tmp_path), tmp_path / "adapter"
    adapter.mkdir()
    at, generator = "base_model.model.model.layers.0.self_attn.q_proj", torch.Generator().manual_seed(0)
    shapes = {f"{at}.lora_A.weight": (8, 128), f"{at}.lora_B.weight": (128, 8)}
    stored = adapter / "adapter_model.safetensors"
    save_file({name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}, stored)
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}))
    (server,) = serve(
        folder, ("--dtype", "bfloat16", "--enable-lora", "--lora-modules", f"tuned={adapter}", *WITH_EXTENSION)
    )

    def answers():
        return server.answer(), server.answer(model="tuned")

    a = answers()
    assert a[0] != a[1]
    stored.unlink()  # So it cannot be loaded again.
    ps.publish("b", models.weights(folder, 1), VllmEngine(server.url), strict=True)
    assert all(new != old for new, old in zip(answers(), a, strict=True))
    ps.publish("a", models.weights(folder), VllmEngine(server.url))
    assert answers() == a
