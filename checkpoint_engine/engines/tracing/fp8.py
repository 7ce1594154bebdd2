"""Find, by a dry run of its loader, which tensors a model needs in FP8, and in what format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.engines.tracing.coverage import ONLY_FP8, UnquantisedCopy, unquantised_copies
from checkpoint_engine.engines.tracing.dry_run import Loadable, Offered, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import ParameterName
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors


def fp8_tensors(
    loadable: Loadable,
    offered: Sequence[Offered],
    model_config: Any,
    block_of: Callable[[str], Sequence[int] | None],
    requantises: bool,
) -> tuple[Fp8Tensors, ...]:
    """The tensors that the model keeps in FP8. Raises for any other quantised format.

    Args:
        model_config: The engine's own, with `quantization` and `hf_config`.
        block_of: The size of the blocks that share a scale in the named layer, if it has blocks.
        requantises: Whether the engine would quantise blocks again whose scales are not powers of two.
    """
    method = str(model_config.quantization)
    try:
        recording = dry_run(loadable, offered)
    except Untraceable:
        return ()
    except MismatchError as error:
        raise MismatchError(f"{error}. The engine is quantised by {method!r}. {ONLY_FP8}") from error
    names = {tensor.number: tensor.name for tensor in offered}
    declared = getattr(model_config.hf_config, "quantization_config", None)
    powers_of_two = requantises or (isinstance(declared, Mapping) and declared.get("scale_fmt") == "ue8m0")
    wanted: dict[Fp8Format, set[int]] = {}
    for copy in unquantised_copies(recording):
        found = _format_of(copy, recording.targets, block_of(copy.target.layer), powers_of_two)
        if isinstance(found, str):
            raise MismatchError(f"the engine keeps {names[copy.tensor]!r} {found} ({method!r}). {ONLY_FP8}")
        wanted.setdefault(found, set()).add(copy.tensor)
    return tuple(Fp8Tensors.of(format, tensors) for format, tensors in wanted.items())


def _format_of(
    copy: UnquantisedCopy, parameters: Mapping[ParameterName, Tensor], block: Sequence[int] | None, powers_of_two: bool
) -> Fp8Format | str:
    """The FP8 format of the weight that a copy writes, or a phrase for an error if its format is unsupported."""
    path, attribute = copy.target
    weight = parameters[copy.target]
    if weight.dtype is not torch.float8_e4m3fn:
        return f"as {weight.dtype}"
    if ParameterName(path, attribute.removesuffix("weight") + "input_scale") in parameters:
        return "in FP8 with static scales for its inputs, which only calibration can give"
    for suffix in ("_scale_inv", "_scale"):
        if (scales := parameters.get(ParameterName(path, attribute + suffix))) is not None:
            break
    if scales is None or not is_wide(scales.dtype):
        return "in FP8 with scales that are not plain floats"
    if block:
        return Fp8Format(block[copy.transposed], block[not copy.transposed], suffix, powers_of_two)
    if scales.shape != (*weight.shape[:-1], 1):
        return "in FP8 with one scale for the whole tensor"
    return "in FP8 with a scale for each column" if copy.transposed else Fp8Format(1, None, suffix)
