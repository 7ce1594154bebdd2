"""One rank's steps in an update: a pure function of the demand, the route and the memory budget.

All ranks divide the tensors into the same steps. In a step, a rank's slot holds first the parts that it sends
or receives, then the tensors that it assembles. A part is the fragments that one owner has for one audience,
packed; it looks the same in every ring, so it travels in one transfer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, group_starts, is_dense, row_major
from checkpoint_engine.layout.copies import RING, Copy, Side, copies
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.ring import Slot, place
from checkpoint_engine.layout.table import Table

_MAX_BUCKET_TENSORS = 2048


class Transfer(NamedTuple):
    peer: int  # For a broadcast, the root.
    offset_bytes: int
    nbytes: int


class Step(NamedTuple):
    """In order: read, send and receive, broadcast among the targets, assemble, offer to the worker."""

    slot: Slot
    reads: list[Copy]
    sends: list[Transfer]
    receives: list[Transfer]
    broadcasts: list[Transfer]
    assemblies: list[Copy]
    bucket: int | None  # None if this rank's worker wants nothing of the step.


@dataclass(frozen=True, eq=False)
class Plan:
    steps: list[Step]
    table: Table
    items: Ints  # For each row of the table.
    segments: list[int]  # Those that the steps read.
    ring_bytes: int
    delivered_bytes: int
    network_bytes: int  # Received by this rank.


def plan(demand: Demand, rank: int, direct: bool, bucket_bytes: int, budget_bytes: int) -> Plan:
    fragments, item, items = demand.fragments, demand.item, demand.items
    nbytes, itemsize = fragments.nbytes, fragments.stride[:, -1]
    count = np.bincount(item, minlength=len(items.tensor))
    single = count[item] == 1
    item_step = _divide(demand, count, direct, bucket_bytes)
    steps = int(item_step.max(initial=-1)) + 1
    step = item_step[item]
    mine = demand.wanted_by(rank)

    if direct:
        usable = single & is_dense(fragments.size, fragments.stride) & (fragments.offset % itemsize == 0)
        packed = np.empty(0, np.int64)
    else:
        usable = single
        packed = np.flatnonzero(mine[item] | (fragments.owner == rank))
        keys = (fragments.offset, fragments.segment, demand.audience[item], step)
        packed = packed[np.lexsort([key[packed] for key in keys])]
    loose = np.flatnonzero(mine[item] & ~usable)
    built = np.unique(item[loose])

    # Lay out each slot, then the slots in the ring.
    slot_bytes = np.zeros(steps, np.int64)
    fragment_at, item_at = np.zeros(len(item), np.int64), np.zeros(len(mine), np.int64)
    fragment_at[packed] = _append(slot_bytes, step[packed], nbytes[packed])
    item_at[built] = _append(slot_bytes, item_step[built], demand.item_bytes[built])
    slots = place(slot_bytes.tolist(), budget_bytes)
    slot_at = np.array([slot.offset_bytes for slot in slots], np.int64)
    fragment_at += slot_at[step]
    item_at += slot_at[item_step]

    item_stride = row_major(items.size[item[loose]], itemsize[loose])
    within = ((fragments.start[loose] - items.start[item[loose]]) * item_stride).sum(1)
    in_item = Side(item_at[item[loose]] + within, item_stride)
    reads: list[list[Copy]]
    assemblies: list[list[Copy]]

    def copy(rows: Ints, segment: Ints, source: Side, target: Side, may_pad: Any) -> list[list[Copy]]:
        return copies(steps, step[rows], segment, fragments.size[rows], source, target, may_pad)

    def in_segment(rows: Ints) -> Side:
        return Side(fragments.offset[rows], fragments.stride[rows])

    def in_part(rows: Ints) -> Side:
        return Side(fragment_at[rows], row_major(fragments.size[rows], itemsize[rows]))

    if direct:
        reads = copy(loose, fragments.segment[loose], in_segment(loose), in_item, single[loose])
        assemblies = [[] for _ in range(steps)]
    else:
        own = packed[fragments.owner[packed] == rank]
        reads = copy(own, fragments.segment[own], in_segment(own), in_part(own), True)
        assemblies = copy(loose, np.full(len(loose), RING), in_part(loose), in_item, False)
    sends, receives, broadcasts = _transfers(demand, rank, steps, packed, step[packed], fragment_at[packed])

    memory = np.full(len(mine), RING)
    item_at[item[usable]] = (fragments.offset if direct else fragment_at)[usable]
    if direct:
        memory[item[usable]] = fragments.segment[usable]
    item_at[count == 0] = 0
    rows = np.flatnonzero(mine)
    rows = rows[np.argsort(item_step[rows], kind="stable")]
    offered, bucket = np.unique(item_step[rows], return_inverse=True)
    numbers = {step: number for number, step in enumerate(offered.tolist())}
    buckets = [numbers.get(step) for step in range(steps)]
    return Plan(
        steps=list(map(Step, slots, reads, sends, receives, broadcasts, assemblies, buckets)),
        table=Table(items.tensor[rows], items.size[rows], memory[rows], item_at[rows], bucket),
        items=rows,
        segments=sorted({read.segment for of_step in reads for read in of_step}),
        ring_bytes=int((slot_at + slot_bytes).max(initial=0)),
        delivered_bytes=int(demand.item_bytes[rows].sum()),
        network_bytes=int(nbytes[packed][fragments.owner[packed] != rank].sum()),
    )


def _divide(demand: Demand, count: Ints, direct: bool, bucket_bytes: int) -> Ints:
    """The step of each item. The items of one tensor share a step, and fit any rank's slot together."""
    tensor, fragments = demand.items.tensor, demand.fragments
    room = np.bincount(demand.item, aligned(fragments.nbytes), len(tensor)).astype(np.int64)
    room += np.where(count > 1, aligned(demand.item_bytes), 0)
    tensors, number = np.unique(tensor, return_inverse=True)
    cost = np.bincount(number, room).astype(np.int64)
    cost = np.maximum(cost, max(1, bucket_bytes // _MAX_BUCKET_TENSORS))

    order = np.arange(len(tensors))
    if not direct and len(fragments):
        # Advance through all owners' tensors at the same pace, so that they all copy in at once.
        owner = fragments.owner[np.minimum(np.searchsorted(fragments.tensor, tensors), len(fragments) - 1)]
        total = np.zeros(int(owner.max()) + 1, np.int64)
        order = np.argsort(_append(total, owner, cost) / total[owner], kind="stable")

    ends = np.cumsum(cost[order])
    step = np.empty(len(tensors), np.int64)
    done = steps = 0
    while done < len(tensors):
        used = ends[done - 1] if done else 0
        upto = max(done + 1, int(np.searchsorted(ends, used + bucket_bytes, "right")))
        step[order[done:upto]] = steps
        done, steps = upto, steps + 1
    return step[number]


def _append(totals: Ints, group: Ints, nbytes: Ints) -> Ints:
    """Put each size at the end of its group, growing `totals`, and say where each starts."""
    order = np.argsort(group, kind="stable")
    group, room = group[order], aligned(nbytes)[order]
    before = np.cumsum(room) - room
    offsets = np.empty_like(before)
    offsets[order] = totals[group] + before - before[np.searchsorted(group, group)]
    np.add.at(totals, group, room)
    return offsets


def _transfers(
    demand: Demand, rank: int, steps: int, packed: Ints, step: Ints, offset: Ints
) -> tuple[list[list[Transfer]], list[list[Transfer]], list[list[Transfer]]]:
    sends: list[list[Transfer]] = [[] for _ in range(steps)]
    receives: list[list[Transfer]] = [[] for _ in range(steps)]
    broadcasts: list[list[Transfer]] = [[] for _ in range(steps)]
    audience, owner = demand.audience[demand.item[packed]], demand.fragments.owner[packed]
    firsts = group_starts(step, audience, owner)
    lengths = np.add.reduceat(aligned(demand.fragments.nbytes[packed]), firsts)
    targets, is_target = demand.targets, set(demand.targets)
    columns = (step[firsts], audience[firsts], owner[firsts], offset[firsts], lengths)
    for number, index, source, at, length in zip(*(column.tolist() for column in columns), strict=True):
        receivers = demand.audiences[index]
        if len(receivers) == len(targets) > 1:
            # An owner with no worker hands its part to one target, which broadcasts it.
            root = source if source in is_target else targets[source % len(targets)]
            receivers = (root,)
            if rank in is_target:
                broadcasts[number].append(Transfer(root, at, length))
        if source == rank:
            sends[number] += [Transfer(peer, at, length) for peer in receivers if peer != rank]
        elif rank in receivers:
            receives[number].append(Transfer(source, at, length))
    return sends, receives, broadcasts
