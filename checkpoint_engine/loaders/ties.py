"""Entries of a target that share memory, and the check that a checkpoint gives them the same values."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.loaders.target import same_values
from checkpoint_engine.sources.memory.subclasses import inner_tensors, is_wrapper


class _NamedTensor(NamedTuple):
    name: str
    tensor: Tensor


def identity(tensor: Tensor) -> object:
    """A key that is equal for two views of the same elements in the same order."""
    if is_wrapper(tensor):
        return tuple(map(identity, inner_tensors(tensor))) or id(tensor)
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Ties:
    """Writes to tensors of which some may overlap, and raises where a later value contradicts an earlier one."""

    def __init__(self, places: Iterable[tuple[str, Tensor]]) -> None:
        self._others: dict[tuple[str, int], list[_NamedTensor]] = {}
        self._written: set[tuple[str, int]] = set()
        spans = [(*_span(tensor), name, tensor) for name, tensor in _near_others(list(places)) if tensor.numel()]
        spans.sort(key=lambda span: span[:2])
        reaching: list[tuple[int, int, int, str, Tensor]] = []
        for span in spans:
            device, low, _, name, tensor = span
            reaching = [other for other in reaching if other[0] == device and other[2] > low]
            for *_, other_name, other in reaching:
                # Two strided views may interleave and share nothing, as the columns of one matrix do.
                if other_name != name and (_dense(tensor) or _dense(other) or identity(tensor) == identity(other)):
                    self._others.setdefault((name, id(tensor)), []).append(_NamedTensor(other_name, other))
                    self._others.setdefault((other_name, id(other)), []).append(_NamedTensor(name, tensor))
            reaching.append(span)
        self.names = {name for name, _ in self._others}

    def write(self, name: str, place: Tensor, tensor: Tensor) -> None:
        others = self._others.get((name, id(place)), ())
        earlier = [other for other in others if (other.name, id(other.tensor)) in self._written]
        self._written.add((name, id(place)))
        if twin := next((other for other in earlier if identity(other.tensor) == identity(place)), None):
            if not same_values(place, tensor):
                raise _contradiction(twin.name, name)
            return
        before = [other.tensor.clone() for other in earlier]
        place.copy_(tensor)
        for other, held in zip(earlier, before, strict=True):
            if not same_values(other.tensor, held):
                raise _contradiction(other.name, name)


def _contradiction(first: str, second: str) -> MismatchError:
    return MismatchError(
        f"{first!r} and {second!r} are tied here, but differ in the checkpoint: untie them, or send only one"
    )


def _near_others(places: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """The tensors whose address ranges meet another's, on any device. Only this loops over all of a model's tensors."""
    spans = [
        (low := t.data_ptr(), low + t.nbytes) if type(t) in PLAIN_TENSORS and t.is_contiguous() else _span(t)[1:]
        for _, t in places
    ]
    bounds = np.array(spans, np.int64).reshape(-1, 2)
    order = np.argsort(bounds[:, 0], kind="stable")
    meets = bounds[order[1:], 0] < np.maximum.accumulate(bounds[order[:-1], 1])
    return [places[row] for row in np.union1d(order[1:][meets], order[:-1][meets]).tolist()]


def _span(tensor: Tensor) -> tuple[int, int, int]:
    """A tensor's device, and the addresses of its first byte and of the one after its last."""
    if is_wrapper(tensor):
        return -2, (address := hash(identity(tensor)) // 2), address + 1
    low = tensor.data_ptr()
    if tensor.is_contiguous():
        return tensor.get_device(), low, low + tensor.nbytes
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.get_device(), low, low + (last + 1) * tensor.itemsize


def _dense(tensor: Tensor) -> bool:
    _, low, high = _span(tensor)
    return high - low <= tensor.nbytes
