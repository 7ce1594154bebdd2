"""Model folders for the tests."""

import json

import torch
from safetensors.torch import load_file, save_file

_SMALL = {
    "vocab_size": 500,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "dtype": "float32",
}


def dense(folder):
    """With biases, and a head that is tied to the embedding."""
    layer = {**_attention(bias=True), **_mlp("mlp")}
    return _write(folder, "Qwen2ForCausalLM", "qwen2", _layers(layer), tie_word_embeddings=True)


def mixture(folder):
    layer = {**_attention(bias=False), "mlp.gate.weight": (4, 128)}
    layer |= {f"self_attn.{part}_norm.weight": (32,) for part in "qk"}
    for expert in range(4):
        layer |= _mlp(f"mlp.experts.{expert}")
    shapes = {**_layers(layer), "lm_head.weight": (500, 128)}
    config = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    return _write(folder, "Qwen3MoeForCausalLM", "qwen3_moe", shapes, **config)


def with_draft(folder):
    """With a layer for multi-token prediction."""
    layer = {**_attention(bias=True), **_mlp("mlp")}
    draft = {**layer, "input_proj.weight": (128, 256)}
    draft |= {f"{part}_layernorm.weight": (128,) for part in ("token", "hidden", "final")}
    shapes = {**_layers(layer), "lm_head.weight": (500, 128)}
    shapes |= {f"model.mtp_layers.0.{name}": shape for name, shape in draft.items()}
    return _write(folder, "MiMoForCausalLM", "qwen2", shapes, num_nextn_predict_layers=1)


def weights(folder, seed=0):
    """Those of the folder; with a seed, every tensor of them changed."""
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(seed)
    if seed:
        for name, tensor in tensors.items():
            tensors[name] = tensor * (0.8 + 0.4 * torch.rand(tensor.shape[-1], generator=generator)).to(tensor.dtype)
    return tensors


def _attention(bias):
    rows = {"q": 128, "k": 64, "v": 64}
    shapes = {f"self_attn.{part}_proj.weight": (count, 128) for part, count in {**rows, "o": 128}.items()}
    shapes |= {f"self_attn.{part}_proj.bias": (count,) for part, count in rows.items() if bias}
    return {**shapes, "input_layernorm.weight": (128,), "post_attention_layernorm.weight": (128,)}


def _mlp(prefix):
    shapes = {"gate": (192, 128), "up": (192, 128), "down": (128, 192)}
    return {f"{prefix}.{part}_proj.weight": shape for part, shape in shapes.items()}


def _layers(layer):
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return {"model.embed_tokens.weight": (500, 128), **shapes, "model.norm.weight": (128,)}


def _write(folder, architecture, model_type, shapes, **config):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 0.1 * torch.randn(shape, generator=generator) + ("norm" in name) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {**_SMALL, "architectures": [architecture], "model_type": model_type, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
