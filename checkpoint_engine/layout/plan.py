"""One rank's steps in an update: a pure function of the demand, the route and the memory budget.

All ranks divide the tensors into the same steps. In a step, a rank's slot holds first the parts that it sends
or receives, then the items that it assembles. A part is the fragments that one owner has for one audience,
packed; it looks the same in every ring, so it travels in one transfer.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import Boxes, aligned, append, group_starts, is_dense, region_labels, row_major
from checkpoint_engine.layout.copies import RING, Copies, Copy, compile_copies
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.ring import SPACING_SHARE, STAGES, Slot, place
from checkpoint_engine.layout.steps import divide
from checkpoint_engine.layout.table import Table
from checkpoint_engine.layout.transfers import Parts, Topology, Traffic, traffic


class Step(NamedTuple):
    """One step of a plan, in order: read into the ring, transfer, assemble, and offer the bucket to the worker."""

    slot: Slot
    reads: list[Copy]  # From segments into the ring.
    traffic: Traffic
    assemblies: list[Copy]  # Within the ring.
    bucket: int | None  # None if this rank's worker wants nothing of the step.


class OwnFragments(NamedTuple):
    """The fragments that a rank copies in on the streamed route. Each lies dense in the ring."""

    boxes: Boxes
    step: Ints
    offset: Ints

    def programs(self, rows: Any) -> dict[int, list[Copy]]:
        """By step, the copies of these fragments from their segments into the ring."""
        boxes = self.boxes.take(rows)
        dense = _Side(np.full(len(boxes), RING), self.offset[rows], row_major(boxes.size, boxes.stride[:, -1]))
        return _compile(self.step[rows], boxes, _Side(boxes.segment, boxes.offset, boxes.stride), dense, False)


@dataclass(frozen=True, eq=False)
class Plan:
    """All that one rank does in one pass, and the table that its worker is given."""

    steps: list[Step]
    table: Table
    table_row: Ints  # For each of the demand's fragments: the row that it lies in, or -1 if the worker lacks it.
    own: OwnFragments
    segments: list[int]  # Those that the steps read.
    ring_bytes: int
    delivered_bytes: int
    network_bytes: int  # Received by this rank.


class _Side(NamedTuple):
    """Where some fragments lie, in bytes."""

    memory: Ints
    offset: Ints
    stride: Ints


def direct_plan(demand: Demand, bucket_bytes: int, budget_bytes: int) -> Plan:
    """The plan for a worker that maps the owners' segments.

    Only items that it cannot use in place are assembled in the ring.
    """
    fragments, item = demand.fragments, demand.item
    single = demand.fragment_counts[item] == 1
    readable = demand.in_fragments[item] | (single & is_dense(fragments.size, fragments.stride))
    usable = ~np.isin(item, item[~readable | (fragments.offset % fragments.stride[:, -1] != 0)])
    ring = _RingLayout(demand, divide(demand.totals, bucket_bytes, by_layer=True, paced=False), usable)
    ring.lay_out(np.empty(0, np.int64), budget_bytes)
    loose = ring.loose
    reads = ring.programs(loose, ring.in_segments(loose), ring.in_items(), single[loose])
    return ring.plan(reads, ring.in_segments(ring.as_they_lie))


def streamed_plan(demand: Demand, topology: Topology, tensor_step: Ints, budget_bytes: int) -> Plan:
    """The plan in which every byte passes through the ring. All ranks must have the same `tensor_step`."""
    plan, parts = packed_plan(demand, tensor_step, budget_bytes)
    transfers = traffic(demand, topology, len(plan.steps), parts)
    return replace(plan, steps=[s._replace(traffic=carried) for s, carried in zip(plan.steps, transfers, strict=True)])


def packed_plan(demand: Demand, tensor_step: Ints, budget_bytes: int) -> tuple[Plan, Parts]:
    """A streamed plan with no traffic. The caller moves the parts from their owners' rings to their audiences'."""
    fragments, item, rank = demand.fragments, demand.item, demand.rank
    ring = _RingLayout(demand, tensor_step, demand.in_fragments[item] | (demand.fragment_counts[item] == 1))
    # A piece that is cut up gives each audience a fragment of the same size. Such fragments come first in their parts,
    # so that they lie at the same offsets in all parts, and one strided copy can serve them all.
    order = (fragments.offset, fragments.segment, demand.is_piece, fragments.owner, demand.audience[item], ring.step)
    packed = np.lexsort(order)
    ring.lay_out(packed, budget_bytes)

    own, loose = packed[fragments.owner[packed] == rank], ring.loose
    reads = ring.programs(own, ring.in_segments(own), ring.in_parts(own), True)
    assemblies = ring.programs(loose, ring.in_parts(loose), ring.in_items(), False)
    local = ring.plan(reads, ring.in_parts(ring.as_they_lie))
    plan = replace(
        local,
        steps=[step._replace(assemblies=assembled) for step, assembled in zip(local.steps, assemblies, strict=True)],
        own=OwnFragments(fragments.take(own), ring.step[own], ring.fragment_at[own]),
        network_bytes=int(fragments.nbytes[fragments.owner != rank].sum()),
    )
    return plan, Parts.of(demand, packed, ring.step[packed], ring.fragment_at[packed])


class _RingLayout:
    """Where things lie in one rank's ring, on either route. Arrays of rows number the demand's fragments.

    This rank's worker reads the `usable` fragments in place. The other fragments that it wants are `loose`, and
    their items are assembled in the slot.
    """

    def __init__(self, demand: Demand, tensor_step: Ints, usable: Any) -> None:
        item_step = tensor_step[np.searchsorted(demand.totals.tensors, demand.items.tensor)]
        self.steps = int(tensor_step.max(initial=-1)) + 1
        self.step = item_step[demand.item]
        self.as_they_lie = np.flatnonzero(demand.wanted[demand.item] & usable)
        self.loose = np.flatnonzero(demand.wanted[demand.item] & ~usable)
        self.fragment_at = np.zeros(len(demand.item), np.int64)
        self._item_at = np.zeros(len(item_step), np.int64)
        self._demand, self._fragments, self._item_step = demand, demand.fragments, item_step
        self._slots: list[Slot] = []

    def lay_out(self, packed: Ints, budget_bytes: int) -> None:
        """Each slot holds its `packed` fragments, which are sorted by part, and then its assembled items."""
        demand, built = self._demand, np.unique(self._demand.item[self.loose])
        item_bytes = np.zeros(self.steps, np.int64)
        self._item_at[built] = append(item_bytes, self._item_step[built], demand.item_bytes[built])
        part_bytes = self._place_parts(packed, budget_bytes // STAGES - item_bytes)
        self._slots = place((part_bytes + item_bytes).tolist(), budget_bytes)
        slot_at = np.array([slot.offset_bytes for slot in self._slots], np.int64)
        self.fragment_at += slot_at[self.step]
        self._item_at[built] += (slot_at + part_bytes)[self._item_step[built]]

    def _place_parts(self, packed: Ints, room_bytes: Ints) -> Ints:
        """Returns the bytes that the parts take of each slot.

        The parts that a rank gets for one audience form a family, and so do those that it only sends. Where there is
        room, nearly equal parts of a family are spaced evenly, so that one strided copy reaches into all of them.
        """
        demand, nbytes = self._demand, self._fragments.nbytes[packed]
        step, audience = self.step[packed], demand.audience[demand.item[packed]]
        firsts = group_starts(step, audience, self._fragments.owner[packed])
        part = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(packed)))
        length = np.zeros(len(firsts), np.int64)
        within = append(length, part, nbytes)

        step, family = step[firsts], np.where(demand.wanted[demand.item[packed[firsts]]], audience[firsts] + 1, 0)
        _, family = np.unique(step * (len(demand.audiences) + 1) + family, return_inverse=True)
        spaced = _evened(family, length)
        length = np.where((np.bincount(step, spaced, self.steps) <= room_bytes)[step], spaced, length)

        order, slot_bytes = np.argsort(family, kind="stable"), np.zeros(self.steps, np.int64)
        part_at = np.empty_like(length)
        part_at[order] = append(slot_bytes, step[order], length[order])
        self.fragment_at[packed] = part_at[part] + within
        return slot_bytes

    def in_segments(self, rows: Ints) -> _Side:
        return _Side(self._fragments.segment[rows], self._fragments.offset[rows], self._fragments.stride[rows])

    def in_parts(self, rows: Ints) -> _Side:
        stride = row_major(self._fragments.size[rows], self._fragments.stride[rows, -1])
        return _Side(np.full(len(rows), RING), self.fragment_at[rows], stride)

    def in_items(self) -> _Side:
        """Where the loose fragments lie once their items are assembled."""
        items, item = self._demand.items, self._demand.item[self.loose]
        stride = row_major(items.size[item], self._fragments.stride[self.loose, -1])
        within = ((self._fragments.start[self.loose] - items.start[item]) * stride).sum(1)
        return _Side(np.full(len(item), RING), self._item_at[item] + within, stride)

    def programs(self, rows: Ints, source: _Side, target: _Side, may_pad: Any) -> list[list[Copy]]:
        """For each step, the copies of these fragments. Where `may_pad` is set, the padding after one may go too."""
        compiled = _compile(self.step[rows], self._fragments.take(rows), source, target, may_pad)
        return [compiled.get(step, []) for step in range(self.steps)]

    def plan(self, reads: list[list[Copy]], lying: _Side) -> Plan:
        """A plan with no traffic and no assemblies. `lying` locates the fragments that the worker reads in place."""
        demand, items, fragments, nothing = self._demand, self._demand.items, self._fragments, np.empty(0, np.int64)
        built = np.setdiff1d(np.flatnonzero(demand.wanted), demand.item[self.as_they_lie])  # Empty items too.
        item = np.concatenate([demand.item[self.as_they_lie], built])
        order = np.lexsort((item, self._item_step[item]))

        def column(of_fragments: Ints, of_built: Ints) -> Ints:
            return np.concatenate([of_fragments, of_built])[order]

        itemsize = demand.totals.layout.catalogue.itemsize[items.tensor[built]]
        offered, bucket = np.unique(self._item_step[item[order]], return_inverse=True)
        table = Table(
            tensor=items.tensor[item[order]],
            region=region_labels(items.tensor, items.start, items.size)[item[order]],
            start=column(fragments.start[self.as_they_lie], items.start[built]),
            size=column(fragments.size[self.as_they_lie], items.size[built]),
            stride=column(lying.stride, row_major(items.size[built], itemsize)),
            memory=column(lying.memory, np.full(len(built), RING)),
            offset=column(lying.offset, self._item_at[built]),
            bucket=bucket,
        )
        table_row, row = np.full(len(fragments), -1), np.argsort(order)
        table_row[self.as_they_lie] = row[: len(self.as_they_lie)]
        table_row[self.loose] = row[len(self.as_they_lie) + np.searchsorted(built, demand.item[self.loose])]
        numbers = {step: number for number, step in enumerate(offered.tolist())}
        return Plan(
            steps=[Step(slot, reads[step], Traffic(), [], numbers.get(step)) for step, slot in enumerate(self._slots)],
            table=table,
            table_row=table_row,
            own=OwnFragments(fragments.take(nothing), nothing, nothing),
            segments=sorted({read.source for of_step in reads for read in of_step}),
            ring_bytes=max((slot.offset_bytes + slot.nbytes for slot in self._slots), default=0),
            delivered_bytes=int(demand.item_bytes[demand.wanted].sum()),
            network_bytes=0,
        )


def _compile(step: Ints, fragments: Boxes, source: _Side, target: _Side, may_pad: Any) -> dict[int, list[Copy]]:
    def in_bytes(side: _Side) -> _Side:
        return side._replace(stride=np.column_stack([side.stride, np.ones_like(step)]))

    size, nbytes = np.column_stack([fragments.size, source.stride[:, -1]]), fragments.nbytes
    copies = Copies(step, size, *in_bytes(source), *in_bytes(target))
    return compile_copies(copies, np.where(may_pad, aligned(nbytes) - nbytes, 0))


def _evened(family: Ints, length: Ints) -> Ints:
    """Round lengths up to that of a slightly longer member of their family, so that few different ones are left."""
    evened, left = length.copy(), np.arange(len(length))
    while len(left):
        longest = np.zeros(len(length), np.int64)
        np.maximum.at(longest, family[left], length[left])
        near = longest[family[left]] - length[left] <= length[left] * SPACING_SHARE
        evened[left[near]], left = longest[family[left[near]]], left[~near]
    return evened
