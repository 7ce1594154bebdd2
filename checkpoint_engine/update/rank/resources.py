"""What a rank keeps from one update to the next."""

from contextvars import ContextVar

from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.transports.choosing import Transports
from checkpoint_engine.update.rank.answers import FitCheck
from checkpoint_engine.update.rank.listener import Listener


class Resources:
    """The owner closes `listener` before the cluster, and `transports` after it, when no collective uses the ring."""

    def __init__(self, cluster: Cluster, device: Device, mem_fraction: float | None, replicator: Replicator) -> None:
        self.cluster = cluster
        self.device = device
        self.listener = Listener(cluster.context, replicator.address)
        self.transports = Transports(cluster, device, mem_fraction, replicator)
        self.in_req_func = ContextVar("in_req_func", default=False)  # True where this server's `req_func` runs.
        self.fit_check = FitCheck(warns=cluster.rank == 0)
