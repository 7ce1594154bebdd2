"""Replicas on several hosts serve blocks to each other, and a peer that fails costs only bytes from the trainer."""

import os
import signal
import threading
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.transports.zmq import peers
from checkpoint_engine.transports.zmq.peer_server import PeerReply, PeerRequest, PeerServer
from tests.support.hosts import switched_hosts
from tests.support.jobs import Job
from tests.support.stand_ins import VllmProcess
from tests.support.tensors import fingerprints, model

pytestmark = pytest.mark.slow

HALVES = [(slice(None), slice(low, low + 256)) for low in (0, 256)]


def weights(seed):
    return model(seed, 32, (256, 512))


def sent_bytes():
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent


class Fleet:
    """A trainer of two ranks on one host, and a replica on each of the others, whose workers take halves by columns."""

    def __init__(self, actors, replicas):
        self.home, *self.hosts = switched_hosts(actors, replicas + 1)
        self.servers = [VllmProcess(host, 2, host=host.address) for host in self.hosts]
        self.engines = [VllmEngine(server.url) for server in self.servers]
        self.job = Job(self.home, 2, env={"PS_SERVE_ADDRESS": self.home.address}, workers=[None] * 2)
        for server in self.servers:
            server.run(lambda server: setattr(server, "wants", [dict.fromkeys(weights(0), half) for half in HALVES]))
        self.give_peers_up_after(600)

    def give_peers_up_after(self, seconds):
        """A slow machine must not count as a silent peer where a test bounds the trainer's bytes."""
        for server in self.servers:
            server.run(lambda _: setattr(peers, "_SILENCE_S", seconds))

    def copies_sent(self, call):
        """How many times the checkpoint's size leaves the trainer's host while its ranks make this call."""
        before = self.home.keeper.run(lambda _: sent_bytes())
        self.report = self.job.each(call)[0]
        return (self.home.keeper.run(lambda _: sent_bytes()) - before) / self.report.total_bytes

    def publish(self, seed, engines=None, **options):
        engines = engines or self.engines

        def publish(state):
            own = dict(list(weights(seed).items())[state.rank :: 2])
            return state.ps.publish_async(str(seed), own, engines, **options).result()

        return self.copies_sent(publish)

    def hold(self, seed, servers=None):
        due = [fingerprints({name: tensor[half] for name, tensor in weights(seed).items()}) for half in HALVES]
        return all(server.state[0] == due for server in servers or self.servers)


def test_the_trainer_sends_one_copy_for_four_hosts_and_none_for_a_late_one(actors):
    fleet = Fleet(actors, 4)
    assert 1 < fleet.publish(0, verify=True) < 1.1
    assert fleet.report.network_bytes == 4 * fleet.report.total_bytes
    assert 1 < fleet.publish(1, rolling=1) < 1.1
    assert fleet.hold(1)

    *early, late = fleet.engines
    assert 1 < fleet.publish(2, early) < 1.1
    assert fleet.copies_sent(lambda state: state.ps.update("2", [late])) < 0.1
    assert fleet.hold(2)

    def intrude(server):
        """The worker's own listeners, which are all but the engine's HTTP port."""
        listening = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"]
        ip, port = next(address for address in listening if not server.url.endswith(f":{address.port}"))
        waiter = SimpleNamespace(timeout_s=60, progress=lambda: None)
        with closing(Connection(f"tcp://{ip}:{port}", "the peer", waiter)) as connection:
            connection.greet()
            connection.await_greeting()
            connection.send(PeerRequest(secret="0" * 64, cells="", serial=1, blocks=[0], waits=False).encode())
            with pytest.raises(errors.ProtocolError, match="wrong secret"):
                connection.reply(PeerReply)
        return [address.ip for address in listening]

    assert fleet.servers[0].run(intrude) == [fleet.hosts[0].address] * 3


def serving(spoil):
    """Makes an engine's workers pass their answers to peers through `spoil`, until `undo`."""

    def arm(server):
        answer = PeerServer._answer
        PeerServer._answer = lambda *args: spoil(answer(*args))
        server.undo = lambda: setattr(PeerServer, "_answer", answer)

    return arm


def test_a_peer_that_lies_is_silent_is_unreachable_or_dies_costs_the_others_nothing_but_time(actors):
    fleet = Fleet(actors, 3)
    bad, *sound = fleet.servers
    fleet.publish(0)
    fleet.give_peers_up_after(0.5)

    spoilers = [
        lambda frames: [frames[0], *(block ^ 1 for block in frames[1:])],
        lambda frames: frames[:1] + frames[2:],
        lambda frames: threading.Event().wait(),
    ]
    for seed, spoil in enumerate(spoilers, 1):
        bad.run(serving(spoil))
        assert fleet.publish(seed, timeout=600) > 1.1  # Actors wait far less than that.
        assert fleet.hold(seed)
        bad.run(lambda server: server.undo())

    for host in fleet.hosts[1:]:  # Its answers to them are lost, as behind a firewall.
        fleet.hosts[0].ip(f"route add blackhole {host.address}")
    assert fleet.publish(4, timeout=600) > 1.1
    assert fleet.hold(4)
    for host in fleet.hosts[1:]:
        fleet.hosts[0].ip(f"route del blackhole {host.address}")
    fleet.give_peers_up_after(600)
    assert fleet.publish(5) < 1.1

    bad.run(serving(lambda frames: os.kill(os.getpid(), signal.SIGKILL)))
    fleet.publish(6, timeout=600, skip_after=0)
    assert fleet.report.skipped == (repr(fleet.engines[0]),)
    assert fleet.hold(6, sound)
