"""Which tensors of an unquantised checkpoint a vLLM worker needs in FP8, and in what format. Its loader shows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.coverage import ONLY_FP8, unquantised_copies
from checkpoint_engine.engines.tracing.dry_run import Offered, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import Copy, Target
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.engines.vllm.study import Loadable
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors


def survey(model: Module, reloader: Reloader, method: str, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
    """Raises if the model keeps one of these tensors in another quantised format. `method` is vLLM's name for it."""
    try:
        recording = dry_run(Loadable(model, reloader), offered)
    except Untraceable:
        return ()
    except MismatchError as error:
        raise MismatchError(f"{error}. The engine is quantised by {method!r}. {ONLY_FP8}") from error
    layers, names = dict(model.named_modules()), {tensor.number: tensor.name for tensor in offered}
    wanted: dict[Fp8Format, set[int]] = {}
    for copy in unquantised_copies(recording):
        found = _format_of(layers[copy.target.layer], copy, recording.targets)
        if isinstance(found, str):
            raise MismatchError(f"the engine keeps {names[copy.source.tensor]!r} {found} ({method!r}). {ONLY_FP8}")
        wanted.setdefault(found, set()).add(copy.source.tensor)
    return tuple(Fp8Tensors.of(format, tensors) for format, tensors in wanted.items())


def _format_of(layer: Any, copy: Copy, parameters: Mapping[Target, Tensor]) -> Fp8Format | str:
    """Or in words, how the weight is kept."""
    path, attribute = copy.target
    weight = parameters[copy.target]
    if weight.dtype is not torch.float8_e4m3fn:
        return f"as {weight.dtype}"
    if Target(path, attribute.removesuffix("weight") + "input_scale") in parameters:
        return "in FP8 with static scales for its inputs, which only calibration can give"
    for suffix in ("_scale_inv", "_scale"):
        if (scales := parameters.get(Target(path, attribute + suffix))) is not None:
            break
    if scales is None or not is_wide(scales.dtype):
        return "in FP8 with scales that are not plain floats"
    transposed = len(copy.view.shape) > 1 and copy.view.strides[-1] > copy.view.strides[-2]
    if block := getattr(layer, "weight_block_size", None):
        return Fp8Format(block[transposed], block[not transposed], suffix)
    if scales.shape != (*weight.shape[:-1], 1):
        return "in FP8 with one scale for the whole tensor"
    return "in FP8 with a scale for each column" if transposed else Fp8Format(1, None, suffix)
