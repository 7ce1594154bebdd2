"""Plain torch in place of the GPU kernels of SGLang's quantised and repacked layers.

A server whose environment has `KERNELS` takes the code paths of that GPU. The loaders and the processing after them are
SGLang's own. Like a CUDA graph, a kernel here keeps reading the memory that it was first run on.
"""

import os
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
TOO_LARGE = 4096.0  # The kernel that quantises online fails on a weight this large.

_captured = {}


def _srt(name):
    return import_module(f"sglang.srt.{name}")


def _as_captured(layer):
    return _captured.setdefault(layer, {name: p.data for name, p in layer.named_parameters(recurse=False)})


def _packed_scales(scales):
    """DeepGEMM's form: the exponents alone, four to an integer, with the rows innermost."""
    exponents = F.pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, -scales.shape[-1] % 4))
    return exponents.contiguous().view(torch.int32).mT.contiguous().mT


def _from_blocks(weight, scales, block):
    if scales.dtype is torch.int32:
        exponents = scales.flatten().view(torch.uint8).view(*scales.shape[:-1], -1)
        scales = 2.0 ** (exponents.float() - 127)
    else:
        scales = scales.repeat_interleave(block[0], -2)
    return weight.float() * scales.repeat_interleave(block[1], -1)[..., : weight.shape[-2], : weight.shape[-1]]


def _quantise(values, scale=None, **_):
    if values.abs().max() >= TOO_LARGE:
        raise RuntimeError("the kernel has run out of range")
    scale = values.abs().max().float() / 448 if scale is None else scale
    return (values.float() / scale).clamp(-448, 448).to(FP8), scale


def _fp8_linear(method, layer, x, bias=None):
    held = _as_captured(layer)
    if method.block_quant:
        weight = _from_blocks(held["weight"], held["weight_scale_inv"], method.weight_block_size)
    else:
        weight = (held["weight"].float() * held["weight_scale"]).t()
    values = x.float()
    if "input_scale" in held:
        values = (values / held["input_scale"]).clamp(-448, 448).to(FP8).float() * held["input_scale"]
    return F.linear(values, weight, None if bias is None else bias.float()).to(x.dtype)


def _experts(dispatched, up, down):
    hidden, (weights, chosen, _) = dispatched.hidden_states, dispatched.topk_output
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        token, choice = torch.nonzero(chosen == expert, as_tuple=True)
        gate, value = F.linear(hidden[token].float(), up[expert].float()).chunk(2, -1)
        output[token] += F.linear(F.silu(gate) * value, down[expert].float()) * weights[token, choice, None]
    return _srt("layers.moe.token_dispatcher").StandardCombineInput(hidden_states=output.to(hidden.dtype))


def _fp8_experts(method, layer, dispatch_output):
    held = _as_captured(layer)

    def weight(name):
        if method.block_quant:
            block = (name == "w2_weight" and method.w2_weight_block_size) or method.weight_block_size
            return _from_blocks(held[name], held[f"{name}_scale_inv"], block)
        return held[name].float() * held[f"{name}_scale"][:, None, None]

    return _experts(dispatch_output, weight("w13_weight"), weight("w2_weight"))


