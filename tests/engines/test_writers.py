"""An engine has one writer at a time, and serves again if that goes while its weights are whole."""

import os
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from urllib.parse import urlsplit

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.fleet.rollout import Rollout
from checkpoint_engine.transports.zmq.segments import OpenSegments
from checkpoint_engine.update.worker import session
from tests.engines.support import at, publish, signaller, state_of, whole
from tests.support.actors import wait_until
from tests.support.jobs import Job
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

A, B = model(1), model(2)


@pytest.fixture(params=["paired", "remote", "sglang"])
def server(request, vllm, sglang):
    return sglang() if request.param == "sglang" else vllm(1 + (request.param == "remote"))


@pytest.mark.parametrize("moment", ["label", pytest.param("resume", marks=pytest.mark.slow)])
def test_a_second_trainer_is_refused_while_the_first_is_at_work(ps, server, moment):
    engine, raised = client_of(server), []
    with ParameterServer(device="cpu") as rival, ThreadPoolExecutor(1) as thread:
        at(server, moment, lambda: raised.append(thread.submit(rival.publish, "b", B, engine).exception()))
        ps.publish("a", A, engine, version="1")
        assert "another trainer is updating this engine" in str(raised[0])
        assert (server.served, server.version) == ([[fingerprints(A)] * len(server.weights)], "1")
        rival.publish("b", B, engine, version="2")
    assert state_of(server) == (fingerprints(B), "2", False)


@pytest.mark.parametrize("moment", ["label", "bucket"])
@pytest.mark.slow
def test_a_trainer_that_thaws_after_its_replacement_changes_nothing(ps, actors, server, moment):
    job, engine, frozen = Job(actors, 1, workers=[None]), client_of(server), threading.Event()
    job.each(publish, 10, [engine], version="10")
    freeze = signaller(job.ranks[0], signal.SIGSTOP)
    at(server, moment, lambda: (freeze(), frozen.set()))
    late = job.ranks[0].submit(publish, 11, [engine], version="11", timeout=2 if moment == "bucket" else 60)
    assert frozen.wait(60)
    if moment == "bucket":  # An engine takes one call at a time.
        wait_until(lambda: not any(receiver.record.writer for receiver in server.receivers))
    ps.publish("50", model(50, 3, prefix="0."), engine, version="50")
    requests = len(server.calls)
    os.kill(job.ranks[0].pid, signal.SIGCONT)
    assert isinstance(late.outcome()[1], errors.CheckpointEngineError)
    assert set(server.routes[requests:]) <= {"collective_rpc", "load"}  # Workers refuse such a call.
    assert state_of(server) == (whole(50, 1), "50", False)
    assert "another has updated the engine since" in str(job.errors(publish, 12, [engine], version="12")[0])
    assert state_of(server) == (whole(50, 1), "50", False)


def test_a_trainer_is_not_taken_for_frozen_while_its_worker_is_busy(ps, vllm, monkeypatch):
    engine, raised, keep = client_of(server := vllm()), [], OpenSegments.keep
    with ParameterServer(device="cpu") as rival, ThreadPoolExecutor(1) as thread:

        def pin_slowly(*args):
            monkeypatch.setattr(OpenSegments, "keep", keep)
            raised.append(thread.submit(rival.publish, "b", B, engine).exception())
            return keep(*args)

        monkeypatch.setattr(session, "TAKEOVER_S", 0.5)
        monkeypatch.setattr(OpenSegments, "keep", pin_slowly)
        ps.publish_async("a", A, engine, version="1").result(60)
    assert "another trainer is updating this engine" in str(raised[0])
    assert state_of(server) == (fingerprints(A), "1", False)


@pytest.mark.slow
def test_a_workers_own_resume_never_ends_the_pause_of_a_retry(ps, server):
    engine = client_of(server)
    sent, may_arrive, has_failed = threading.Event(), threading.Event(), threading.Event()

    def travel(body):
        sent.set()
        may_arrive.wait(0.5)

    def let_it_arrive():
        may_arrive.set()
        wait_until(lambda: len(server.served) > 1)

    ps.publish("a", A, engine, version="1")
    server.before["update_weight_version"] = lambda body: None if has_failed.is_set() else (503, {})
    server.before["resume"] = travel
    with pytest.raises(errors.RemoteError):
        ps.publish("b", B, engine, version="2")
    has_failed.set()
    assert sent.wait(60)
    at(server, "load", let_it_arrive)
    ps.publish("b", B, engine, version="2")
    assert not server.written_while_serving
    assert state_of(server) == (fingerprints(B), "2", False)


