"""Views of a tensor's elements, whatever its strides."""

from collections.abc import Iterator

from torch import Tensor

from checkpoint_engine.layout import dtypes


class Typed(dict[int, Tensor]):
    """A tensor of bytes, viewed as each dtype whose code is looked up."""

    def __init__(self, memory: Tensor) -> None:
        super().__init__()
        self._memory = memory

    def __missing__(self, code: int) -> Tensor:
        dtype, memory = dtypes.TORCH[code], self._memory
        view = self[code] = memory[: memory.numel() // dtype.itemsize * dtype.itemsize].view(dtype)
        return view


def flat_range(tensor: Tensor, low: int, high: int) -> Iterator[Tensor]:
    """Views that hold, one after another, the elements from `low` up to `high` in row-major order.

    Which views they are depends only on the shape. There are at most two for each dimension.
    """
    if low >= high:
        return
    if high - low == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    first, last = -(-low // row), high // row  # Of the rows that lie wholly in the range.
    if first > last:
        yield from flat_range(tensor[last], low % row, high % row)
        return
    if low % row:
        yield from flat_range(tensor[first - 1], low % row, row)
    if first < last:
        yield tensor[first:last]
    if high % row:
        yield from flat_range(tensor[last], 0, high % row)
