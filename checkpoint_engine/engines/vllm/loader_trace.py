"""Trace a vLLM model's loader on a checkpoint, and check that the checkpoint fits, before any weight is written."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.coverage import check_coverage, require_quantised
from checkpoint_engine.engines.tracing.dry_run import Offered, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import ParameterName
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader

_ALWAYS_STORED = re.compile(r"(weight|weight_packed|scales|weight_scale|weight_scale_inv)$")


def trace_loader(
    reloader: Reloader, config: Any, offered: Sequence[Offered], shared: Set[Module] | None
) -> CheckedTrace:
    """Trace the model's loader, and raise if the checkpoint does not fit.

    A draft model comes with the layers that it has `shared` with the main one. It need not get anything.
    """
    if not offered:
        return CheckedTrace(Trace.all_whole(offered), [])
    layers = reloader.layers
    try:
        recording = dry_run(reloader, offered)
    except Untraceable as error:
        require_quantised(
            {f"{path}.weight": reloader.stand_ins(layer).get("weight") for path, layer in layers.items()}, offered
        )
        return CheckedTrace.untraced(offered, error)
    ignored = {name for name, layer in layers.items() if layer in (shared or ())}
    tied = _tied_to(layers, recording.recorder.written)

    def required(target: ParameterName, tensor: Tensor) -> bool:
        layer = layers[target.layer]
        if not isinstance(tensor, torch.nn.Parameter) or not tensor.numel() or reloader.is_attention(layer):
            return False
        if target in tied or shared is not None:
            return False
        # Quantised layers have parameters that they compute themselves.
        return not is_quantised(layer) or bool(_ALWAYS_STORED.search(target.attribute))

    def tp_size_of(name: str) -> int | None:
        layer = layers[name]
        if getattr(layer, "tp_rank", None) != 0 or hasattr(layer, "moe_config"):
            return None
        return int(layer.tp_size)

    def replayable(target: ParameterName) -> bool:
        """Only parameters outside attention are replayed: vLLM must see its own loader fill a buffer."""
        parameter = isinstance(recording.targets[target], torch.nn.Parameter)
        return parameter and not reloader.is_attention(layers[target.layer])

    empty = check_coverage(
        recording, offered, [t for t, tensor in recording.targets.items() if required(t, tensor)], tp_size_of
    )
    # Load balancing moves experts between workers, so each takes all tensors.
    if getattr(config.parallel_config, "enable_eplb", False):
        return CheckedTrace(Trace.all_whole(offered), list(map(str, empty)))
    return CheckedTrace(Trace.of(recording, offered, replayable, ignored), list(map(str, empty)))


def is_quantised(layer: Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is not None and "Unquantized" not in type(method).__name__


def _tied_to(layers: Mapping[str, Module], written: Iterable[ParameterName]) -> set[ParameterName]:
    """The parameters that share their memory with one that is written."""
    live = {
        ParameterName(name, attribute): parameter.data_ptr()
        for name, layer in layers.items()
        for attribute, parameter in layer.named_parameters(recurse=False)
        if parameter.numel() and not parameter.is_meta
    }
    addresses = {live[target] for target in written if target in live}
    return {target for target, address in live.items() if address in addresses}
