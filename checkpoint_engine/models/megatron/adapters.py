"""The bridge's LoRA, merged on each shard with the roundings of the bridge's own export. Only factors are gathered."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Identity, Module

from checkpoint_engine.errors import SourceError
from checkpoint_engine.models.lora import Delta, merged_piece
from checkpoint_engine.models.unwrapping import loaded_class
from checkpoint_engine.models.weight import Weight, gather
from checkpoint_engine.sources.shards import Piece

_LAYERS = "megatron.bridge.peft.lora_layers"
_PLAIN_ADAPTERS = ("LinearAdapter", "ParallelLinearAdapter", "GroupedExpertLinearAdapter")
_ADAPTED = re.compile(r"(.+)\.to_wrap\.weight(\d*)")  # Grouped experts have `weight0`, `weight1` and so on.


class Adapted(NamedTuple):
    """Where the adapter of one weight is."""

    path: str  # Of the layer that wraps the weight's module, in its chunk.
    chunk: int
    expert: int  # The weight's number among the grouped experts of this rank.

    @classmethod
    def of(cls, task: Any) -> "Adapted | None":
        match = _ADAPTED.fullmatch(task.param_name)
        return cls(match[1], task.vp_stage or 0, int(match[2] or 0)) if match else None

    @property
    def layer(self) -> tuple[int, str]:
        return self.chunk, self.path


def require_all_merged(places: Iterable[Adapted], chunks: list[Module], exclude: Sequence[str]) -> None:
    """Raises for an adapter that belongs to no weight which is sent, since its training would be lost."""
    known, excluded = {place.layer for place in places}, tuple(f"{name}." for name in exclude)
    for number, chunk in enumerate(chunks):
        for path, layer in chunk.named_modules():
            if "adapter" in layer._modules and (number, path) not in known and not f"{path}.".startswith(excluded):
                raise SourceError(
                    f"{path!r} has an adapter, but the checkpoint has no weight of that module to merge it into"
                )


class Adapter(NamedTuple):
    """One weight's LoRA factors as this rank holds them. Creating it makes no collective call."""

    down: Weight
    up: Weight
    scaling: float
    place: Adapted

    @classmethod
    def of(cls, place: Adapted, chunks: list[Module], base: Tensor, group: Any) -> "Adapter | None":
        """None while the adapter is disabled. `group` is the tensor-parallel group of the adapted layer."""
        layer: Any = chunks[place.chunk].get_submodule(place.path)
        if not getattr(layer, "_adapter_enabled", True):
            return None
        adapter = getattr(layer, "adapter", None)
        if not _is_plain_lora(layer, adapter):
            raise SourceError(
                f"{place.path!r} is a {type(layer).__name__} with a {type(adapter).__name__}, and only plain LoRA can "
                "be merged on the shards: publish bridge.export_hf_weights(chunks) instead"
            )
        down, up = layer.adapter.linear_in.weight, layer.adapter.linear_out.weight
        if (down.shape[-1], up.shape[-1]) != (base.shape[1], layer.adapter.dim):
            raise SourceError(f"the adapter of {place.path!r} is not sharded as its layer is, so it cannot be merged")
        factors = _rows_of(down, layer.adapter.dim, group, place.path), _rows_of(up, len(base), group, place.path)
        return cls(*factors, layer.adapter.alpha / layer.adapter.dim, place)


def _is_plain_lora(layer: Module, adapter: Any) -> bool:
    kinds = loaded_class(_LAYERS, "LoRALinear"), loaded_class(_LAYERS, "LoRATopKRouter")
    is_linear = isinstance(getattr(adapter, "activation", None), Identity | None)
    return isinstance(layer, kinds) and type(adapter).__name__ in _PLAIN_ADAPTERS and is_linear


def _rows_of(factor: Tensor, rows: int, group: Any, path: str) -> Weight:
    """A factor of which the shard needs `rows` rows. Either this rank has them, or the group divides them evenly."""
    *experts, own, columns = factor.shape
    if own == rows:
        return Weight.of(path, factor)
    if own * group.size() != rows:
        raise SourceError(f"the adapter of {path!r} is not sharded as its layer is, so it cannot be merged")
    shape, offset = (*experts, rows, columns), (*[0] * len(experts), own * group.rank(), 0)
    # A factor that was offloaded to the host goes back to the GPU for NCCL.
    device = torch.device("cuda") if factor.is_cpu and group.name() == "nccl" else factor.device
    return Weight(shape, factor.dtype, [Piece(factor.detach(), offset, shape)], device, (group,))


def merged(adapters: Mapping[str, Adapter], shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each adapted shard as a `Computed` tensor. Collective: one call for each group that divides factors."""
    layers = {adapter.place.layer: adapter for adapter in adapters.values()}  # Grouped experts share their adapter.
    wholes = iter(gather([factor for adapter in layers.values() for factor in (adapter.up, adapter.down)]))
    factors = {layer: (next(wholes), next(wholes)) for layer in layers}
    results = {}
    for name, adapter in adapters.items():
        expert, shard = adapter.place.expert, shards[name].detach()
        up, down = ((each[expert] if each.ndim == 3 else each).float() for each in factors[adapter.place.layer])
        delta = Delta(up, down, adapter.scaling, torch.float32)
        results[name] = merged_piece(delta, None, Piece(shard, (0, 0), shard.shape))
    return results
