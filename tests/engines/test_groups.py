"""Engines that must be updated together, connectors that cannot be reset, and drains that do not end."""

import signal
import threading
from contextlib import closing

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.errors import PeerTimeoutError, RemoteError, UsageError, WorkerError
from tests.engines.support import at, signaller, state_of
from tests.support.actors import wait_until
from tests.support.jobs import Job
from tests.support.stand_ins import Replica, Vllm, client_of
from tests.support.tensors import fingerprints, model

A, B = model(1), model(2)


@pytest.fixture
def replicas():
    """Call it to start two that step in lockstep."""
    groups, servers = [], []

    def start():
        groups.append(threading.Barrier(2))
        servers.extend(Replica(groups[-1]) for _ in range(2))
        return servers[-2:]

    yield start
    for group in groups:
        group.abort()
    for server in servers:
        server.close()


def clients(servers):
    return [client_of(server) for server in servers]


def states(servers):
    return [state_of(server) for server in servers]


def test_a_roll_takes_replicas_in_lockstep_together(ps, replicas):
    first, second = replicas(), replicas()
    servers, seen = [first[0], second[0], first[1], second[1]], []
    at(second[1], "load", lambda: seen.extend((server.version, server.paused) for server in first))
    ps.publish("a", A, clients(servers), rolling=2, version="a", timeout=20)
    assert states(servers) == [(fingerprints(A), "a", False)] * 4
    assert seen == [("a", False)] * 2


@pytest.mark.parametrize(
    ("count", "options", "remedy"), [(2, {"rolling": 1}, "pass rolling=2 or more"), (1, {}, "Pass all of them")]
)
def test_replicas_in_lockstep_are_never_paused_apart(ps, replicas, count, options, remedy):
    servers = replicas()
    ps.publish("a", A, clients(servers), version="a", timeout=20)
    with pytest.raises(UsageError, match=f"pause only together.*{remedy}"):
        ps.publish("b", B, clients(servers[:count]), timeout=20, **options)
    assert [server.routes.count("pause") for server in servers] == [1, 1]
    assert states(servers) == [(fingerprints(A), "a", False)] * 2


@pytest.mark.parametrize("met_before", [False, True])
def test_a_replica_is_skipped_with_its_peer_that_is_down(ps, replicas, met_before):
    broken, whole = replicas(), replicas()
    if met_before:
        ps.publish("b", B, clients(broken + whole), timeout=20)
    broken[0].close()
    report = ps.publish("a", A, clients(broken + whole), skip_after=0, version="a", timeout=20)
    assert report.skipped == tuple(map(repr, clients(broken)))
    assert (broken[1].routes.count("pause"), broken[1].paused) == (met_before, False)
    assert states(whole) == [(fingerprints(A), "a", False)] * 2
    with pytest.raises(PeerTimeoutError, match="no engine was up"):
        ps.publish("alone", A, clients(broken), skip_after=0, timeout=20)


def test_a_replica_is_lost_with_its_peer(ps, replicas):
    broken, whole = replicas(), replicas()
    broken[0].before["update_weight_version"] = lambda body: (500, None)
    report = ps.publish("a", A, clients(broken + whole), skip_after=0, version="a", timeout=20)
    assert report.skipped == tuple(map(repr, clients(broken)))
    assert states(whole) == [(fingerprints(A), "a", False)] * 2


@pytest.mark.parametrize("fault", ["bucket", "label"])
def test_replicas_in_lockstep_come_back_together_after_a_failure(ps, replicas, fault):
    servers = replicas()
    ps.publish("a", A, clients(servers), version="a", timeout=20)
    if fault == "bucket":
        servers[1].fail_once_on("w1")
    else:
        refusals = [(400, None)]
        servers[1].before["update_weight_version"] = lambda body: refusals.pop() if refusals else None
    with pytest.raises(RemoteError) as caught:
        ps.publish("b", B, clients(servers), timeout=20)
    assert str(caught.value).count(", and serves") == 2
    assert states(servers) == [(fingerprints(A), "a", False)] * 2


def test_a_whole_replica_stays_paused_while_its_peer_is_torn(ps, replicas):
    servers = replicas()
    servers[0].wants[0] = {"w0": (slice(0, 0),)}  # It takes nothing, and so is never written.
    servers[1].fail_on("w1")
    with pytest.raises(WorkerError) as caught:
        ps.publish("a", A, clients(servers), timeout=20)
    assert str(caught.value).count("stays paused until an update succeeds") == 2
    assert [server.routes.count("resume") for server in servers] == [0, 0]


def test_a_connector_that_cannot_be_reset_is_refused_before_the_pause(ps, vllm):
    server = vllm()
    server.described["stale_connectors"] = ["LMCacheConnectorV1"]
    with pytest.raises(RemoteError, match=r"LMCacheConnectorV1 cannot be reset.*start vLLM without"):
        ps.publish("a", A, client_of(server))
    assert "pause" not in server.routes


def test_engines_that_share_a_cache_are_never_rolled_apart(ps, vllm):
    servers = first, alone, last = vllm(), vllm(), vllm()
    for server in (first, last):
        server.described["shared_connectors"] = ["MooncakeStoreConnector"]
    with pytest.raises(UsageError, match="share through MooncakeStoreConnector: pass rolling=2 or more"):
        ps.publish("a", A, clients(servers), rolling=1)
    assert not any("pause" in server.routes for server in servers)
    seen = []
    at(first, "load", lambda: seen.extend([last.paused, alone.paused]))
    ps.publish("a", A, clients(servers), rolling=2, version="a")
    assert (seen, states(servers)) == ([True, False], [(fingerprints(A), "a", False)] * 3)
    ps.publish("b", B, clients([first, alone]), rolling=1)
    assert first.weights == alone.weights == [fingerprints(B)]


@pytest.mark.slow
@pytest.mark.parametrize("by_plugin", [True, False])
@pytest.mark.parametrize("count", [1, 2])
def test_a_drain_that_times_out_leaves_the_engines_serving(ps, vllm, count, by_plugin):
    """One engine is paired, and the trainer resumes it. Of two, each is remote, and its own worker does."""
    servers = [vllm() for _ in range(count)]
    for server in servers:
        server.described["pauses_in_core"] = by_plugin
        server.idle.clear()
    with pytest.raises(RemoteError, match="at step 'pause'"):
        ps.publish("a", A, clients(servers), timeout=2)
    wait_until(lambda: all(server.served for server in servers))
    assert states(servers) == [({}, "default", False)] * count


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_engine_serves_again_if_its_trainer_is_stopped_in_the_drain(actors, number):
    with closing(Vllm()) as server:
        server.described["pauses_in_core"] = False
        server.idle.clear()
        job, url = Job(actors, 1, workers=[None]), server.url
        strike = signaller(job.ranks[0], number)
        server.before["sleep"] = lambda body: strike() and None
        (error,) = job.errors(lambda state: state.ps.publish("a", model(1), VllmEngine(url)))
        wait_until(lambda: server.served)
        assert (error is not None, state_of(server)) == (True, ({}, "default", False))
        assert number == signal.SIGKILL or "pause" not in server.routes
