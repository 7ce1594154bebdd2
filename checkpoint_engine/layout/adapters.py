"""The names in a checkpoint that is one LoRA adapter. They say all about it, so any later `update` can deliver it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SCALING = "lora_scaling"
"""Beside each layer's two factors: the bits of a float64, as an int64."""

_NAME = re.compile(r"lora:(.+):([^:]+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_scaling)", re.DOTALL)


class AdapterTensor(NamedTuple):
    """Such as `lora:policy:model.layers.0.self_attn.q_proj.lora_A.weight`."""

    adapter: str  # The name that requests use.
    layer: str
    part: str

    def __str__(self) -> str:
        return f"lora:{self.adapter}:{self.layer}.{self.part}"

    @classmethod
    def parse(cls, name: str) -> "AdapterTensor | None":
        return cls(*match.groups()) if (match := _NAME.fullmatch(name)) else None


def adapter_in(names: Sequence[str]) -> str | None:
    """The name of the adapter that a checkpoint is. None for a model's weights."""
    first = AdapterTensor.parse(names[0]) if names else None
    return first.adapter if first else None
