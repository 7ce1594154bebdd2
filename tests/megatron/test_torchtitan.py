"""torchtitan's own `to_hf` as `convert=`, on sharded models, against the same function on whole tensors."""

import pytest
import torch
import torch.distributed.pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from checkpoint_engine import model_tensors
from tests.megatron.checks import assert_publishes, collectives

for absent in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # torchtitan 0.4 is made for torch 2.15.
    vars(torch.distributed.pipelining).setdefault(absent, object)

from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models import deepseek_v3, llama3, qwen3  # noqa: E402

CASES = {  # The family, its flavour, and the mesh. One of two dimensions has replicas.
    "llama3": (llama3, "debugmodel", (4,)),
    "qwen3_moe": (qwen3, "debugmodel_moe", (2, 2)),
    "deepseek_v3": (deepseek_v3, "debugmodel", (4,)),
}


def check(case):
    family, flavour, mesh = CASES[case]
    config = family.build_model_config(flavour, parallelism=ParallelismConfig(), seq_len=64, attn_backend="flex")
    config.layers = config.layers[:2]
    model = config.build()
    adapter = model.state_dict_adapter_cls(config, None)
    torch.manual_seed(0)
    model.load_state_dict({name: torch.randn_like(t.float()).to(t.dtype) for name, t in model.state_dict().items()})
    reference = adapter.to_hf({name: tensor.clone() for name, tensor in model.state_dict().items()})
    by_rows = {parameter for name, parameter in model.named_parameters() if "w13" in name and parameter.ndim == 3}
    mesh = init_device_mesh("cpu", mesh, mesh_dim_names=("replicate", "shard")[-len(mesh) :])
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda parameter: Shard(int(parameter in by_rows)))
    with collectives() as made:
        assert_publishes(model_tensors(model, convert=adapter.to_hf), reference)
    assert not made


@pytest.mark.parametrize("case", CASES)
def test_to_hf(four, case):
    four.each(check, case)
