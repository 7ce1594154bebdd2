"""Models as trainers have them, and what their own libraries make of them."""

import tempfile
from copy import deepcopy
from functools import partial

import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import tiny

LINEAR = ["q_proj", "v_proj", "o_proj"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

ADAPTED = {  # The model, then the options of each active adapter.
    "lora": ("llama", {"target_modules": "all-linear", "lora_alpha": 8}),
    "scalings": ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 3}}),
    "dora": ("llama", {"use_dora": True, "target_modules": [*LINEAR, "embed_tokens"]}),
    "several": ("llama", {}, {"r": 2, "target_modules": ["v_proj", "up_proj"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "experts": ("mixtral", EXPERTS),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "bias": ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
    "tokens": ("llama", {"trainable_token_indices": [3, 400]}),
    "vision": ("idefics3", {"target_modules": ["q_proj", "patch_embedding"]}),
}


def adapted(model, *adapters, **arguments):
    """With adapters that look trained."""
    import peft

    names = [f"a{number}" for number in range(len(adapters))]
    configs = [peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LINEAR, **own}) for own in adapters]
    model = peft.get_peft_model(model, configs[0], names[0], **arguments)
    for name, config in zip(names[1:], configs[1:], strict=True):
        model.add_adapter(name, config)
    model.base_model.set_adapter(names)
    return trained(model)


def trained(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
    return model


def build(label, dtype=torch.bfloat16, **changes):
    """One of `ADAPTED`, or of `tiny.CONFIGS`."""
    kind, *adapters = ADAPTED.get(label, [label])
    model = tiny.build(kind, dtype, **changes)
    return adapted(model, *adapters) if adapters else model


def merged(model):
    return deepcopy(model).merge_and_unload() if hasattr(model, "merge_and_unload") else model


def saved(model):
    """The tensors that PEFT and transformers would write."""
    with tempfile.TemporaryDirectory() as folder:
        merged(model).save_pretrained(folder, is_main_process=True)
        return {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}


def is_block(module):
    return type(module).__name__.endswith(("DecoderLayer", "EncoderLayer", "Block")) and "Moe" not in str(type(module))


def fsdp2(model, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    for module in [*filter(is_block, model.modules()), model]:
        fully_shard(module, **options)
    return model


def fsdp2_by_columns(model):
    from torch.distributed.tensor import Shard

    return fsdp2(model, shard_placement_fn=lambda p: Shard(p.ndim - 1 if p.shape[-1] % 2 == 0 else 0))


def fsdp2_after_a_forward_pass(model):
    model = fsdp2(model, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(torch.float16))
    model(torch.tensor([[1, 2, 3]]))
    return model


def fsdp1(model, **options):
    """FSDP1 flattens together only what has one dtype, and unless it keeps the parameters, one `requires_grad`."""

    factors = {module for name, module in model.named_modules() if ".lora_" in name and hasattr(module, "weight")}

    def policy(module, recurse, **_):
        return recurse or is_block(module) or module in factors

    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def checkpointed_and_compiled(model):
    apply_activation_checkpointing(model, check_fn=is_block)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    layers[0] = torch.compile(layers[0], backend="eager")
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "ddp": lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
    "fsdp1": fsdp1,
    "fsdp1 with its own parameters": partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
    "fsdp2 by columns": fsdp2_by_columns,
    "fsdp2 after a forward pass": fsdp2_after_a_forward_pass,
    "fsdp2, checkpointed and compiled": lambda model: checkpointed_and_compiled(fsdp2(model)),
}
