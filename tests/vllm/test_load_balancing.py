"""An update after expert load balancing has moved experts, with vLLM's own maps. The CPU cannot run the balancer."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support import tiny
from tests.vllm import kernels
from tests.vllm.in_process import CPU, Worker
from tests.vllm.support import refusal, without

_CPU_LIMITS = "_get_standalone_cpu_model_runner_unsupported_features"
MOVED = torch.tensor([[3, 2, 1, 0, 3, 2], [1, 0, 0, 2, 0, 3]])  # For each layer and slot, an expert.


def balancing(folder, rank):
    """One of two workers, which has three of the six slots for four experts."""
    Worker(folder, load="meta")
    from vllm.config import VllmConfig
    from vllm.distributed import parallel_state
    from vllm.distributed.eplb import eplb_state
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.platforms import current_platform

    settings = {"num_redundant_experts": 2, "use_async": False, "communicator": "torch_gloo"}
    with ExitStack() as stack:
        stack.enter_context(patch.object(type(current_platform), "is_cuda_alike", return_value=True))
        stack.enter_context(patch.object(type(current_platform), "supports_eplb", create=True, return_value=True))
        stack.enter_context(patch.object(VllmConfig, _CPU_LIMITS, create=True, return_value=[]))
        stack.enter_context(patch.object(UnquantizedFusedMoEMethod, "supports_eplb", True))
        stack.enter_context(patch.object(torch.accelerator, "max_memory_allocated", return_value=0))
        stack.enter_context(patch.object(eplb_state, "create_eplb_communicator"))
        stack.enter_context(patch.object(parallel_state, "_EPLB", parallel_state._TP))
        worker = Worker(folder, rank, tp=2, enable_expert_parallel=True, enable_eplb=True, eplb_config=settings)
        with worker.posing():
            balancer = eplb_state.EplbState(worker.vllm_config.parallel_config, CPU)
            balancer.add_model(worker.model, worker.vllm_config.model_config)
    worker.model_runner.eplb_state, (state,) = balancer, balancer.model_states.values()
    (getattr(eplb_state, "_commit_eplb_maps", None) or type(state)._commit_eplb_maps)(state, MOVED)
    return worker, state


def routed_to(worker, state, layer, rank):
    """The down projection that the router reaches for each of this worker's slots, with the expert that it means."""
    experts = worker.model.moe_layers[layer]
    slots = kernels._packed(getattr(experts, "routed_experts", experts).w2_weight.data, 1)
    for expert, count in enumerate(state.logical_replica_count[layer].tolist()):
        for slot in state.logical_to_physical_map[layer, expert, :count].tolist():
            if slot // 3 == rank:
                yield expert, slots[slot % 3]


@pytest.mark.parametrize("rank", [0, 1])
def test_the_router_finds_each_experts_new_weights(ps, tmp_path, rank):
    tensors = {name: -tensor for name, tensor in tiny.write(tmp_path, "qwen3_moe").items()}
    worker, state = balancing(tmp_path, rank)
    ps.publish("the first layer", without(tensors, "layers.1.mlp.experts"), worker.req_func)
    assert state.physical_to_logical_map.tolist() == [[0, 1, 2, 3, 0, 1], MOVED[1].tolist()]
    report = ps.publish("all", tensors, worker.req_func, strict=True)
    for layer in range(2):
        found = list(routed_to(worker, state, layer, rank))
        assert len(found) == 3
        assert all(torch.equal(w, tensors[f"model.layers.{layer}.mlp.experts.{e}.down_proj.weight"]) for e, w in found)
    assert report.delivered_bytes < 0.7 * report.total_bytes


def test_experts_that_come_without_their_routers_bias(ps, tmp_path):
    """transformers keeps the bias in a buffer, and vLLM in a parameter beside the experts."""
    tensors = tiny.write(tmp_path, "deepseek_v3", first_k_dense_replace=0)
    worker, state = balancing(tmp_path, 0)
    assert ps.publish("a", without(tensors, "e_score_correction_bias"), worker.req_func).missing
    assert state.physical_to_logical_map.tolist() == [[0, 1, 2, 3, 0, 1]] * 2


def test_a_move_that_is_under_way_is_dropped_before_the_maps_change(ps, tmp_path):
    tensors = tiny.write(tmp_path, "qwen3_moe")
    (worker, state), seen = balancing(tmp_path, 0), []
    worker.model_runner.eplb_state = balancer = SimpleNamespace(is_async=True, model_states={"": state})
    assert "use_async=false" in refusal(ps, worker, tensors)
    balancer.drain_async = lambda: seen.append(state.physical_to_logical_map.tolist())
    ps.publish("a", tensors, worker.req_func)
    assert seen == [MOVED.tolist()]
    state.physical_to_logical_map[0, 5] = -1
    assert "has lost workers" in refusal(ps, worker, tensors)
