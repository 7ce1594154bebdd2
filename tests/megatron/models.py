"""Tiny models of many families: their Hugging Face files, and Megatron's chunks as a trainer builds them."""

from tests.megatron import on_cpu  # isort: skip

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from safetensors.torch import load_file, save_file

_DENSE = {"vocab_size": 250, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
_DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 512}
_DENSE |= {"tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MOE = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_SHARED = {**_MOE, "n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
_SHARED |= {"topk_group": 1, "num_nextn_predict_layers": 0}
_LATENT = {**_SHARED, "num_key_value_heads": 8, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
_LATENT |= {"qk_nope_head_dim": 16, "v_head_dim": 16, "head_dim": 8}

FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {},
    "qwen3_moe": {**_MOE, "num_experts": 4},
    "deepseek_v3": _LATENT,
    "glm4_moe": _SHARED,
    "glm4_moe_lite": _LATENT,
    "ernie4_5_moe": {**_MOE, "moe_num_experts": 4, "moe_k": 2},
    "hy_v3": {**_MOE, "num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **_DENSE | FAMILIES[family] | changes)


def write(folder, family, **changes):
    """Returns the model of transformers. Its norms are around 1, so that every layer shows in its answer."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes), dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), 0.1)
    model.save_pretrained(folder)
    if getattr(model.config, "num_nextn_predict_layers", 0):
        _add_prediction_layer(folder / "model.safetensors", model.config)
    return model


def _add_prediction_layer(path, config):
    """transformers has no such layer. These are the tensors that DeepSeek-V3's files have for it."""
    tensors, width = load_file(path), config.hidden_size
    last, new = (f"model.layers.{number}." for number in (config.num_hidden_layers - 1, config.num_hidden_layers))
    shapes = {name.removeprefix(last): tensor.shape for name, tensor in tensors.items() if name.startswith(last)}
    shapes |= {f"{norm}.weight": [width] for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {"eh_proj.weight": [width, 2 * width]}
    added = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    added["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors | {new + name: tensor for name, tensor in added.items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def build(bridge, ddp=None, prepare=(), settings=None, **sizes):
    """This rank's chunks, with no values yet. `ddp` has options of Megatron's DDP, and `prepare` has earlier steps."""
    sizes = {_SIZES[key]: size for key, size in {"tp": 1, "pp": 1, "vpp": None, "ep": 1, "etp": 1, **sizes}.items()}
    provider = bridge.to_megatron_provider(load_weights=False)
    vars(provider).update(sizes, pipeline_dtype=torch.bfloat16, should_pad_vocab=True, make_vocab_size_divisible_by=32)
    on_cpu.use_plain_layers(provider)
    vars(provider).update(settings or {})
    provider.finalize()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    wrapping = {"wrap_with_ddp": ddp is not None, "ddp_config": DistributedDataParallelConfig(**ddp or {})}
    return provider.provide_distributed_model(**wrapping, pre_wrap_hook=list(prepare))


def load(folder, **options):
    """The bridge and this rank's chunks, with the weights of the folder."""
    bridge = AutoBridge.from_hf_pretrained(folder)
    chunks = build(bridge, **options)
    bridge.load_hf_weights(chunks)
    return bridge, chunks


def exported(bridge, chunks):
    """The bridge's own gathered export. Before 0.8 that keeps the vocabulary's padding, which no checkpoint has."""
    tensors = {name: tensor.detach().clone() for name, tensor in bridge.export_hf_weights(chunks, show_progress=False)}
    padded = tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}
    return tensors | {name: tensors[name][: _DENSE["vocab_size"]] for name in padded}
