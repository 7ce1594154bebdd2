"""Trace an SGLang model's loader on a checkpoint, to learn whether it fits and which slices the worker needs."""

import logging
from collections import Counter
from collections.abc import Sequence
from math import prod

from torch.nn import Module, Parameter

from checkpoint_engine.engines.sglang.loadable import LoadableModel
from checkpoint_engine.engines.tracing.coverage import check_coverage, partly_filled
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, Untraceable, dry_run
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace
from checkpoint_engine.errors import MismatchError, name_some

logger = logging.getLogger(__name__)


def trace_loader(model: Module, offered: Sequence[Offered], may_slice: bool) -> CheckedTrace:
    """Trace the model's loader, and raise if the checkpoint does not fit."""
    loadable = LoadableModel(model)
    try:
        recording = dry_run(loadable, offered)
        if recording.opaque and not recording.recorder.written:
            raise Untraceable("it does not write to the model's parameters as it finds them")
    except Untraceable as error:
        return CheckedTrace.untraced(offered, error)
    if loadable.unpaired:
        raise MismatchError(f"the engine fuses {name_some(loadable.unpaired)} with a tensor that the checkpoint lacks")
    missing = _missing(model, recording, offered)
    if not may_slice:
        return CheckedTrace(Trace.all_whole(offered), missing)
    sliced = _sliced_layers(recording, offered)
    trace = Trace.of(recording, offered, lambda t: t.layer in sliced and recording.targets[t].is_meta, set())
    if not _loader_can_do_without(loadable, recording, offered, trace):
        logger.warning("the model's loader does more with its tensors than copy them: all are taken whole")
        return CheckedTrace(Trace.all_whole(offered), missing)
    return CheckedTrace(trace, missing)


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


def _loader_can_do_without(loadable: LoadableModel, whole: Recording, offered: Sequence[Offered], trace: Trace) -> bool:
    """Whether the tensors left to the loader make it do all that the `whole` checkpoint does, but for the replay.

    It may, say, zero a layer's padding on seeing a tensor of which it reads nothing.
    """
    rest, effects = [tensor for tensor in offered if tensor.number in trace.for_loader], loadable.effects
    if len(rest) == len(offered):
        return True
    try:
        part = dry_run(loadable, rest).recorder
    except (Untraceable, MismatchError):
        return False
    writes = {target: views for target, views in whole.recorder.written.items() if target.layer not in trace.replayed}
    same_writes = writes == part.written and whole.recorder.computed_layers <= part.computed_layers
    return same_writes and effects <= loadable.effects
