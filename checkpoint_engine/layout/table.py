"""The table that tells a worker where the tensors of each bucket lie."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.catalogue import Catalogue


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each dense region that the worker gets, or for each fragment of a region that it takes unassembled."""

    tensor: Ints
    region: Ints  # The label of the wanted region that the row is all or part of.
    start: Ints
    size: Ints
    stride: Ints  # In bytes.
    memory: Ints  # A segment's number, or RING.
    offset: Ints  # In bytes.
    bucket: Ints  # Ascending from zero, without gaps.

    @cached_property
    def bounds(self) -> list[int]:
        """Bucket i is rows `bounds[i]` to `bounds[i + 1]`."""
        bounds: list[int] = np.searchsorted(self.bucket, np.arange(self.bucket.max(initial=-1) + 2)).tolist()
        return bounds

    def rows_of(self, bucket: int) -> slice:
        return slice(self.bounds[bucket], self.bounds[bucket + 1])

    @cached_property
    def memories(self) -> list[int]:
        """The distinct values of `memory` among the rows that are not empty."""
        memories: list[int] = np.unique(self.memory[self.size.all(1)]).tolist()
        return memories

    @cached_property
    def encoded(self) -> bytes:
        return wire.pack(wire.Message(), **{column.name: getattr(self, column.name) for column in fields(self)})

    @cached_property
    def key(self) -> str:
        return wire.digest(self.encoded)

    @classmethod
    def decode(cls, blob: bytes, catalogue: Catalogue) -> "Table":
        ndims = {column.name: 1 for column in fields(cls)} | {"start": 2, "size": 2, "stride": 2}
        table = cls(**wire.unpack(blob, wire.Message, **ndims)[1])
        if (
            not catalogue.holds(table.tensor, table.start, table.size)
            or ((table.offset < 0) | (table.offset >= 1 << 56)).any()
            or (table.offset % catalogue.itemsize[table.tensor]).any()
            or table.stride.shape != table.size.shape
            or ((table.stride < 0) | (table.stride >= (1 << 56) // np.maximum(table.size, 1))).any()
            or (table.stride % catalogue.itemsize[table.tensor, None]).any()
            or (table.stride[:, -1] != catalogue.itemsize[table.tensor]).any()
            or not np.isin(np.diff(table.bucket, prepend=-1), (0, 1)).all()
            or table.bucket[:1].any()
        ):
            raise ProtocolError("malformed table of buckets")
        return table
