"""transformers 5's rules for loading a model's files, and how they are run backwards."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.errors import SourceError
from checkpoint_engine.models.conversions import Conversion
from checkpoint_engine.models.unwrapping import is_pretrained, loaded_class

_LOADING = "transformers.core_model_loading"
_CUTS = ("Chunk", "Split", "Concatenate", "MergeModulelist", "SplitModulelist")  # These keep rows in their order.


def apply_to(model: Module) -> bool:
    """Whether the model is one of transformers', in a release that has conversion rules."""
    return is_pretrained(model) and hasattr(sys.modules.get(_LOADING), "revert_weight_conversion")


def conversion_of(model: Module, tensors: Mapping[str, Any]) -> Conversion:
    """From a module's tensors to those of its checkpoint files."""
    try:
        return Conversion(partial(_reverted, model) if apply_to(model) else None, tensors)
    except Exception as error:
        # Some quantisers' rules have no reverse. An engine cannot tell the module's layout from the files' by its name.
        if getattr(model, "hf_quantizer", None) is not None and not rearranged(model, tensors, in_place=True):
            return Conversion(None, tensors)
        raise SourceError(
            f"transformers cannot turn this {type(model).__name__}'s tensors into those of its checkpoint ({error!r}): "
            "pass a folder, or convert= with a function that names and lays them out as the engine's own files are"
        ) from error


def _reverted(model: Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The module's tensors, as the released files of its architecture have them."""
    return _revert(model, list(map(_reversible, _rules_of(model))), tensors)


def renamed(model: Module, names: Collection[str]) -> dict[str, str]:
    """What the files call each of these tensors, by the rules that only rename."""
    if not apply_to(model):
        return {name: name for name in names}
    tokens = {name: torch.empty(0, device="meta") for name in names}
    renamings = [rule for rule in _rules_of(model) if not hasattr(rule, "operations")]
    found = {id(token): name for name, token in _revert(model, renamings, dict(tokens)).items()}
    return {name: found.get(id(token), name) for name, token in tokens.items()}


def rearranged(model: Module, names: Collection[str], in_place: bool = False) -> list[str]:
    """The names of the tensors that the files store transposed or permuted.

    With `in_place`, only those that have the same name in the files.
    """
    rules = _rearranging(model)
    return [name for name in names if any(_matches(backwards, name, in_place) for _, backwards in rules)]


def in_files_order(model: Module, pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Transpose or permute each whole tensor that the files store that way under the same name.

    Others are unchanged.
    """
    rules = _rearranging(model)
    for name, tensor in pairs:
        own = [_reversible(rule) for rule, backwards in rules if _matches(backwards, name, in_place=True)]
        yield from _revert(model, own, {name: tensor}).items()


def _rearranging(model: Module) -> list[tuple[Any, Any]]:
    """Each rule that transposes or permutes, and one that matches the module's names as its reverse would."""
    return [
        (rule, _remade(rule, rule._original_target_patterns, rule._original_source_patterns, rule.operations))
        for rule in (_rules_of(model) if apply_to(model) else ())
        if any(k.__module__ == _LOADING and k.__name__ not in _CUTS for k in map(type, getattr(rule, "operations", ())))
    ]


def _matches(backwards: Any, name: str, in_place: bool) -> bool:
    stored, pattern = backwards.rename_source_key(name)
    return pattern is not None and (stored == name or not in_place)


def _rules_of(model: Module) -> list[Any]:
    """The rules that loaded the model, or else the ones that `save_pretrained` assumes."""
    rules = getattr(model, "_weight_conversions", None)
    # `load_adapter` leaves the rules of the adapter's files in place of the model's.
    if rules is None or any("base_model" in p or "lora_" in p for rule in rules for p in rule.source_patterns):
        usual = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model, add_legacy=False)
        return [rule for rule in usual if not isinstance(rule, loaded_class(_LOADING, "PrefixChange"))]
    return list(rules)


def _reversible(rule: Any) -> Any:
    """The rule, with other steps in place of those whose reverse does not give the shapes of the released files."""
    steps = list(getattr(rule, "operations", ()))
    if [type(step).__name__ for step in steps] == ["Concatenate"] and len(rule.source_patterns) > 1:
        mended = [_UnevenJoin(steps[0])]
    else:  # A transpose with `check_dims` skips a tensor of the module's shape, and so every tensor on the way back.
        mended = [type(step)(step.dim0, step.dim1) if getattr(step, "check_dims", False) else step for step in steps]
    if mended == steps:
        return rule
    return _remade(rule, rule._original_source_patterns, rule._original_target_patterns, mended)


class _UnevenJoin:
    """Replaces transformers' concatenation, whose reverse splits into equal parts whatever their sizes were.

    The files' `k_conv1d` has a channel for each output of the `k_proj` beside it, so such parts' sizes are known.
    """

    supports_many_to_many = False

    def __init__(self, join: Any) -> None:
        self._join = join

    @property
    def reverse_op(self) -> "_UnevenJoin":
        return self

    def convert(self, given: dict[str, Any], target_patterns: list[str], **context: Any) -> dict[str, Tensor]:
        parts: dict[str, Tensor] = self._join.reverse_op.convert(
            dict(given), target_patterns=target_patterns, **context
        )
        try:
            owner = context["model"].get_submodule(".".join(context["full_layer_name"].split(".")[:-2]))
            sizes = [getattr(owner, name.split(".")[-2].replace("conv1d", "proj")).out_features for name in parts]
        except (AttributeError, IndexError):
            return parts
        ((whole,),) = given.values()
        if sum(sizes) != whole.shape[self._join.dim]:
            return parts
        return dict(zip(parts, whole.split(sizes, self._join.dim), strict=True))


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
