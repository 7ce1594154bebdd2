"""What a copy program must know of a source's tensors. A program is kept for as long as their forms stay the same."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.holdings import Kind
from checkpoint_engine.layout.regions import dense_strides


class Form(NamedTuple):
    """A source tensor's shape, strides, dtype, device and cast: everything except its name, address and values."""

    kind: Kind  # The kind of the delivered piece. For a stack, that of each entry.
    entries: int | None  # The length of a stack, or None for a single tensor.
    dtype: torch.dtype  # Before any cast.
    device: torch.device
    strides: tuple[int, ...] | None  # None if the values must be computed, or copied out of a tensor subclass.
    is_computed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.size if self.entries is None else (self.entries, *self.kind.size)

    @property
    def pieces(self) -> int:
        return 1 if self.entries is None else self.entries

    @property
    def delivered_dtype(self) -> torch.dtype:
        return dtypes.TORCH[self.kind.dtype]

    @property
    def room_bytes(self) -> int:
        """The bytes that the tensor's pieces take in an arena, with alignment."""
        return self.pieces * aligned(self.kind.nbytes)

    def in_arena(self, offset_bytes: int) -> Strided:
        """The tensor's place in an arena that is viewed as the delivered dtype."""
        itemsize, strides = self.delivered_dtype.itemsize, dense_strides(self.kind.size)
        between_entries = () if self.entries is None else (aligned(self.kind.nbytes) // itemsize,)
        return Strided(self.shape, (*between_entries, *strides), offset_bytes // itemsize)


@dataclass(frozen=True)
class Forms:
    """The forms of all of a source's tensors, as a key for caches. A model has few distinct ones."""

    distinct: tuple[Form, ...]
    packed_numbers: bytes

    @cached_property
    def numbers(self) -> Ints:
        """For each tensor, the position of its form in `distinct`."""
        return np.frombuffer(self.packed_numbers, np.int64)

    def column(self, values: Any) -> Any:
        """Given a value for each distinct form, the value of each tensor."""
        return np.asarray(values)[self.numbers]

    @cached_property
    def offsets(self) -> Ints:
        """Where each tensor starts in the arena, in bytes, and then where the last one ends."""
        return np.cumsum(np.append(0, self.column([form.room_bytes for form in self.distinct])), dtype=np.int64)
