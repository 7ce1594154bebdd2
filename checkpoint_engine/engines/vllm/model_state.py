"""What a vLLM worker keeps about a model from one update to the next."""

from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.engines.tracing.replay import Replayer
from checkpoint_engine.engines.vllm.loader_trace import is_quantised
from checkpoint_engine.errors import MismatchError, name_some

_DUMMY_BOUND = 1.01e-3  # vLLM's dummy weights are no larger in magnitude than this.


class ModelState:
    """The cached traces and staging memory of one model, and whether its weights are dummies."""

    def __init__(self, model: Module, config: Any, device: torch.device) -> None:
        # Processing a quantised layer may launch kernels that torch does not see, or keep its scales.
        self.replayer = Replayer(device, (name for name, layer in model.named_modules() if is_quantised(layer)))
        self.traces: Recent[str, Any] = Recent()
        self.dummy = config.load_config.load_format == "dummy"  # True until the model's first whole update.
        self._kept_in_sleep: Sequence[str] = getattr(config.model_config, "sleep_preserve_parameter_names", None) or ()

    @classmethod
    def of(cls, model: Module, config: Any, device: torch.device) -> "ModelState":
        if model not in _states:
            _states[model] = cls(model, config, device)
        return _states[model]

    def require_real(self, model: Module, names: list[str], discarded: bool) -> None:
        """Raises unless these parameters, which an update leaves out, hold real weights."""
        if discarded and (lost := [n for n in names if not any(fnmatch(n, kept) for kept in self._kept_in_sleep)]):
            names, reason = lost, "a sleep at level 2 has discarded them"
        elif self.dummy and names and not _loaded_otherwise(model, names):
            reason = "the engine was started with --load-format dummy"
        else:
            return
        raise MismatchError(f"{name_some(names)} would be left without real weights: {reason}. Send all tensors")


_states: WeakKeyDictionary[Module, ModelState] = WeakKeyDictionary()


def _loaded_otherwise(model: Module, names: list[str]) -> bool:
    """Whether these parameters no longer look like dummies, as after vLLM's own `reload_weights`."""
    live = dict(model.named_parameters())
    plain = [live[name] for name in names if name in live and live[name].ndim == 1 and live[name].itemsize > 1]
    # Newer releases draw nothing for some, such as norms, and fill them with a constant that the parameter names.
    offsets = (tensor - (getattr(tensor, "dummy_weight_value", None) or 0) for tensor in plain)
    return any(offset.is_floating_point() and bool((offset.abs() > _DUMMY_BOUND).any()) for offset in offsets)
