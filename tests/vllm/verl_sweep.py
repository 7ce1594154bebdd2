"""More of verl's settings, at a minute or two each. Not in CI: run `scripts/test_vllm.sh tests/vllm/verl_sweep.py`."""

import pytest

from tests.vllm.ray_cluster import run_colocated_verl

FSDP2, OFFLOAD = "actor.strategy=fsdp2", "actor.fsdp_config.param_offload=true"
LORA, TWO_REPLICAS = "model.lora_rank=8", "rollout.tensor_model_parallel_size=1"
VERIFY = "rollout.checkpoint_engine.engine_kwargs.checkpoint_engine.verify=true"
CASES = {
    "replicas": ("qwen3_moe", FSDP2, OFFLOAD, TWO_REPLICAS),
    "awake": ("qwen2", TWO_REPLICAS, "rollout.data_parallel_size=2", "rollout.free_cache_engine=false"),
    "adapter": ("llama", LORA, OFFLOAD),
    "adapter_on_files": ("qwen2", LORA, FSDP2, "rollout.load_format=safetensors"),
    "merged": ("llama", LORA, "model.lora.merge=true", VERIFY),
}


@pytest.mark.parametrize("case", CASES)
def test_syncs(cluster, tmp_path, case):
    kind, *settings = CASES[case]
    run_colocated_verl(cluster, tmp_path, kind, *(f"++actor_rollout_ref.{setting}" for setting in settings))


def test_a_whole_training(cluster, tmp_path):
    run_colocated_verl(cluster, tmp_path, "llama", "--train")
