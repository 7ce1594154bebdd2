"""Check a dry run for everything that would leave the model with wrong weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, pattern
from checkpoint_engine.engines.tracing.recorder import ParameterName
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.dtypes import is_wide

DUMMY_BOUND = 1.01e-3  # Both engines draw dummy weights that are no larger in magnitude than this.
_QUANTISED = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)
ONLY_FP8 = (
    "publish quantises a module or a dict of tensors, but only to FP8 in blocks or by channel, with dynamic activation "
    "scales"
)
_BLOCK = re.compile(r"(?:[^.]+\.)?\d+\.[^.]+")  # Such as "layers.7.mlp".
_UNQUANTISED = f"the engine keeps {{}} quantised, and cannot quantise it on loading ({ONLY_FP8})"


def filled_count(recording: Recording, target: ParameterName) -> int:
    return sum(view.numel for view in recording.recorder.written.get(target, ()))


def unfilled(recording: Recording, targets: Iterable[ParameterName]) -> list[ParameterName]:
    return [t for t in targets if not filled_count(recording, t) and str(t) not in recording.claimed]


def check_coverage(
    recording: Recording,
    offered: Sequence[Offered],
    required: Iterable[ParameterName],
    tp_size_of: Callable[[str], int | None],
    whole_layers: Set[str] | None = None,
) -> list[ParameterName]:
    """Raise for all that would leave the model wrong. Returns the `required` parameters that get nothing.

    `tp_size_of` gives the most workers that a layer's tensors are split among, on the worker with the largest share.
    `whole_layers` are the layers that need all their tensors or none. By default, all layers do.
    """
    empty = unfilled(recording, required)
    by_number = {tensor.number: tensor for tensor in offered}
    # What is not reloaded from the meta device, such as a bias, keeps its values and may be left out.
    begun = {target.layer for target in recording.recorder.written if recording.targets[target].is_meta}
    begun |= {target.layer for target in recording.replaced}
    if whole_layers is not None:
        begun &= whole_layers
    lacking = [str(target) for target in empty if target.layer in begun and recording.targets[target].is_meta]
    problems = {
        "it fills only part of {}: a layer needs all its tensors or none (q, k and v are one; so are all experts)": [
            *partly_filled(recording, whole_layers)
        ],
        "it has nothing for {}, but fills the rest of that layer": lacking,
        _UNQUANTISED: [
            f"{by_number[cast.tensor].name!r} ({cast.dtype} here)" for cast in unquantised_copies(recording)
        ],
        "{} is larger than the engine's parameter": [*_too_large(recording, by_number, tp_size_of)],
        "the engine skips {}, so their names are probably not what it expects": _skipped_beside(
            recording, offered, empty
        ),
    }
    if found := [text.format(name_some(list(dict.fromkeys(names)))) for text, names in problems.items() if names]:
        raise MismatchError("the checkpoint does not fit the engine: " + "; ".join(found))
    return empty


def partly_filled(recording: Recording, layers: Set[str] | None = None) -> Iterator[str]:
    short: defaultdict[str, list[ParameterName]] = defaultdict(list)
    for target in recording.recorder.written:
        tensor = recording.targets[target]
        if filled_count(recording, target) < getattr(tensor, "weight_loader_numel", tensor.numel()):
            short[target.layer].append(target)
    for layer, targets in short.items():
        if (layers is None or layer in layers) and not _padded_experts(recording, layer, targets):
            yield from map(str, targets)


def _padded_experts(recording: Recording, layer: str, short: list[ParameterName]) -> bool:
    """Whether a layer's gaps are only padding: every expert lacks the same, as do the up and down projections."""
    stacks = [t for t in recording.recorder.written if t.layer == layer and recording.targets[t].ndim >= 3]
    if len(stacks) < 2:
        return False
    up, down = sorted(stacks, key=lambda target: recording.targets[target].nbytes)[-2:]
    shares = [filled_count(recording, target) / recording.targets[target].numel() for target in (up, down)]
    return abs(shares[0] - shares[1]) < 1e-9 and all(
        _evenly(recording.targets[target], recording.recorder.written[target]) for target in short
    )


