"""Remote workers that read the ranks' GPUs: by CUDA IPC, and by NIXL."""

import os
import signal

import pytest

from checkpoint_engine import Piece, VllmEngine, errors
from checkpoint_engine.devices import nixl
from tests import cuda_stub
from tests.gpu.remote import NBYTES, OTHER, TRAINERS, publish
from tests.gpu.support import DELAYED, on
from tests.support.gpu_rig import BUCKET_BYTES
from tests.support.jobs import bucket_setting
from tests.support.tensors import fingerprints, model

pytestmark = cuda_stub.required

COLUMNS = (slice(None), slice(3, 20))
WITH_NIXL = {"PS_TRANSPORT": "nixl", "UCX_TLS": "sm", "UCX_MODULES": "^cuda", "UCX_MEM_CUDA_HOOK_MODE": "none"}
FEW_BYTES = 1024  # Stamps, and the extremes that the check of values reads.


def as_host_memory(state):
    """The stub's GPU memory is host memory, so NIXL can read it. It sees only what has left the streams' queues."""
    nixl._memory_type = lambda gpu: nixl._bindings().DRAM_SEG


@pytest.fixture(params=["ring", "nixl"])
def transport(request):
    return request.param


@pytest.fixture
def scene(rig, vllm, transport):
    """Call it with the number of ranks and each engine's number of workers."""

    def start(ranks, *workers):
        env = WITH_NIXL if transport == "nixl" else {}
        job = rig.job(ranks, {**DELAYED, **bucket_setting(BUCKET_BYTES), **env})
        servers = [vllm(*[OTHER] * count, env=env) for count in workers]
        for party in (job, *servers):
            party.each(as_host_memory)
        return job, *servers

    return start


def publish_rows(state, seed, engines, **options):
    tensors = {
        name: Piece(tensor[32 * state.rank :][:32], (32 * state.rank, 0), tensor.shape)
        for name, tensor in on(f"cuda:{TRAINERS}", model(seed)).items()
    }
    cuda_stub.take_counts()
    return state.ps.publish(str(seed), tensors, engines, **options)


def sliced(seed):
    return [fingerprints(model(seed)), fingerprints({name: t[COLUMNS] for name, t in model(seed).items()})]


def test_no_weight_passes_through_host_memory_and_a_failure_is_undone(scene, transport):
    job, server = scene(2, 2)
    engine, server.wants[1] = VllmEngine(server.url), dict.fromkeys(model(), COLUMNS)
    for seed in range(3):
        server.each(cuda_stub.take_counts)
        report = job.each(publish_rows, seed, engine, keep=0, verify=seed == 0)[0]
        assert [worker.transport for worker in report.workers] == [transport] * 2
        assert server.served[-1] == sliced(seed)
    assert max(counts["d2h_bytes"] + counts["h2d_bytes"] for counts in job.each(cuda_stub.take_counts)) < FEW_BYTES
    assert max(counts["h2d_bytes"] for counts in server.each(cuda_stub.take_counts)) < FEW_BYTES
    rings = [1 if transport == "nixl" else 0] * 2
    assert job.each(lambda state: state.ledger.held("malloc")) == rings
    assert server.each(lambda state: state.ledger.held("malloc")) == rings

    assert job.each(publish_rows, 3, engine)[0].workers[0].transport == transport
    server.midway = lambda: 1 / 0
    with pytest.raises(errors.WorkerError, match=r"(?s)ZeroDivisionError.*was restored to '3'"):
        job.each(publish_rows, 4, engine)
    assert server.served[-1] == sliced(3)
    assert job.each(publish_rows, 5, engine, verify=True)[0].workers[0].transport == transport
    assert server.served[-1] == sliced(5)


def test_a_ring_outlasts_a_frozen_reader_and_the_other_engine_goes_on(scene, transport):
    job, sound, frozen = scene(1, 1, 1)
    engines, pid = [VllmEngine(server.url) for server in (sound, frozen)], frozen.processes[0].pid
    job.each(publish, 0, engines)
    frozen.midway = lambda: os.kill(pid, signal.SIGSTOP)
    try:
        assert job.each(publish, 1, engines, timeout=4, skip_after=0)[0].skipped == (repr(engines[1]),)
        assert sound.served[-1] == [fingerprints(model(1))]
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (frozen.paused, frozen.version) == (True, "incomplete")
    job.each(publish, 2, engines)
    assert sound.served[-1] == frozen.served[-1] == [fingerprints(model(2))]
    assert job.each(lambda state: state.ledger.held("malloc")) == [int(transport == "nixl")]


def test_a_worker_lets_go_of_all_when_its_trainer_dies_during_a_load(rig, scene):
    job, server = scene(1, 1)
    pid = job.ranks[0].pid
    server.midway = lambda: os.kill(pid, signal.SIGKILL)
    job.errors(publish, 0, VllmEngine(server.url))
    rig.forget(job.ranks[0])
    assert (server.paused, server.served) == (True, [])


def test_in_the_background_nixl_reads_host_memory(rig, vllm):
    job, server = rig.job(1, {**DELAYED, **WITH_NIXL}), vllm(OTHER, env=WITH_NIXL)
    server.each(as_host_memory)
    engine = VllmEngine(server.url)

    def give(state):
        future = state.ps.publish_async("a", on(f"cuda:{TRAINERS}", model()), engine, verify=True)
        return future.result(60).workers[0].transport, state.ledger.calls["malloc"]

    assert job.each(give) == [("nixl", 0)]
    assert server.served == [[fingerprints(model())]]


def test_each_worker_gets_its_own_transport_and_only_one_takes_the_host_path(rig, vllm):
    job, mixed, apart = rig.job(1, DELAYED), vllm(TRAINERS, OTHER), vllm(OTHER, env={"CUDA_STUB_NO_PEERS": "1"})
    engines = [VllmEngine(server.url) for server in (mixed, apart)]
    for seed, keep in enumerate([0, 2, 2]):
        job.each(cuda_stub.take_counts)
        (report,) = job.each(publish, seed, engines, keep=keep)
        assert sorted(worker.transport for worker in report.workers) == ["ring", "ring", "zmq"]
        assert mixed.served[-1] + apart.served[-1] == [fingerprints(model(seed))] * 3
        assert job.each(cuda_stub.take_counts)[0]["h2d_bytes"] < NBYTES + FEW_BYTES  # The test's own upload.
