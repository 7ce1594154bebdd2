"""All transports, and which one each worker gets."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.transports.base import Holders, Inlet, Placement, Transport
from checkpoint_engine.transports.mapped import MappedTransport
from checkpoint_engine.transports.pull.inlet import PullInlet
from checkpoint_engine.transports.pull.ipc import IpcWindow
from checkpoint_engine.transports.pull.nixl import NixlWindow
from checkpoint_engine.transports.pull.pacing import Pacer
from checkpoint_engine.transports.pull.transports import GpuNixlTransport, IpcTransport, NixlTransport
from checkpoint_engine.transports.ring.inlet import RingInlet
from checkpoint_engine.transports.ring.resources import RingResources
from checkpoint_engine.transports.ring.sender import RingTransport
from checkpoint_engine.transports.zmq.inlet import ZmqInlet
from checkpoint_engine.transports.zmq.published import Published as Published
from checkpoint_engine.transports.zmq.sender import ZmqTransport

INLETS: Mapping[str, Callable[[Device], Inlet]] = {
    MappedTransport.name: RingInlet,
    RingTransport.name: RingInlet,
    IpcTransport.name: partial(PullInlet, IpcWindow),
    **dict.fromkeys([GpuNixlTransport.name, NixlTransport.name], partial(PullInlet, NixlWindow)),
    ZmqTransport.name: ZmqInlet,
}
"""The factory of the worker's end, by each transport's name. Transports that have the same entry share one inlet."""


class Transports:
    """A rank's ends of all transports. A worker gets the first that serves it."""

    def __init__(self, cluster: Cluster, device: Device, mem_fraction: float | None, replicator: Replicator) -> None:
        ring = RingResources(cluster, device, mem_fraction)
        pacer, nixl_window = Pacer(), partial(NixlWindow, new_agent=replicator.new_agent)
        self._all: list[Transport] = [
            MappedTransport(ring),
            RingTransport(ring),
            IpcTransport(cluster, device, IpcWindow, mem_fraction, pacer),
            GpuNixlTransport(cluster, device, nixl_window, mem_fraction, pacer),
            NixlTransport(cluster, device, nixl_window, mem_fraction, pacer),
            ZmqTransport(replicator),
        ]

    def __iter__(self) -> Iterator[Transport]:
        return iter(self._all)

    def introduce(self, call: Call) -> None:
        for transport in self._all:
            transport.introduce(call)

    def choose(self, workers: Collection[Placement], holders: Holders) -> dict[Transport, list[Placement]]:
        """The transports that these workers need, each with its own workers. It is the same on all ranks."""
        chosen, left = {}, sorted(set(workers))
        for transport in self._all:
            if left and (served := transport.serves(left, holders)):
                chosen[transport], left = served, sorted(set(left) - set(served))
        return chosen

    def tend(self) -> None:
        for transport in self._all:
            transport.tend()

    def close(self) -> None:
        for transport in self._all:
            transport.close()
