"""What workers get from Megatron's chunks is, bit for bit, the bridge's gathered export."""

from types import SimpleNamespace

import pytest
import torch
from megatron.bridge.models.conversion import param_mapping
from megatron.core import parallel_state

from checkpoint_engine import model_tensors
from checkpoint_engine.models.conversions import Conversion
from checkpoint_engine.models.weight import Weight
from tests.megatron import models
from tests.megatron.checks import assert_publishes, collectives
from tests.megatron.fused import as_transformer_engine

TIED = {"tie_word_embeddings": True}
FUSED = {"prepare": [as_transformer_engine]}
CASES = {  # The family, changes to its config, and how four ranks hold it.
    "tensor and pipeline": ("llama", {}, {"tp": 2, "pp": 2}),
    "tied across virtual stages": ("qwen3", TIED, {"tp": 2, "pp": 2, "vpp": 2, "ddp": {}}),
    "fewer KV heads than ranks": ("qwen2", {}, {"tp": 4}),
    "replicas": ("mistral", TIED, {"tp": 2, "ddp": {}, **FUSED}),
    "experts": ("qwen3_moe", {}, {"tp": 2, "pp": 2, "ep": 2}),
    "grouped experts with their own TP": ("hy_v3", {}, {"tp": 2, "ep": 2, "etp": 2, **FUSED}),
    "replicas of experts": ("ernie4_5_moe", {}, {"tp": 2, "ep": 2, "ddp": {}}),
    "shared experts": ("glm4_moe", {}, {"tp": 2, "ep": 4, **FUSED}),
    "latent attention": ("glm4_moe_lite", {}, {"tp": 2, "pp": 2, "etp": 2}),
    "multi-token prediction": ("deepseek_v3", {"num_nextn_predict_layers": 1}, {"tp": 2, "pp": 2, "ep": 2}),
    "stacked and interleaved experts": ("gpt_oss", {}, {"tp": 2, "ep": 2, **FUSED}),
}


def check_two_steps(folder, options):
    bridge, chunks = models.load(folder, **options)
    for _ in range(2):
        reference = models.exported(bridge, chunks)
        with collectives() as made:
            assert_publishes(model_tensors(chunks, convert=bridge), reference)
        assert not made
        for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
            parameter.data = parameter.data * 1.25  # New values in new memory, as after an offload.
    return list(reference)


@pytest.mark.parametrize("case", CASES)
def test_a_family(four, files, case):
    family, changes, options = CASES[case]
    four.each(check_two_steps, files(family, **changes), options)


LINEAR_ATTENTION = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 4, "mamba_state_dim": 4, "mamba_num_groups": 2}
GATED = {
    "hidden_size": 16,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "kv_channels": 4,
    "attention_output_gate": True,
}
RULES = {  # The names that each makes, and the shape of a shard at TP=2.
    "RMSNorm2ZeroCenteredRMSNormMapping": (["norm"], (16,)),
    "QKVMapping": (["q", "k", "v"], (40, 16)),
    "GDNLinearMapping": (["qkvz", "ba"], (56, 16)),
    "GDNLinearMappingSeparate": (["qkv", "z", "b", "a"], (56, 16)),
    "GDNConv1dMapping": (["conv"], (32, 1, 4)),
    "MambaInProjMapping": (["in_proj"], (26, 16)),
}


def check_rules():
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
    for kind, (names, shape) in RULES.items():
        torch.manual_seed(parallel_state.get_tensor_model_parallel_rank() * (len(shape) > 1))
        shard, rule = torch.randn(shape).bfloat16(), getattr(param_mapping, kind)("weight", *names)
        module = type("TENorm" if len(shape) == 1 else "TEColumnParallelLinear", (torch.nn.Module,), {})()
        module.config = SimpleNamespace(**LINEAR_ATTENTION, **MAMBA, **GATED)
        conversion = Conversion(lambda given, r=rule, m=module: r.megatron_to_hf(given["weight"], m), {"weight": shard})
        assert not conversion.gathers, kind
        pairs = list(conversion.pairs({"weight": shard}.get, {"weight": Weight.of("weight", shard)}.get))
        assert_publishes(pairs, rule.megatron_to_hf(shard, module))


def test_the_rules_of_families_that_need_a_gpu_to_be_built(four):
    four.each(check_rules)
