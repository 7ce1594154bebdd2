"""A vLLM plug-in for the tests: plain torch in place of the CPU kernels that the official wheel lacks.

It leaves weight loading alone. Like the real kernels, the linear and expert ones work on repacked copies of the
weights, so a reload that does not repack gives wrong answers here too.
"""

import os
from functools import cache
from importlib import import_module
from importlib.metadata import version

import torch
import torch.nn.functional as F

from tests.vllm import runner_kernels

REPACK = os.environ.get("KERNELS_REPACK") != "0"  # Without, unquantised weights are used as they lie, as on a GPU.


def map_slots(num_tokens, max_num_tokens, starts, positions, tables, stride, slots, KV_CACHE_BLOCK_SIZE, *args, **_):
    request = torch.repeat_interleave(starts.diff().long())
    at, size = positions[: len(request)], KV_CACHE_BLOCK_SIZE
    slots[: len(request)] = tables[request, at // size].long() * size + at % size


def store(keys, values, key_cache, value_cache, slots, *args, **_):
    size = key_cache.shape[2]
    for blocks, new in ((key_cache, keys), (value_cache, values)):
        blocks[slots // size, :, slots % size] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"]
    assert not options["softcap"]
    size = key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows, past = slice(*query_start_loc[request : request + 2].tolist()), torch.arange(length)
        blocks = block_table[request, past // size].long()
        parts = query[rows], key_cache[blocks, :, past % size], value_cache[blocks, :, past % size]
        visible = past <= past[length - len(parts[0]) :, None]
        heads = [part.transpose(0, 1).float() for part in parts]
        output[rows] = F.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def _packed(weight, dim):
    """It undoes itself."""
    return weight.flip(dim) if REPACK else weight


def experts(output, hidden, up, down, up_bias, down_bias, weights, chosen, *args):
    output.zero_()
    for expert in chosen.unique().tolist():
        token, choice = torch.nonzero(chosen == expert, as_tuple=True)
        gate, value = F.linear(hidden[token], _packed(up[expert], 0)).chunk(2, -1)
        result = F.linear(F.silu(gate) * value, _packed(down[expert], 0))
        output[token] += (result * weights[token, choice, None]).to(output.dtype)


def _flipped(weight):
    return weight.view(torch.uint8).flip(-2).view(weight.dtype)


def _dequantised(packed, scales):
    return _flipped(packed).float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)


def fp8_linear(x, packed, scales, block, bias, dtype, *args):
    return F.linear(x.float(), _dequantised(packed, scales), None if bias is None else bias.float()).to(dtype)


def fp8_experts(output, hidden, up, down, weights, chosen, method, up_scales, down_scales, *args):
    up, down = (_packed(_dequantised(*pair).to(hidden.dtype), 1) for pair in ((up, up_scales), (down, down_scales)))
    experts(output, hidden.clone(), up, down, None, None, weights, chosen)


def _install_fp8():
    """Block FP8, which otherwise needs AMX."""
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    if release() >= 36:
        linear = import_module("vllm.model_executor.kernels.linear.fp8.cpu").CPUFp8BlockLinearKernel
    else:
        linear = import_module("vllm.model_executor.kernels.linear.scaled_mm.cpu").CPUFp8BlockScaledMMKernel
    linear.is_supported = classmethod(lambda *args, **options: (True, None))
    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    cpu_moe.fused_experts_cpu = fp8_experts
    torch.ops._C.convert_weight_packed = _flipped
    torch.ops._C.fp8_scaled_mm_cpu = fp8_linear


def gather_rows(communicator, given, dim=0, sizes=None):
    """vLLM's `all_gatherv`, with which data-parallel replicas bring their tokens to each other's experts."""
    if isinstance(given, list):
        return [gather_rows(communicator, tensor, dim, sizes) for tensor in given]
    sizes = sizes or [len(given)] * communicator.world_size
    parts = [given.new_zeros(size, *given.shape[1:]) for size in sizes]
    parts[communicator.rank_in_group] = given
    torch.distributed.all_reduce(rows := torch.cat(parts), group=communicator.cpu_group)
    return rows


def reduce_own_rows(communicator, given, dim=0, sizes=None):
    """vLLM's `reduce_scatterv`."""
    torch.distributed.all_reduce(rows := given.clone(), group=communicator.cpu_group)
    return rows.split(sizes or len(rows) // communicator.world_size)[communicator.rank_in_group]


def sample(logits, seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([row.multinomial(1, generator=generator) for row, generator in rows])


def release():
    """The installed vLLM's minor number."""
    return int(version("vllm").split(".")[1])


def platform():
    """The first hook that vLLM calls."""
    return "vllm.platforms.cpu.CpuPlatform"


@cache
def install():
    from vllm import envs
    from vllm.model_executor.models import registry

    ops = import_module("vllm._cpu_ops" if release() >= 35 else "vllm._custom_ops")
    # On the CPU, vLLM spawns for the sake of OpenMP. With one thread it can fork as on a GPU, and start much sooner.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    registry._run_in_subprocess = lambda inspect: inspect()  # Ten seconds less for each architecture.
    # The same choice of kernels on every machine.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.compiler.set_stance("force_eager")
    torch.ops._C.init_cpu_memory_env = lambda places: None
    torch.ops._C.silu_and_mul = None  # Looked up, but not called.
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).flatten()
    torch.ops._C.fused_gumbel_argmax = sample
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    ops._supports_onednn = REPACK
    ops.is_onednn_acl_supported = lambda: False
    ops.create_onednn_mm = lambda weight, cache_size: weight.t().clone()
    ops.onednn_mm = lambda packed, x, bias: F.linear(x, packed, bias)
    ops.cpu_prepack_moe_weight = lambda weight, isa: _packed(weight, 1)
    ops.cpu_fused_moe = experts
    communicator = import_module("vllm.distributed.device_communicators.cpu_communicator").CpuCommunicator
    communicator.all_gatherv, communicator.reduce_scatterv = gather_rows, reduce_own_rows
    if release() == 32:
        import_module("vllm.utils.cpu_triton_utils")._compute_slot_mapping_kernel_impl = map_slots
    if release() >= 32:
        _install_fp8()
    if release() >= 33:
        runner_kernels.install(ops)
