"""What a vLLM worker learns of a checkpoint before it loads it, and keeps of its model from one update to the next."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from fnmatch import fnmatch
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.engines.tracing.coverage import check_coverage, require_quantised
from checkpoint_engine.engines.tracing.dry_run import Offered, Untraceable, dry_run
from checkpoint_engine.engines.tracing.recorder import Target
from checkpoint_engine.engines.tracing.replay import Replayer
from checkpoint_engine.engines.tracing.trace import Study, Trace
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.errors import MismatchError, name_some

logger = logging.getLogger(__name__)

_DUMMY_BOUND = 1.01e-3  # vLLM draws dummy weights from within this.
_ALWAYS_STORED = re.compile(r"(weight|weight_packed|scales|weight_scale|weight_scale_inv)$")


class ModelState:
    """Kept for as long as its model lives."""

    def __init__(self, model: Module, config: Any, device: torch.device) -> None:
        # Processing a quantised layer may launch kernels that torch does not see, or keep its scales.
        self.replayer = Replayer(device, (name for name, layer in model.named_modules() if _is_quantised(layer)))
        self.studies: Recent[str, Any] = Recent()
        self.dummy = config.load_config.load_format == "dummy"  # Until its first whole update.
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


class Loadable:
    """A vLLM model, as a dry run takes it."""

    def __init__(self, model: Module, reloader: Reloader) -> None:
        self.model, self.stand_ins, self.load_weights = model, reloader.stand_ins, reloader.load_weights


def study(
    model: Module, reloader: Reloader, config: Any, offered: Sequence[Offered], shared: Set[Module] | None
) -> Study:
    """Trace the model's loader, and raise if the checkpoint does not fit.

    A draft model comes with the layers that it has `shared` with the main one. It need not get anything.
    """
    if not offered:
        return Study(Trace.all_whole(offered), [])
    try:
        recording = dry_run(Loadable(model, reloader), offered)
    except Untraceable as error:
        layers = model.named_modules()
        require_quantised(
            {f"{path}.weight": reloader.stand_ins(layer).get("weight") for path, layer in layers}, offered
        )
        return Study.untraced(offered, error)
    except MismatchError as error:
        if reloader.layerwise:
            raise
        raise MismatchError(f"{error}. Or it is vLLM before 0.16, which cannot reload what it has repacked") from error
    layers, parallel = dict(model.named_modules()), config.parallel_config
    ignored = {name for name, layer in layers.items() if layer in (shared or ())}
    scales = [str(target) for target in recording.recorder.written if reloader.is_attention(layers[target.layer])]
    if scales and not reloader.reloads_attention:
        raise MismatchError(f"vLLM before 0.20 cannot reload {name_some(scales)}: drop such scales with rename=")
    tied = _tied_to(layers, recording.recorder.written)

    def required(target: Target, tensor: Tensor) -> bool:
        layer = layers[target.layer]
        if not isinstance(tensor, torch.nn.Parameter) or not tensor.numel() or reloader.is_attention(layer):
            return False
        if target in tied or shared is not None:
            return False
        # Quantised layers have parameters that they compute themselves.
        return not _is_quantised(layer) or bool(_ALWAYS_STORED.search(target.attribute))

    def ways(name: str) -> int | None:
        layer = layers[name]
        if getattr(layer, "tp_rank", None) != 0 or hasattr(layer, "moe_config"):
            return None
        return int(layer.tp_size)

    def replayable(target: Target) -> bool:
        """Of a buffer, vLLM must be told that it was loaded."""
        parameter = isinstance(recording.targets[target], torch.nn.Parameter)
        return parameter and not reloader.is_attention(layers[target.layer])

    empty = check_coverage(
        recording, offered, [t for t, tensor in recording.targets.items() if required(t, tensor)], ways
    )
    if getattr(parallel, "enable_eplb", False):  # Experts move between workers, so each takes all.
        return Study(Trace.all_whole(offered), list(map(str, empty)))
    return Study(Trace.of(recording, offered, replayable, ignored), list(map(str, empty)))


def _is_quantised(layer: Module) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is not None and "Unquantized" not in type(method).__name__


def _tied_to(layers: Mapping[str, Module], written: Iterable[Target]) -> set[Target]:
    """The parameters that share their memory with one that is written."""
    live = {
        Target(name, attribute): parameter.data_ptr()
        for name, layer in layers.items()
        for attribute, parameter in layer.named_parameters(recurse=False)
        if parameter.numel() and not parameter.is_meta
    }
    addresses = {live[target] for target in written if target in live}
    return {target for target, address in live.items() if address in addresses}
