"""Tensor subclasses that keep their data in a form of their own, as quantised weights do."""

import torch
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor is of a subclass with a storage format of its own, as quantised weights are."""
    return type(tensor) not in PLAIN_TENSORS and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(wrapper: Tensor) -> list[Tensor]:
    """The tensors that hold a wrapper's data, if it declares them through `__tensor_flatten__`."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    return [inner for name in names if isinstance(inner := getattr(wrapper, name), Tensor)]


def is_quantised(tensor: Tensor) -> bool:
    """Whether a tensor is a wrapper that stores its values in another dtype."""
    return is_wrapper(tensor) and any(inner.dtype != tensor.dtype for inner in inner_tensors(tensor))


_readable: set[type] = set()


def require_readable(name: str, tensor: Tensor) -> None:
    """Raises for a quantised tensor whose values cannot be copied out. Each class is tried once."""
    if type(tensor) in _readable or not is_quantised(tensor):
        return
    try:
        with torch.no_grad():
            torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    except Exception as error:
        raise SourceError(
            f"tensor {name!r} is quantised, as a {type(tensor).__name__}, and its values cannot be copied: "
            "give tensor.dequantize() in its place, or publish the model from before it was quantised"
        ) from error
    _readable.add(type(tensor))
