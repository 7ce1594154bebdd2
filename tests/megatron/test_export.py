"""What workers get from Megatron's chunks is, bit for bit, the bridge's gathered export."""

import pytest

from checkpoint_engine import model_tensors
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
