"""Engines whose workers have no rank: what they get, what crosses the network, and what a loss costs."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, Piece, VllmEngine, errors
from checkpoint_engine.replication.block_layout import BLOCK_BYTES
from checkpoint_engine.transports.zmq import download
from checkpoint_engine.transports.zmq.crew import crew_size
from checkpoint_engine.transports.zmq.memory import RemoteMemory
from checkpoint_engine.transports.zmq.pace import Pace
from tests.engines.support import mirror_of, publish, sliced, whole
from tests.support.actors import wait_until
from tests.support.hosts import two_hosts
from tests.support.jobs import Job, load
from tests.support.stand_ins import Vllm, VllmProcess, operation_in
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


@pytest.fixture
def mirrored(monkeypatch):
    """Workers fetch as from another host."""
    monkeypatch.setenv("PS_ROUTE", "streamed")


def large(seed=0):
    return model(seed, 4, (BLOCK_BYTES // 256, 512))


def nudged(tensors):
    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in changed.values():
        tensor.view(torch.int16).view(-1)[::1000] += 1
    return changed


@pytest.mark.parametrize("keep", [0, 2])
def test_one_rank_updates_any_number_of_workers(ps, vllm, route, keep):
    first, second = vllm(2), vllm(3)
    for seed in range(3):
        tensors = {str(dtype): noise((5, 3), dtype, seed) for dtype in ALL_DTYPES}
        tensors |= {"scalar": noise((), seed=seed), "empty": noise((0, 4)), **model(seed)}
        report = ps.publish(str(seed), tensors, [VllmEngine(first.url), VllmEngine(second.url)], keep=keep, verify=True)
        assert first.served[-1] + second.served[-1] == [fingerprints(tensors)] * 5
        assert report.network_bytes == (report.total_bytes if route == "streamed" else 0)
    assert (report.route, report.delivered_bytes) == ("remote", 5 * report.total_bytes)
    assert [worker.engine for worker in report.workers].count(repr(VllmEngine(second.url))) == 3
    assert "stage" in report.stages
    assert not first.written_while_serving


def test_a_worker_is_told_a_version_only_by_a_load(ps, vllm):
    """vLLM's worker resets its caches when it is told one, which it must not do as it serves."""
    server, told = vllm(), []
    take = server._take
    server._take = lambda worker, address, into: told.append((operation_in(address), take(worker, address, into)))
    report = ps.publish("step", model(), VllmEngine(server.url))
    assert told == [("open", ""), ("check", ""), ("load", report.version)]


def test_shards_of_many_ranks_reach_more_workers_than_there_are_ranks(actors, vllm, route):
    job, server, full = Job(actors, 2, route, workers=[None] * 2), vllm(3), noise((90, 70))
    server.wants = [{"rows": slice(30 * n, 30 * n + 30), "columns": (slice(None), slice(n, 50))} for n in range(3)]
    engine = VllmEngine(server.url)

    def give(state):
        rows, columns = 45 * state.rank, 35 * state.rank
        tensors = {
            "rows": Piece(full[rows : rows + 45], (rows, 0), full.shape),
            "columns": Piece(full[:, columns : columns + 45], (0, columns), full.shape),  # They overlap.
            f"unused-{state.rank}": full,
        }
        return state.ps.publish("a", tensors, engine if state.rank else [], verify=True)

    reports = job.each(give)
    assert server.weights == [fingerprints({name: full[where] for name, where in w.items()}) for w in server.wants]
    assert {(report.ignored, len(report.workers)) for report in reports} == {(("unused-0", "unused-1"), 3)}


@pytest.mark.usefixtures("mirrored")
@pytest.mark.parametrize("patches", [True, False])
def test_only_changes_and_wanted_slices_cross_and_before_the_pause(ps, vllm, monkeypatch, patches):
    monkeypatch.setattr(Pace, "choose_patches", lambda *_: patches)
    server, tensors, at_pause = vllm(2), large(), []
    engine, write = VllmEngine(server.url), download.Download._take
    server.wants = [
        {"w0": slice(0, 10), "w1": (slice(None), slice(0, 128)), "w2": (slice(None), slice(64, 128))},
        {"w0": slice(-10, None), "w1": (slice(None), slice(64, 192)), "w3": None},
    ]
    wanted_bytes = 2 * (20 * 512 + 4096 * (192 + 64 + 512))
    with patch.object(download.Download, "_take", lambda *args: (at_pause.append(server.paused), write(*args))):
        assert ps.publish("a", tensors, engine).network_bytes == wanted_bytes
        assert ps.publish("b", tensors, engine).network_bytes == 0
        network_bytes = ps.publish("c", tensors := nudged(tensors), engine).network_bytes
    assert 0 < network_bytes < BLOCK_BYTES // 20 if patches else network_bytes == wanted_bytes
    assert server.weights == [sliced(tensors, want) for want in server.wants]
    assert set(at_pause) == {False}
    assert 0 <= os.fstat(mirror_of(server).fd).st_blocks * 512 - wanted_bytes < BLOCK_BYTES // 16


