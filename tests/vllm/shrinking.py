"""A tiny model of any of transformers' architectures, made by shrinking its default config."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

LAYERS, VOCABULARY = 4, 512
_MOST_PARAMETERS = 150_000_000

_DEPTH = "num_hidden_layers|n_layers?|num_layers|depth|num_blocks|(en|de)coder_layers|conf_num_hidden_layers"
_SIZES = {
    _DEPTH: LAYERS,
    "vocab_size(_per_layer_input)?": VOCABULARY,
    "hidden_size|n_embd|d_model|embed_dim|out_hidden_size|word_embed_proj_dim|mamba_d_ssm|text_hidden_size": 256,
    "projection_dim|projector_hidden_size|output_dim|vision_output_dim|projector_(in|out)put_dim|mm_hidden_size": 256,
    r"\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|n_inner|d_ff|block_ff_dim|d_ffn": 128,
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|linear_num_(key|value)_heads": 4,
    "num_key_value_heads|num_kv_heads|kv_n_heads|mamba_n_heads|mamba_num_heads": 4,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num": 8,
    "num_experts_per_tok|moe_k|moe_topk|top_k_experts|moe_top_k": 2,
    "n_group|topk_group|first_k_dense_replace|num_dense_layers|n_groups|mamba_n_groups|num_query_groups": 1,
    "q_lora_rank|head_dim|hidden_size_per_layer_input|kv_channels": 64,
    "num_nextn_predict_layers|num_kv_shared_layers": 0,
}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LFM = {"block_dim": 256, "conv_dim": 256, "block_ff_dim": 128, "layer_types": ["conv", "full_attention"] * 2}
_CHANGES = {  # By model type: settings that released configs have and vLLM reads, or that must fit each other.
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cosmos3_edge_text": {"head_dim": 128},
    "deepseek_v3": _ROUTER,
    "gemma4": {"vision_config": {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}},
    "falcon": {"ffn_hidden_size": 1024},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": {"first_k_dense_replace": 1, **_ROUTER},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm_ocr_text": {"intermediate_size": 768},
    "granite_speech_encoder": {"hidden_dim": 128, "max_pos_emb": 256},
    "granite_speech_plus_encoder": {"hidden_dim": 128, "max_pos_emb": 256},
    "hunyuan_vl_text": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "hy_v3": {"first_k_dense_replace": 1, "qk_norm": True, "route_norm": True, "expert_hidden_dim": 128},
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "llama4_text": {"moe_layers": [0, 1, 2, 3], "no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "zamba2": {"attention_hidden_size": 512, "attention_head_dim": 128, "hybrid_layer_ids": [3], "n_mamba_heads": 8},
    "nemotron": {"num_key_value_heads": 4},
    "nemotron_h": {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]},
}
# Rotary embeddings may fit only the default size of a head, so some sizes are kept if the smallest config fails.
_KEPT_SIZES = ((), ("head_dim",), ("head_dim", "hidden_size", "num_attention_heads", "num_heads"))
# transformers renames these parts of released checkpoints as it loads them, and vLLM knows only the released names.
_RELEASED_NAMES = {
    r"^vision_tower\.(?=embeddings|encoder|head|p\w+_lay)": "vision_tower.vision_model.",
    r"^model\.vision_tower\.(?=embeddings|encoder|head|p\w+_lay)": "model.vision_tower.vision_model.",
    r"^language_model\.model\.model\.": "language_model.model.",
}
VARIANTS = [(kept, renames) for kept in _KEPT_SIZES for renames in (False, True)]


def architectures():
    """The class of each model type that writes text: from text alone, or from images or sound too."""
    mappings = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT")
    tables = (getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES") for name in mappings)
    return {kind: name for table in tables for kind, name in table.items() if isinstance(name, str)}


def _shrunk(settings, kept):
    depth = next((value for key, value in settings.items() if re.fullmatch(_DEPTH, key)), None)
    small = {}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in ("per_layer_config", "_name_or_path", "output_attentions"):
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value, kept)
        elif key in kept:
            pass
        elif isinstance(value, list) and len(value) == depth and depth > LAYERS:
            value = value[: LAYERS - 1] + value[-1:]  # Hybrid models often end with their rarer kind of layer.
        elif isinstance(value, list) and key.endswith(("indexes", "indices", "layers", "idxs")):
            value = [item for item in value if not isinstance(item, int) or item < LAYERS]
        elif type(value) is int and size is not None and not (key == "head_dim" and "qk_rope_head_dim" in settings):
            value = min(value, size)
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            value = value % 256 + 8
        small[key] = value
    if "mamba_d_head" in small or "mamba_head_dim" in small:
        inner = small.get("mamba_d_ssm") or small.get("mamba_expand", small.get("expand", 2)) * small["hidden_size"]
        small |= {key: inner // 4 for key in ("mamba_d_head", "mamba_head_dim") if key in small}
    return small | _CHANGES.get(settings.get("model_type"), {})


def save(kind, folder, seed, kept=(), renames=False):
    default = transformers.AutoConfig.for_model(kind)
    _build(architectures()[kind], type(default)(**_shrunk(default.to_dict(), kept)), seed).save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for pattern, released in _RELEASED_NAMES.items() if renames else ():
        tensors = {re.sub(pattern, released, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")


def _build(name, config, seed):
    """A model in which every stored tensor depends on the seed."""
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class._from_config(config).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.bfloat16).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            # Zaya keeps a sentinel of -1 in a buffer, which transformers puts back as it loads.
            tensor.add_(0.05 * torch.rand_like(tensor) * (tensor != -1))
    return model
