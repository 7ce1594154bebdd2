"""Put new values into the memory of the tensors that they replace, whose addresses CUDA graphs have kept."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.sglang.built import tensors_of

_DEPTH = 4  # How deep tensors are sought in containers and objects.


def copy_back(live: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Carry into an object's `live` attributes what processing has changed between `before` and `after`."""
    for name, value in after.items():
        if name not in before or not _unchanged(before[name], value):
            live[name] = _merged(live.get(name), value, _DEPTH)


def _unchanged(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_unchanged(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_unchanged, old, new))
    return old is new or (isinstance(old, set) and old == new)


def _merged(old: Any, new: Any, depth: int) -> Any:
    """`old` with the values of `new`, as far as the two have one structure. Otherwise `new`."""
    if old is new or not depth:
        return new
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if not _fits(old, new):
            return new
        _overwrite(old, new)
        kept = {name: value for name, value in vars(new).items() if isinstance(value, Tensor | int | float)}
        _merged(vars(old), kept, depth - 1)
        return old
    if type(old) is not type(new) or isinstance(old, type | FunctionType | MethodType):
        return new
    if isinstance(old, dict):
        old.update({key: _merged(old.get(key), value, depth - 1) for key, value in new.items()})
        return old
    if isinstance(old, list | tuple):
        if len(old) != len(new):
            return new
        items = [_merged(*pair, depth - 1) for pair in zip(old, new, strict=True)]
        return getattr(type(old), "_make", type(old))(items)
    fields = [*getattr(new, "__dict__", ()), *getattr(new, "__slots__", ())]
    if not any(isinstance(getattr(new, name, None), Tensor | dict | list | tuple) for name in fields):
        return new
    for name in fields:
        with suppress(AttributeError, TypeError):  # A field that cannot be set still has its tensors overwritten.
            object.__setattr__(old, name, _merged(getattr(old, name, None), getattr(new, name), depth - 1))
    return old


def _fits(old: Tensor, new: Tensor) -> bool:
    return (old.dtype, old.shape) == (new.dtype, new.shape) and not (old.is_meta or new.is_meta)


def _overwrite(old: Tensor, new: Tensor) -> None:
    if (old.data_ptr(), old.stride()) == (new.data_ptr(), new.stride()):
        return
    once = tuple(slice(None) if stride else slice(1) for stride in old.stride())  # A scale may be an expanded scalar.
    target, source = old.data[once], new.data[once]
    if old.itemsize == 1:  # Not all the narrow floats can be copied as such.
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    target.copy_(source)


@contextmanager
def keeping_addresses(layers: Iterable[Module]) -> Iterator[None]:
    """Afterwards the layers have their earlier memory again, with the values of whatever has replaced it.

    A loader may replace a tensor that it derives from the weights, such as `w_scale`, or assign to a tensor's `data`.
    """
    held = [(layer, name, tensor, tensor.data) for layer in layers for name, tensor in tensors_of(layer).items()]
    try:
        yield
    finally:
        for layer, name, old, memory in held:
            if isinstance(new := getattr(layer, name, None), Tensor) and _fits(memory, new):
                _overwrite(memory, new)
                old.data = memory
                setattr(layer, name, old)