@pytest.mark.slow
def test_an_engine_serves_the_new_version_if_its_trainer_dies_just_after_the_commit(actors, server):
    job, engine = Job(actors, 1, workers=[None]), client_of(server)
    job.each(publish, 1, [engine], version="1")
    job.each(lambda state: setattr(Rollout, "_remember", lambda *_: signal.pause()))
    reply = job.ranks[0].submit(publish, 2, [engine], version="2")
    wait_until(lambda: all(receiver.record.label == "2" for receiver in server.receivers))
    signaller(job.ranks[0], signal.SIGKILL)()
    wait_until(lambda: not server.paused)
    reply.abandon()
    assert state_of(server) == (whole(2, 1), "2", False)


@pytest.mark.slow
def test_a_refused_replacement_resumes_the_engine_that_a_frozen_trainer_had_paused(ps, actors, server):
    job, engine, frozen = Job(actors, 1, workers=[None]), client_of(server), threading.Event()
    ps.publish("earlier", model(1, 3, prefix="0."), engine)
    job.each(publish, 10, [engine], version="10")
    freeze = signaller(job.ranks[0], signal.SIGSTOP)
    at(server, "label", lambda: (freeze(), frozen.set()))
    late = job.ranks[0].submit(publish, 11, [engine], version="11")
    assert frozen.wait(60)
    wait_until(lambda: server.version == "incomplete")
    with pytest.raises(errors.UsageError, match="does not hold the weights"):
        ps.publish("part", model(2, 3, prefix="0."), engine, only=["0.0"])
    wait_until(lambda: not server.paused)
    assert state_of(server) == (whole(10, 1), "10", False)
    late.abandon()


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("pause", signal.SIGINT),
        ("resume", signal.SIGKILL),
        *(pytest.param(moment, signal.SIGINT, marks=pytest.mark.slow) for moment in ("label", "load")),
        *(pytest.param(moment, signal.SIGKILL, marks=pytest.mark.slow) for moment in ("pause", "load")),
        pytest.param("label", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("label", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_an_engine_with_whole_weights_serves_again_when_its_trainer_goes(actors, server, moment, number):
    job, engine = Job(actors, 1, workers=[None]), client_of(server)
    job.each(publish, 1, [engine], version="1")
    at(server, moment, signaller(job.ranks[0], number))
    reply = job.ranks[0].submit(publish, 2, [engine], version="2", timeout=1 if number == signal.SIGSTOP else 60)
    if number == signal.SIGINT:
        assert isinstance(reply.outcome()[1], KeyboardInterrupt)
    else:
        wait_until(lambda: len(server.served) > 1)  # It gives up long before the update's timeout.
        reply.abandon()
    version = 2 if moment == "resume" else 1
    assert state_of(server) == (whole(version, 1), str(version), False)


def test_ctrl_c_on_one_of_two_ranks_resumes_the_engine_and_the_next_call_works(actors, vllm):
    job, server = Job(actors, 2, workers=[None] * 2), vllm(2)
    engines = [client_of(server)] * 2
    job.each(publish, 1, engines, version="1")
    at(server, "bucket", signaller(job.ranks[1], signal.SIGINT))
    assert [type(error) for error in job.errors(publish, 2, engines)] == [errors.RemoteError, KeyboardInterrupt]
    assert state_of(server) == (whole(1, 2), "1", False)
    job.each(publish, 3, engines, version="3")
    assert state_of(server) == (whole(3, 2), "3", False)


@contextmanager
def load_balancer(servers):
    """It gives each connection to the next server."""
    ports = cycle(urlsplit(server.url).port for server in servers)

    def relay(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", next(ports))) as upstream:
                threading.Thread(target=relay, args=(self.request, upstream), daemon=True).start()
                relay(upstream, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as balancer:
        balancer.daemon_threads = True
        threading.Thread(target=balancer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{balancer.server_address[1]}"
        finally:
            balancer.shutdown()


def test_a_load_balancers_url_is_refused(ps, server, vllm, sglang):
    replicas = [server, (sglang if type(server).__name__ == "Sglang" else vllm)(len(server.weights))]
    with load_balancer(replicas) as url, pytest.raises(errors.RemoteError, match="pass each replica's own URL"):
        ps.publish("a", A, type(client_of(server))(url))
    assert [state_of(replica) for replica in replicas] == [({}, "default", False)] * 2
