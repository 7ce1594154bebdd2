"""What a vLLM worker keeps about a model from one update to the next."""

from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.engines.served_models import LayoutTraces
from checkpoint_engine.engines.tracing.coverage import DUMMY_BOUND, looks_dummy
from checkpoint_engine.engines.tracing.replay import Replayer
from checkpoint_engine.engines.vllm.contract import BACKEND
from checkpoint_engine.engines.vllm.loader_trace import is_quantised
from checkpoint_engine.errors import MismatchError, name_some

left_empty: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()
"""For each model that this package's load format has built, whether it was left on dummy weights."""


class ModelState:
    """The cached traces and staging memory of one model, and whether its weights are dummies."""

    def __init__(self, model: Module, config: Any, device: torch.device, load_config: Any = None) -> None:
        self.quantised = [path for path, layer in model.named_modules() if is_quantised(layer)]
        # Processing a quantised layer may launch kernels that torch does not see, or keep its scales.
        self.replayer = Replayer(device, self.quantised)
        self.traces: Recent[str, LayoutTraces] = Recent()
        self._load_format = (load_config or config.load_config).load_format
        # True until its first whole update.
        self.dummy = left_empty.get(model, self._load_format in ("dummy", BACKEND))
        self._kept_in_sleep: Sequence[str] = getattr(config.model_config, "sleep_preserve_parameter_names", None) or ()

    @classmethod
    def of(cls, model: Module, config: Any, device: torch.device, load_config: Any = None) -> "ModelState":
        if model not in _states:
            _states[model] = cls(model, config, device, load_config)
        return _states[model]

    def require_real(self, model: Module, names: list[str], discarded: bool, buffers: Sequence[str] = ()) -> None:
        """Raises unless these parameters and buffers, which an update leaves out, hold real weights."""
        if lost := self.unreal(model, names, discarded, buffers):
            raise MismatchError(f"{lost}. Send all tensors" + ", buffers too" * bool(buffers))

    def unreal(
        self, model: Module, names: list[str], discarded: bool, buffers: Sequence[str] = (), prefix: str = ""
    ) -> str | None:
        """An error's phrase for the named tensors that hold no real weights. A draft's names get `prefix`."""
        lost = [n for n in names if discarded and not any(fnmatch(prefix + n, kept) for kept in self._kept_in_sleep)]
        reason = "a sleep at level 2 has discarded them"
        if self.dummy and not lost:
            lost = names if names and not _loaded_otherwise(model, names) else []
            lost = lost + [name for name in buffers if looks_dummy(_buffer(model, name))]
            reason = f"the engine was started with --load-format {self._load_format}"
        return f"{name_some([prefix + n for n in lost])} would be left without real weights: {reason}" if lost else None


_states: WeakKeyDictionary[Module, ModelState] = WeakKeyDictionary()


def _buffer(model: Module, name: str) -> torch.Tensor:
    """A buffer by name, or an empty tensor if the engine has dropped that buffer since its start."""
    path, _, attribute = name.rpartition(".")
    found = model.get_submodule(path)._buffers.get(attribute)
    return torch.empty(0) if found is None else found


def _loaded_otherwise(model: Module, names: list[str]) -> bool:
    """Whether these parameters no longer look like dummies, as after vLLM's own `reload_weights`."""
    live = dict(model.named_parameters())
    plain = [live[name] for name in names if name in live and live[name].ndim == 1 and live[name].itemsize > 1]
    # Newer releases fill some dummies, such as norms, with their `dummy_weight_value` instead of random values.
    offsets = (tensor - (getattr(tensor, "dummy_weight_value", None) or 0) for tensor in plain)
    return any(offset.is_floating_point() and bool((offset.abs() > DUMMY_BOUND).any()) for offset in offsets)
