"""Choose the size of buckets for the memory that is free, and the plan that follows from it."""

from typing import NamedTuple

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.plan import Plan, direct_plan, streamed_plan
from checkpoint_engine.layout.steps import Merging, merged_steps, merging


class Habits(wire.Message):
    """What the steps must allow for in a worker."""

    holds_layers: bool  # Its loader keeps a layer's tensors until it has them all.
    in_lockstep: bool  # Its rank should run no transfer while it loads.


class Agreed(NamedTuple):
    plan: Plan
    in_lockstep: bool  # Whether this rank does keep its transfers and its worker's loads apart.


class _Budget(wire.Message):
    bucket_bytes: int
    habits: Habits


class _Merged(wire.Message):
    merging: Merging


def agree_on_plan(call: Call, resources: Resources, key: str, wanted: Demand, direct: bool, habits: Habits) -> Agreed:
    """Collective. `key` is the demand's, and `habits` are those of this rank's worker."""
    totals, in_lockstep = wanted.totals, habits.in_lockstep
    fraction = resources.mem_fraction or call.settings.mem_fraction
    on_gpu = resources.device.torch_device.type != "cpu"

    def bucket_within(room: int) -> int:
        return sizing.bucket_bytes(totals.total_bytes, room, call.settings.bucket_bytes, on_gpu)

    def budget(bucket: int, room: int) -> int:
        return sizing.ring_budget_bytes(totals.largest_bytes, bucket, room)

    room = sizing.UNLIMITED
    bucket = bucket_within(room)
    like = (key, direct, habits, bucket, budget(bucket, room))
    ideal = next((plan for terms, plan in resources.plans.held.items() if terms[:-1] == like), None)
    if ideal is None or ideal.ring_bytes > resources.rings.held_bytes:  # Asking for free memory takes time.
        # Caches are emptied only for the small buckets: a trainer would pay for larger ones at each step.
        small = sizing.bucket_bytes(totals.total_bytes, room, call.settings.bucket_bytes)
        needed = sizing.STAGES * max(small, totals.largest_bytes)
        room = int(fraction * resources.rings.free_bytes(int(needed / fraction)))
        bucket = bucket_within(room)
    merged = Merging(steps=1, layers=0)
    if not direct:
        replies = call.exchange(_Budget(bucket_bytes=bucket, habits=habits))
        bucket, everyones = min(reply.bucket_bytes for reply in replies), [reply.habits for reply in replies]
        holds_layers = any(other.holds_layers for other in everyones)
        habits = Habits(holds_layers=holds_layers, in_lockstep=any(other.in_lockstep for other in everyones))
        if len(wanted.audiences) > 1 or habits.in_lockstep:
            terms = bucket, holds_layers, sizing.lone_slot_bytes(room) if habits.in_lockstep else 0
            own = resources.merges.get((key, *terms), lambda: merging(wanted, *terms))
            merged = Merging.agreed([reply.merging for reply in call.exchange(_Merged(merging=own))])
        # An engine may run a collective as it finishes a layer. In lockstep, a worker that finished the layer a step
        # before the others would wait for them, while they waited for its rank's next transfer.
        in_lockstep &= merged.finishes_layers_together or not holds_layers

    def plan() -> Plan:
        if direct:
            return direct_plan(wanted, bucket, budget(bucket, room))
        step = merged_steps(totals, bucket, habits.holds_layers, merged)
        return streamed_plan(wanted, resources.topology, step, budget(bucket, room))

    steps = resources.plans.get((key, direct, habits, bucket, budget(bucket, room), merged), plan)
    if steps.ring_bytes > room:
        name = totals.layout.catalogue.names[np.argmax(totals.bundle_bytes)]
        raise ResourceError(
            f"tensor {name!r} needs a ring of {steps.ring_bytes:,} bytes, but only {room:,} may be used on "
            f"{resources.device.torch_device} (PS_MEM_FRACTION={fraction:g} of what is free)"
        )
    return Agreed(steps, in_lockstep)
