"""Import this first. Megatron-Core and Megatron-Bridge then build, step and export models with no GPU.

No patch here touches a conversion.
"""

import builtins
import os
import re
import sys
import typing
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import typing_extensions

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", OTEL_SDK_DISABLED="true")
os.environ.update(GLOO_SOCKET_IFNAME="lo")
torch.set_num_threads(1)  # A process that has started OpenMP's threads cannot be forked.

if sys.version_info < (3, 12):
    typing.override = typing_extensions.override

# Each is the importing module, and then a package for GPUs that it imports with no guard.
_UNGUARDED = re.compile(
    r"megatron\.bridge\.((peft\.lora|models\.muse_glimmer|models\.gpt_full_te|diffusion)\S* transformer_engine"
    r"|diffusion\S* diffusers|(models\.conversion\.auto_bridge|models\.distillation_provider|training\S*) modelopt)"
)
_GPU_ONLY = (
    *("gradient_accumulation_fusion", "moe_grouped_gemm", "moe_permute_fusion", "moe_shared_expert_overlap"),
    *("apply_rope_fusion", "persist_layer_norm", "bias_activation_fusion", "masked_softmax_fusion"),
)


class _Absent(type):
    """A package of which every attribute is an empty class."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (), {})


def _import_bridge():
    """Imports that have a guard must see that a package is missing, so nothing is put into `sys.modules`."""
    real = builtins.__import__

    def lenient(name, scope=None, *args, **kwargs):
        if _UNGUARDED.match(f"{(scope or {}).get('__name__')} {name}"):
            return _Absent(name, (), {})
        return real(name, scope, *args, **kwargs)

    from megatron.core.extensions import transformer_engine

    transformer_engine.TEDotProductAttention = type("TEDotProductAttention", (), {})  # One model derives from it.
    with mock.patch.object(builtins, "__import__", lenient):
        import megatron.bridge.peft.lora  # noqa: F401


def _do_without_cuda():
    from megatron.bridge.peft import utils
    from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    plain = DotProductAttention.__init__  # Latent attention passes two options that only Transformer Engine's takes.
    DotProductAttention.__init__ = lambda *args, k_channels=0, v_channels=0, **kwargs: plain(*args, **kwargs)
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *args: self._get_emb_and_scale(length, offset)
    YarnRotaryEmbedding._set_cos_sin_cache = lambda *args, **kwargs: None
    for_prediction = (
        gpt_layer_specs.get_gpt_mtp_block_spec
    )  # The bridge always asks it for Transformer Engine's layers.
    gpt_layer_specs.get_gpt_mtp_block_spec = lambda *args, use_transformer_engine, **kwargs: for_prediction(
        *args, use_transformer_engine=False, **kwargs
    )
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
    utils.HAVE_TE = False  # The bridge takes Megatron's mocks of Transformer Engine for the real one.
    CudaRNGStatesTracker.fork = lambda *args: nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = mock.Mock
    torch.cuda.stream = nullcontext
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self


class _TorchOnTheCpu:
    """Stands for `torch` in the modules of Megatron's optimiser, which put their scalars on a GPU."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        return (lambda *args, device=None, **kwargs: found(*args, **kwargs)) if name in ("tensor", "zeros") else found


def _pose_as_a_gpu():
    """Megatron's optimiser also checks that parameters are on a GPU."""
    from megatron.core import utils
    from megatron.core.optimizer import clip_grads, optimizer

    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: type_of(self, *args) if args else type_of(self).replace(".", ".cuda.")
    clip_grads.torch = optimizer.torch = utils.torch = _TorchOnTheCpu()


def use_plain_layers(provider):
    """Have a provider build its model on the CPU, from layers that need no Transformer Engine."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    vars(provider).update(dict.fromkeys(_GPU_ONLY, False), use_cpu_initialization=True, perform_initialization=False)
    provider.transformer_layer_spec = partial(get_gpt_decoder_block_spec, use_transformer_engine=False)


_import_bridge()
_do_without_cuda()
_pose_as_a_gpu()
