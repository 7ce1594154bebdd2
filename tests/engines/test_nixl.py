"""Remote workers that read through the real NIXL, over UCX's shared memory."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

from checkpoint_engine import ParameterServer, Piece, VllmEngine, errors
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.devices import nixl
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.pull.nixl import NixlWindow
from checkpoint_engine.transports.pull.reading import Reading
from checkpoint_engine.transports.pull.transports import NixlTransport
from checkpoint_engine.transports.pull.window import TRAILER_BYTES
from tests.engines.support import publish, whole
from tests.support.actors import wait_until
from tests.support.jobs import Job
from tests.support.stand_ins import VllmProcess
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


@pytest.fixture
def required(monkeypatch):
    monkeypatch.setenv("PS_TRANSPORT", "nixl")


@pytest.fixture
def as_with_cards(monkeypatch):
    """The rank takes every remote worker for one on another host, with RDMA cards on both."""
    monkeypatch.setattr(nixl, "is_wanted", lambda settings: True)
    original = NixlTransport.is_worth_probing
    monkeypatch.setattr(NixlTransport, "is_worth_probing", lambda self, host, *rest: original(self, "far", *rest))


@pytest.fixture
def bytes_read(monkeypatch):
    """How many bytes this process has read from each agent."""
    counted, prepare, start = Counter(), nixl.Agent.prepare, nixl.Read.start

    def prepared(agent, peer, sources, targets, nbytes):
        read = prepare(agent, peer, sources, targets, nbytes)
        read.counts = {peer: int(nbytes.sum())}
        return read

    monkeypatch.setattr(nixl.Agent, "prepare", prepared)
    monkeypatch.setattr(nixl.Read, "start", lambda read: (counted.update(read.counts), start(read)))
    return counted


def own_agent(ps):
    (transport,) = (t for t in ps._runtime.resources.transports if t.name == NixlTransport.name)
    return transport._packer.windows.current.export.agent


def scribble(worker, weights):
    for _, tensor in weights:
        tensor.view(-1).view(torch.uint8).fill_(7)


@pytest.mark.usefixtures("required")
def test_replicas_pass_steps_on_and_memory_is_registered_once(ps, vllm, bytes_read):
    servers, agents = [vllm(2), vllm(2)], set()
    servers[0].on_bucket = scribble
    for seed, keep in enumerate([0, 2, 2]):
        tensors = {str(dtype): noise((5, 3), dtype, seed) for dtype in ALL_DTYPES}
        tensors |= {"scalar": noise((), seed=seed), "empty": noise((0, 4)), **model(seed)}
        bytes_read.clear()
        report = ps.publish(
            str(seed), tensors, [VllmEngine(server.url) for server in servers], keep=keep, verify=not seed
        )
        assert servers[0].served[-1] + servers[1].served[-1] == [fingerprints(tensors)] * 4
        assert [worker.transport for worker in report.workers] == ["nixl"] * 4
        assert report.total_bytes < bytes_read[own_agent(ps)] < 1.1 * report.total_bytes
        agents |= set(bytes_read)
    assert len(agents) == 5


@pytest.mark.usefixtures("required")
@pytest.mark.slow
def test_workers_read_only_their_slices_of_many_ranks_shards(actors, vllm, bytes_read):
    job, server, full = Job(actors, 2, workers=[None] * 2), vllm(3), noise((90, 700))
    server.wants = [{"rows": slice(30 * n, 30 * n + 30), "columns": (slice(None), slice(n, 500))} for n in range(3)]
    engine = VllmEngine(server.url)

    def give(state, name, background, **options):
        rows, columns = 45 * state.rank, 350 * state.rank
        tensors = {
            "rows": Piece(full[rows : rows + 45], (rows, 0), full.shape),
            "columns": Piece(full[:, columns : columns + 450], (0, columns), full.shape),  # They overlap.
            f"unused-{state.rank}": full,
        }
        if background:
            return state.ps.publish_async(name, tensors, engine, **options).result(60)
        return state.ps.publish(name, tensors, engine if state.rank else [], keep=0, **options)

    for background in False, True:
        bytes_read.clear()
        report = job.each(give, str(background), background, verify=True)[0]
        assert server.weights == [fingerprints({name: full[where] for name, where in w.items()}) for w in server.wants]
        assert report.ignored == ("unused-0", "unused-1")
        assert report.delivered_bytes == report.network_bytes <= bytes_read.total() < 1.01 * report.delivered_bytes
    assert job.each(give, "rows", False, only=["rows"])[0].delivered_bytes == full.nbytes


@pytest.mark.usefixtures("as_with_cards")
def test_auto_tries_once_and_falls_back_for_the_worker_that_cannot_read(ps, actors, vllm, monkeypatch, caplog):
    able = vllm(2)
    monkeypatch.setenv("PS_TRANSPORT", "zmq")
    unable = VllmProcess(actors)
    monkeypatch.delenv("PS_TRANSPORT")
    engines = [VllmEngine(able.url), VllmEngine(unable.url)]
    for seed in range(2):
        report = ps.publish(str(seed), model(seed), engines)
        assert [worker.transport for worker in report.workers] == ["nixl", "nixl", "zmq"]
    assert caplog.text.count("going on without NIXL for a worker: PS_TRANSPORT=zmq rules out") == 1

    able.fail_once_on("w7", worker=1)
    with pytest.raises(errors.WorkerError, match="was restored to '1'"):
        ps.publish("2", model(2), engines)
    assert able.served[-1] + unable.state[0] == [fingerprints(model(1))] * 3


@pytest.mark.usefixtures("as_with_cards")
def test_a_link_that_goes_down_fails_one_update_before_any_write_and_is_then_left(ps, vllm, monkeypatch):
    server = vllm(2)
    ps.publish("a", model(0), engine := VllmEngine(server.url))

    def down(read):
        raise nixl.ReadError("the link is down")

    monkeypatch.setattr(nixl.Read, "start", down)
    with pytest.raises(errors.WorkerError, match=r"(?s)rank 0: the link is down.*is unchanged, and serves"):
        ps.publish("b", model(1), engine)
    assert {worker.transport for worker in ps.publish("b", model(1), engine).workers} == {"zmq"}
    assert server.served[-1] == [fingerprints(model(1))] * 2


@pytest.mark.usefixtures("as_with_cards")
def test_a_ring_that_cannot_be_registered_fails_one_update_only(ps, vllm, monkeypatch):
    server, start = vllm(2), nixl.Agent._start
    monkeypatch.setattr(
        nixl.Agent, "_start", lambda a, *rest: start(a, *rest) if len(a._memories[0]) == TRAILER_BYTES else 1 / 0
    )
    with pytest.raises(errors.ResourceError, match=r"(?s)NIXL cannot share.*is unchanged, and serves"):
        ps.publish("a", model(), VllmEngine(server.url))
    assert {worker.transport for worker in ps.publish("a", model(), VllmEngine(server.url)).workers} == {"zmq"}


@pytest.mark.usefixtures("required")
def test_a_load_of_nothing_works_and_an_engine_that_was_paused_keeps_no_ring(ps, vllm, monkeypatch):
    server, closed, close = vllm(2), [], NixlWindow.close
    monkeypatch.setattr(NixlWindow, "close", lambda window: (closed.append(window), close(window)))
    server.wants = [{"w0": None}] * 2
    ps.publish("a", model(0), VllmEngine(server.url))
    assert ps.publish("b", model(1), VllmEngine(server.url), only=["w3"]).delivered_bytes == 0
    closed.clear()
    server.paused = True
    ps.publish("c", model(2), VllmEngine(server.url))
    assert (server.weights, len(closed)) == ([fingerprints({"w0": model(2)["w0"]})] * 2, 2)


@pytest.mark.usefixtures("required")
@pytest.mark.parametrize("trouble", ["fails", pytest.param("never ends", marks=pytest.mark.slow)])
def test_a_read_that_goes_wrong_in_mid_load_costs_only_its_engine(ps, vllm, monkeypatch, trouble):
    sound, cut_off, struck, is_done = vllm(), vllm(), set(), nixl.Read.is_done
    cut_off.wants, cut_off.on_bucket = [dict.fromkeys(model(), slice(60))], lambda *_: struck.add(threading.get_ident())

    def faulty(read):
        if threading.get_ident() in struck and trouble == "fails":
            raise nixl.ReadError("the link is down")
        return threading.get_ident() not in struck and is_done(read)

    monkeypatch.setattr(nixl.Read, "is_done", faulty)
    engines = [VllmEngine(sound.url), VllmEngine(cut_off.url)]
    report = ps.publish("a", model(), engines, skip_after=0, timeout=60 if trouble == "fails" else 3)
    assert (report.skipped, sound.served, cut_off.paused) == ((repr(engines[1]),), [[fingerprints(model())]], True)
    wait_until(lambda: cut_off.receivers[0].record.writer is None, "the worker to give up")


@pytest.mark.usefixtures("required")
@pytest.mark.slow
def test_a_loader_that_reports_progress_outlasts_the_timeout(ps, vllm, monkeypatch):
    server, weights = vllm(2), Bucket.weights

    def slowly(bucket):
        deadline = Deadline(4 if bucket.number == 1 else 0)
        wait_until(lambda: bucket.waiter.progress() or deadline.expired)
        return weights(bucket)

    monkeypatch.setattr(Bucket, "weights", slowly)
    ps.publish("a", model(), VllmEngine(server.url), timeout=3)
    assert server.served == [[fingerprints(model())] * 2]


@pytest.mark.usefixtures("required")
def test_a_share_is_not_taken_from_a_replica_whose_window_has_closed(ps, vllm, monkeypatch):
    """Its memory may be another's by then, and still be readable."""
    server, ask, spoilt = vllm(2), Reading._ask_replica, threading.Lock()
    windows, create = {}, NixlWindow.__init__
    monkeypatch.setattr(
        NixlWindow, "__init__", lambda w, *a, **k: (create(w, *a, **k), windows.update({w.stamp: w}))[0]
    )

    def read_from_a_reused_window(reading, step, member):
        if step.number != 2 or not spoilt.acquire(blocking=False):
            return ask(reading, step, member)
        windows[reading._sources.start.replicas[member].stamp]._write_stamp(0)
        ask(reading, step, member)
        for _, _, target, nbytes in zip(*reading._sources.runs[2].share(member, 2), strict=True):
            reading._sources.window.ring[target : target + nbytes] = 9  # As if that had been read.
        return None

    monkeypatch.setattr(Reading, "_ask_replica", read_from_a_reused_window)
    ps.publish("a", model(), VllmEngine(server.url))
    assert spoilt.locked()
    assert server.served == [[fingerprints(model())] * 2]


