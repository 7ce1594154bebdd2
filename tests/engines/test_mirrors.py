"""A remote worker's mirror and buffers, when a rank, a peer or a copy is slow, and when the cuts change."""

import os
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.replication.encoder import Encoder
from checkpoint_engine.replication.listener import Listener
from checkpoint_engine.transports.zmq import arrangement, download, feeder
from checkpoint_engine.transports.zmq.connections import Connections
from checkpoint_engine.transports.zmq.crew import Crew
from checkpoint_engine.transports.zmq.messages import Company
from checkpoint_engine.transports.zmq.mirror import Mirror
from checkpoint_engine.transports.zmq.peer_server import PeerServer
from checkpoint_engine.transports.zmq.peers import Peer, Peers
from checkpoint_engine.transports.zmq.pins import UploadBuffer
from checkpoint_engine.transports.zmq.segments import OpenSegments
from tests.engines.support import mirror_of, sliced
from tests.support.actors import wait_until
from tests.support.tensors import fingerprints, model


@pytest.fixture(autouse=True)
def mirrored(monkeypatch):
    monkeypatch.setenv("PS_ROUTE", "streamed")


def test_a_worker_that_waits_long_for_a_rank_is_not_taken_for_frozen(ps, vllm, monkeypatch):
    """Each of its neighbours would then fill a mirror of its own."""
    rank_is_slow, touches, encode, touch = threading.Event(), [], Encoder.encode, Mirror.touch

    def slowly(*args):
        rank_is_slow.set()
        touches.clear()
        wait_until(lambda: len(touches) > 1)
        return encode(*args)

    expiring = type("Expiring", (Deadline,), {"expired": property(lambda _: rank_is_slow.is_set())})
    monkeypatch.setattr(download, "Deadline", expiring)
    monkeypatch.setattr(Encoder, "encode", slowly)
    monkeypatch.setattr(Mirror, "touch", lambda *args: (touch(*args), touches.append(None)))
    server, tensors = vllm(3), model(0, 1)
    report = ps.publish("a", tensors, VllmEngine(server.url))
    assert (report.network_bytes, server.weights) == (report.total_bytes, [fingerprints(tensors)] * 3)


def test_a_peer_whose_earlier_fetch_was_cut_short_still_seeds():
    mirror = SimpleNamespace(
        cells=SimpleNamespace(key="cells", block_bytes=np.array([3])), serials=np.array([0]), block=lambda _: b"abc"
    )
    server, crew, received = PeerServer(lambda: [mirror]), Crew(60, threading.Event()), []
    batch = SimpleNamespace(receive=lambda connection: received.append(connection.receive()))
    with closing(Listener("127.0.0.1", "secret", server._take, 60)) as listener, closing(Connections()) as connections:
        hosts = {"other": listener.endpoint}
        peers = Peers(Company(fetching=hosts, holding=hosts), connections, "secret", 1)
        assert not peers.fill(Peer(listener.endpoint, False), "cells", [0], batch, crew)
        mirror.serials[0] = 1
        assert peers.fill(Peer(listener.endpoint, True), "cells", [0], batch, crew)
    assert received == [b"abc"]


def test_a_copy_that_is_stuck_keeps_its_pinned_buffer_to_itself(ps, vllm, monkeypatch):
    buffers, is_stuck, thaw, copy_all = [], threading.Event(), threading.Event(), UploadBuffer.copy_all

    def stick_once(buffer, *args):
        buffers.append(buffer)
        if not is_stuck.is_set():
            is_stuck.set()
            assert thaw.wait(60)
        copy_all(buffer, *args)

    def time_out(*_):
        assert is_stuck.wait(60)
        raise errors.PeerTimeoutError("the copy is stuck")

    monkeypatch.setattr(CpuDevice, "pins", True)
    monkeypatch.setattr(arrangement, "pages_to_pin", lambda _: None)
    monkeypatch.setattr(UploadBuffer, "copy_all", stick_once)
    server = vllm()
    with monkeypatch.context() as failing, pytest.raises(errors.WorkerError, match="the copy is stuck"):
        failing.setattr(feeder, "_await_copy", time_out)
        failing.setattr(feeder, "_STOP_S", 0)
        ps.publish_async("a", model(0), VllmEngine(server.url)).result()
    ps.publish_async("b", model(1), VllmEngine(server.url)).result()
    thaw.set()
    assert server.weights == [fingerprints(model(1))]
    assert buffers.count(buffers[0]) == 1 < len(buffers)


def test_the_mirror_of_earlier_cuts_is_freed_at_once(ps, vllm, monkeypatch):
    monkeypatch.setenv("PS_ROUTE", "auto")  # The loader is then lent a mapping of the mirror.
    monkeypatch.setattr(OpenSegments, "of_rank", lambda *_: None)
    server, other, tensors = vllm(), vllm(), model(0, 2, (96, 384))
    other.wants = [dict.fromkeys(tensors, slice(0, 48))]
    ps.publish_async("a", model(1, 2, (96, 384)), VllmEngine(server.url)).result()
    inode = str(os.fstat(mirror_of(server).fd).st_ino)
    ps.publish("b", tensors, [VllmEngine(server.url), VllmEngine(other.url)])
    assert server.weights + other.weights == [fingerprints(tensors), sliced(tensors, other.wants[0])]
    mappings = Path("/proc/self/maps").read_text().splitlines()
    assert inode not in [line.split()[4] for line in mappings if "checkpoint-engine-mirror" in line]
