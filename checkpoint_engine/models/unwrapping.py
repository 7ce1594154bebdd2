"""A trainer's module without what wraps it or flattens its parameters. It makes no collective call."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.models.shadows import StandIns, changed_children, child_path, shadow
from checkpoint_engine.models.weight import Weight, gather

_FSDP = "torch.distributed.fsdp"
_WRAPPERS = (  # A class, and the attribute that has what it wraps.
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    (_FSDP, "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
    ("peft.peft_model", "PeftModel", "base_model"),
    ("peft.mixed_model", "PeftMixedModel", "base_model"),
    ("peft.tuners.tuners_utils", "BaseTuner", "model"),
)


def loaded_class(module: str, name: str) -> Any:
    """For `isinstance`. Nothing is imported: if its module has not been, a class has no instances."""
    return getattr(sys.modules.get(module), name, ())


class Unwrapper:
    """Makes the shadow of one model. Parameters that are sharded flat get stand-ins of their full shapes."""

    def __init__(self, stand_ins: StandIns, ranks: int | None = None) -> None:
        """A flat parameter that is spread over more than the server's `ranks` is gathered, as by `state_dict()`."""
        self._stand_ins, self._ranks = stand_ins, ranks
        self.spread = 1  # The most ranks that a flat parameter is left divided among.
        self._wrappers = [(cls, inner) for *where, inner in _WRAPPERS if (cls := loaded_class(*where))]
        self._any_wrapper = tuple(cls for cls, _ in self._wrappers)
        self._fsdp1, self._fsdp2 = (loaded_class(_FSDP, name) for name in ("FullyShardedDataParallel", "FSDPModule"))
        self._unflattened: defaultdict[Module, dict[str, Tensor | None]] = defaultdict(dict)

    def unwrap(self, module: Any, path: str = "") -> Module:
        if isinstance(module, self._fsdp2):
            module.reshard()  # After a forward pass, it may hold gathered copies, in a lower precision.
        if isinstance(module, self._any_wrapper):
            return self.unwrap(self._inside(module), path)
        changes = {**changed_children(module, path, self.unwrap), **self._unflattened.get(module, {})}
        for name, parameter in module._parameters.items():
            if parameter is None or name in changes:
                continue
            if getattr(parameter, "_fsdp_flattened", False):
                raise SourceError(f"FSDP holds {child_path(path, name)!r}: pass the outermost FSDP module")
            if is_zero_placeholder(parameter):
                changes[name] = self._stand_in(parameter, _zero_partition(child_path(path, name), parameter), parameter)
        return shadow(module, changes)

    def _inside(self, wrapper: Any) -> Any:
        if isinstance(wrapper, self._fsdp1) and wrapper._handle is not None:
            self._unflatten(wrapper)
        if "prompt_encoder" in wrapper._modules:
            raise SourceError("this PEFT model learns a prompt, which cannot be merged into weights")
        return getattr(wrapper, next(inner for cls, inner in self._wrappers if isinstance(wrapper, cls)))

    def _unflatten(self, unit: Any) -> None:
        """FSDP1's own state dicts all gather, so its shard of the flat parameter is read as it lies."""
        handle, flat = unit._handle, unit._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise SourceError("FSDP1 over tensor parallelism is not supported: use fully_shard, or pass state_dict()")
        local, found = getattr(flat, "_local_shard", flat.data), self._unflattened
        found[unit.module]["_flat_param"] = None
        places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for number, (info, shape, held) in enumerate(places):
            own = local[held.offset_in_shard :][: held.numel_in_shard] if held.in_shard else local[:0]
            # With `use_orig_params`, FSDP learns of an assignment to `data` only in the next forward pass.
            live = info.module._parameters.get(info.param_name)
            if live is not None and (live.numel(), live.dtype) == (own.numel(), own.dtype):
                own = live.detach().reshape(-1)
            if handle.uses_sharded_strategy:
                weight = Weight.flattened(
                    own, held.intra_param_start_idx or 0, shape, unit.process_group, handle.device
                )
            else:
                weight = Weight.of(info.param_name, own.view(shape))
            original = flat if flat._params is None else flat._params[number]
            found[info.module][info.param_name] = self._stand_in((info.module, info.param_name), weight, original)
        for info in flat._shared_param_infos:
            found[info.module][info.param_name] = found[info.prim_module][info.prim_param_name]

    def _stand_in(self, key: Any, weight: Weight, original: Tensor) -> Tensor:
        add = partial(self._stand_ins.add, key, weight.shape, weight.dtype, trains=original.requires_grad)
        if self._ranks is not None and weight.spread > self._ranks:
            return add(lambda: Weight.of("", gather([weight])[0]))
        self.spread = max(self.spread, weight.spread)
        return add(lambda: weight)


def is_zero_placeholder(parameter: Tensor) -> bool:
    """DeepSpeed's ZeRO-3 empties a parameter, and keeps this rank's partition beside it."""
    return hasattr(parameter, "ds_id") and not parameter.numel()


def _zero_partition(name: str, parameter: Any) -> Weight:
    local = getattr(parameter, "ds_tensor", None)
    if local is None or local.dtype != parameter.dtype or not local.numel() or not dist.is_initialized():
        raise SourceError(
            f"ZeRO-3 has emptied {name!r}, and its partition is quantised or not in memory: "
            "publish within deepspeed.zero.GatheredParameters"
        )
    group: Any = parameter.ds_process_group or dist.group.WORLD
    low, shape = group.rank() * len(local), torch.Size(parameter.ds_shape)
    return Weight.flattened(local[: max(0, shape.numel() - low)], low, shape, group, parameter.device)


def without(model: Module, exclude: Iterable[str]) -> Module:
    """Leave out these modules or tensors. If only a container of one transformers model is left, return that model."""
    for name in exclude:
        model = _without(model, name.split("."), name)
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    if exclude and len(children) == 1 and not model._parameters and not is_pretrained(model):
        inner = children[0]
        return inner if is_pretrained(inner) and inner.base_model is not inner else model
    return model


def _without(module: Module, steps: list[str], name: str) -> Module:
    first, *rest = steps
    child = module._modules.get(first)
    if child is None and (rest or not (first in module._parameters or first in module._buffers)):
        known = ", ".join([*module._modules, *module._parameters][:12])
        raise UsageError(f"exclude has {name!r}, but the model has no {first!r} there, only {known or 'nothing'}")
    return shadow(module, {first: _without(child, rest, name) if rest and child is not None else None})


def is_pretrained(module: Module) -> bool:
    """Whether it is a model of transformers."""
    return isinstance(module, loaded_class("transformers.modeling_utils", "PreTrainedModel"))
