"""LoRA and DoRA merged on shards, a tile at a time, with the roundings of PEFT's own `merge`.

Only the adapter's two small factors are gathered. Each rank keeps what its pieces need of them.
"""

from collections.abc import Callable
from functools import partial
from math import frexp
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.layout.regions import Region
from checkpoint_engine.models.shadows import shadow
from checkpoint_engine.models.unwrapping import loaded_class
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory.computed import Computed, read, tiles
from checkpoint_engine.sources.shards import Piece

LAYERS = "peft.tuners.lora.layer"
_MERGING = ("merge", "get_delta_weight")


class Delta(NamedTuple):
    """`left @ right * scaling`, rounded to `dtype`. For experts, both have a first dimension more."""

    left: Tensor
    right: Tensor
    scaling: float
    dtype: torch.dtype
    widened: bool = True  # Whether 16-bit factors are multiplied in float32 on the CPU.

    def cut(self, region: Region) -> "Delta":
        *stack, rows, columns = region.slices
        return self._replace(left=self.left[(*stack, rows)], right=self.right[(*stack, slice(None), columns)])

    def for_piece(self, piece: Piece) -> "Delta":
        """A copy of the slices that one piece needs, so that the gathered factors can be freed."""
        left, right, *_ = self.cut(piece.region)
        device = piece.tensor.device
        dtype = torch.promote_types(left.dtype, torch.float32) if device.type == "cpu" and self.widened else left.dtype
        own = partial(Tensor.to, device=device, dtype=dtype, copy=True, memory_format=torch.contiguous_format)
        if dtype is torch.float32 and frexp(self.scaling)[0] == 0.5:  # A power of two: this is exact, and saves a pass.
            return self._replace(left=own(left).mul_(self.scaling), right=own(right), scaling=1)
        return self._replace(left=own(left), right=own(right))

    def added_to(self, tensor: Tensor, region: Region) -> Tensor:
        """A region of `tensor` plus the delta, as a new tensor in the wider of the two dtypes."""
        left, right, scaling, dtype, _ = self.cut(region)
        delta = torch.matmul(left, right)
        delta = (delta if scaling == 1 else delta.mul_(scaling)).to(dtype)
        return delta.to(torch.promote_types(dtype, tensor.dtype)).add_(read(tensor, region))


def kind_of(layer: Any) -> str | None:
    """Which of PEFT's three plain LoRA layers this is, if it merges as they do."""
    for kind in ("Linear", "Embedding", "ParamWrapper"):
        cls = loaded_class(LAYERS, kind)
        if isinstance(layer, cls) and all(getattr(type(layer), m) is getattr(cls, m) for m in _MERGING):
            return kind
    return None


def adapted_attribute(layer: Any, adapters: list[str]) -> str | None:
    """The one parameter of its base layer that `merged` can make. None if the merge must be left to PEFT."""
    kind, dora = kind_of(layer), loaded_class("peft.tuners.lora.variants", "DoraLinearVariant")
    if kind is None or any(layer.lora_bias.get(adapter) for adapter in adapters):
        return None
    variants = [variant for adapter, variant in getattr(layer, "lora_variant", {}).items() if adapter in adapters]
    if not all(isinstance(variant, dora) for variant in variants):
        return None
    if kind == "ParamWrapper" and layer.num_experts > 1 and not hasattr(type(layer), "get_delta_factors"):
        return None
    attribute: str = layer.parameter_name if kind == "ParamWrapper" else "weight"
    return attribute if attribute in layer.base_layer._parameters else None


def factors_of(layer: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """A and B, as the layer holds them."""
    if kind_of(layer) == "Embedding":
        return layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight


def tensors_of(layer: Any, adapter: str) -> list[Tensor]:
    """A, B, and DoRA's magnitudes if there are any."""
    magnitudes = [layer.lora_magnitude_vector[adapter].weight] if adapter in layer.lora_magnitude_vector else []
    return [*factors_of(layer, adapter), *magnitudes]


def merged(layer: Any, adapters: list[str], base: Weight, whole: Callable[[Tensor], Tensor]) -> Weight:
    """The base weight with the adapters merged in.

    This is collective if the layer is sharded. `whole` gathers one of the adapters' tensors.
    """
    result, kind = base, kind_of(layer)
    transposed = kind == "Embedding" or getattr(layer, "fan_in_fan_out", False)
    for adapter in adapters:
        a, b, *magnitude = map(whole, tensors_of(layer, adapter))
        left, right = (a.T, b.T) if transposed else (b, a)
        if stacked := kind == "ParamWrapper" and layer.num_experts > 1:
            left, right = _experts_factors(layer, adapter, a, b)
        rounded_first = kind != "Linear" and not magnitude
        delta = Delta(left, right, float(layer.scaling[adapter]), base.dtype if rounded_first else b.dtype, not stacked)
        gains = None
        if magnitude:
            norms = _norms(base, delta, across=0 if transposed else 1)
            gains = (magnitude[0].to(norms.device).view_as(norms) / norms).expand(base.shape)
        result = result.map(partial(merged_piece, delta, gains))
    return result


def _experts_factors(layer: Any, adapter: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Have PEFT split the two shared matrices into each expert's factors.

    PEFT casts them to the base weight's dtype, so it is shown an empty base weight of the factors' own dtype.
    """

    def holding(name: str, factor: Tensor) -> torch.nn.Module:
        holder = getattr(layer, name)
        return shadow(holder, {adapter: shadow(holder[adapter], {"weight": factor})})

    base = shadow(layer.base_layer, {layer.parameter_name: a.new_empty(0)})
    whole: Any = shadow(layer, {"lora_A": holding("lora_A", a), "lora_B": holding("lora_B", b), "base_layer": base})
    left, right, _ = whole.get_delta_factors(adapter)
    return left, right


def _norms(base: Weight, delta: Delta, across: int) -> Tensor:
    """For DoRA: the length of each row or column of the base weight plus the delta, whoever holds its parts."""
    size = [1 if dim == across else length for dim, length in enumerate(base.shape)]
    # In float64, the square root gives back exactly a norm that only one piece contributed to.
    squares = torch.zeros(size, dtype=torch.float64, device=base.device)
    dtype = torch.promote_types(base.dtype, delta.dtype)
    for piece in base.pieces:
        own = Computed(piece.tensor, partial(delta.for_piece(piece).added_to, piece.tensor), dtype=dtype)
        into = squares.narrow(1 - across, piece.offset[1 - across], own.shape[1 - across])
        for tile in tiles(own):
            values = read(own, tile).to(torch.promote_types(dtype, torch.float32))
            norms = torch.linalg.vector_norm(values, dim=across, keepdim=True).to(squares)
            into.narrow(1 - across, tile.start[1 - across], tile.size[1 - across]).add_(norms.square())
    return base.summed(squares).sqrt().to(dtype)


def merged_piece(delta: Delta, gains: Tensor | None, piece: Piece) -> Tensor:
    tensor, own = piece.tensor, delta.for_piece(piece)
    if gains is not None:  # Of an expanded tensor, only one row or column is moved.
        lean = gains[piece.region.slices][tuple(slice(None if stride else 1) for stride in gains.stride())]
        gains = lean.to(tensor.device).expand(tensor.shape)

    def compute(region: Region) -> Tensor:
        values = own.added_to(tensor, region)
        return (values if gains is None else gains[region.slices] * values).to(tensor.dtype)

    return Computed(tensor, compute)
