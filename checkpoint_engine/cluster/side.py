"""A second control channel among the same ranks, for another thread's calls beside the server's own."""

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.sockets import tcp_endpoint
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.links import Hub, Link, LoneLink, SocketLink
from checkpoint_engine.cluster.rendezvous import Master, Member
from checkpoint_engine.devices.interface import Device


class _HubAddress(wire.Message):
    port: int = 0
    secret: str = ""


class SideCluster(Cluster):
    """A second cluster of a server's ranks. Creating it is collective: the ranks meet through the server's cluster."""

    may_use_nccl = False  # Its calls run beside the server's and the trainer's.

    def __init__(self, server: Cluster, device: Device, timeout: Timeout) -> None:
        self._server, timeout_s = server, Settings.read().seconds(timeout)
        super().__init__(device, server.rank, server.world_size, (server.members[0].address, 0), timeout_s)

    def _meet(self, me: Member, master: Master, timeout_s: float) -> tuple[list[Member], Link]:
        if me.world_size == 1:
            return [me], LoneLink()
        host = self._server.members[0].address
        with self._server.call("ParameterServer", timeout_s) as call:
            address = _HubAddress()
            if me.rank == 0:
                hub = Hub(self.context, host, me.world_size)
                self._cleanup.callback(hub.close)
                address = _HubAddress(port=hub.port, secret=hub.secret)
            address = call.exchange(address)[0]
        endpoint = hub.local_endpoint if me.rank == 0 else tcp_endpoint(host, address.port)
        return self._server.members, SocketLink(self.context, endpoint, address.secret, me.rank)
