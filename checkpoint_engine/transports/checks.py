"""For `verify=True`: the digests that a worker must find in what it is given."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ProtocolError, VerificationError, name_some
from checkpoint_engine.layout.boxes import Boxes, region_labels
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.layout.table import Table


def labelled(fragments: Boxes, digests: Ints) -> bytes:
    """An owner's digests, each with a label that a rank can work out from the fragment's region alone."""
    return np.column_stack([_labels(fragments), digests]).tobytes()


def _labels(fragments: Boxes) -> Ints:
    return region_labels(fragments.tensor, fragments.start, fragments.size)


def encode_checks(demand: Demand, plan: Plan, from_owners: list[bytes]) -> bytes:
    """A check for each fragment: its row in the table, its region within that row's tensor, and its digest."""
    labels, digests = np.frombuffer(b"".join(from_owners), np.int64).reshape(-1, 2).T
    order = np.argsort(labels)
    row = plan.table_row
    mine = np.flatnonzero(row >= 0)
    mine = mine[np.argsort(row[mine], kind="stable")]
    return wire.pack(
        wire.Message(),
        row=row[mine],
        start=demand.fragments.start[mine] - plan.table.start[row[mine]],
        size=demand.fragments.size[mine],
        digest=digests[order[np.searchsorted(labels[order], _labels(demand.fragments)[mine])]],
    )


class Checks:
    """The checks as a worker has them: where each fragment lies in its buckets, and the digest it must have."""

    def __init__(self, blob: bytes, catalogue: Catalogue, table: Table) -> None:
        _, columns = wire.unpack(blob, wire.Message, row=1, start=2, size=2, digest=1)
        row, start, size = columns["row"], columns["start"], columns["size"]
        if (
            ((row < 0) | (row >= len(table.tensor))).any()
            or (np.diff(row) < 0).any()
            or not catalogue.holds(table.tensor[row], start, size)
            or ((size < 1) | (start + size > table.size[row])).any()
            or (np.bincount(row, size.prod(1), len(table.tensor)) != table.size.prod(1)).any()
        ):
            raise ProtocolError("malformed checks")
        tensor = table.tensor[row]
        whole = Boxes(tensor, row, table.memory[row], table.offset[row], 0 * start, table.size[row], table.stride[row])
        self._boxes = whole.clip(start, size)
        self._digests = columns["digest"]
        self._bounds = np.searchsorted(row, table.bounds)
        self._names = catalogue.names

    def verify(self, bucket: int, memory: Callable[[int], Tensor], device: Device) -> None:
        rows = slice(self._bounds[bucket], self._bounds[bucket + 1])
        boxes = self._boxes.take(rows)
        found = device.digests(regions(boxes, memory), lambda nbytes: None)
        wrong = np.unique(boxes.tensor[found != self._digests[rows]])
        if len(wrong):
            names = name_some([repr(self._names[tensor]) for tensor in wrong])
            raise VerificationError(f"the bytes of {names} differ from their owner's, and were not loaded")
