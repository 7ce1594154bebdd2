"""Weights in FP8: as this package makes them, and worked out plainly for comparison."""

import torch

from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.models.tensors import _evaluated
from checkpoint_engine.sources.memory import fp8
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas


def block_by_block(whole, rows, columns, powers_of_two=False):
    weight, scales = torch.empty(whole.shape, dtype=torch.float8_e4m3fn), []
    for top in range(0, whole.shape[-2], rows):
        scales.append([])
        for left in range(0, whole.shape[-1], columns):
            block = (..., slice(top, top + rows), slice(left, left + columns))
            scale = whole[block].float().abs().amax((-2, -1), keepdim=True).clamp(1e-4) / 448
            scale = 2 ** scale.log2().ceil() if powers_of_two else scale
            weight[block] = (whole[block] * (1 / scale)).to(weight.dtype)
            scales[-1].append(scale)
    return {"w": weight, "w_scale": torch.cat([torch.cat(row, -1) for row in scales], -2)}


def quantised(pairs, formats, all_gather=lambda blob: [blob]):
    """The pieces of the FP8 weights and of their scales, made from bfloat16, each with its values worked out."""
    source = TensorSource(Holdings(), Options(dtype=torch.bfloat16), Replicas(0, 1))
    source.place(pairs)
    return list(_evaluated(fp8.quantise(fp8.LocalTensor.all_of(source), formats, all_gather, lambda count: None)[1]))
