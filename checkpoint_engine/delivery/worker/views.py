"""Make a bucket's tensors from a table. They are new objects each time, since a loader may alter them."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.errors import MismatchError, ProtocolError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import row_major
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.table import Table

Weights = list[tuple[str, Tensor]]

_NOWHERE = -2  # The memory of an empty tensor.
_STACK = 32

_Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]  # Its base, shape and strides.


class _Run(NamedTuple):
    base: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    stacked: bool


class Views:
    def __init__(self, catalogue: Catalogue, table: Table) -> None:
        self.table = table
        itemsize, ndim = catalogue.itemsize[table.tensor], catalogue.ndim[table.tensor]
        nbytes = table.size.prod(1) * itemsize
        memory = np.where(nbytes > 0, table.memory, _NOWHERE)
        offset = np.where(nbytes > 0, table.offset, 0)
        self._extents = {number: int((offset + nbytes)[memory == number].max()) for number in table.memories}

        keys = np.column_stack([memory, catalogue.dtype[table.tensor], ndim, table.size])
        numbers: dict[tuple[int, ...], int] = {}
        form = [numbers.setdefault(tuple(key), len(numbers)) for key in keys.tolist()]
        sizes = np.array([key[3:] for key in numbers], np.int64).reshape(-1, table.size.shape[1])
        strides = row_major(np.maximum(sizes, 1), np.ones(len(sizes), np.int64)).tolist()
        self._bases = list(dict.fromkeys((key[0], key[1]) for key in numbers))
        base = {pair: number for number, pair in enumerate(self._bases)}
        forms = [
            (base[key[0], key[1]], key[3 : 3 + key[2]], tuple(stride[: key[2]]))
            for key, stride in zip(numbers, strides, strict=True)
        ]
        names, at = [catalogue.names[tensor] for tensor in table.tensor.tolist()], (offset // itemsize).tolist()
        self._buckets = [
            (names[low:high], *_runs([forms[number] for number in form[low:high]], at[low:high]))
            for low, high in pairwise(table.bounds)
        ]
        if unknown := {code for _, code in self._bases} - set(dtypes.TORCH):
            raise MismatchError(f"this worker's release of torch lacks the dtype {dtypes.NAMES[min(unknown)]}")

    def over(self, memories: Mapping[int, Tensor], device: torch.device) -> Callable[[int], Weights]:
        """A function from a bucket's index to its tensors."""
        if any(number not in memories or extent > len(memories[number]) for number, extent in self._extents.items()):
            raise ProtocolError("the table of buckets reaches outside the memory that it describes")
        cuts = []
        for number, code in self._bases:
            dtype = dtypes.TORCH[code]
            if number == _NOWHERE:
                cuts.append(torch.empty(0, dtype=dtype, device=device).as_strided)
            else:
                memory = memories[number]
                cuts.append(memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype).as_strided)

        def bucket(index: int) -> Weights:
            names, runs, order = self._buckets[index]
            made: list[Tensor] = []
            for base, shape, stride, at, stacked in runs:
                tensor = cuts[base](shape, stride, at)
                made += tensor.unbind() if stacked else (tensor,)
            return list(zip(names, map(made.__getitem__, order), strict=True))

        return bucket


def _runs(forms: list[_Geometry], offsets: list[int]) -> tuple[list[_Run], list[int]]:
    """How to make a bucket's tensors, and where each comes among those made.

    Many of one form at even distances, as experts are, come from one stack: that takes half the time.
    """
    rows_of: dict[_Geometry, list[int]] = {}
    for row, form in enumerate(forms):
        rows_of.setdefault(form, []).append(row)
    runs = []
    for (base, shape, stride), rows in rows_of.items():
        at = [offsets[row] for row in rows]
        gaps = {later - earlier for earlier, later in pairwise(at)}
        if len(rows) >= _STACK and len(gaps) == 1 and min(gaps) > 0:
            runs.append(_Run(base, (len(rows), *shape), (*gaps, *stride), at[0], True))
        else:
            runs += [_Run(base, shape, stride, offset, False) for offset in at]
    return runs, np.argsort([row for rows in rows_of.values() for row in rows]).tolist()
