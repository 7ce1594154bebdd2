"""The direct route: on the CPU of one host, a worker maps the owners' segments and loads straight from them.

Regions that the worker cannot use as they lie there are put together in the ring, so this builds on that transport.
"""

import os
from collections.abc import Collection
from functools import cached_property

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.errors import UsageError, require_same
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.plan import direct_plan
from checkpoint_engine.transports.base import Holders, Placement
from checkpoint_engine.transports.budget import Budget
from checkpoint_engine.transports.ring.pipeline import Network
from checkpoint_engine.transports.ring.planning import Constraints, Routing
from checkpoint_engine.transports.ring.sender import RingTransport


class _Reach(wire.Message):
    route: str  # The setting.
    ranks: frozenset[int]  # The ranks whose segments the sender can open. On a GPU there are none.


class MappedTransport(RingTransport):
    """The direct route's transport. It serves either all paired workers or none of them."""

    name = "mapped"
    route = "direct"
    reads_snapshot = True

    _reach: Shared[_Reach]  # Set by `introduce`.

    def introduce(self, call: Call) -> None:
        self._reach = call.share(_Reach(route=call.settings.route, ranks=self._in_reach))

    @cached_property
    def _in_reach(self) -> frozenset[int]:
        cluster = self.resources.cluster
        if self.resources.device.torch_device.type != "cpu":
            return frozenset()
        return frozenset(
            member.rank
            for member in cluster.members
            if member.host == cluster.members[cluster.rank].host
            and member.process.visible
            and os.access(f"/proc/{member.process.pid}/root", os.F_OK)
        )

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        paired, ranks = super().serves(workers, holders), self._reach.replies
        require_same("PS_ROUTE", [rank.route for rank in ranks])
        possible = all(ranks[worker.rank].ranks >= {worker.rank, *holders.ranks} for worker in paired)
        if ranks[0].route == "direct" and not possible:
            raise UsageError("PS_ROUTE=direct needs the CPU, and all ranks on one host, in one PID namespace")
        return paired if possible and ranks[0].route != "streamed" and not holders.borrowed else []

    def find_route(self, call: Call, key: str, wanted: Demand, constraints: Constraints) -> Routing:
        resources = self.resources
        budget = Budget(wanted.totals, call.settings, resources.rings, constraints.reserve_bytes).measured()
        sizes = budget.bucket_bytes, budget.ring_bytes(budget.bucket_bytes)
        plan = resources.planner.plans.get((key, *sizes), lambda: direct_plan(wanted, *sizes))
        return Routing(plan, Network(resources.cluster.groups.lane), False, budget)
