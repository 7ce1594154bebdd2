"""A vLLM plug-in for the tests: plain torch in place of the CPU kernels that the official wheel lacks.

It leaves weight loading alone. Like the real kernels, the linear and expert ones work on repacked copies of the
weights, so a reload that does not repack gives wrong answers here too.
"""

import torch
import torch.nn.functional as F


def map_slots(num_tokens, max_num_tokens, starts, positions, tables, stride, slots, KV_CACHE_BLOCK_SIZE, *args, **_):
    request = torch.repeat_interleave(starts.diff().long())
    at, size = positions[: len(request)], KV_CACHE_BLOCK_SIZE
    slots[: len(request)] = tables[request, at // size].long() * size + at % size


def store(keys, values, key_cache, value_cache, slots, *args, **_):
    size = key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots // size, :, slots % size] = new[: len(slots)]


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


def experts(output, hidden, up, down, up_bias, down_bias, weights, chosen, *args):
    output.zero_()
    for expert in chosen.unique().tolist():
        token, choice = torch.nonzero(chosen == expert, as_tuple=True)
        gate, value = F.linear(hidden[token], up[expert].flip(0)).chunk(2, -1)
        result = F.linear(F.silu(gate) * value, down[expert].flip(0))
        output[token] += (result * weights[token, choice, None]).to(output.dtype)


def sample(logits, seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([row.multinomial(1, generator=generator) for row, generator in rows])


def install():
    from vllm import _custom_ops as ops
    from vllm import envs
    from vllm.utils import cpu_triton_utils

    # On the CPU, vLLM spawns for the sake of OpenMP. With one thread it can fork as on a GPU, and start much sooner.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    torch.cpu._is_amx_tile_supported = lambda: False  # The same choice of kernels on every machine.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.silu_and_mul = None  # Looked up, but not called.
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).flatten()
    torch.ops._C.fused_gumbel_argmax = sample
    cpu_triton_utils._compute_slot_mapping_kernel_impl = map_slots
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    ops._supports_onednn = True
    ops.create_onednn_mm = lambda weight, cache_size: weight.t().clone()
    ops.onednn_mm = lambda packed, x, bias: F.linear(x, packed, bias)
    ops.cpu_prepack_moe_weight = lambda weight, isa: weight.flip(1)
    ops.cpu_fused_moe = experts