@pytest.mark.usefixtures("mirrored")
def test_an_engine_that_slices_differently_shares_the_mirror_and_a_partial_update_leaves_it(ps, vllm):
    first, second, tensors = vllm(2), vllm(3), model(0, 2, (96, 384))
    for server in (first, second):
        width = 384 // len(server.wants)
        server.wants = [dict.fromkeys(tensors, (slice(None), slice(at, at + width))) for at in range(0, 384, width)]
    engines = [VllmEngine(first.url), VllmEngine(second.url)]
    ps.publish("a", model(1, 2, (96, 384)), engines[:1])
    report = ps.publish("b", tensors, engines, verify=True)
    assert report.network_bytes == report.total_bytes
    assert first.weights + second.weights == [sliced(tensors, want) for want in first.wants + second.wants]
    assert mirror_of(first).ref.key == mirror_of(second).ref.key
    assert ps.update("b", engines, only=["w1"]).network_bytes == ps.update("b", engines).network_bytes == 0


@pytest.mark.usefixtures("mirrored")
@pytest.mark.slow
def test_links_are_made_once_and_end_with_the_trainer(actors):
    server = VllmProcess(actors)
    engines = [VllmEngine(server.url), VllmEngine(VllmProcess(actors).url)]
    process = psutil.Process(server.actor.pid)

    def connections():
        http = urlsplit(server.url).port
        return {(c.laddr, c.raddr) for c in process.net_connections("tcp") if c.laddr.port != http}

    def mirrors():
        return "checkpoint-engine-mirror" in Path(f"/proc/{process.pid}/maps").read_text()

    with ParameterServer(device="cpu") as ps:
        seen = []
        for seed in range(4):
            ps.publish(str(seed), large(seed), engines, rolling=1)
            seen.append(connections())
        assert seen[0] <= seen[1] <= seen[2] <= seen[3]
        assert len(seen[3]) <= 1 + crew_size()
        assert {c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"} == {"127.0.0.1"}
        assert mirrors()
    wait_until(lambda: not connections() and not mirrors())


@pytest.mark.slow
def test_a_worker_that_exits_while_it_lets_go_of_its_trainer_does_not_abort():
    program = (
        "import threading, torch, checkpoint_engine as ce\n"
        "from checkpoint_engine.transports.zmq.inlet import ZmqInlet\n"
        "closing = threading.Event()\n"
        "ZmqInlet.close = lambda _: (closing.set(), [torch.ones(9).sum() for _ in range(50_000)], print('whole'))\n"
        "weights = {'w': torch.ones(9)}\n"
        "with ce.ParameterServer(device='cpu') as ps:\n"
        "    ps.publish_async('a', weights, lambda paths: ce.receive_into(weights, paths[0][1]))\n"
        "closing.wait()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "whole\n", "")


def test_a_ticket_is_good_for_one_update_and_needs_its_secret(ps, vllm):
    server, tickets = vllm(2), []

    def forge(body):
        if operation_in(body) == "open":
            tickets.append(ticket := body["args"][0]["remote-0"].replace("operation=open", "operation=update"))
            with pytest.raises(errors.ProtocolError, match="serves no update with this secret"):
                load(ticket[:-32] + "0" * 32)

    server.before["collective_rpc"] = forge
    ps.publish("a", model(), VllmEngine(server.url))
    assert server.served == [[fingerprints(model())] * 2]
    with pytest.raises(errors.ProtocolError, match="it has ended"):
        load(tickets[-1])


def test_a_failed_loader_restores_every_engine(ps, vllm, route):
    sound, failing = servers = [vllm(2), vllm(2)]
    engines = [VllmEngine(server.url) for server in servers]
    ps.publish("a", model(0), engines)
    failing.fail_once_on("w7", worker=1)
    with pytest.raises(errors.WorkerError, match="cannot load w7") as caught:
        ps.publish("b", model(1), engines)
    assert all(f"{engine!r} was restored to 'a', and serves." in str(caught.value) for engine in engines)
    assert caught.value.workers == {0: "partly written"}
    assert sound.served == failing.served == [[fingerprints(model(0))] * 2] * 2
    ps.publish("b", model(1), engines)
    assert failing.weights == [fingerprints(model(1))] * 2


def test_a_want_that_does_not_fit_is_refused_before_any_pause(ps, vllm):
    server = vllm(2)
    server.wants[1] = {"absent": None}
    with pytest.raises(errors.WorkerError, match=r"(?s)absent.*is unchanged, and serves"):
        ps.publish("a", model(), VllmEngine(server.url))
    assert "pause" not in server.routes


@pytest.mark.usefixtures("mirrored")
def test_verify_finds_a_mirror_that_has_changed_and_the_next_update_mends_it(ps, vllm):
    server = vllm(2)
    engine = VllmEngine(server.url)
    ps.publish("a", model(), engine)
    mirror_of(server).block(3)[5] ^= 1
    with pytest.raises(errors.WorkerError, match="'w3' differ from their owner's"):
        ps.update("a", engine, verify=True)
    assert not server.paused
    assert (
        ps.update("a", engine, verify=True).network_bytes <= model()["w3"].nbytes
    )  # Its neighbour may have mended it.
    assert server.weights == [fingerprints(model())] * 2


@pytest.mark.parametrize(
    ("moment", "number", "error"),
    [
        ("collective_rpc", signal.SIGKILL, None),
        ("pause", signal.SIGKILL, errors.PeerDiedError),
        ("bucket", signal.SIGKILL, errors.PeerDiedError),
        ("bucket", signal.SIGSTOP, errors.PeerTimeoutError),
        ("resume", signal.SIGKILL, errors.PeerDiedError),
    ],
)
@pytest.mark.slow
def test_an_engine_that_is_lost_costs_only_itself_and_is_taken_back(actors, vllm, moment, number, error):
    job, sound, doomed = Job(actors, 2, "streamed", workers=[None] * 2), vllm(2), VllmProcess(actors, 2)
    engines = [VllmEngine(sound.url), VllmEngine(doomed.url)]  # Each rank speaks to one.
    job.each(publish, 1, engines)
    doomed.signal_at(moment, number)
    if error is None:
        assert {r.skipped for r in job.each(publish, 2, engines, skip_after=0)} == {(repr(engines[1]),)}
    else:
        raised = job.errors(publish, 2, engines, timeout=4 if number == signal.SIGSTOP else 60)
        assert [type(found) for found in raised] == [error] * 2
        assert f"{engines[0]!r} holds 'v2', and serves.\n{engines[1]!r} was lost" in str(raised[0])
    assert sound.served == [[whole(1, 2)] * 2, [whole(2, 2)] * 2]
    if number == signal.SIGSTOP:
        os.kill(doomed.actor.pid, signal.SIGCONT)
        assert doomed.state[1:] == ("incomplete", True)
    else:
        doomed = VllmProcess(actors, 2, port=urlsplit(doomed.url).port)
    assert job.each(publish, 3, engines, version="3")[0].skipped == ()
    assert doomed.state == (sound.weights, "3", False) == ([whole(3, 2)] * 2, "3", False)


def test_with_skip_after_a_loss_is_only_reported_but_halts_a_roll(ps, actors, vllm):
    first, doomed, last = vllm(), [VllmProcess(actors), VllmProcess(actors)], vllm()
    engines = [VllmEngine(server.url) for server in (first, *doomed, last)]
    for server in doomed:
        server.signal_at("bucket", signal.SIGKILL)
    with pytest.raises(errors.PeerDiedError, match="is unchanged, and serves"):
        ps.publish("a", model(), engines, skip_after=0, rolling=2)
    assert (len(first.served), len(last.served)) == (1, 0)
    assert ps.publish("a", model(), engines, skip_after=0).skipped == (repr(engines[1]), repr(engines[2]))
    assert last.served == [[fingerprints(model())]]


@pytest.mark.usefixtures("mirrored")
@pytest.mark.slow
def test_a_worker_that_freezes_with_a_lock_holds_up_no_other_and_harms_none_when_it_wakes(ps, actors):
    sound, frozen = VllmProcess(actors), VllmProcess(actors)
    engines, pid = [VllmEngine(sound.url), VllmEngine(frozen.url)], frozen.actor.pid
    ps.publish("a", large(0), engines)

    def freeze_in_a_download(server):
        write = download.Download._take

        def freeze(*args):
            download.Download._take = write
            os.kill(pid, signal.SIGSTOP)
            write(*args)

        download.Download._take = freeze

    def come_second(server):
        run = download.Download.run
        download.Download.run = lambda *args: (
            wait_until(lambda: psutil.Process(pid).status() == "stopped"),
            run(*args),
        )
        server.undo = lambda: setattr(download.Download, "run", run)

    frozen.run(freeze_in_a_download)
    sound.run(come_second)
    assert ps.publish("b", large(1), engines, timeout=4, skip_after=0).skipped == (repr(engines[1]),)
    sound.run(lambda server: server.undo())
    os.kill(pid, signal.SIGCONT)
    assert sound.state[0] == [fingerprints(large(1))]
    ps.publish("c", large(2), engines, verify=True)
    assert sound.state[0] == frozen.state[0] == [fingerprints(large(2))]


@pytest.mark.slow
def test_a_worker_that_freezes_before_the_workers_have_met_costs_only_its_engine(actors, vllm):
    job, sound, frozen = Job(actors, 2, "streamed", workers=[None] * 2), vllm(2), VllmProcess(actors, 2)
    engines = [VllmEngine(sound.url), VllmEngine(frozen.url)]  # Each rank speaks to one.
    job.each(publish, 1, engines)
    frozen.run(lambda _: setattr(RemoteMemory, "fetch", lambda *_: os.kill(os.getpid(), signal.SIGSTOP)))
    assert job.each(publish, 2, engines, timeout=4, skip_after=0)[0].skipped == (repr(engines[1]),)
    assert sound.served[-1] == [whole(2, 2)] * 2
    os.kill(frozen.actor.pid, signal.SIGKILL)


def test_a_worker_hears_of_its_trainers_death(actors, vllm):
    job, server, raised = Job(actors, 1, "streamed", workers=[None]), vllm(2), []
    take = server._take

    def watched(*args):
        try:
            take(*args)
        except errors.CheckpointEngineError as error:
            raised.append(type(error))

    def kill(worker, weights):
        server.on_bucket = lambda *_: None
        os.kill(job.ranks[0].pid, signal.SIGKILL)

    server._take, server.on_bucket = watched, kill
    job.errors(publish, 1, [VllmEngine(server.url)])
    wait_until(lambda: len(raised) == 2)
    assert (raised, server.paused) == ([errors.PeerDiedError] * 2, True)


def sent_bytes(state):
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent


@pytest.mark.slow
def test_four_replicas_on_another_host_cost_one_copy(actors):
    near, far = two_hosts(actors)
    servers = [VllmProcess(far, host=far.address) for _ in range(4)]
    engines = [VllmEngine(server.url) for server in servers]

    def give(state, name, seed, **options):
        before = sent_bytes(state)
        report = state.ps.publish(name, large(seed), **options)
        return (sent_bytes(state) - before) / report.total_bytes

    unreachable = Job(near, 1, workers=[None])
    for target in (engines, engines[0]):
        assert "PS_SERVE_ADDRESS" in str(unreachable.errors(give, "a", 0, target=target)[0])
    assert [server.state[1:] for server in servers] == [("default", False)] * 4

    job = Job(near, 1, env={"PS_SERVE_ADDRESS": near.address}, workers=[None])
    for seed, target in enumerate([engines[:1], engines, engines]):  # At first there would be a rank for each worker.
        assert 1 < job.each(give, str(seed), seed, target=target, rolling=2)[0] < 1.1
    assert [server.state[0] for server in servers] == [[fingerprints(large(2))]] * 4


def test_files_in_memory_reach_remote_workers(ps, shm, route):
    save_file(model(), shm / "a.safetensors")
    with closing(Vllm(2)) as server:
        ps.publish("a", shm / "a.safetensors", VllmEngine(server.url))
        assert server.served == [[fingerprints(model())] * 2]
