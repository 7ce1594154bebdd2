"""Trace a vLLM model's loader on a checkpoint, and check that the checkpoint fits, before any weight is written."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.coverage import check_coverage, require_quantised, unfilled, unfilled_buffers
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import ParameterName
from checkpoint_engine.engines.tracing.replay import own_tensors
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace, replay_of
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader, is_tested_release
from checkpoint_engine.errors import MismatchError, name_some

_ALWAYS_STORED = re.compile(r"(weight|weight_packed|scales|weight_scale|weight_scale_inv)$")


def trace_loader(
    reloader: Reloader, offered: Sequence[Offered], shared: Set[Module] | None
) -> tuple[CheckedTrace, Recording | None]:
    """Trace the model's loader, and raise if the checkpoint does not fit.

    For a draft model, `shared` has the layers that it shares with the main model. The checkpoint need not have any of a
    draft model's tensors.
    """
    layers = reloader.layers
    ignored = {name for name, layer in layers.items() if layer in (shared or ())}

    def is_stored(target: ParameterName, tensor: Tensor) -> bool:
        """Whether a checkpoint is expected to have something for a tensor."""
        layer = layers[target.layer]
        if not isinstance(tensor, torch.nn.Parameter) or not tensor.numel() or reloader.is_attention(layer):
            return False
        # Quantised layers have parameters that they compute themselves.
        return target.layer not in ignored and (
            not is_quantised(layer) or bool(_ALWAYS_STORED.search(target.attribute))
        )

    if not offered:
        return CheckedTrace(Trace.all_whole(offered), [str(t) for t, p in _parameters(layers) if is_stored(t, p)]), None
    try:
        recording = dry_run(reloader, offered)
    except Untraceable as error:
        require_quantised(
            {f"{path}.weight": reloader.stand_ins(layer).get("weight") for path, layer in layers.items()}, offered
        )
        return CheckedTrace.untraced(offered, error), None
    _require_nothing_new(recording, layers)

    def tp_size_of(name: str) -> int | None:
        layer = layers[name]
        if getattr(layer, "tp_rank", None) != 0 or hasattr(layer, "moe_config"):
            return None
        return getattr(layer, "tp_size", None)

    def replayable(target: ParameterName) -> bool:
        """Only parameters outside attention are replayed: vLLM must see its own loader fill a buffer."""
        parameter = isinstance(recording.targets[target], torch.nn.Parameter)
        return parameter and not reloader.is_attention(layers[target.layer])

    tied = _tied_to(layers, recording.recorder.written)
    required = [t for t, tensor in recording.targets.items() if is_stored(t, tensor) and t not in tied]
    empty = check_coverage(recording, offered, required if shared is None else [], tp_size_of)
    if shared is not None:
        empty = unfilled(recording, required)
    if is_tested_release():
        trace = replay_of(reloader, recording, offered, replayable, ignored)
    else:
        trace = Trace.of_loader_alone(recording, offered)
    plain = {path for path, layer in layers.items() if not (is_quantised(layer) or reloader.is_attention(layer))}
    plain -= ignored
    buffers = [name for name in unfilled_buffers(recording, layers) if name.rpartition(".")[0] in plain]
    trace = _with_direct_access(trace, recording, ignored)
    stacks = {target.layer for target in recording.recorder.written if recording.targets[target].ndim >= 3}
    return CheckedTrace(trace, list(map(str, empty)), True, buffers, stacks), recording


def _require_nothing_new(recording: Recording, layers: Mapping[str, Module]) -> None:
    """A running engine may have compiled its model, and would not use a tensor that the model gets only now."""
    new = [
        str(t) for t in recording.replaced if t.layer not in layers or t.attribute not in own_tensors(layers[t.layer])
    ]
    if new:
        raise MismatchError(
            f"the engine's loader would add {name_some(sorted(new))} to the running model: start the engine from files "
            "that have the same tensors as this checkpoint, and that it need not convert"
        )


def _with_direct_access(trace: Trace, recording: Recording, ignored: Set[str]) -> Trace:
    """Provide for a loader that reaches into layers, instead of calling their parameters' own loaders."""
    recorder = recording.recorder
    changed = {target.layer for target in (*recorder.written, *recording.replaced)} - trace.replayed.keys() - ignored
    reached = recorder.reached_directly | {target.layer for target in recording.replaced}
    trace = replace(trace, reached_directly=reached & changed)
    if trace.loader_layers is not None:  # A layer that is only read stays as it is, and does not go to the meta device.
        trace = replace(trace, loader_layers=trace.loader_layers - (reached - changed))
    if recorder.computed_directly - ignored:  # A loader that computes from parameters gets a single call.
        names = {tensor.name for tensor in trace.for_loader.values()}
        trace = replace(trace, partners=dict.fromkeys(names, names))
    return trace


def is_quantised(layer: Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is not None and "Unquantized" not in type(method).__name__


def _parameters(layers: Mapping[str, Module]) -> Iterator[tuple[ParameterName, Tensor]]:
    for path, layer in layers.items():
        for attribute, parameter in layer.named_parameters(recurse=False):
            yield ParameterName(path, attribute), parameter


def _tied_to(layers: Mapping[str, Module], written: Iterable[ParameterName]) -> set[ParameterName]:
    """The parameters that share their memory with one that is written."""
    live = {target: p.data_ptr() for target, p in _parameters(layers) if p.numel() and not p.is_meta}
    addresses = {live[target] for target in written if target in live}
    return {target for target, address in live.items() if address in addresses}
