"""A LoRA adapter on its way into a worker of any engine: first its layers' sizes, and then its factors."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout.adapters import SCALING, AdapterTensor
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Weights


class AdaptedLayer(NamedTuple):
    name: str  # As the model's files call it.
    alias: str  # As the trainer's module calls it. An engine's loader may rename the first to this by hand.
    parts: tuple[str, str]  # PEFT's names for the factors A and B.
    rank: int
    inputs: int
    outputs: int

    def wrong_size(self) -> MismatchError:
        return MismatchError(f"the adapter of {self.name!r} is for a layer of another size than the engine's")


class IncomingAdapter:
    """Making this raises unless the checkpoint is all of one adapter, and of a rank that the engine has room for.

    Attributes:
        name: The one that requests use.
        rank: The largest of its layers'.
    """

    def __init__(self, name: str, catalogue: Catalogue, selected: Ints | None, max_rank: int) -> None:
        if selected is not None:
            raise UsageError("an adapter is replaced whole, so only= cannot be used")
        self.name, self.layers = name, _layers_of(name, catalogue)
        self.rank = max(layer.rank for layer in self.layers)
        if self.rank > max_rank:
            raise MismatchError(
                f"the adapter has rank {self.rank}, but the engine's --max-lora-rank is {max_rank}: start the engine "
                "with a larger one, or publish the model merged"
            )
        self._received: dict[tuple[str, str], Tensor] = {}

    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            if parsed := AdapterTensor.parse(name):
                self._received[parsed.layer, parsed.part] = tensor.to("cpu", copy=True)

    def factors(self, dtype: torch.dtype) -> Iterator[tuple[AdaptedLayer, Tensor, Tensor]]:
        """Each layer with its A and B, on the host. Engines have one scaling for all layers, so it is put into B."""
        for layer in self.layers:
            a, b, scaling = (self._received[layer.name, part] for part in (*layer.parts, SCALING))
            yield layer, a.to(dtype), (b.float() * float(scaling.view(torch.float64))).to(dtype)


def _layers_of(adapter: str, catalogue: Catalogue) -> list[AdaptedLayer]:
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    aliases: dict[str, str] = {}
    for name, shape in zip(catalogue.names, catalogue.shapes, strict=True):
        if (parsed := AdapterTensor.parse(name)) is None or parsed.adapter != adapter:
            raise MismatchError(f"{name!r} is no tensor of the adapter {adapter!r}, and must go apart from it")
        factors = shapes.setdefault(parsed.layer, {})
        if parsed.part == SCALING:
            aliases[parsed.layer] = parsed.alias or parsed.layer
        else:
            factors[parsed.part] = shape
    if lacking := [layer for layer, factors in shapes.items() if len(factors) != 2 or layer not in aliases]:
        raise MismatchError(f"the adapter has only some tensors of {name_some(lacking)}")
    layers = []
    for layer, factors in shapes.items():
        (a, (rank, inputs)), (b, (outputs, _)) = sorted(factors.items())
        layers.append(AdaptedLayer(layer, aliases[layer], (a, b), rank, inputs, outputs))
    return layers
