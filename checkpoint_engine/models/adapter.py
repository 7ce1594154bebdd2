"""A PEFT model's LoRA adapter alone, for an engine that serves it beside the base model."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from checkpoint_engine.layout.adapters import SCALING, AdapterTensor, MergeMark
from checkpoint_engine.models import lora, rules
from checkpoint_engine.models.marking import MarkedPairs, sample_of
from checkpoint_engine.models.servable import refusal, servable_layers
from checkpoint_engine.models.shadows import StandIns
from checkpoint_engine.models.unwrapping import Unwrapper, without

_stored_paths: WeakKeyDictionary[Module, dict[str, str]] = WeakKeyDictionary()


class AdapterAlone:
    """A model's LoRA factors.

    The constructor is not collective, and raises if sending only the factors would lose anything.
    """

    def __init__(self, model: Module, exclude: list[str], served_as: str) -> None:
        self._served_as, self._stand_ins = served_as, StandIns()
        unwrapped = without(Unwrapper(self._stand_ins).unwrap(model), exclude)
        self._adapter, self._layers = servable_layers(unwrapped)
        if _stored_paths.get(model, {}).keys() != self._layers.keys():
            _stored_paths[model] = _paths_in_files(unwrapped, list(self._layers))
        self._paths = _stored_paths[model]

    def tensors(self) -> MarkedPairs:
        """The factors as they are sharded, and each layer's scaling."""
        pairs: list[tuple[AdapterTensor, Any]] = []
        for path, layer in self._layers.items():
            stored = self._paths[path]
            part = "lora_embedding_{}" if lora.kind_of(layer) == "Embedding" else "lora_{}.weight"
            for letter, factor in zip("AB", lora.factors_of(layer, self._adapter), strict=True):
                name = AdapterTensor(self._served_as, stored, part.format(letter))
                pairs.append((name, self._stand_ins.weight(path, factor).value))
            # The scaling is sent as the bits of a float64, so that `dtype=` cannot round it.
            scaling = torch.tensor(float(layer.scaling[self._adapter]), dtype=torch.float64, device="cpu")
            name = AdapterTensor(self._served_as, stored, SCALING, alias="" if stored == path else path)
            pairs.append((name, scaling.view(torch.int64)))
        path, last = next(reversed(self._layers.items()))
        mark = MergeMark(sample=sample_of(path, last.base_layer, self._stand_ins))
        return MarkedPairs(((str(name), value) for name, value in pairs), mark)


def _paths_in_files(model: Module, paths: list[str]) -> dict[str, str]:
    """Each layer's path in the checkpoint files.

    A layer that the files fuse or split is renamed by the rules that only rename, so it keeps the last component of its
    path.
    """
    weights = {f"{path}.weight": path for path in paths}
    if moved := rules.rearranged(model, weights):
        raise refusal(f"the model's files have {moved[0]!r} transposed or permuted")
    return {weights[name]: stored.removesuffix(".weight") for name, stored in rules.renamed(model, weights).items()}
