"""transformers 5's rules for loading a model's files, and how they are run backwards."""

import sys
from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.models.unwrapping import is_pretrained, loaded_class

_LOADING = "transformers.core_model_loading"
_CUTS = ("Chunk", "Split", "Concatenate", "MergeModulelist", "SplitModulelist")  # These keep rows in their order.


def apply_to(model: Module) -> bool:
    """False for other models, and for releases that convert nothing."""
    return is_pretrained(model) and hasattr(sys.modules.get(_LOADING), "revert_weight_conversion")


def reverted(model: Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the module's tensors, as the released files of its architecture have them."""
    return _revert(model, list(map(_unconditional, _rules_of(model))), tensors)


def renamed(model: Module, names: Collection[str]) -> dict[str, str]:
    """What the files call each of these tensors, by the rules that only rename."""
    if not apply_to(model):
        return {name: name for name in names}
    tokens = {name: torch.empty(0, device="meta") for name in names}
    renamings = [rule for rule in _rules_of(model) if not hasattr(rule, "operations")]
    found = {id(token): name for name, token in _revert(model, renamings, dict(tokens)).items()}
    return {name: found.get(id(token), name) for name, token in tokens.items()}


def rearranged(model: Module, names: Collection[str], in_place: bool = False) -> list[str]:
    """Those of these tensors whose elements the files have in another order; with `in_place`, under the same name."""
    found: list[str] = []
    for rule in _rules_of(model) if apply_to(model) else ():
        kinds = map(type, getattr(rule, "operations", ()))
        if any(kind.__module__ == _LOADING and kind.__name__ not in _CUTS for kind in kinds):
            backwards = _remade(rule, rule._original_target_patterns, rule._original_source_patterns, rule.operations)
            for name in names:
                stored, pattern = backwards.rename_source_key(name)
                found += [name] * (pattern is not None and (stored == name or not in_place))
    return found


def _rules_of(model: Module) -> list[Any]:
    """Those that loaded the model, or else the ones that `save_pretrained` assumes."""
    rules = getattr(model, "_weight_conversions", None)
    # `load_adapter` leaves the rules of the adapter's files in place of the model's.
    if rules is None or any("base_model" in p or "lora_" in p for rule in rules for p in rule.source_patterns):
        usual = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model, add_legacy=False)
        return [rule for rule in usual if not isinstance(rule, loaded_class(_LOADING, "PrefixChange"))]
    return list(rules)


def _unconditional(rule: Any) -> Any:
    """A rule that transposes only a tensor of another shape than the module's would never do so on the way back.

    It is there for the released files, whose layout engines expect, so the way back must always transpose.
    """
    steps = getattr(rule, "operations", ())
    if not any(getattr(step, "check_dims", False) for step in steps):
        return rule
    always = [type(step)(step.dim0, step.dim1) if getattr(step, "check_dims", False) else step for step in steps]
    return _remade(rule, rule._original_source_patterns, rule._original_target_patterns, always)


def _remade(rule: Any, sources: list[str], targets: list[str], steps: list[Any]) -> Any:
    """A new rule that applies to the same part of the model."""
    made = type(rule)(sources, targets, steps)
    made.scope_prefix, made.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
    return made


def _revert(model: Module, rules: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not rules:
        return tensors
    with_rules = object.__new__(type(model))
    vars(with_rules).update(vars(model), _weight_conversions=rules)
    results: dict[str, Tensor] = sys.modules[_LOADING].revert_weight_conversion(with_rules, tensors)
    return results