@pytest.mark.usefixtures("required")
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_replica_that_is_lost_costs_only_itself_and_never_serves_what_it_reads_late(actors, vllm, number):
    job, sound, doomed = Job(actors, 2, workers=[None] * 2), vllm(3), VllmProcess(actors, 3)
    engines = [VllmEngine(sound.url), VllmEngine(doomed.url)]
    job.each(publish, 1, engines)
    doomed.signal_at("bucket", number)
    assert job.each(publish, 2, engines, timeout=3, skip_after=0)[0].skipped == (repr(engines[1]),)
    job.each(publish, 3, engines[:1] * 2)
    assert sound.served == [[whole(seed, 2)] * 3 for seed in (1, 2, 3)]
    if number == signal.SIGSTOP:
        os.kill(doomed.actor.pid, signal.SIGCONT)
        wait_until(lambda: doomed.run(lambda server: not any(r.record.writer for r in server.receivers)))
        assert doomed.state[1:] == ("incomplete", True)
        job.each(publish, 4, engines, version="4")
        assert doomed.state == ([whole(4, 2)] * 3, "4", False)


@pytest.mark.usefixtures("required")
@pytest.mark.slow
def test_a_frozen_replica_leaves_no_worker_of_a_sound_engine_waiting_in_a_collective(ps, vllm):
    sound, frozen, together, thaw = vllm(2), vllm(2), threading.Barrier(2, timeout=30), threading.Event()
    sound.wants = frozen.wants = [dict.fromkeys(model(), slice(32 * n, 32 * n + 32)) for n in range(2)]
    sound.on_bucket = lambda worker, weights: [together.wait() for _ in weights]
    frozen.on_bucket = lambda worker, weights: worker == 1 and thaw.wait(30)
    engines = [VllmEngine(sound.url), VllmEngine(frozen.url)]
    try:
        assert ps.publish("a", model(), engines, skip_after=0, timeout=3).skipped == (repr(engines[1]),)
    finally:
        thaw.set()
    assert sound.served == [
        [fingerprints({name: model()[name][rows] for name, rows in w.items()}) for w in sound.wants]
    ]


