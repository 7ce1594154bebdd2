"""Plans for workers that have no rank, and read their parts out of the owners' rings into a ring of their own.

Such a worker is a *reader*. The planner sees the readers that want the same as one more rank, which owns nothing. An
owner packs each step as it does for the streamed route, so all that a reader needs of it is a few long runs of bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.boxes import ALIGN_BYTES, aligned, row_hashes, spans
from checkpoint_engine.layout.demand import Demand, Totals, demand
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.plan import OwnFragments, Plan
from checkpoint_engine.layout.ring import STAGES
from checkpoint_engine.layout.transfers import Parts
from checkpoint_engine.layout.wants import Want

FIRST_READER = 1 << 30
"""The planner gives the readers of the nth want the rank `FIRST_READER + n`."""

_STEPS = 64  # Filling and draining the pipeline then costs a few percent.
_MIN_CPU_BUCKET_BYTES, _MIN_GPU_BUCKET_BYTES, _MAX_BUCKET_BYTES = 8 << 20, 64 << 20, 1 << 30
_RELAY_GAIN = 1.25


def pull_demand(
    layout: Layout, wants: Sequence[bytes], rank: int, only: Ints | None, in_fragments: bytes = b""
) -> Demand:
    """The demand of an owner or a reader. All must list the same distinct `wants` in the same order."""
    return demand(layout, {(FIRST_READER + n,): want for n, want in enumerate(wants)}, rank, only, in_fragments)


def wanted_bytes(totals: Totals, want: bytes) -> Ints:
    """For each of the tensors in `totals`, how many bytes of it are in one want."""
    catalogue = totals.layout.catalogue
    regions = Want.decode(want, catalogue)
    nbytes = regions.size.prod(1) * catalogue.itemsize[regions.tensor]
    return np.bincount(regions.tensor, nbytes, len(catalogue)).astype(np.int64)[totals.tensors]


def reader_room(totals: Totals, want: bytes, in_fragments: bytes) -> Ints:
    """About what each of the tensors in `totals` takes of a reader's slot, without cutting it into fragments."""
    count, nbytes = len(totals.layout.catalogue), wanted_bytes(totals, want)
    pieces = np.bincount(totals.layout.pieces.tensor, minlength=count)[totals.tensors]
    unassembled = np.unpackbits(np.frombuffer(in_fragments or b"\0", np.uint8), count=count)[totals.tensors]
    room: Ints = np.where((pieces > 1) & (unassembled == 0), 2 * nbytes, nbytes) + ALIGN_BYTES * pieces * (nbytes > 0)
    return room


