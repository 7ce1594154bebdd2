"""What a rank keeps from one load to the next, so that a steady step moves bytes and little else."""

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.sources.memory.forms import Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram
from checkpoint_engine.transports.mappings import Mappings
from checkpoint_engine.transports.ring.planning import Planner
from checkpoint_engine.transports.rings import Rings

STOP_S = 0.5


class RingResources:
    """A rank's lanes, ring and mappings, and its caches of all that depends only on a layout."""

    def __init__(self, cluster: Cluster, device: Device, mem_fraction: float | None) -> None:
        self.cluster = cluster
        self.device = device
        self.copier = Lane(device, "copy")
        self.assembler = Lane(device, "assemble")
        self.rings = Rings(device, mem_fraction)
        self.mappings = Mappings()
        self.planner = Planner(cluster, self.rings)
        self.read_programs: Recent[tuple[Plan, Forms], ReadProgram] = Recent()
        self.digests: Recent[tuple[str, ...], Ints] = Recent()

    def close(self) -> None:
        self.copier.stop(STOP_S)
        self.assembler.stop(STOP_S)
        self.rings.close()
        self.mappings.clear()
        self.planner.clear()
        self.read_programs.clear()
        self.digests.clear()