@pytest.mark.usefixtures("required")
@pytest.mark.slow
def test_a_paired_worker_and_a_remote_one_of_one_engine_load_at_the_same_time(vllm):
    """An engine's workers may wait for each other after each layer."""
    server, together = vllm(2), threading.Barrier(2, timeout=30)
    server._workers = lambda: [(r.record.holding, f"CPU-{7 * n}") for n, r in enumerate(server.receivers)]
    server.on_bucket = lambda worker, weights: [together.wait() for name, _ in weights if name in ("w1", "w9")]
    with ParameterServer(device="cpu", timeout=60) as ps:
        report = ps.publish("a", model(), VllmEngine(server.url))
    assert sorted(worker.transport for worker in report.workers) == ["mapped", "nixl"]
    assert server.served == [[fingerprints(model())] * 2]


@pytest.mark.usefixtures("required")
@pytest.mark.slow
def test_a_process_that_exits_with_open_windows_ends_cleanly():
    program = (
        "import torch, checkpoint_engine as ce\n"
        "ps, weights = ce.ParameterServer(device='cpu'), {'w': torch.zeros(9)}\n"
        "future = ps.publish_async('a', {'w': torch.ones(9)}, lambda paths: ce.receive_into(weights, paths[0][1]))\n"
        "print(future.result().workers[0].transport, int(weights['w'].sum()))"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "nixl 9\n", "")
