"""What a rank keeps from one update to the next, so that a steady step moves bytes and little else."""

import os
import secrets
from contextvars import ContextVar
from functools import cached_property

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.layout.demand import Demand
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.layout.steps import Merging
from checkpoint_engine.layout.transfers import Topology, Traffic
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.sources.memory.forms import Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram
from checkpoint_engine.transports.mappings import Mappings
from checkpoint_engine.transports.rings import Rings
from checkpoint_engine.update.rank.listener import Listener

STOP_S = 0.5


class Resources:
    """A rank's lanes, rings and mappings, and its caches of all that depends only on a layout."""

    listener: Listener  # Set by a server. A remote worker's own rank has no use for one.

    def __init__(self, cluster: Cluster, device: Device, mem_fraction: float | None) -> None:
        self.cluster = cluster
        self.device = device
        self.mem_fraction = mem_fraction
        self.server_id = secrets.token_hex(4)
        self.in_req_func = ContextVar("in_req_func", default=False)  # True where this server's `req_func` runs.
        self._delivered: list[str | None] = []
        self._serial = 0
        self.copier = Lane(device, "copy")
        self.assembler = Lane(device, "assemble")
        self.snapshot_lane = Lane(device, "snapshot")
        self.rings = Rings(device)
        self.warned_missing: tuple[str, ...] = ()
        self.mappings = Mappings()
        self.demands: Recent[str, tuple[str, Demand]] = Recent()
        self.links: Recent[str, Traffic] = Recent()
        self.merges: Recent[tuple[object, ...], Merging] = Recent()
        self.plans: Recent[tuple[object, ...], Plan] = Recent()
        self.read_programs: Recent[tuple[Plan, Forms], ReadProgram] = Recent()
        self.digests: Recent[tuple[str, ...], Ints] = Recent()

    @cached_property
    def out_of_reach(self) -> frozenset[int]:
        """The ranks whose segments this one cannot open."""
        me = self.cluster.members[self.cluster.rank]
        return frozenset(
            member.rank
            for member in self.cluster.members
            if member.host != me.host
            or not member.process.visible
            or not os.access(f"/proc/{member.process.pid}/root", os.F_OK)
        )

    @cached_property
    def topology(self) -> Topology:
        return Topology([member.host for member in self.cluster.members], self.device.backend_name == "nccl")

    def serial_of(self, manifest: Manifest) -> int:
        """A number for a checkpoint that is about to be delivered. It grows whenever that is another than the last."""
        if manifest.registrations not in ([], self._delivered):
            self._delivered, self._serial = manifest.registrations, self._serial + 1
        return self._serial

    def may_be_mapped(self, settings: Settings) -> bool:
        """Whether updates will take the direct route, as far as this rank can tell alone."""
        on_cpu = self.device.torch_device.type == "cpu"
        return on_cpu and (settings.route == "direct" or (settings.route == "auto" and not self.out_of_reach))

    def close(self) -> None:
        self.snapshot_lane.stop(STOP_S)
        self.copier.stop(STOP_S)
        self.assembler.stop(STOP_S)
        self.rings.close()
        self.mappings.clear()
        for cache in (self.demands, self.plans, self.read_programs, self.digests):
            cache.clear()