def _marlin_repack(packed, order, size_k, size_n, bits):
    """The shape that Marlin's has, in an order of its own."""
    return packed.flip(1).reshape(len(packed), size_k // 16, size_n * bits // 2)


def _marlin_experts(scheme, layer, dispatch_output):
    held, permute = _as_captured(layer), _srt("layers.quantization.marlin_utils").marlin_moe_permute_scales

    def weight(name):
        scales = held[f"{name}_weight_scale"]
        count, groups, columns = scales.shape
        places = torch.arange(scales.numel()).view(scales.shape)
        places = permute(places, groups * scheme.group_size, columns, scheme.group_size)
        scales = scales.flatten()[places.flatten().argsort()].view(scales.shape)
        packed = held[f"{name}_weight_packed"].view(count, -1, columns).flip(1)
        values = torch.stack([packed >> shift & 15 for shift in range(0, 32, 4)], 2).flatten(1, 2) - 8
        return (values * scales.float().repeat_interleave(scheme.group_size, 1)).mT

    return _experts(dispatch_output, weight("w13"), weight("w2"))


def _trtllm_experts(method, layer, dispatch_output):
    up, down = (_as_captured(layer)[name].transpose(1, 2).flatten(2).flip(1) for name in ("w13_weight", "w2_weight"))
    return _experts(dispatch_output, up, down)


def _scale_attention():
    """The kernels for a KV cache in FP8 apply its scales, which SGLang's weights checker leaves out."""
    attention = _srt("layers.radix_attention").RadixAttention

    def forward(layer, *args, original=attention.forward, **kwargs):
        output = original(layer, *args, **kwargs)
        return output if layer.v_scale is None else output * layer.v_scale

    attention.forward = forward


def _hopper():
    fp8, marlin = (
        _srt(f"layers.quantization.{name}")
        for name in ("fp8", "compressed_tensors.schemes.compressed_tensors_wNa16_moe")
    )
    fp8._is_cpu = False
    _srt("model_executor.model_runner").adjust_config_with_unaligned_cpu_tp = lambda config, *args: config
    fp8.input_to_float8 = fp8.scaled_fp8_quant = _srt("layers.quantization.utils").scaled_fp8_quant = _quantise
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = _fp8_linear, _fp8_experts
    marlin.gptq_marlin_moe_repack = _marlin_repack
    marlin.marlin_make_workspace = lambda device, blocks: torch.zeros(blocks, dtype=torch.int32)
    marlin.CompressedTensorsWNA16MoE.create_moe_runner = lambda *args: None
    marlin.CompressedTensorsWNA16MoE.apply_weights = _marlin_experts


def _blackwell():
    """DeepGEMM for block FP8, and FlashInfer's TensorRT-LLM kernels for experts in bfloat16."""
    fp8, unquantised = _srt("layers.quantization.fp8"), _srt("layers.quantization.unquant").UnquantizedFusedMoEMethod
    layout = SimpleNamespace(get_mn_major_tma_aligned_packed_ue8m0_tensor=_packed_scales)
    utils = SimpleNamespace(layout=layout, get_tma_aligned_size=lambda rows, itemsize: rows)
    sys.modules.update({"deep_gemm": SimpleNamespace(utils=utils), "deep_gemm.utils": utils})
    sys.modules["deep_gemm.utils.layout"] = layout
    fp8.dispatch_w8a8_block_fp8_linear = lambda **_: fp8.deepgemm_w8a8_block_fp8_linear_with_fallback
    fp8.Fp8MoEMethod.is_deepgemm_moe_runner_backend_enabled = staticmethod(lambda *args: True)
    fp8.Fp8MoEMethod._resolve_moe_runner_backend = lambda method: fp8.MoeRunnerBackend.TRITON
    _srt("model_loader.utils").should_deepgemm_weight_requant_ue8m0 = lambda **_: True

    def reversed_rows(cache, tile, *args, **_):
        return torch.arange(len(tile)).flip(0)

    sys.modules["flashinfer.fused_moe.core"] = SimpleNamespace(
        _maybe_get_cached_w3_w1_permute_indices=reversed_rows,
        get_w2_permute_indices_with_cache=reversed_rows,
        convert_to_block_layout=lambda tile, width: tile.unflatten(1, (-1, width)).transpose(0, 1).contiguous(),
    )
    create_runner = unquantised.create_moe_runner

    def choose_trtllm(method, *args):
        create_runner(method, *args)
        method.use_flashinfer_trtllm_moe = True

    unquantised.create_moe_runner, unquantised.apply = choose_trtllm, _trtllm_experts


@cache
def _install(gpu):
    _hopper()
    _scale_attention()
    if gpu == "blackwell":
        _blackwell()


def install():
    """Call it in a server's workers, whose environment is their server's."""
    if gpu := os.environ.get("KERNELS"):
        _install(gpu)
