"""Tensors whose values are worked out as they are copied, such as a weight with its LoRA adapter merged in."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.memory.forms import Form

# Tile sizes in elements. A CPU tile fits a core's cache, and a GPU tile is large enough to hide kernel launches.
_CPU_TILE, _GPU_TILE = 1 << 18, 1 << 23


class Computed(Tensor):
    """A tensor with no memory. `compute` gives any region of it, from `inputs`, which must not change meanwhile.

    It may run on any thread, so it makes no collective call. A matrix product can round differently for another
    region, so all who need the values take them by `tiles`, and get the same bits.
    """

    compute: Callable[[Region], Tensor]
    inputs: list[Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, like: Tensor, compute: Callable[[Region], Tensor], shape: Sequence[int] | None = None, dtype: Any = None
    ) -> "Computed":
        """`like` is the input tensor. It gives the device, and by default the shape and dtype."""
        shape = like.shape if shape is None else shape
        made: Computed = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype or like.dtype, device=like.device)
        made.compute, made.inputs = compute, inputs_of(like)
        return made

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Computed({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} of a tensor that has not been computed")


def inputs_of(tensor: Tensor) -> list[Tensor]:
    """The tensors whose memory is read for this one."""
    return tensor.inputs if isinstance(tensor, Computed) else [tensor]


def read(tensor: Tensor, region: Region) -> Tensor:
    """A region of any tensor. It may be a view, so it must not be written to."""
    if not isinstance(tensor, Computed):
        return tensor[region.slices]
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        return tensor.compute(region)


def tile_elements(device: torch.device) -> int:
    return _CPU_TILE if device.type == "cpu" else _GPU_TILE


def tiles(tensor: Tensor | Form) -> Iterator[Region]:
    """Small regions that cover a tensor in row-major order, and depend only on its shape and kind of device."""
    return Region.whole(tensor.shape).blocks(1, tile_elements(tensor.device))


def values_by_tile(tensor: Tensor) -> Iterator[Tensor]:
    """The values of any tensor as plain ones, of a size that is cheap to copy. They must not be written to."""
    if type(tensor) not in (*PLAIN_TENSORS, Computed):
        tensor = copied_out(tensor)
    return (read(tensor, tile) for tile in tiles(tensor))


def copied_out(tensor: Tensor) -> Tensor:
    """A plain tensor with the values of one of a tensor subclass."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def evaluated(tensor: Tensor) -> Tensor:
    """A plain tensor with the values of a computed one. Any other tensor is returned as it is."""
    if not isinstance(tensor, Computed):
        return tensor
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    for tile in tiles(tensor):
        result[tile.slices] = read(tensor, tile)
    return result
