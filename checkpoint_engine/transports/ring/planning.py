"""The ranks' agreement on one load: what all workers want, the size of buckets, the groups, and each rank's plan.

Agreeing takes several rounds. A steady step takes none of them: each rank only says which earlier agreement still
holds for it, and if all name the same one, they repeat it.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster, Combination
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.layout.demand import Demand, demand
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.plan import Plan, streamed_plan
from checkpoint_engine.layout.steps import Merging, merged_steps, merging
from checkpoint_engine.layout.transfers import Topology, Traffic, links
from checkpoint_engine.transports.budget import Budget
from checkpoint_engine.transports.ring.pipeline import Network
from checkpoint_engine.transports.rings import Rings


class Constraints(wire.Message):
    """What the steps must allow for in a worker."""

    holds_layers: bool  # The worker's loader keeps a layer's tensors until it has them all.
    in_lockstep: bool  # The worker's rank should run no transfer while the worker loads.
    reserve_bytes: int = 0


class Inputs(NamedTuple):
    """All that one rank brings to an agreement, apart from its free memory."""

    layout: Layout
    only: Ints | None
    targets: tuple[int, ...]  # The ranks that have a worker.
    want: bytes  # Of this rank's worker, encoded. It is empty for everything.
    in_fragments: bytes
    constraints: Constraints


class Routing(NamedTuple):
    """How one rank's share of the bytes will move."""

    plan: Plan
    network: Network
    in_lockstep: bool  # Whether this rank does keep its transfers and its worker's loads apart.
    budget: Budget


Router = Callable[[Call, str, Demand, Constraints], Routing]
"""A collective function that plans a route. Its string is a key for the demand, valid only in this rank's caches."""


class Agreement(NamedTuple):
    id: str  # The same on all ranks.
    demand_key: str
    demand: Demand
    routing: Routing


class _Repeat(wire.Message):
    agreement: str | None  # The earlier agreement that still holds for the sender.
    new_id: str


class _Budget(wire.Message):
    bucket_bytes: int
    constraints: Constraints


class _Merged(wire.Message):
    merging: Merging


