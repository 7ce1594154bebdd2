"""Whether a PEFT model is its base model and one LoRA adapter that engines can add to that, and nothing more.

Only what is known to be safe is allowed, so an option or a kind of layer that PEFT adds later is refused.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import MISSING, fields
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.errors import SourceError, UsageError, name_some
from checkpoint_engine.models import lora
from checkpoint_engine.models.merging import adapters_in_use, is_peft_layer, is_peft_wrapper
from checkpoint_engine.models.shadows import child_path
from checkpoint_engine.models.unwrapping import is_pretrained, loaded_class

_MERGE = "Leave out adapter=, which merges it into the weights, and have requests name the base model"
_SAFE_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # Values of `init_lora_weights`.
_SAFE_OPTIONS = frozenset(
    (
        # These describe the adapter, or act only in training.
        *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        *("inference_mode", "runtime_config", "lora_dropout", "megatron_config", "megatron_core"),
        # These choose the layers, their ranks and their scalings.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
        # These act only with their value of `init_lora_weights`.
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
        # These leave the base as it is, and show in the layers of an adapter that is active.
        *("modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias", "use_dora", "use_bdlora"),
        *("alora_invocation_tokens", "arrow_config", "velora_config", "monteclora_config"),
        *("use_qalora", "qalora_group_size"),
    )
)
_top_names: Recent[tuple[type, str], set[str] | None] = Recent()


def refusal(cause: str) -> SourceError:
    return SourceError(f"{cause}, so an engine cannot serve the adapter beside the base. {_MERGE}")


def servable_layers(model: Module) -> tuple[str, dict[str, Any]]:
    """The name of an unwrapped model's active adapter, and PEFT's layers that have it, by their paths."""
    used: set[str] = set()
    layers, trained = {}, []
    for path, module in _without_adapters(model):
        for name, config in vars(module).get("peft_config", {}).items():  # An inactive one may have changed the base.
            _require_safe_options(name, config)
        if is_peft_wrapper(module):
            if not module.disable_adapters and module._adapters & set(module.active_adapters):
                raise refusal(f"the adapter trains {path!r} itself")
        elif is_peft_layer(module):
            if module.merged:
                raise SourceError(f"{path!r} has an adapter merged into its weight: call unmerge_adapter() first")
            for adapter in adapters_in_use(module, path):
                _require_plain_lora(module, adapter, path)
                used.add(adapter)
                layers[path] = module
        else:
            trained += [child_path(path, n) for n, p in module._parameters.items() if p is not None and p.requires_grad]
    if len(used) > 1:
        raise SourceError(f"the adapters {name_some(sorted(used))} are all active, but a request uses one. {_MERGE}")
    if not used:
        raise UsageError("adapter= needs a PEFT model with a LoRA adapter that is active and not merged")
    if trained and (trained := _in_architecture(model, trained)):
        raise SourceError(
            f"the base model's {name_some(list(map(repr, trained)))} can be trained, but adapter= sends only the LoRA "
            f"factors. {_MERGE}. If they never change, freeze them with requires_grad_(False)"
        )
    return used.pop(), layers


def _without_adapters(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All modules but those that hold adapters. A base layer has the path of what PEFT has put around it."""
    yield path, module
    if is_peft_layer(module) or is_peft_wrapper(module):
        for name in ("base_layer", "original_module", "token_adapter"):
            if (inner := module._modules.get(name)) is not None:
                yield from _without_adapters(inner, path)
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _without_adapters(child, child_path(path, name))


def _require_safe_options(adapter: str, config: Any) -> None:
    if not isinstance(config, loaded_class("peft.tuners.lora.config", "LoraConfig")):
        return  # If it is active, its layers are refused.
    for field in fields(config):
        if field.name in _SAFE_OPTIONS:
            continue
        value = getattr(config, field.name)
        if field.name == "init_lora_weights":
            is_safe = (value.lower() if isinstance(value, str) else value) in _SAFE_STARTS
        else:
            is_safe = value == (field.default if field.default_factory is MISSING else field.default_factory())
        if not is_safe:
            raise refusal(f"the adapter {adapter!r} has {field.name}={value!r}, which may change the base model")


def _require_plain_lora(layer: Any, adapter: str, path: str) -> None:
    """Engines add `B @ A * scaling` to a linear layer or an embedding, and nothing else."""
    computes = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    if lora.kind_of(layer) == "ParamWrapper":
        reason = "is on a bare parameter, such as fused experts"
    elif not computes.__module__.startswith("peft.tuners.lora.") or adapter not in layer.scaling:
        reason = f"is a {computes.__name__}, and not one of PEFT's LoRA layers"
    elif variant := getattr(layer, "lora_variant", {}).get(adapter):
        reason = f"is a {type(variant).__name__}"
    elif isinstance(layer, loaded_class(lora.LAYERS, "MultiheadAttention")):
        reason = "is on a whole attention module"
    elif lora.factors_of(layer, adapter)[0].ndim != 2:
        reason = "is on a convolution"
    elif layer.lora_bias.get(adapter):
        reason = "trains a bias"
    else:
        return
    raise refusal(f"the adapter of {path!r} {reason}")


def _in_architecture(model: Any, names: list[str]) -> list[str]:
    """Drop the parameters that were added to a transformers language model, since no engine has a value head."""
    stock = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None)
    if stock is None or not is_pretrained(model):
        return names

    def list_top_names() -> set[str] | None:
        with torch.device("meta"):
            made = stock(deepcopy(model.config))
        return None if made.get_output_embeddings() is None else {name.partition(".")[0] for name in made.state_dict()}

    own = _top_names.get((stock, model.config.to_json_string()), list_top_names)
    return [name for name in names if own is None or name.partition(".")[0] in own]
