"""Tiny checkpoints of many architectures, as transformers saves them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

_TEXT = {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "first_k_dense_replace": 1},
    **{"n_group": 1, "topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4},
    **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64},
}
_VISION = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}

CONFIGS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "phi3": {},
    "gemma2": {"tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True, "activation_function": "gelu"},
    "gpt_neox": {"num_key_value_heads": None},
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128, "tie_word_embeddings": True},
    "falcon": {"head_dim": None, "new_decoder_architecture": True, "num_kv_heads": 2, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 128},
    "qwen3_moe": _EXPERTS,
    "deepseek_v3": _LATENT,
    "mamba": {"tie_word_embeddings": True},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 16, "tie_word_embeddings": True},
    "idefics3": {
        "text_config": {"model_type": "llama", **_TEXT},
        "vision_config": {"image_size": 56, "patch_size": 14, **_VISION},
        **{"image_token_id": 3, "pad_token_id": 0},
    },
}


def build(kind, dtype=torch.bfloat16, **changes):
    settings = {**({} if "text_config" in CONFIGS[kind] else _TEXT), **CONFIGS[kind], **changes}
    config = transformers.AutoConfig.for_model(kind, **{name: v for name, v in settings.items() if v is not None})
    models = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = models.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def write(folder, kind, fused_experts=False, **changes):
    """Returns the tensors too."""
    build(kind, **changes).save_pretrained(folder, save_original_format=not fused_experts)
    return load_file(folder / "model.safetensors")


def in_fp8(tensors):
    """Projections in blocks of 128 by 128, each with a scale."""
    result = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        blocks = tensors[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        result[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        result[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    return result


def write_fp8(folder, kind):
    """Returns the tensors from before quantising."""
    sizes = {"hidden_size": 256, "head_dim": 128, **({"moe_intermediate_size": 256} if "moe" in kind else {})}
    tensors = {name: tensor.clone() for name, tensor in write(folder, kind, **sizes).items()}
    save_file(in_fp8(tensors), folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    scheme["ignored_layers"] = [name.removesuffix(".weight") for name in tensors if name.endswith("gate.weight")]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))
    return tensors


def vision_experts(width=48):
    """With a `width` of 128, the experts' second matrices are square, and with 64 their first."""
    text = {**_TEXT, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    text["norm_topk_prob"] = True
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def as_released(model):
    """The released files have experts as [expert, input, output]."""
    return {name: t.mT.contiguous() if ".experts." in name else t for name, t in model.state_dict().items()}
