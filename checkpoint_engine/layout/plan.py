"""One rank's steps in an update: a pure function of the demand, the route and the memory budget.

All ranks divide the tensors into the same steps. In a step, a rank's slot holds first the parts that it sends
or receives, then the tensors that it assembles. A part is the fragments that one owner has for one audience,
packed; it looks the same in every ring, so it travels in one transfer.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import Boxes, append, is_dense, row_major
from checkpoint_engine.layout.copies import RING, Copy, Side, copies
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.ring import Slot, place
from checkpoint_engine.layout.steps import divide
from checkpoint_engine.layout.table import Table
from checkpoint_engine.layout.transfers import Topology, Traffic, traffic


class Step(NamedTuple):
    """In order: read, carry over the network, assemble, offer to the worker."""

    slot: Slot
    reads: list[Copy]
    traffic: Traffic
    assemblies: list[Copy]
    bucket: int | None  # None if this rank's worker wants nothing of the step.


class OwnFragments(NamedTuple):
    """The fragments that a rank copies in on the streamed route. Each lies dense in the ring."""

    boxes: Boxes
    step: Ints
    offset: Ints


@dataclass(frozen=True, eq=False)
class Plan:
    """All that one rank does in one pass, and the table that its worker is given."""

    steps: list[Step]
    table: Table
    items: Ints  # For each row of the table.
    own: OwnFragments
    segments: list[int]  # Those that the steps read.
    ring_bytes: int
    delivered_bytes: int
    network_bytes: int  # Received by this rank.


def direct_plan(demand: Demand, bucket_bytes: int, budget_bytes: int) -> Plan:
    """The worker maps the owners' segments. Only items that it cannot use as they lie there are built in the ring."""
    fragments, item = demand.fragments, demand.item
    single = demand.fragment_counts[item] == 1
    usable = single & is_dense(fragments.size, fragments.stride) & (fragments.offset % fragments.stride[:, -1] == 0)
    ring = _RingLayout(demand, divide(demand.totals, bucket_bytes, by_layer=True, paced=False), usable)
    ring.lay_out(np.empty(0, np.int64), budget_bytes)
    loose = ring.loose
    reads = ring.copies(loose, fragments.segment[loose], ring.in_segments(loose), ring.in_items(), single[loose])
    return ring.plan(reads, memory=fragments.segment[usable], offset=fragments.offset[usable])


def streamed_plan(demand: Demand, topology: Topology, tensor_step: Ints, budget_bytes: int) -> Plan:
    """Every byte passes through the ring. All ranks must have the same `tensor_step`."""
    fragments, item, rank = demand.fragments, demand.item, demand.rank
    usable = demand.fragment_counts[item] == 1
    ring = _RingLayout(demand, tensor_step, usable)
    packed = np.lexsort((fragments.offset, fragments.segment, demand.audience[item], ring.step))
    ring.lay_out(packed, budget_bytes)

    own, loose = packed[fragments.owner[packed] == rank], ring.loose
    reads = ring.copies(own, fragments.segment[own], ring.in_segments(own), ring.in_parts(own), True)
    assemblies = ring.copies(loose, np.full(len(loose), RING), ring.in_parts(loose), ring.in_items(), False)
    transfers = traffic(demand, topology, ring.steps, packed, ring.step[packed], ring.fragment_at[packed])
    local = ring.plan(reads, memory=RING, offset=ring.fragment_at[usable])
    return replace(
        local,
        steps=[
            step._replace(traffic=carried, assemblies=assembled)
            for step, carried, assembled in zip(local.steps, transfers, assemblies, strict=True)
        ],
        own=OwnFragments(fragments.take(own), ring.step[own], ring.fragment_at[own]),
        network_bytes=int(fragments.nbytes[fragments.owner != rank].sum()),
    )


