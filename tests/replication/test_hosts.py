"""Between real hosts. One contract holds for both transports."""

import os
import signal

import pytest
import torch

from checkpoint_engine.errors import (
    CheckpointEngineError,
    PeerDiedError,
    PeerTimeoutError,
    ProtocolError,
    VerificationError,
)
from tests.replication.steps import fetch, is_blank, leases, metas_of, midway, stepped
from tests.support.actors import wait_until
from tests.support.hosts import InTurn, ip, two_hosts
from tests.support.jobs import Job
from tests.support.tensors import fingerprints, model, noise


def part(rank):
    return model(rank, 40, prefix=f"r{rank}.") | {f"large{rank}": noise((1100, 1000), torch.float16, rank)}


@pytest.fixture
def hosts(actors):
    return two_hosts(actors)


@pytest.fixture
def source(hosts):
    job = Job(hosts[0], 2, env={"PS_SERVE_ADDRESS": hosts[0].address}, workers=[None] * 2)
    job.register("a", part, use_shared_memory_pool=True)
    return job


@pytest.fixture
def joiner(hosts):
    return Job(hosts[1], 1)


def released(source):
    return wait_until(lambda: source.each(lambda state: leases(state.ps)) == [0, 0], "the leases to end")


def faulty_fetch(state, metas, action, **options):
    with midway(action):
        return state.ps.fetch("a", metas, **options)


def test_a_job_across_two_hosts_streams_and_serves_on_the_addresses_of_its_ranks(hosts):
    near, far = hosts
    job = Job(InTurn(near, far), 2, env={"MASTER_ADDR": near.address})
    job.register("a", part)
    expected = fingerprints(part(0) | part(1))
    assert job.update("a", verify=True) == [expected] * 2
    assert (job.reports[0].route, job.reports[0].network_bytes) == ("streamed", job.reports[0].total_bytes)

    metas, joiner = metas_of(job), Job(far, 1)
    assert [endpoint.rpartition(":")[0] for endpoint in metas["ranks"]] == [f"tcp://{h.address}" for h in hosts]
    joiner.each(fetch, "a", metas)
    assert joiner.update("a") == [expected]


@pytest.mark.slow
def test_a_job_on_one_host_cannot_be_reached_from_another_unless_told_to(hosts):
    source, joiner = Job(hosts[0], 1), Job(hosts[1], 1)
    source.register("a", part)
    (error,) = joiner.errors(fetch, "a", metas_of(source))
    assert isinstance(error, PeerDiedError)
    assert "PS_SERVE_ADDRESS" in str(error)


def _received_bytes(state):
    with open("/proc/self/net/dev") as table:
        return next(int(line.partition(":")[2].split()[0]) for line in table if "wire:" in line)


def test_three_ranks_fetch_from_two_and_each_byte_crosses_once(hosts, source):
    joiner = Job(hosts[1], 3)
    report = joiner.each(fetch, "a", metas_of(source))[0]
    assert (report.transport, report.network_bytes) == ("zmq", report.total_bytes)
    assert report.total_bytes < joiner.ranks[0].run(_received_bytes) < 1.5 * report.total_bytes
    assert joiner.update("a", verify=True) == [fingerprints(part(0) | part(1))] * 3
    assert all(joiner.each(lambda state: state.ps._runtime.registry.entries["a"].part.holdings.names))
    released(source)

    def later(rank):
        return stepped(part(rank)) | {f"r{rank}.0": noise((64, 33), torch.bfloat16, 99)}

    source.register("b", later)
    report = joiner.each(fetch, "b", metas_of(source), "a")[0]
    assert (report.route, report.transport, report.whole_bytes) == ("delta", "zmq", 2 * 64 * 33 * 2)
    assert report.network_bytes < report.total_bytes / 40
    assert joiner.update("b") == [fingerprints(later(0) | later(1))] * 3


def test_a_wrong_secret_stale_metas_and_altered_bytes_are_refused(source, joiner):
    metas = metas_of(source)
    (error,) = joiner.errors(fetch, "a", {**metas, "secret": metas["secret"][::-1]})
    assert isinstance(error, ProtocolError)
    assert "wrong secret" in str(error)
    assert metas["secret"][::-1] not in str(error)

    joiner.each(fetch, "first", metas)  # The source now has its digests.
    joiner.each(lambda state: state.ps.unregister_checkpoint("first"))
    source.ranks[1].run(
        lambda state: state.ps._runtime.registry.entries["a"].part.segments[0].memory[:1].add_(1).item()
    )
    (error,) = joiner.errors(fetch, "a", metas)
    assert isinstance(error, VerificationError)
    assert "'r1.0'" in str(error)

    released(source)
    source.each(lambda state: state.ps.unregister_checkpoint("a"))
    source.register("a", lambda rank: stepped(part(rank)), use_shared_memory_pool=True)
    (error,) = joiner.errors(fetch, "a", metas)
    assert isinstance(error, ProtocolError)
    assert "stale" in str(error)
    assert joiner.each(lambda state: is_blank(state.ps)) == [True]


def test_a_fetch_outlasts_the_unregistering_of_its_checkpoint_and_the_reuse_of_the_pool(source, joiner):
    def move_on(transfer):
        source.each(lambda state: state.ps.unregister_checkpoint("a"))
        source.register("a", lambda rank: stepped(part(rank), 1), use_shared_memory_pool=True)

    joiner.each(faulty_fetch, metas_of(source), move_on)
    assert joiner.update("a") == [fingerprints(part(0) | part(1))]
    wait_until(
        lambda: source.each(lambda state: len(state.ps._runtime.registry.pool._idle)) == [1, 1], "the arenas to be free"
    )


def test_a_source_killed_in_mid_fetch_fails_it_and_leaves_nothing(source, joiner):
    def kill(transfer):
        for rank in source.ranks:
            os.kill(rank.pid, signal.SIGKILL)

    (error,) = joiner.errors(faulty_fetch, metas_of(source), kill, timeout=600)  # Actors wait far less.
    assert isinstance(error, CheckpointEngineError)
    assert "the source" in str(error)
    assert not isinstance(error, PeerTimeoutError)
    assert joiner.each(lambda state: is_blank(state.ps)) == [True]


def test_a_cut_link_fails_the_fetch_and_the_source_gets_its_memory_back(hosts):
    env = {"PS_LEASE_SECONDS": "0.5", "PS_SERVE_ADDRESS": hosts[0].address}
    source, joiner = Job(hosts[0], 2, env=env, workers=[None] * 2), Job(hosts[1], 1)
    source.register("a", part)
    metas = metas_of(source)

    keeper = hosts[0].keeper

    def cut(transfer):
        keeper.run(ip, "link set wire down")
        transfer._source._waiter.timeout_s = 0.5  # Only now, so that a slow machine cannot time out before the cut.

    (error,) = joiner.errors(faulty_fetch, metas, cut)
    assert isinstance(error, PeerTimeoutError)
    assert "the source" in str(error)
    assert joiner.each(lambda state: is_blank(state.ps)) == [True]
    released(source)

    source.each(lambda state: setattr(state.ps._runtime.replicator._server, "_lease_s", 60))
    hosts[0].ip("link set wire up")
    hosts[1].ip("neighbour flush dev wire")  # A look-up from before could still fail.
    joiner.each(fetch, "a", metas)
    assert joiner.update("a") == [fingerprints(part(0) | part(1))]
