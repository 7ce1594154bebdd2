"""Build a model with no weight files. It gets its real weights after SGLang's warm-up, so they are as new as can be."""

from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_model, get_parallel, get_spec
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.sglang.flags import why_no_updates
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.model_state import left_empty
from checkpoint_engine.engines.sglang.start import is_started_by_us
from checkpoint_engine.errors import UsageError

_LARGEST_INITIAL = 1e4  # A larger value is uninitialised memory, or a mark for a scale that has yet to be loaded.


@around(ModelRunner, "_resolve_draft_load_format")
def _read_own_files(original: Callable[[Any], str | None], runner: Any) -> str | None:
    """A draft model with a checkpoint of its own, as EAGLE has, is read from its files."""
    has_own = runner.is_draft_worker and get_spec().speculative_draft_model_path not in (None, get_model().model_path)
    return original(runner) or ("auto" if has_own and is_started_by_us() else None)


@around(load_model_utils, "get_model_loader")
def _read_no_files(original: Callable[..., Any], load_config: Any, model_config: Any = None) -> Any:
    if not is_started_by_us():
        return original(load_config, model_config)
    if refusal := why_no_updates():
        raise UsageError(f"--load-format {PLUGIN} cannot be used, since {refusal}")
    if conflict := _conflict():
        raise UsageError(f"--load-format {PLUGIN} cannot be used {conflict}: start the engine from files")
    config = copy(load_config)
    config.load_format, config.model_loader_extra_config = type(config.load_format)("dummy"), {}
    return original(config, model_config)


def _conflict() -> str | None:
    if get_model().weight_cache_mode != "off":
        return "with --weight-cache-mode, since a daemon then owns the weights"
    if get_spec().speculative_algorithm and get_parallel().pp_size > 1:
        return "with a draft model and pipeline stages, since the last stage reads the embedding from files"
    return None


@around(loader, "initialize_dummy_weights")
def _keep_initial_values(original: Callable[..., None], model: Module, *args: Any, **kwargs: Any) -> None:
    """SGLang would also overwrite what a checkpoint may lack: buffers, and parameters such as the KV cache's scales."""
    if not is_started_by_us():
        return original(model, *args, **kwargs)
    left_empty.add(model)
    dummies = {name: tensor.data for name, tensor in model.named_parameters() if _needs_dummies(name, tensor.data)}
    return original(SimpleNamespace(state_dict=lambda: dummies), *args, **kwargs)


def _needs_dummies(name: str, parameter: Tensor) -> bool:
    """Whether any checkpoint must fill this parameter, or the warm-up could not compute with its present values."""
    attribute = name.rpartition(".")[2]
    if "weight" in attribute or attribute.endswith("bias"):
        return True
    return parameter.is_floating_point() and not bool((parameter.float().abs() < _LARGEST_INITIAL).all())
