"""A second control channel among the same ranks, so that saves agree while the server's own calls go on."""

from checkpoint_engine.base import wire
from checkpoint_engine.base.sockets import tcp_endpoint
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.links import Hub, Link, LoneLink, SocketLink
from checkpoint_engine.cluster.rendezvous import Member
from checkpoint_engine.devices.interface import Device


class _Door(wire.Message):
    port: int = 0
    secret: str = ""


class Backchannel(Cluster):
    """Making one is collective. Ranks meet through the cluster that they have."""

    def __init__(self, first: Cluster, device: Device, timeout_s: float) -> None:
        self._first = first
        super().__init__(device, first.rank, first.world_size, (first.members[0].address, 0), timeout_s)

    def _meet(self, me: Member, master: tuple[str, int], timeout_s: float) -> tuple[list[Member], Link]:
        if me.world_size == 1:
            return [me], LoneLink()
        with self._first.call("ParameterServer", timeout_s) as call:
            door = _Door()
            if me.rank == 0:
                hub = Hub(self.context, master[0], me.world_size)
                self._cleanup.callback(hub.close)
                door = _Door(port=hub.port, secret=hub.secret)
            door = call.exchange(door)[0]
        endpoint = hub.local_endpoint if me.rank == 0 else tcp_endpoint(master[0], door.port)
        return self._first.members, SocketLink(self.context, endpoint, door.secret, me.rank)
