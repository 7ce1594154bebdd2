"""Give plain layers the parameters that Transformer Engine's have: norms within linear layers, and grouped experts.

The bridge knows those modules by their classes' names, so it converts these by the same rules. They cannot run.
"""

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.transformer_layer import TransformerLayer


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    pass


class _GroupedLinear(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.config, self.num_gemms = experts[0].config, len(experts)
        for number, expert in enumerate(experts):
            for name, parameter in expert.named_parameters():
                self.register_parameter(f"{name}{number}", parameter)


class TEColumnParallelGroupedLinear(_GroupedLinear):
    pass


class TERowParallelGroupedLinear(_GroupedLinear):
    pass


def _fuse_norm(layer, name, linear):
    if linear is not None and hasattr(norm := getattr(layer, name), "weight"):
        linear.__class__, linear.layer_norm_weight = TELayerNormColumnParallelLinear, norm.weight
        setattr(layer, name, torch.nn.Identity())


def as_transformer_engine(chunks):
    for module in [module for chunk in chunks for module in chunk.modules()]:
        if isinstance(module, TransformerLayer):
            _fuse_norm(module, "input_layernorm", getattr(module.self_attention, "linear_qkv", None))
            _fuse_norm(module, "pre_mlp_layernorm", getattr(module.mlp, "linear_fc1", None))
        elif isinstance(module, SequentialMLP):
            module.linear_fc1 = TEColumnParallelGroupedLinear([expert.linear_fc1 for expert in module.local_experts])
            module.linear_fc2 = TERowParallelGroupedLinear([expert.linear_fc2 for expert in module.local_experts])
            del module.local_experts
    return chunks
