"""The names, dtypes and shapes of a checkpoint's tensors, and its config, from which a worker chooses what to load."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, ProtocolError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout import names as naming
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.layout.regions import Region


class _Header(wire.Message):
    names: list[str]
    config: ModelConfig = ModelConfig()


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A row for each tensor. Its position here is a tensor's number everywhere else."""

    names: list[str]
    dtype: Ints
    ndim: Ints
    shape: Ints
    config: ModelConfig = field(default_factory=ModelConfig)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(row[:ndim]) for row, ndim in zip(self.shape.tolist(), self.ndim.tolist(), strict=True)]

    @cached_property
    def itemsize(self) -> Ints:
        return dtypes.ITEMSIZE[self.dtype]

    @cached_property
    def nbytes(self) -> Ints:
        nbytes: Ints = self.shape.prod(1) * self.itemsize
        return nbytes

    @cached_property
    def total_bytes(self) -> int:
        return int(self.nbytes.sum())

    @cached_property
    def layer(self) -> Ints:
        return naming.layers(self.names)

    @cached_property
    def bundle(self) -> Ints:
        """A label for each tensor. Tensors that a loader must see in one call have the same label."""
        return naming.bundles(self.names)

    @cached_property
    def wrapped(self) -> tuple[str, str] | None:
        """The first name with a wrapper's prefix in it, such as DDP's `module.`, and a phrase naming the wrapper."""
        return next(((name, mark) for name in self.names if (mark := naming.wrapper_in(name))), None)

    def find(self, names: Iterable[str]) -> Ints:
        names = list(names)
        if absent := [repr(name) for name in names if name not in self.index]:
            raise MismatchError(f"the checkpoint has no tensor {name_some(absent)}")
        return np.array([self.index[name] for name in names], np.int64)

    def describe(self, tensor: int, start: Ints, size: Ints) -> str:
        """Name a tensor, and the region unless it is the whole."""
        ndim = self.ndim[tensor]
        whole = (size == self.shape[tensor]).all()
        region = "" if whole else f", region {Region(tuple(start[:ndim].tolist()), tuple(size[:ndim].tolist()))}"
        return f"tensor {self.names[tensor]!r}{region}"

    def holds(self, tensor: Ints, start: Ints, size: Ints) -> bool:
        """Whether regions from the wire lie within their tensors."""
        if start.shape != size.shape or size.shape[1] != self.shape.shape[1]:
            return False
        if ((tensor < 0) | (tensor >= len(self))).any():
            return False
        if (size[np.arange(size.shape[1]) >= self.ndim[tensor, None]] != 1).any():
            return False
        shape = self.shape[tensor]
        return bool(((start >= 0) & (size >= 0) & (size <= shape) & (start <= shape - size)).all())

    @cached_property
    def encoded(self) -> bytes:
        header = _Header.model_construct(names=self.names, config=self.config)
        return wire.pack(header, dtype=self.dtype, ndim=self.ndim, shape=self.shape)

    @cached_property
    def key(self) -> str:
        return wire.digest(self.encoded)

    @classmethod
    def decode(cls, blob: bytes) -> "Catalogue":
        header, columns = wire.unpack(blob, _Header, dtype=1, ndim=1, shape=2)
        dtype, ndim, shape = columns["dtype"], columns["ndim"], columns["shape"]
        if (
            len(header.names) != len(dtype)
            or shape.shape[1] < 1
            or ((dtype < 0) | (dtype >= len(dtypes.NAMES)) | (ndim < 0) | (ndim > shape.shape[1])).any()
            or (shape < 0).any()
            or (shape[np.arange(shape.shape[1]) >= ndim[:, None]] != 1).any()
            or (np.log2(np.maximum(shape, 1)).sum(1) >= 56).any()
        ):
            raise ProtocolError("malformed catalogue")
        return cls(header.names, dtype, ndim, shape, header.config)