class _RingLayout:
    """Where things lie in one rank's ring, on either route. Arrays of rows number the demand's fragments.

    A `usable` fragment is a whole item that the worker can take as it lies. The other fragments that this rank's worker
    wants are `loose`, and their items are built in the slot.
    """

    def __init__(self, demand: Demand, tensor_step: Ints, usable: Any) -> None:
        item_step = tensor_step[np.searchsorted(demand.totals.tensors, demand.items.tensor)]
        self.steps = int(tensor_step.max(initial=-1)) + 1
        self.step = item_step[demand.item]
        self.wanted = demand.wanted
        self.loose = np.flatnonzero(self.wanted[demand.item] & ~usable)
        self.fragment_at = np.zeros(len(demand.item), np.int64)
        self._item_at = np.zeros(len(item_step), np.int64)
        self._demand, self._fragments, self._item_step, self._usable = demand, demand.fragments, item_step, usable
        self._slots: list[Slot] = []

    def lay_out(self, packed: Ints, budget_bytes: int) -> None:
        """Each slot holds its `packed` fragments, then its built items."""
        demand, built = self._demand, np.unique(self._demand.item[self.loose])
        slot_bytes = np.zeros(self.steps, np.int64)
        self.fragment_at[packed] = append(slot_bytes, self.step[packed], self._fragments.nbytes[packed])
        self._item_at[built] = append(slot_bytes, self._item_step[built], demand.item_bytes[built])
        self._slots = place(slot_bytes.tolist(), budget_bytes)
        slot_at = np.array([slot.offset_bytes for slot in self._slots], np.int64)
        self.fragment_at += slot_at[self.step]
        self._item_at += slot_at[self._item_step]

    def in_segments(self, rows: Ints) -> Side:
        return Side(self._fragments.offset[rows], self._fragments.stride[rows])

    def in_parts(self, rows: Ints) -> Side:
        return Side(self.fragment_at[rows], row_major(self._fragments.size[rows], self._fragments.stride[rows, -1]))

    def in_items(self) -> Side:
        """Of the loose fragments."""
        items, item = self._demand.items, self._demand.item[self.loose]
        stride = row_major(items.size[item], self._fragments.stride[self.loose, -1])
        within = ((self._fragments.start[self.loose] - items.start[item]) * stride).sum(1)
        return Side(self._item_at[item] + within, stride)

    def copies(self, rows: Ints, segment: Ints, source: Side, target: Side, may_pad: Any) -> list[list[Copy]]:
        return copies(self.steps, self.step[rows], segment, self._fragments.size[rows], source, target, may_pad)

    def plan(self, reads: list[list[Copy]], memory: Ints | int, offset: Ints) -> Plan:
        """A plan that only reads. `memory` and `offset` say where the usable fragments lie."""
        demand, items, nothing = self._demand, self._demand.items, np.empty(0, np.int64)
        item_memory, item_at = np.full(len(self.wanted), RING), self._item_at.copy()
        item_memory[demand.item[self._usable]], item_at[demand.item[self._usable]] = memory, offset
        item_at[demand.fragment_counts == 0] = 0
        rows = np.flatnonzero(self.wanted)
        rows = rows[np.argsort(self._item_step[rows], kind="stable")]
        offered, bucket = np.unique(self._item_step[rows], return_inverse=True)
        numbers = {step: number for number, step in enumerate(offered.tolist())}
        return Plan(
            steps=[Step(slot, reads[step], Traffic(), [], numbers.get(step)) for step, slot in enumerate(self._slots)],
            table=Table(
                items.tensor[rows], items.start[rows], items.size[rows], item_memory[rows], item_at[rows], bucket
            ),
            items=rows,
            own=OwnFragments(self._fragments.take(nothing), nothing, nothing),
            segments=sorted({read.segment for of_step in reads for read in of_step}),
            ring_bytes=max((slot.offset_bytes + slot.nbytes for slot in self._slots), default=0),
            delivered_bytes=int(demand.item_bytes[rows].sum()),
            network_bytes=0,
        )
