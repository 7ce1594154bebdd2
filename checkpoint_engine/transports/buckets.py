"""A bucket as a worker's loader sees it: tensors that are views of the ring or of the owners' segments."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.errors import MismatchError, ProtocolError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.table import Table
from checkpoint_engine.transports.read_back import ReadBack

Weights = list[tuple[str, Tensor]]

_NOWHERE = -2  # The memory of an empty tensor.
_STACK = 32

_Geometry = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # Its memory, dtype, shape and strides.


class _Run(NamedTuple):
    geometry: _Geometry
    offset: int
    stacked: bool


class Selection(NamedTuple):
    """Some rows of one bucket, and how to make their tensors."""

    rows: Ints
    names: list[str]
    runs: list[_Run]
    order: list[int]  # Where each row's tensor comes among those that the runs make.


class Views:
    """A table of buckets, checked against the catalogue, with cached recipes for making its tensors as views."""

    def __init__(self, key: str, catalogue: Catalogue, table: Table) -> None:
        self.key, self.catalogue, self.table = key, catalogue, table
        filled = table.size.all(1)
        self._memory, self._offset = np.where(filled, table.memory, _NOWHERE), np.where(filled, table.offset, 0)
        end = table.offset + ((table.size - 1) * table.stride).sum(1) + catalogue.itemsize[table.tensor]
        self._extents = {number: int(end[self._memory == number].max()) for number in table.memories}
        if unknown := set(np.unique(catalogue.dtype[table.tensor]).tolist()) - set(dtypes.TORCH):
            raise MismatchError(f"this worker's release of torch lacks the dtype {dtypes.NAMES[min(unknown)]}")

    def select(self, rows: Ints) -> Selection:
        """Work out how to make the tensors of some rows.

        Evenly spaced tensors of one shape, such as experts, are unbound from one view, which takes half the time.
        """
        catalogue, tensor, size = self.catalogue, self.table.tensor[rows], self.table.size[rows]
        itemsize = catalogue.itemsize[tensor]
        stride = np.maximum(self.table.stride[rows] // itemsize[:, None], 1)
        keys = np.column_stack([self._memory[rows], catalogue.dtype[tensor], catalogue.ndim[tensor], size, stride])
        alike: dict[tuple[int, ...], list[int]] = {}
        for position, key in enumerate(keys.tolist()):
            alike.setdefault(tuple(key), []).append(position)
        offsets, runs = (self._offset[rows] // itemsize).tolist(), []
        for (memory, dtype, ndim, *rest), positions in alike.items():
            shape, strides = tuple(rest[:ndim]), tuple(rest[size.shape[1] :][:ndim])
            at = [offsets[position] for position in positions]
            gaps = {later - earlier for earlier, later in pairwise(at)}
            if len(at) >= _STACK and len(gaps) == 1 and min(gaps) > 0:
                runs.append(_Run((memory, dtype, (len(at), *shape), (*gaps, *strides)), at[0], True))
            else:
                runs += [_Run((memory, dtype, shape, strides), offset, False) for offset in at]
        order = np.argsort([position for positions in alike.values() for position in positions]).tolist()
        return Selection(rows, list(map(catalogue.names.__getitem__, tensor.tolist())), runs, order)

    @cached_property
    def whole_buckets(self) -> list[Selection]:
        return [self.select(np.arange(low, high)) for low, high in pairwise(self.table.bounds)]

    def over(self, memories: Mapping[int, Tensor], device: Device) -> Callable[[int], "Bucket"]:
        """A function from a bucket's index to the bucket."""
        if any(number not in memories or extent > len(memories[number]) for number, extent in self._extents.items()):
            raise ProtocolError("the table of buckets reaches outside the memory that it describes")
        nothing = torch.empty(0, dtype=torch.uint8, device=device.torch_device)
        typed = {number: Typed(memory) for number, memory in {**memories, _NOWHERE: nothing}.items()}
        return lambda index: Bucket(self, index, typed, device)


class Bucket(NamedTuple):
    """What a worker is lent in one step. Its memory is overwritten once the loader has returned."""

    views: Views
    number: int
    memories: Mapping[int, Typed]
    device: Device
    waiter: Waiter | None = None  # The update, for a loader that must wait for other workers.
    read_back: ReadBack | None = None  # With `verify=True`, a loader reports its in-place writes here.

    @property
    def tensors(self) -> Ints:
        """For each row, the number of its tensor in the catalogue."""
        return self.views.table.tensor[self.views.table.rows_of(self.number)]

    @property
    def is_last(self) -> bool:
        return self.number == len(self.views.table.bounds) - 2

    @property
    def nbytes(self) -> int:
        sizes = self.views.table.size[self.views.table.rows_of(self.number)]
        return int((sizes.prod(1) * self.views.catalogue.itemsize[self.tensors]).sum())

    def weights(self, selection: Selection | None = None) -> Weights:
        """The tensors of some rows, or of all. They are new objects each time, since a loader may alter them."""
        _, names, runs, order = selection or self.views.whole_buckets[self.number]
        made: list[Tensor] = []
        for (memory, dtype, shape, strides), offset, stacked in runs:
            tensor = self.memories[memory][dtype].as_strided(shape, strides, offset)
            made += tensor.unbind() if stacked else (tensor,)
        return list(zip(names, map(made.__getitem__, order), strict=True))

    def starts(self, selection: Selection | None = None) -> Ints:
        """For each of those rows, where its region starts in the whole tensor."""
        table = self.views.table
        return table.start[table.rows_of(self.number) if selection is None else selection.rows]

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy each source to its target. A target on another device than the bucket is written before this returns."""
        local = []
        for target, source in pairs:
            if target.device == source.device:
                local.append((target, source))
            else:
                target.copy_(source)
        self.device.callers_stream().copy_all(local)
