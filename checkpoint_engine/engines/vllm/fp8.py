"""Find, by a dry run of its loader, which tensors a vLLM worker needs in FP8, and in what format."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.engines.tracing.coverage import ONLY_FP8, unquantised_copies
from checkpoint_engine.engines.tracing.dry_run import Offered, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import ParameterName, RecordedCopy
from checkpoint_engine.engines.vllm.releases.lifecycle import optional
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors


def survey(reloader: Reloader, model_config: Any, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
    """The tensors that the model keeps in FP8. Raises for any other quantised format."""
    method = str(model_config.quantization)
    try:
        recording = dry_run(reloader, offered)
    except Untraceable:
        return ()
    except MismatchError as error:
        raise MismatchError(f"{error}. The engine is quantised by {method!r}. {ONLY_FP8}") from error
    layers, names = reloader.layers, {tensor.number: tensor.name for tensor in offered}
    powers_of_two = _wants_powers_of_two(model_config)
    wanted: dict[Fp8Format, set[int]] = {}
    for copy in unquantised_copies(recording):
        found = _format_of(layers[copy.target.layer], copy, recording.targets, powers_of_two)
        if isinstance(found, str):
            raise MismatchError(f"the engine keeps {names[copy.source.tensor]!r} {found} ({method!r}). {ONLY_FP8}")
        wanted.setdefault(found, set()).add(copy.source.tensor)
    return tuple(Fp8Tensors.of(format, tensors) for format, tensors in wanted.items())


def _wants_powers_of_two(model_config: Any) -> bool:
    """Whether the checkpoint declares such scales for its blocks, or DeepGEMM would requantise to get them."""
    declared = getattr(model_config.hf_config, "quantization_config", None)
    if isinstance(declared, Mapping) and declared.get("scale_fmt") == "ue8m0":
        return True
    requantises = optional("utils.deep_gemm", "is_deep_gemm_e8m0_used")
    return bool(requantises and requantises())


def _format_of(
    layer: Any, copy: RecordedCopy, parameters: Mapping[ParameterName, Tensor], powers_of_two: bool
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
    transposed = len(copy.view.shape) > 1 and copy.view.strides[-1] > copy.view.strides[-2]
    if block := getattr(layer, "weight_block_size", None):
        return Fp8Format(block[transposed], block[not transposed], suffix, powers_of_two)
    if scales.shape != (*weight.shape[:-1], 1):
        return "in FP8 with one scale for the whole tensor"
    return "in FP8 with a scale for each column" if transposed else Fp8Format(1, None, suffix)
