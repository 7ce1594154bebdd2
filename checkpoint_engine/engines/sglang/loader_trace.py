"""Trace an SGLang model's loader on a checkpoint, to learn whether it fits and which slices the worker needs."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set

from torch import Tensor
from torch.nn import Parameter

from checkpoint_engine.engines.sglang.loadable import LoadableModel
from checkpoint_engine.engines.sglang.loader_calls import StagedTrace
from checkpoint_engine.engines.tracing.coverage import check_coverage, partly_filled, unfilled_buffers
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import ParameterName
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace, replay_of, with_loader_slices
from checkpoint_engine.errors import MismatchError, name_some

_ALWAYS_STORED = re.compile(r"(weight|bias|weight_packed|scales|weight_(global_)?scale(_inv|_2)?)$")
_STORED_IF_USED = re.compile(r"(input_(global_)?scale|g_idx|zero_point|qzeros)$")


def trace_loader(model: LoadableModel, offered: Sequence[Offered], may_slice: bool) -> tuple[CheckedTrace, Recording]:
    """Trace the model's loader. Raises `Untraceable`, or `MismatchError` if the checkpoint does not fit."""
    with model.as_built():
        recording = dry_run(model, offered)
        if recording.opaque and not recording.recorder.written:
            raise Untraceable("it does not write to the model's parameters as it finds them")
        if model.unpaired:
            raise MismatchError(f"the engine fuses {name_some(model.unpaired)} with a tensor that the checkpoint lacks")
    gathers, missing = model.gathers, _missing(model, recording, offered)
    _require_restorable(model, recording)
    if may_slice:
        with model.as_built():
            trace = replay_of(model, recording, offered, lambda t: recording.targets[t].is_meta, model.shared)
        # A loader that gathers its tensors first would hold a bucket's slices all at once, each at its whole size.
        if trace.loader_layers is not None and not gathers:
            trace = with_loader_slices(trace, recording)
    else:
        trace = Trace.of_loader_alone(recording, offered)
    buffers = unfilled_buffers(recording, model.layers)
    return CheckedTrace(StagedTrace.planned(trace, recording, model), missing, unfilled_buffers=buffers), recording


def require_all_heads(model: LoadableModel, recording: Recording, config: object) -> None:
    """On the CPU, SGLang fills up a short q, k or v with zeros. That is right only where it has added heads."""
    heads = getattr(config, "original_num_attention_heads", 0), getattr(config, "original_total_num_kv_heads", 0)
    padded = {target.layer: model.layers[target.layer] for target, view in recording.recorder.zeroed if view.numel}
    if short := [
        name
        for name, layer in padded.items()
        if (getattr(layer, "total_num_heads", None), getattr(layer, "total_num_kv_heads", None)) == heads
    ]:
        raise MismatchError(f"the checkpoint's q, k or v is smaller than the engine's {name_some(short)}")


def stored_parameters(model: LoadableModel) -> Iterator[ParameterName]:
    """The parameters that a checkpoint is expected to fill. A model may compute others itself."""
    for path, layer in model.layers.items():
        live = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        if built := model.staged.get(path):
            names = [name for name, like in built.parameters.items() if _is_stored(name, like, live)]
        else:
            names = [name for name in live if name.endswith(("weight", "bias")) and live[name].numel()]
        yield from (ParameterName(path, name) for name in names if path not in model.shared)


def _is_stored(name: str, built: Tensor, live: Mapping[str, Parameter]) -> bool:
    if not (built.numel() and (hasattr(built, "weight_loader") or name.endswith(("weight", "bias")))):
        return False
    return bool(_ALWAYS_STORED.search(name) or (_STORED_IF_USED.search(name) and name in live and live[name].numel()))


def _missing(model: LoadableModel, recording: Recording, offered: Sequence[Offered]) -> list[str]:
    """The parameters that keep old values. A layer that is loaded in place may be filled in part."""
    layers, written = model.layers, recording.recorder.written

    def address(target: ParameterName) -> object:
        """The same for tied parameters."""
        live = None if target.layer in model.staged else layers[target.layer]._parameters.get(target.attribute)
        return target if live is None else live.data_ptr()

    def tp_size_of(name: str) -> int | None:
        group = getattr(layers[name], "tp_group", None)
        is_linear = type(layers[name]).__module__.endswith(".layers.linear")
        return getattr(group, "world_size", None) if is_linear and getattr(group, "rank_in_group", 0) == 0 else None

    addresses = set(map(address, written))
    unwritten = [target for target in stored_parameters(model) if address(target) not in addresses]
    optional = {ParameterName(path, name) for path, built in model.staged.items() for name in built.unchanged_biases}
    required = [target for target in unwritten if target not in optional]
    empty = check_coverage(recording, offered, required, tp_size_of, whole_layers=model.staged.keys())
    empty += [target for target in unwritten if target in optional]
    return [*map(str, empty), *partly_filled(recording, layers.keys() - model.shared)]


def _require_restorable(model: LoadableModel, recording: Recording) -> None:
    """Raises unless each staged layer that the loader uses can be had in the checkpoint's form, and processed."""
    filled: Set[str] = {target.layer for target in (*recording.recorder.written, *recording.replaced)}
    read = recording.recorder.computed_directly - filled
    staged = model.staged.items()
    problems = {
        "the engine's loader derives weights from {}, which it keeps only in repacked form: send their tensors too": [
            name for name, built in staged if name in read and built.is_repacked
        ],
        "the engine repacks {} apart from a weight that is tied to it: start it with tie_word_embeddings=false": [
            name for name, built in staged if built.is_tied and built.is_repacked
        ],
        "the engine's workers process {} in a collective, which would hang if one of them failed: choose another "
        "backend for those layers": [name for name, built in staged if name in filled and built.runs_collective],
    }
    if found := [text.format(name_some(names)) for text, names in problems.items() if names]:
        raise MismatchError("; ".join(found))
