"""Make the `MergeMark` of a PEFT model: whether merging changes its weights, and a sample of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.layout.adapters import Marked, MergeMark
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.models import lora
from checkpoint_engine.models.shadows import StandIns
from checkpoint_engine.models.weight import gather
from checkpoint_engine.sources.memory.computed import read
from checkpoint_engine.sources.memory.subclasses import is_quantised

_SAMPLE_ELEMENTS = 1 << 14


class MarkedPairs(list[tuple[str, Any]], Marked):
    """A list of a module's named tensors, with its merge mark and its config."""

    def __init__(
        self, pairs: Iterable[tuple[str, Any]], mark: MergeMark | None, config: ModelConfig = Marked.config
    ) -> None:
        super().__init__(pairs)
        self.mark, self.config = mark, config


class Merge(NamedTuple):
    """A module that is sent with adapters in it."""

    path: str
    result: Module
    layer: Any = None  # PEFT's layer that has the `adapters`. None for a module that a trained copy replaces.
    adapters: tuple[str, ...] = ()

    def zero_at_first(self) -> list[torch.Tensor] | None:
        """For plain LoRA, the factors that PEFT starts at zero: while they are, merging changes nothing."""
        layer, adapters = self.layer, list(self.adapters)
        if layer is None or lora.adapted_attribute(layer, adapters) is None:
            return None
        if any(adapter in layer.lora_variant for adapter in adapters):
            return None
        return [lora.factors_of(layer, adapter)[lora.kind_of(layer) != "Embedding"] for adapter in adapters]


def merged_sample(merges: list[Merge], stand_ins: StandIns) -> str | None:
    """The sample for a model's merged weights, or None if they equal the base's. Collective.

    The sample is empty unless the last layer has changed, since it would otherwise equal the base model's sample.
    """

    def any_change(some: list[Merge]) -> bool:
        factors = [(merge.path, merge.zero_at_first()) for merge in some]
        if any(found is None for _, found in factors):
            return True
        weights = [stand_ins.weight(path, factor) for path, found in factors for factor in found or ()]
        return any(bool(factor.any()) for factor in gather(weights))

    if not any_change(merges[-1:]):
        return "" if any_change(merges[:-1]) else None
    last = merges[-1]
    return "" if last.zero_at_first() is None else sample_of(last.path, last.result, stand_ins)


def sample_of(path: str, layer: Module, stand_ins: StandIns) -> str:
    """A digest of the first values that this rank holds of a layer's weight.

    Empty if it holds none, or they are quantised.
    """
    tensor = layer._parameters.get("weight")
    if tensor is None or is_quantised(tensor) or hasattr(tensor, "quant_state") or not is_wide(tensor.dtype):
        return ""
    pieces = stand_ins.weight(path, tensor).pieces
    if not pieces or pieces[0].tensor.is_meta:
        return ""
    values = read(pieces[0].tensor, next(Region.whole(pieces[0].tensor.shape).blocks(1, _SAMPLE_ELEMENTS)))
    return wire.digest(path, values.to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())