def bucket_bytes(busiest_bytes: int, room_bytes: int, setting_bytes: int | None, on_gpu: bool) -> int:
    """Smaller buckets than on the streamed route, since a ring that NIXL has registered is kept between updates.

    Args:
        busiest_bytes: The most that passes through any one ring.
        room_bytes: The smallest memory budget of any ring.
    """
    least = _MIN_GPU_BUCKET_BYTES if on_gpu else _MIN_CPU_BUCKET_BYTES
    wanted = setting_bytes or min(max(busiest_bytes // _STEPS, least), _MAX_BUCKET_BYTES)
    # The budget is rounded down to a power of two, so that free memory seldom changes the plan.
    return min(wanted, 1 << (max(1, room_bytes // STAGES).bit_length() - 1))


def relaying_pays(readers_bytes: Sequence[int], owners: int) -> bool:
    """Whether an owner's link would carry clearly more than the busiest reader's, if all read from the owners."""
    return sum(readers_bytes) / max(1, owners) > _RELAY_GAIN * max(readers_bytes, default=0)


def encode_parts(parts: Parts) -> bytes:
    return wire.pack(wire.Message(), **parts._asdict())


def join_parts(blobs: Sequence[bytes]) -> Parts:
    """All owners' encoded parts in one table."""
    tables = [wire.unpack(blob, wire.Message, **dict.fromkeys(Parts._fields, 1))[1] for blob in blobs]
    return Parts(*(np.concatenate([table[name] for table in tables]) for name in Parts._fields))


class Runs(NamedTuple):
    """Runs of bytes that a reader copies from other rings into its own."""

    owner: Ints
    source: Ints  # The offset in the owner's ring.
    target: Ints
    nbytes: Ints

    def take(self, rows: Ints | slice) -> "Runs":
        return Runs(*(column[rows] for column in self))

    def by_owner(self, first: int) -> Iterator[tuple[int, "Runs"]]:
        """The runs of each owner in turn.

        Readers pass different values of `first`, so they start at different owners.
        """
        owners = np.unique(self.owner)
        for owner in np.roll(owners, -first).tolist():
            yield owner, self.take(np.flatnonzero(self.owner == owner))

    def share(self, member: int, members: int) -> "Runs":
        """One of `members` equal shares of the bytes. Readers with the same runs divide them alike."""
        ends, total = self.nbytes.cumsum(), int(self.nbytes.sum())
        low, high = (aligned(total * number // members) for number in (member, member + 1))
        return self.cut(*(np.clip(border - (ends - self.nbytes), 0, self.nbytes) for border in (low, high)))

    def cut(self, low: Ints, high: Ints) -> "Runs":
        """Of each run, the bytes from `low` to `high`, if there are any."""
        return Runs(self.owner, self.source + low, self.target + low, high - low).take(np.flatnonzero(high > low))


def runs_by_step(own: Parts, of_owners: Parts, chunks: Ints) -> list[Runs]:
    """What a reader copies in each step of a plan that `in_chunks` has made."""
    wanted, offered = (row_hashes(parts.step, parts.audience, parts.owner) for parts in (own, of_owners))
    order = np.argsort(offered)
    if not np.isin(wanted, offered).all():
        raise ProtocolError("the owners' plans lack a part that this worker wants")
    row = order[np.searchsorted(offered[order], wanted)]
    if (of_owners.nbytes[row] != own.nbytes).any():
        raise ProtocolError("the owners' plans differ from this worker's")
    bounds, runs = np.searchsorted(own.step, range(len(chunks) + 1)), []
    for step, count in enumerate(chunks.tolist()):
        whole = Runs(own.owner, of_owners.offset[row], own.offset, own.nbytes).take(slice(*bounds[step : step + 2]))
        runs += [whole.cut(*(_border(whole.nbytes, n, count) for n in (chunk, chunk + 1))) for chunk in range(count)]
    return runs


def chunk_counts(of_owners: Parts, steps: int, bucket_bytes: int) -> Ints:
    """For each step, into how many chunks it is cut. Only a step of one large tensor has several."""
    keys, slot = np.unique(of_owners.owner * steps + of_owners.step, return_inverse=True)
    counts = np.ones(steps, np.int64)
    np.maximum.at(counts, keys % max(1, steps), np.bincount(slot, of_owners.nbytes).astype(np.int64) // bucket_bytes)
    return counts


def _border(nbytes: Ints, number: Ints | int, count: Ints | int) -> Ints:
    """Where one of `count` equal chunks of a part begins."""
    return aligned(nbytes * number // count)


def in_chunks(plan: Plan, parts: Parts, chunks: Ints) -> Plan:
    """The same plan with a step for each chunk, so that a large tensor is read while its later rows are packed.

    The chunks of a step share its slot, and the last has its bucket. The nth packs the nth share of each part.
    """
    first, (boxes, step, offset) = np.append(0, chunks.cumsum()), plan.own
    row, chunk = spans(np.zeros_like(step), chunks[step])
    boxes, step, offset = boxes.take(row), step[row], offset[row]
    end = int((parts.offset + parts.nbytes).max(initial=0))
    order = np.lexsort((parts.offset, parts.step))
    part = order[np.searchsorted((parts.step * end + parts.offset)[order], step * end + offset, "right") - 1]
    # A row of a fragment is packed with the chunk in which it begins.
    rows, row_bytes = boxes.size[:, 0], boxes.nbytes // boxes.size[:, 0]
    low, high = (
        np.clip(-((offset - parts.offset[part] - _border(parts.nbytes[part], n, chunks[step])) // row_bytes), 0, rows)
        for n in (chunk, chunk + 1)
    )
    start, size, met = boxes.start.copy(), boxes.size.copy(), high > low
    start[:, 0], size[:, 0] = start[:, 0] + low, high - low
    own = OwnFragments(boxes.clip(start, size).take(met), (first[step] + chunk)[met], (offset + low * row_bytes)[met])
    reads, steps = own.programs(chunks[step][met] > 1), []
    for number, whole in enumerate(plan.steps):
        whole = whole._replace(slot=whole.slot._replace(after=int(first[whole.slot.after])))
        *earlier, last = range(first[number], first[number + 1])
        steps += [whole._replace(reads=reads.get(n, []), assemblies=[], bucket=None) for n in earlier]
        steps.append(whole._replace(reads=reads.get(last, [])) if earlier else whole)
    return replace(plan, steps=steps, own=own)