def _evenly(stack: Tensor, views: Iterable[Strided]) -> bool:
    """Whether all entries along the first dimension are written to equally."""
    counts: Counter[int] = Counter()
    for view in views:
        span = max(
            (count for count, stride in zip(view.shape, view.strides, strict=True) if stride == stack.stride(0)),
            default=1,
        )
        first = view.offset // stack.stride(0)
        counts.update(dict.fromkeys(range(first, first + span), view.numel // span))
    return len(counts) == len(stack) and len(set(counts.values())) == 1


class UnquantisedCopy(NamedTuple):
    """A copy that would merely cast a checkpoint's wide float into a quantised parameter."""

    tensor: int
    dtype: torch.dtype
    target: ParameterName
    transposed: bool = False


def unquantised_copies(recording: Recording) -> Iterator[UnquantisedCopy]:
    for source, view, target, _ in recording.recorder.copies:
        if source.cast is None and is_wide(source.bits) and recording.targets[target].dtype in _QUANTISED:
            transposed = len(view.shape) > 1 and view.strides[-1] > view.strides[-2]
            yield UnquantisedCopy(source.tensor, source.bits, target, transposed)
    for tensor, dtype, target in recording.recorder.joined:
        if is_wide(dtype) and recording.targets[target].dtype in _QUANTISED:
            yield UnquantisedCopy(tensor, dtype, target)


def require_quantised(parameters: Mapping[str, Tensor | None], offered: Sequence[Offered]) -> None:
    """Raises if a wide float has the name of a quantised parameter. This stands in for a trace where there is none."""
    quantised = {name for name, held in parameters.items() if held is not None and held.dtype in _QUANTISED}
    if wide := [repr(tensor.name) for tensor in offered if tensor.name in quantised and is_wide(tensor.dtype)]:
        raise MismatchError(_UNQUANTISED.format(name_some(wide)))


def cast_to_float16(model: Module, recording: Recording | None, offered: Sequence[Offered]) -> list[int]:
    """The tensors that may overflow as they are loaded. Where the trace cannot tell, the model's dtype does."""
    found: set[int] = set()
    if any(parameter.dtype is torch.float16 for parameter in model.parameters()):
        found |= recording.opaque if recording else {tensor.number for tensor in offered}
    if recording:
        copies, targets = recording.recorder.copies, recording.targets
        found -= {copy.source.tensor for copy in copies}
        found |= {c.source.tensor for c in copies if torch.float16 in (c.source.cast, targets[c.target].dtype)}
    return [t.number for t in offered if t.number in found and is_wide(t.dtype) and t.dtype is not torch.float16]


def looks_dummy(weight: Tensor) -> bool:
    """Whether a tensor's values are as `--load-format dummy` draws them."""
    if not (is_wide(weight.dtype) and weight.numel()) or weight.is_meta:
        return False
    return 0 < max(abs(float(end)) for end in weight.data.aminmax()) <= DUMMY_BOUND


def unfilled_buffers(recording: Recording, layers: Mapping[str, Module]) -> list[str]:
    """The stored buffers that get nothing. Some are in no checkpoint, so that is a fault only if they hold dummies."""
    buffers = (t for t, tensor in recording.targets.items() if not isinstance(tensor, torch.nn.Parameter))
    stored = (t for t in buffers if t.attribute not in layers[t.layer]._non_persistent_buffers_set)
    return list(map(str, unfilled(recording, stored)))


def _too_large(
    recording: Recording, offered: dict[int, Offered], tp_size_of: Callable[[str], int | None]
) -> Iterator[str]:
    """The tensors that are larger than all workers' shards together. Loaders would silently ignore the excess."""
    for (tensor, argument, layer), read in recording.recorder.reads_of_arguments.items():
        if tensor not in recording.opaque and (most := tp_size_of(layer)) and 0 < read * most < argument.numel:
            yield f"{offered[tensor].name!r} of shape {list(offered[tensor].shape)}"


def _skipped_beside(recording: Recording, offered: Sequence[Offered], empty: list[ParameterName]) -> list[str]:
    """The tensors that the loader skips in a block where a parameter gets nothing.

    Those of other workers' experts and pipeline stages do not count: names of their pattern are loaded here.
    """
    bare = {_block(str(target)): target for target in empty}
    if not bare:
        return []
    taken = recording.opaque | {copy.source.tensor for copy in recording.recorder.copies}
    known = {pattern(tensor.name) for tensor in offered if tensor.number in taken}
    return [
        f"{tensor.name!r} while {bare[_block(tensor.name)]} gets nothing"
        for tensor in offered
        if _block(tensor.name) in bare and tensor.number not in taken and pattern(tensor.name) not in known
    ]


def _block(name: str) -> str:
    """The part of a name that checkpoint and engine most likely share: a layer's block, or else the last module."""
    return match[0] if (match := _BLOCK.search(name)) else name.rpartition(".")[0].rpartition(".")[2]
