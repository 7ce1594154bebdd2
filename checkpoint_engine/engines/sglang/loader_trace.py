"""Trace an SGLang model's loader on a checkpoint, to learn whether it fits and which slices the worker needs."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from torch.nn import Module, Parameter

from checkpoint_engine.engines.sglang.loadable import LoadableModel
from checkpoint_engine.engines.tracing.coverage import check_coverage, partly_filled, unfilled_buffers
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, Untraceable, dry_run
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace, replay_of
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding
from checkpoint_engine.errors import MismatchError, name_some


def trace_loader(
    model: Module, offered: Sequence[Offered], head: HeadFromEmbedding, may_slice: bool
) -> tuple[CheckedTrace, Recording | None]:
    """Trace the model's loader, and raise if the checkpoint does not fit."""
    loadable = LoadableModel(model, head)
    try:
        recording = dry_run(loadable, offered)
        if recording.opaque and not recording.recorder.written:
            raise Untraceable("it does not write to the model's parameters as it finds them")
    except Untraceable as error:
        return CheckedTrace.untraced(offered, error), None
    if loadable.unpaired:
        raise MismatchError(f"the engine fuses {name_some(loadable.unpaired)} with a tensor that the checkpoint lacks")
    missing, trace = _missing(model, recording, offered), Trace.all_whole(offered)
    if may_slice:
        sliced = _sliced_layers(recording, offered)
        trace = replay_of(loadable, recording, offered, lambda t: t.layer in sliced and recording.targets[t].is_meta)
    buffers = unfilled_buffers(recording, dict(model.named_modules()))
    return CheckedTrace(trace, missing, unfilled_buffers=buffers), recording


def _missing(model: Module, recording: Recording, offered: Sequence[Offered]) -> list[str]:
    """The parameters that keep old values. SGLang loads in place, so a partly filled layer is no error."""
    layers, live = dict(model.named_modules()), dict(model.named_parameters(remove_duplicate=False))
    written = {live[name].data_ptr() for name in map(str, recording.recorder.written) if name in live}
    required = [
        target
        for target, tensor in recording.targets.items()
        if isinstance(tensor, Parameter) and tensor.numel() and live[str(target)].data_ptr() not in written
        if target.attribute.endswith(("weight", "bias"))  # A model may compute others itself.
    ]

    def tp_size_of(name: str) -> int | None:
        group = getattr(layers[name], "tp_group", None)
        is_linear = type(layers[name]).__module__.endswith(".layers.linear")
        return getattr(group, "world_size", None) if is_linear and getattr(group, "rank_in_group", 0) == 0 else None

    empty = check_coverage(recording, offered, required, tp_size_of, whole_layers=False)
    return [*map(str, empty), *partly_filled(recording)]


def _sliced_layers(recording: Recording, offered: Sequence[Offered]) -> set[str]:
    """The layers that take only part of a tensor. The others need whole tensors anyway, and are left to the loader."""
    copies, read = recording.recorder.copies, Counter[int]()
    for tensor, view in {(copy.source.tensor, copy.view) for copy in copies}:
        read[tensor] += view.numel
    in_part = {tensor.number for tensor in offered if read[tensor.number] < prod(tensor.shape)}
    return {copy.target.layer for copy in copies if copy.source.tensor in in_part}
