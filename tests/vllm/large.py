"""What the workers of large models ask for, traced through vLLM's real loaders on the meta device."""

import json
import re
from typing import NamedTuple

from checkpoint_engine.cli.bench import architectures
from checkpoint_engine.engines.tracing.dry_run import Offered
from checkpoint_engine.engines.vllm.loader_trace import trace_loader
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.layout import dtypes
from tests.vllm.in_process import CPU, Worker

_COMMON = {"dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
_LATENT = {
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_size": 7168},
    **{"intermediate_size": 18_432, "moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


class Large(NamedTuple):
    tensors: object  # A function that gives each one's dtype and shape.
    config: dict


def _heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


LLAMA = Large(
    architectures.llama_70b,
    {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192}
    | {"intermediate_size": 28_672, **_heads(64, 8)},
)
QWEN = Large(
    architectures.qwen3_235b,
    {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 4096}
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, **_heads(64, 4)},
)
DEEPSEEK = Large(
    architectures.deepseek_v3,
    {**_LATENT, "vocab_size": 129_280, "n_routed_experts": 256, "first_k_dense_replace": 3, **_heads(128, 128)},
)
KIMI = Large(
    architectures.kimi_k2,
    {**_LATENT, "vocab_size": 163_840, "n_routed_experts": 384, "first_k_dense_replace": 1, **_heads(64, 64)},
)


def _layer(name):
    return int(match[1]) if (match := re.match(r"model\.layers\.(\d+)", name)) else -1


def trace_of(folder, large, layers=None, **place):
    """One worker's trace of the first `layers` layers, and the names of the tensors that it numbers."""
    tensors = large.tensors()
    layers = layers or max(map(_layer, tensors)) + 1
    (folder / "config.json").write_text(json.dumps(config_of(large, layers)))
    worker, names = Worker(folder, load="meta", **place), [name for name in tensors if _layer(name) < layers]
    offered = [Offered(n, name, tensors[name].shape, dtypes.TORCH[tensors[name].dtype]) for n, name in enumerate(names)]
    with worker.posing():
        reloader = Reloader(worker.model, worker.vllm_config.model_config, CPU)
        return trace_loader(reloader, offered, None)[0].trace, names


def config_of(large, layers):
    return {**_COMMON, **large.config, "num_hidden_layers": layers}


def traced(folder, large, layers=None, **place):
    """The regions of each tensor that one worker wants. Layers after the first `layers` are taken to be as the last."""
    tensors, (trace, names) = large.tensors(), trace_of(folder, large, layers, **place)
    regions = {name: [] for name in names}
    for number, region in trace.regions:
        regions[names[number]].append(region)
    last = f"model.layers.{max(map(_layer, names))}."
    return {name: regions[name if name in regions else last + name.split(".", 3)[3]] for name in tensors}


def share(large, regions):
    tensors = large.tensors()
    wanted = sum(kind._replace(size=region.size).nbytes for name, kind in tensors.items() for region in regions[name])
    return wanted / sum(kind.nbytes for kind in tensors.values())