class Planner:
    """Makes a rank's agreements, and keeps them and their parts."""

    def __init__(self, cluster: Cluster, rings: Rings) -> None:
        self.plans: Recent[tuple[object, ...], Plan] = Recent()
        self._cluster = cluster
        self._rings = rings
        self._topology = Topology([member.host for member in cluster.members], rings.device.backend_name == "nccl")
        self._agreements: Recent[str, Agreement] = Recent()
        self._demands: Recent[str, tuple[str, Demand]] = Recent()
        self._links: Recent[str, Traffic] = Recent()
        self._merges: Recent[tuple[object, ...], Merging] = Recent()

    def propose(self, call: Call, inputs: Inputs, route: str, router: Router) -> Callable[[], Agreement]:
        """Share whether an earlier agreement still holds. Returns the collective function that concludes one."""
        layout, only, settings = inputs.layout, inputs.only, call.settings
        selection = repr((inputs.targets, only is None)), b"" if only is None else only.tobytes()
        salt = wire.digest(layout.key, *selection, inputs.in_fragments)
        terms = route, inputs.constraints, settings.bucket_bytes, settings.mem_fraction
        key = wire.digest(salt, inputs.want, repr(terms))
        last = self._agreements.held.get(key)
        holds = last is not None and _still_holds(last.routing, inputs.constraints)
        shared = call.share(_Repeat(agreement=last.id if last and holds else None, new_id=secrets.token_hex(8)))

        def make_demand(demand_key: str, blobs: list[bytes]) -> tuple[str, Demand]:
            alike: dict[bytes, list[int]] = {}
            for rank in inputs.targets:
                alike.setdefault(blobs[rank], []).append(rank)
            wants = {tuple(ranks): blob for blob, ranks in alike.items()}
            return demand_key, demand(layout, wants, call.rank, only, inputs.in_fragments)

        def agree() -> Agreement:
            wants = Combination(call, self._cluster.groups, inputs.want, salt, self._demands)
            demand_key, wanted = wants.result(make_demand)
            routing = router(call, demand_key, wanted, inputs.constraints)
            routing.budget.require_room_for(routing.plan)
            return Agreement(shared.replies[0].new_id, demand_key, wanted, routing)

        def conclude() -> Agreement:
            if last is None or any(reply.agreement != last.id for reply in shared.replies):
                self._agreements.drop(key)
            return self._agreements.get(key, agree)

        return conclude

    def stream(self, call: Call, key: str, wanted: Demand, own: Constraints) -> Routing:
        """The `Router` of the streamed route."""
        network = self._network(call, key, wanted)  # This comes first: NCCL takes memory, which the ring cannot have.
        budget = Budget(wanted.totals, call.settings, self._rings, own.reserve_bytes).measured()
        replies = call.exchange(_Budget(bucket_bytes=budget.bucket_bytes, constraints=own))
        bucket, merged = min(reply.bucket_bytes for reply in replies), Merging(steps=1, layers=0)
        holds_layers = any(reply.constraints.holds_layers for reply in replies)
        any_in_lockstep = any(reply.constraints.in_lockstep for reply in replies)
        if len(wanted.audiences) > 1 or any_in_lockstep:
            terms = bucket, holds_layers, sizing.lone_slot_bytes(budget.room_bytes) if any_in_lockstep else 0
            proposed = self._merges.get((key, *terms), lambda: merging(wanted, *terms))
            merged = Merging.agreed([reply.merging for reply in call.exchange(_Merged(merging=proposed))])
        # An engine may run a collective as it finishes a layer. In lockstep, a worker that finished the layer a step
        # before the others would wait for them, while they waited for its rank's next transfer.
        in_lockstep = own.in_lockstep and (merged.finishes_layers_together or not holds_layers)

        def plan() -> Plan:
            step = merged_steps(wanted.totals, bucket, holds_layers, merged)
            return streamed_plan(wanted, self._topology, step, budget.ring_bytes(bucket))

        steps = self.plans.get((key, holds_layers, bucket, budget.ring_bytes(bucket), merged), plan)
        return Routing(steps, network, in_lockstep, budget)

    def _network(self, call: Call, key: str, wanted: Demand) -> Network:
        groups = self._cluster.groups
        if len(groups.everyone) == 1:
            return Network(groups.lane)
        targets = groups.everyone if len(wanted.targets) == 1 else wanted.targets  # A lone target needs no broadcast.
        everyone, of_host, of_targets = groups.get(call, groups.everyone, groups.on_this_host, targets)
        linked = self._links.get(key, lambda: links(wanted, self._topology))
        groups.link(call, everyone, linked.between_hosts)
        groups.link(call, of_host, linked.within_host)
        groups.link_broadcasts(call, of_targets)
        return Network(groups.lane, everyone, of_host, of_targets)

    def clear(self) -> None:
        for cache in (self.plans, self._agreements, self._demands):
            cache.clear()


def _still_holds(routing: Routing, constraints: Constraints) -> bool:
    """Whether the groups are still there, and this rank's free memory would lead to the same plan."""
    if any(group.aborted for group in routing.network[1:] if group):
        return False

    def sizes(budget: Budget) -> tuple[int, int, int]:
        lone_slot = sizing.lone_slot_bytes(budget.room_bytes) if constraints.in_lockstep else 0
        return budget.bucket_bytes, budget.ring_bytes(budget.bucket_bytes), lone_slot

    then = routing.budget
    was_ample = sizes(then) == sizes(then._replace(free_bytes=sizing.UNLIMITED))
    if was_ample and routing.plan.ring_bytes <= then.rings.held_bytes:
        return True
    now = then.measured()
    return sizes(now) == sizes(then) and routing.plan.ring_bytes <= now.limit_bytes
