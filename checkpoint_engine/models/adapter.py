"""A PEFT model's LoRA adapter alone, for an engine that serves it beside the base model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.errors import SourceError, UsageError, name_some
from checkpoint_engine.layout.adapters import SCALING, AdapterTensor
from checkpoint_engine.models import lora
from checkpoint_engine.models.merging import adapters_in_use, is_peft_layer, is_peft_wrapper
from checkpoint_engine.models.shadows import StandIns
from checkpoint_engine.models.unwrapping import loaded_class

_MERGE = "Leave out adapter=, and it is merged into the weights"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")  # Initialisations that subtract from the base weights.


def adapter_tensors(model: Module, served_as: str, stand_ins: StandIns) -> Iterator[tuple[str, Any]]:
    """The factors as they are sharded, and each layer's scaling. `model` has been unwrapped."""
    used: set[str] = set()
    for path, layer in _peft_layers(model):
        for adapter in adapters_in_use(layer, path):
            used.add(adapter)
            _require_servable(layer, adapter, path, getattr(model, "peft_config", {}).get(adapter))
            prefix = "lora_embedding_{}" if lora.kind_of(layer) == "Embedding" else "lora_{}.weight"
            for letter, factor in zip("AB", lora.factors_of(layer, adapter), strict=True):
                yield str(AdapterTensor(served_as, path, prefix.format(letter))), stand_ins.weight(path, factor).value
            # As the bits of a float64, which no `dtype=` rounds.
            scaling = torch.tensor(float(layer.scaling[adapter]), dtype=torch.float64, device="cpu").view(torch.int64)
            yield str(AdapterTensor(served_as, path, SCALING)), scaling
    if len(used) > 1:
        raise SourceError(f"the adapters {name_some(sorted(used))} are all active, but a request uses one. {_MERGE}")
    if not used:
        raise UsageError("adapter= needs a PEFT model with a LoRA adapter that is active and not merged")


def _peft_layers(model: Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        held: Any = module
        if is_peft_wrapper(module) and not held.disable_adapters and held._adapters & set(held.active_adapters):
            raise SourceError(
                f"the adapter trains {path!r} itself, which an engine cannot serve beside the base. {_MERGE}"
            )
        if is_peft_layer(module):
            yield path, module


def _require_servable(layer: Any, adapter: str, path: str, config: Any) -> None:
    """Engines add `B @ A * scaling` to a linear layer or an embedding, and nothing else."""
    if lora.kind_of(layer) == "ParamWrapper":
        reason = "is on a bare parameter, such as fused experts"
    elif adapter not in getattr(layer, "scaling", ()) or not isinstance(layer, loaded_class(lora.LAYERS, "LoraLayer")):
        reason = "is not LoRA"
    elif variant := getattr(layer, "lora_variant", {}).get(adapter):
        reason = f"is a {type(variant).__name__}"
    elif lora.factors_of(layer, adapter)[0].ndim != 2:
        reason = "is on a convolution"
    elif layer.lora_bias.get(adapter) or getattr(config, "bias", "none") != "none":
        reason = "trains a bias"
    elif str(start := getattr(config, "init_lora_weights", "")).lower().startswith(_CHANGE_THE_BASE):
        reason = f"has changed the base weights, by init_lora_weights={start!r}"
    else:
        return
    raise SourceError(f"the adapter of {path!r} {reason}, so an engine cannot serve it beside the base. {_MERGE}")
