"""The ranks' agreement on what the owners pack in which step. A steady step takes no round for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.groups import Groups
from checkpoint_engine.layout import pulling
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.plan import Plan, packed_plan
from checkpoint_engine.layout.ring import STAGES
from checkpoint_engine.layout.steps import Merging, merged_steps, merging
from checkpoint_engine.transports.pull.messages import Wants

T = TypeVar("T")


class Reader(NamedTuple):
    """What one of this rank's workers has asked for."""

    want: bytes
    in_fragments: bytes
    holds_layers: bool
    room_bytes: int
    on_gpu: bool

    @property
    def kind(self) -> "Kind":
        return Kind(wire.digest(self.want)[:16], wire.digest(self.in_fragments)[:16])


class Kind(NamedTuple):
    """Readers of one kind are replicas: their rings are laid out alike. Both fields are digests."""

    want: str
    in_fragments: str


class _Proposal(wire.Message):
    kinds: list[Kind]  # Of each of the rank's readers.
    holds_layers: bool
    room_bytes: int
    all_on_gpu: bool
    kept: list[str]  # The keys of what the rank has cached.


class _Merged(wire.Message):
    merging: Merging


class _Wanted(NamedTuple):
    """What follows from the distinct wants of all ranks' readers."""

    key: str
    demand: Demand  # This rank's, as an owner.
    wants: dict[str, bytes]  # By digest.
    nbytes: dict[str, int]  # Of each want.
    owners: int  # How many ranks own any of that.


class Schedule(NamedTuple):
    """The same steps for all owners and readers, and this rank's plan for packing them."""

    key: str
    plan: Plan
    bucket_bytes: int
    finishes_layers_together: bool
    frames: list[bytes]  # For a reader: the wants, each wanted tensor's step, and where all owners' parts lie.


class Agreement(NamedTuple):
    demand: Demand
    schedule: Schedule
    wants: list[str]  # The digests of the wants, in the schedule's order.
    kinds: list[list[Kind]]  # Of each rank's readers.
    relaying_pays: bool
    all_on_gpu: bool  # Whether all owners' and readers' rings are on GPUs.


class Planner:
    """Makes a rank's agreements, and keeps their parts."""

    def __init__(self, groups: Groups, on_gpu: bool) -> None:
        """`on_gpu` says whether the owners' rings are on GPUs."""
        self._groups, self._on_gpu = groups, on_gpu
        self._wanted: Recent[str, _Wanted] = Recent()
        self._schedules: Recent[str, Schedule] = Recent()

    def propose(
        self, call: Call, layout: Layout, only: Ints | None, readers: Sequence[Reader], room_bytes: int
    ) -> Callable[[], Agreement]:
        """Share this rank's readers and memory budget. Returns the collective function that concludes the agreement."""
        proposal = call.share(
            _Proposal(
                kinds=[reader.kind for reader in readers],
                holds_layers=any(reader.holds_layers for reader in readers),
                room_bytes=min([room_bytes, *(reader.room_bytes for reader in readers)]),
                all_on_gpu=self._on_gpu and all(reader.on_gpu for reader in readers),
                kept=[*self._wanted.held, *self._schedules.held],
            )
        )

        def conclude() -> Agreement:
            ranks = proposal.replies
            kinds = [kind for rank in ranks for kind in rank.kinds]

            def cached_by_all(cache: Recent[str, T], key: str, make: Callable[[str], T]) -> T:
                """`make` is collective, so all ranks call it unless all have its result."""
                if not all(key in rank.kept for rank in ranks):
                    cache.drop(key)
                return cache.get(key, lambda: make(key))

            def combine(key: str) -> _Wanted:
                own = Wants.of(sorted({reader.want for reader in readers})).encode()
                return _combine(key, self._groups.all_gather(call, own), layout, only, call.rank)

            # Which rank has which reader is not part of any key, so all waves of a roll share one schedule.
            selection, wants = "all" if only is None else only.tobytes(), sorted({kind.want for kind in kinds})
            wanted = cached_by_all(self._wanted, wire.digest(layout.key, selection, *wants), combine)
            totals = wanted.demand.totals
            holds_layers, room = any(rank.holds_layers for rank in ranks), min(rank.room_bytes for rank in ranks)
            busiest_bytes = max([totals.total_bytes // wanted.owners, *wanted.nbytes.values()])
            bucket = pulling.bucket_bytes(busiest_bytes, room, call.settings.bucket_bytes, self._on_gpu)
            key = wire.digest(wanted.key, repr((sorted(set(kinds)), holds_layers, bucket)))
            schedule = cached_by_all(
                self._schedules, key, lambda key: self._schedule(call, key, wanted, readers, bucket, holds_layers)
            )
            pays = pulling.relaying_pays([wanted.nbytes[kind.want] for kind in kinds], wanted.owners)
            all_on_gpu = all(rank.all_on_gpu for rank in ranks)
            return Agreement(wanted.demand, schedule, [*wanted.wants], [rank.kinds for rank in ranks], pays, all_on_gpu)

        return conclude

    def _schedule(
        self, call: Call, key: str, wanted: _Wanted, readers: Sequence[Reader], bucket_bytes: int, holds_layers: bool
    ) -> Schedule:
        totals, distinct = wanted.demand.totals, {(reader.want, reader.in_fragments) for reader in readers}
        rooms = [pulling.reader_room(totals, *reader) for reader in distinct]
        own = merging(wanted.demand, bucket_bytes, holds_layers, other_rooms=rooms)
        merged = Merging.agreed([reply.merging for reply in call.exchange(_Merged(merging=own))])
        step = merged_steps(totals, bucket_bytes, holds_layers, merged)
        plan, parts = packed_plan(wanted.demand, step, STAGES * bucket_bytes)
        of_owners = pulling.join_parts(self._groups.all_gather(call, pulling.encode_parts(parts)))
        frames = [Wants.of([*wanted.wants.values()]).encode(), step.tobytes(), pulling.encode_parts(of_owners)]
        chunks = pulling.chunk_counts(of_owners, len(plan.steps), bucket_bytes)
        return Schedule(
            key, pulling.in_chunks(plan, parts, chunks), bucket_bytes, merged.finishes_layers_together, frames
        )

    def clear(self) -> None:
        self._wanted.clear()
        self._schedules.clear()


def _combine(key: str, blobs: list[bytes], layout: Layout, only: Ints | None, rank: int) -> _Wanted:
    distinct = sorted({want for blob in blobs for want in wire.decode(Wants, blob).blobs})
    # With no reader left, as when all their engines were lost, no tensor is on offer.
    demand = pulling.pull_demand(layout, distinct or [b""], rank, only if distinct else np.empty(0, np.int64))
    wants = {wire.digest(want)[:16]: want for want in distinct}
    nbytes = {name: int(pulling.wanted_bytes(demand.totals, want).sum()) for name, want in wants.items()}
    owners = np.unique(layout.pieces.owner[np.isin(layout.pieces.tensor, demand.totals.tensors)])
    return _Wanted(key, demand, wants, nbytes, max(1, len(owners)))
