"""Where an adapter's layers go in an SGLang model, and their factors in the form that its memory pool takes.

SGLang's own reading of an adapter needs one rank for all layers, and skips, misplaces or fails on a fused layer of
which only some projections are adapted. So the factors are stacked here, with zeros for all that the adapter lacks.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.utils import get_stacked_multiply, get_target_module_name
from torch import Tensor

from checkpoint_engine.engines.incoming_adapter import AdaptedLayer, IncomingAdapter
from checkpoint_engine.errors import MismatchError, name_some

_FUSED = {  # A layer of a checkpoint, and the slices that it is of a layer of SGLang's.
    "q_proj": ("qkv_proj", range(1)),
    "k_proj": ("qkv_proj", range(1, 2)),
    "v_proj": ("qkv_proj", range(2, 3)),
    "qkv_proj": ("qkv_proj", range(3)),
    "gate_proj": ("gate_up_proj", range(1)),
    "up_proj": ("gate_up_proj", range(1, 2)),
    "gate_up_proj": ("gate_up_proj", range(2)),
    "q_a_proj": ("fused_qkv_a_proj_with_mqa", range(1)),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj_with_mqa", range(1, 2)),
    "in_proj_qkv": ("in_proj_qkvz", range(3)),
    "in_proj_z": ("in_proj_qkvz", range(3, 4)),
}
_CONTAINERS = {"model", "language_model", "text_model"}  # Files and SGLang nest a language model in these at will.


@dataclass(frozen=True)
class _Target:
    """A layer that SGLang has wrapped for adapters. Its sizes are those before it is divided among workers."""

    name: str  # That of its buffer in the memory pool.
    block: int | None  # The number of its decoder layer. None for the embedding and the head.
    inputs: int
    slices: tuple[int, ...]  # The outputs of each projection that is fused in it. Each has an A of its own.


class Placement:
    """Making this raises unless the engine will apply each of the adapter's layers. `manager` is a `LoRAManager`."""

    def __init__(self, manager: Any, incoming: IncomingAdapter) -> None:
        self._manager, self._incoming = manager, incoming
        self._places: dict[AdaptedLayer, tuple[_Target, range]] = {}
        targets, modules = dict(_targets(manager)), dict(manager.base_model.named_modules())
        elsewhere = tuple(f"{_short(path)}." for path, module in modules.items() if isinstance(module, PPMissingLayer))
        permutes = any(hasattr(module, "permute_qk_weight_for_rotary") for module in modules.values())
        unknown = []
        for layer in incoming.layers:
            paths = [_short(layer.name), _short(layer.alias)]
            if place := next(filter(None, (_find(path, targets) for path in paths)), None):
                target, run = self._places[layer] = place
                if (layer.inputs, layer.outputs) != (target.inputs, sum(target.slices[number] for number in run)):
                    raise layer.wrong_size()
                if permutes and target.name == "qkv_proj" and run.start < 2:
                    raise MismatchError(f"the engine holds {layer.name!r} permuted: publish the model merged")
            elif not any(f"{path}.".startswith(elsewhere) for path in paths):
                unknown.append(repr(layer.name))
        if unknown:
            raise MismatchError(
                f"the engine applies no adapter to {name_some(unknown)}: start it with --lora-target-modules all, and "
                "if that does not cover them, publish the model merged"
            )

    def build(self, lora_id: str) -> Any:
        """The `LoRAAdapter`, once all tensors have come."""
        manager, rank, dtype = self._manager, self._incoming.rank, self._manager.dtype
        stacked: dict[_Target, tuple[Tensor, Tensor]] = {}
        for layer, a, b in self._incoming.factors(dtype):
            if layer not in self._places:
                continue  # It is another pipeline stage's.
            target, run = self._places[layer]
            if target not in stacked:
                stacked[target] = (
                    torch.zeros(len(target.slices), rank, target.inputs, dtype=dtype, device="cpu"),
                    torch.zeros(sum(target.slices), rank, dtype=dtype, device="cpu"),
                )
            stacked[target][0][run.start : run.stop, : layer.rank] = a
            stacked[target][1].narrow(0, sum(target.slices[: run.start]), layer.outputs)[:, : layer.rank] = b
        names = sorted({target.name for target in stacked})
        config = LoRAConfig.from_dict({"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": names})
        adapter = LoRAAdapter(lora_id, config, manager.base_hf_config, manager.load_config, manager.lora_backend)
        for target, (a, b) in stacked.items():
            weights = adapter.embedding_layers if target.block is None else adapter.layers[target.block].weights
            weights.update({f"{target.name}.lora_A.weight": a.flatten(0, 1), f"{target.name}.lora_B.weight": b})
        return adapter


def _short(path: str) -> str:
    return ".".join(word for word in path.split(".") if word not in _CONTAINERS)


def _find(path: str, targets: dict[str, _Target]) -> tuple[_Target, range] | None:
    if path in targets and len(targets[path].slices) == 1:
        return targets[path], range(1)
    parent, _, leaf = path.rpartition(".")
    fused, run = _FUSED.get(leaf, ("", range(0)))
    target = targets.get(f"{parent}.{fused}")
    return (target, run) if target and run.stop <= len(target.slices) else None


def _targets(manager: Any) -> Iterator[tuple[str, _Target]]:
    """Two layers of one decoder layer that share a buffer are left out, since each would apply the other's adapter."""
    if embedding := manager.embed_tokens_module:
        yield "embed_tokens", _Target("embed_tokens", None, embedding.vocab_size, (embedding.embed_dim,))
    if head := manager.lm_head_module:
        yield "lm_head", _Target("lm_head", None, head.embed_dim, (head.vocab_size,))
    for block, wrappers in enumerate(manager.lora_modules):
        names = {
            path: get_target_module_name(path, manager.target_modules)
            for path, wrapper in wrappers.items()
            if isinstance(wrapper, BaseLayerWithLoRA) and not isinstance(wrapper, FusedMoEWithLoRA)
        }
        users = Counter(names.values())
        for path, name in names.items():
            slices = _slices(wrappers[path])
            if users[name] == 1 and len(slices) == get_stacked_multiply(name, manager.base_model):
                yield _short(path), _Target(name, block, wrappers[path].base_layer.input_size, slices)


def _slices(wrapper: Any) -> tuple[int, ...]:
    layer = wrapper.base_layer
    if hasattr(layer, "total_num_kv_heads"):  # Its own sizes include KV heads that are replicated across workers.
        heads = layer.total_num_kv_heads
        return layer.total_num_heads * layer.head_size, heads * layer.head_size, heads * layer.v_head_size
    if first := getattr(wrapper, "first_output_dim", 0):
        return first, layer.output_size - first
    return tuple(getattr(layer, "output_sizes", None) or [layer.output_size])
