"""Real models under FSDP2, against gathering them and then converting or merging. It needs transformers and PEFT."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.core_model_loading import revert_weight_conversion

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, peak_private_bytes
from checkpoint_engine.cli.bench.workloads import Worker, asking
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.models.tensors import model_tensors
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.sources.memory.fp8 import LocalTensor, quantise
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options as SourceOptions
from checkpoint_engine.sources.shards import Replicas

_RANK = 16


def rows(options: Options) -> Iterator[Row]:
    for adapted in (False, True):
        yield from run_ranks(2, _measure, options, adapted)[0]
    yield _fp8_bytes(meta_model(options.scale, dense=False))


def meta_model(scale: float, dense: bool) -> Any:
    """On the meta device: Qwen2.5-0.5B, or a mixture of experts of about its size."""
    hidden = max(64, round(896 * min(scale, 1) / 64) * 64)
    shared = {"hidden_size": hidden, "num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64}
    if dense:
        kind, layers, own = "qwen2", 24, {"intermediate_size": 4864, "tie_word_embeddings": True}
    else:
        kind, layers, own = "qwen3_moe", 7, {"num_experts": 32, "moe_intermediate_size": 768, "vocab_size": 32_000}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=round(layers * max(1, scale)), **shared, **own)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _trainer(model: Any, adapted: bool, ranks: int) -> Any:
    """Shard the model with FSDP2, with LoRA if `adapted`. Every weight is 1 once the adapter is merged."""
    model.to_empty(device="cpu").tie_weights()
    trainer = model
    if adapted:
        trainer = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear"))
    for name, parameter in trainer.named_parameters():
        parameter.data.fill_(0.125 if ".lora_" in name else 1 - _RANK / 64 if "base_layer.weight" in name else 1)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in [*model.model.layers, trainer]:
        fully_shard(module, mesh=mesh)
    return trainer


@torch.no_grad()
def _gathered(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The baseline: gather and merge one tensor at a time, with the libraries' own functions."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        whole = parameter.full_tensor()
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            a, b = (factor["default"].weight.full_tensor() for factor in (layer.lora_A, layer.lora_B))
            whole += (b @ a).mul_(layer.scaling["default"])
        name = name.replace(".base_layer.", ".")
        yield from revert_weight_conversion(model, {name: whole}).items() if ".experts." in name else [(name, whole)]


def _measure(options: Options, adapted: bool) -> list[Row]:
    torch.set_num_threads(1)
    model, steps = meta_model(options.scale, dense=adapted), count()
    shapes = {name: tuple(tensor.shape) for name, tensor in model_tensors(model) if isinstance(tensor, Tensor)}
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        ps.init_process_group()
        trainer = _trainer(model, adapted, ps.world_size)

        def publish() -> None:
            ps.publish(f"step-{next(steps)}", model_tensors(trainer), asking(worker, ps.rank))

        def gather_and_publish() -> None:
            ps.publish(f"step-{next(steps)}", _gathered(model), asking(worker, ps.rank), replicated=True)

        extra = peak_private_bytes(publish)
        for run in (publish, gather_and_publish):
            run()
            worker.call("check", 1)
        times = best_of(options.repeats, publish, gather_and_publish)
    largest = max(parameter.to_local().nbytes for parameter in trainer.parameters())
    name, work = ("a LoRA model", "merge") if adapted else ("fused experts", "convert")
    return [
        Row(f"publish {name}, 2 FSDP ranks", times[0], f"gather, {work}, publish", times[1], 3, higher_is_better=True),
        Row("its extra memory", extra / 1e6, "the largest shard", largest / 1e6, 2, "MB"),
    ]


def _fp8_bytes(model: Any) -> Row:
    """Count the bytes of one layer's projections and experts in FP8, with blocks of 128 by 128."""
    layer = (pair for pair in model_tensors(model) if ".layers.0." in pair[0] and pair[0].endswith("proj.weight"))
    wide = TensorSource(Holdings(), SourceOptions(), Replicas(0, 1))
    wide.place((name, torch.ones_like(tensor, device="cpu")) for name, tensor in layer if isinstance(tensor, Tensor))
    formats = dict.fromkeys(wide.names, Fp8Format(128, 128, "_scale_inv"))
    quantised = TensorSource(Holdings(), SourceOptions(), Replicas(0, 1))
    quantised.place(quantise(LocalTensor.all_of(wide), formats, lambda blob: [blob], lambda done: None)[1])
    sent, whole = quantised.nbytes, wide.nbytes
    return Row("a layer in FP8, with its scales", sent / 1e6, "in bfloat16", whole / 1e6, 0.52, "MB")
