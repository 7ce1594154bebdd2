"""Tiny checkpoints of many architectures, as transformers saves them."""

import torch
import transformers
from safetensors.torch import load_file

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
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}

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
    "qwen2_vl": {
        "text_config": {**_TEXT, **_ROPE},
        "vision_config": {"depth": 2, "embed_dim": 128, "hidden_size": 128, "num_heads": 2},
    },
}


def write(folder, kind, fused_experts=False, **changes):
    """Returns the tensors too."""
    settings = {**({} if "text_config" in CONFIGS[kind] else _TEXT), **CONFIGS[kind], **changes}
    config = transformers.AutoConfig.for_model(kind, **{name: v for name, v in settings.items() if v is not None})
    models = transformers.AutoModelForImageTextToText if "vl" in kind else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = models.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, save_original_format=not fused_experts)
    return load_file(folder / "model.safetensors")
