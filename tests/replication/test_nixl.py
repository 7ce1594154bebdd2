"""`fetch` through the real NIXL, over UCX's shared memory."""

import os
import signal
import sys
import threading

import pytest
import torch

from checkpoint_engine.base.process import Process
from checkpoint_engine.devices import nixl
from checkpoint_engine.errors import CheckpointEngineError, PeerTimeoutError, ResourceError
from checkpoint_engine.replication.block_layout import BATCH_BYTES
from tests.replication.steps import fetch, is_blank, metas_of, midway, offer, stepped
from tests.support.actors import wait_until
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, noise

NIXL = {"PS_TRANSPORT": "nixl"}
FAULTS = ["source's agent", "joiner's agent", "later reads"]


def tensors(rank=0):
    """More batches than are asked for at once."""
    return {f"r{rank}.w{n}": noise((BATCH_BYTES // 8,), torch.uint8, n + 10 * rank) for n in range(8)}


def agents(state):
    return len(state.ps._runtime.replicator._server._shared.agents)


@pytest.mark.slow
def test_whole_blocks_come_through_nixl_and_a_killed_joiner_or_source_harms_nobody(job):
    source = job(2, env=NIXL | {"PS_LEASE_SECONDS": "3"}, workers=[None] * 2)
    joiner, doomed = job(2, env=NIXL), job(1, env=NIXL)
    source.register("a", tensors)
    metas, whole = metas_of(source), tensors(0) | tensors(1)

    def fetch_and_kill(state, name, metas, victim):
        def kill(transfer):
            os.kill(victim.pid, signal.SIGKILL)
            wait_until(lambda: victim.dead)

        with midway(kill):
            state.ps.fetch(name, metas)

    doomed.errors(fetch_and_kill, "a", metas, doomed.ranks[0].run(lambda state: Process.current()))
    report = joiner.each(fetch, "a", metas)[0]
    assert (report.transport, report.network_bytes) == ("nixl", report.total_bytes)
    assert joiner.update("a") == [fingerprints(whole)] * 2
    wait_until(lambda: source.each(agents) == [0, 0], "the source to close its agents")

    source.register("b", lambda rank: stepped(tensors(rank)))
    assert joiner.each(fetch, "b", metas_of(source), "a")[0].route == "delta"
    assert joiner.update("b") == [fingerprints(stepped(tensors(0)) | stepped(tensors(1)))] * 2

    late = job(1, env=NIXL)
    (error,) = late.errors(fetch_and_kill, "a", metas, source.ranks[0].run(lambda state: Process.current()))
    assert "rank 0 of the source" in str(error)
    assert not isinstance(error, PeerTimeoutError)
    assert late.each(lambda state: is_blank(state.ps)) == [True]


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    """As if there were RDMA cards, with one thing broken."""
    start_agent, start_read, reads = nixl.Agent._start, nixl.Read.start, []

    def faulty_agent(*args):
        side = "source" if "serve-blocks" in threading.current_thread().name else "joiner"
        assert request.param != f"{side}'s agent"
        start_agent(*args)

    def faulty_read(read):
        reads.append(read)
        if len(reads) > 1:
            raise nixl.ReadError("NIXL could not read its memory")
        start_read(read)

    monkeypatch.setattr(nixl, "is_wanted", lambda settings: True)
    monkeypatch.setattr(nixl.Agent, "_start", faulty_agent)
    monkeypatch.setattr(nixl.Read, "start", faulty_read)


def test_auto_goes_on_over_zeromq(source, ps, fault, caplog):
    report = ps.fetch("a", offer(source, "a", tensors()))
    assert delivered(ps, "a") == fingerprints(tensors())
    assert report.whole_bytes == report.total_bytes
    assert caplog.text.count("going on over ZeroMQ") == 1


def test_nixl_that_was_asked_for_has_no_fallback(source, ps, fault, monkeypatch):
    monkeypatch.setenv("PS_TRANSPORT", "nixl")
    with pytest.raises(CheckpointEngineError, match=r"NIXL (cannot share|could not read)"):
        ps.fetch("a", offer(source, "a", tensors()))
    assert is_blank(ps)


def test_asking_for_nixl_without_it_names_the_extra(source, ps, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    monkeypatch.setattr(nixl, "_bindings", nixl._bindings.__wrapped__)
    monkeypatch.setenv("PS_TRANSPORT", "nixl")
    with pytest.raises(ResourceError, match="install the p2p extra"):
        ps.fetch("a", offer(source, "a", tensors()))


def test_a_joiner_cannot_make_the_source_start_nixl(job, ps, monkeypatch):
    source = job(1)
    source.register("a", tensors)
    monkeypatch.setenv("PS_TRANSPORT", "nixl")
    with pytest.raises(ResourceError, match="does not offer it"):
        ps.fetch("a", metas_of(source))
    assert source.each(agents) == [0]
