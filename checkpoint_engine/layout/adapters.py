"""How a checkpoint describes LoRA. An adapter is encoded wholly in tensor names, so any `update` can deliver it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.layout.config import ModelConfig

SCALING = "lora_scaling"
"""The tensor that is sent beside each layer's two factors. It holds the bits of a float64, as an int64."""

_NAME = re.compile(r"lora:(.+):([^:]+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_scaling)(?:=([^:]+))?", re.S)


class AdapterTensor(NamedTuple):
    """A parsed tensor name, such as `lora:policy:model.layers.0.self_attn.q_proj.lora_A.weight`."""

    adapter: str  # The name that requests use.
    layer: str  # As the model's files call it.
    part: str
    alias: str = ""  # Set only on the scaling: the layer's name in the trainer's module, if that differs.

    def __str__(self) -> str:
        return f"lora:{self.adapter}:{self.layer}.{self.part}" + (self.alias and f"={self.alias}")

    @classmethod
    def parse(cls, name: str) -> "AdapterTensor | None":
        return cls(*match.groups("")) if (match := _NAME.fullmatch(name)) else None


def adapter_in(names: Sequence[str]) -> str | None:
    """The adapter's name, if these are the tensor names of a LoRA adapter. None for a model's weights."""
    first = AdapterTensor.parse(names[0]) if names else None
    return first.adapter if first else None


class MergeMark(wire.Message):
    """Detects a LoRA adapter that would be applied twice, on top of weights that it is already merged into.

    A checkpoint that was read from a PEFT model has one. An adapter fits weights with something merged into them only
    if the two samples are equal: then the trainer has made those weights its base, as ReLoRA does.
    """

    merged: tuple[str, ...] = ()  # The `ending` of each tensor that an adapter has changed.
    # A digest of some values of the last adapted layer: of its merged weight, or of its base weight if only the adapter
    # is sent.
    sample: str = ""

    @classmethod
    def joined(cls, marks: Sequence["MergeMark"]) -> "MergeMark":
        """Combine the marks of all ranks into the checkpoint's mark."""
        samples = sorted({mark.sample for mark in marks} - {""})
        merged = tuple(sorted({name for mark in marks for name in mark.merged}))
        return cls(merged=merged, sample=wire.digest(*samples) if len(samples) > 1 else "".join(samples))

    def left_by(self, only: Iterable[str] | None) -> str:
        """The sample that a worker records after loading `only`, or everything.

        Empty if no loaded tensor has an adapter merged in.
        """
        if not self.merged or (only is not None and set(self.merged).isdisjoint(map(ending, only))):
            return ""
        return self.sample or "unknown"


class Marked:
    """A base class for a module's tensors, which have these attributes once they have been read to their end."""

    mark: MergeMark | None = None
    config = ModelConfig()


def ending(name: str) -> str:
    """The end of a name without its numbers, such as `q_proj.weight`. It is the same for all layers and experts."""
    return ".".join([word for word in name.split(".") if not word.isdigit()][-2:])
