"""What tensor names mean to engines' loaders: which tensors form a layer, and which must come in one call."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from checkpoint_engine.base.wire import Ints

_LAYER = re.compile(r"(.*?)(?<![^.])([0-9]{1,9})\.", re.DOTALL)  # Up to the first number with more after it.

# The endings by which quantised formats tell a weight's packed values from its scales, zeros and other companions.
_COMPANION = re.compile(
    r"(?:(?:^|_)(?:q?weight|input|output|packed|blocks|global|scales?|inv|q?zeros?|point|g_idx|shape|SCB|format|type|2))+$"
)

# Modules that some loaders concatenate with a sibling, and drop in silence unless one call brings both.
_FUSED_WITH = {"kv_a_proj_with_mqa": "q_a_proj", "wgate": "wkv", "wq_a": "wkv"}
_FUSED = tuple(f".{module}" for module in _FUSED_WITH)

_WRAPPERS = {
    "module": "DistributedDataParallel",
    "base_model": "PEFT",
    "base_layer": "PEFT",
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
}
_WRAPPER = re.compile(r"(?<![^.])(module|base_model(?=\.model\.)|base_layer|_orig_mod|_\w+_wrapped_module)\.")


def wrapper_in(name: str) -> str | None:
    """If a wrapper around a trainer's module has left its mark in this name, a phrase that says so."""
    marks = (mark for mark in _WRAPPER.findall(name) if mark in _WRAPPERS)
    return next((f"{mark!r} comes from {_WRAPPERS[mark]}" for mark in marks), None)


def layer_of(name: str) -> tuple[str, int] | None:
    """`("model.layers.", 7)` for `model.layers.7.mlp.experts.3.up_proj.weight`. None outside all layers."""
    return (match[1], int(match[2])) if (match := _LAYER.match(name)) else None


def layers(names: Sequence[str]) -> Ints:
    """Each name's layer, numbered from 1 in the model's order. Names outside all layers have 0."""
    prefixes = [match[0] if match else "" for match in map(_LAYER.match, names)]
    ordered = sorted(set(prefixes) - {""}, key=lambda prefix: (layer_of(prefix), prefix))
    number = {prefix: position for position, prefix in enumerate(["", *ordered])}
    return np.fromiter(map(number.__getitem__, prefixes), np.int64, len(names))


def bundles(names: Sequence[str]) -> Ints:
    """For each name, the position of the first name that a loader must see in the same call.

    Such names differ only in a quantisation suffix, such as `_scale`, or name modules that the loader fuses.
    """
    first: dict[tuple[str, str], int] = {}
    found = []
    for position, name in enumerate(names):
        module, _, leaf = name.rpartition(".")
        if ".weight." in name:  # bitsandbytes puts its scales below the weight.
            module, leaf = name.partition(".weight.")[0], "weight"
        if module.endswith(_FUSED):
            parent, _, own = module.rpartition(".")
            module = f"{parent}.{_FUSED_WITH[own]}"
        found.append(first.setdefault((module, _stem(leaf)), position))
    return np.array(found, np.int64)


@lru_cache(1024)
def _stem(leaf: str) -> str:
    return leaf if leaf.isdigit() else _COMPANION.sub("", leaf)
