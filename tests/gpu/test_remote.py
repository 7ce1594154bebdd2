"""Workers on GPUs that have no rank, and `publish_async` from GPU tensors. The stub has the two GPUs that it takes."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.transports.zmq import pins
from tests import cuda_stub
from tests.gpu.remote import NBYTES, OTHER, TRAINERS, publish
from tests.gpu.support import DELAYED, numbers, on
from tests.support.actors import wait_until
from tests.support.fp8 import block_by_block
from tests.support.stand_ins import Fp8Vllm, VllmProcess
from tests.support.tensors import fingerprints, model

pytestmark = cuda_stub.required


def trainer(rig, size=1, **env):
    """Its remote workers take the snapshot, as they do where they cannot read the rank's GPU."""
    return rig.job(size, {**DELAYED, "PS_TRANSPORT": "zmq", **env})


@pytest.mark.parametrize("route", ["auto", "streamed"])
def test_workers_with_no_rank_load_from_pinned_memory_and_are_restored_after_a_failure(rig, vllm, route):
    job, server = trainer(rig, PS_ROUTE=route), vllm(OTHER, OTHER)
    engine, columns = VllmEngine(server.url), (slice(None), slice(3, 20))
    server.wants[1] = dict.fromkeys(model(), columns)

    def whole(seed):
        return [fingerprints(model(seed)), fingerprints({name: t[columns] for name, t in model(seed).items()})]

    for seed in range(3):
        server.each(cuda_stub.take_counts)
        (report,) = job.each(publish, seed, engine, verify=seed == 0)
        assert (report.route, report.network_bytes) == ("remote", NBYTES if route == "streamed" else 0)
        assert server.served[-1] == whole(seed)
    for counts, nbytes in zip(server.each(cuda_stub.take_counts), [NBYTES, NBYTES // 33 * 17], strict=True):
        pageable = counts["pageable_bytes"] - counts["d2h_bytes"]  # Fingerprints are taken on the host.
        assert (counts["h2d_bytes"], pageable, counts["pinned_bytes"]) == (nbytes, 0, 0)

    server.midway = lambda: 1 / 0
    with pytest.raises(errors.WorkerError, match=r"(?s)ZeroDivisionError.*was restored to '2'"):
        job.each(publish, 3, engine)
    assert server.served[-1] == whole(2)
    assert server.each(lambda state: state.ledger.held("malloc")) == [0, 0]
    assert job.each(lambda state: cuda_stub.contexts()) == [{TRAINERS}]


def small_upload_buffer(state):
    pins._BUFFER_BYTES, pins._PART_BYTES = 16_384, 6000


@pytest.mark.parametrize("route", ["auto", "streamed"])
def test_a_worker_pins_only_its_slices_or_uploads_them_through_a_small_buffer(rig, vllm, route):
    job, server, shape = trainer(rig, PS_ROUTE=route), vllm(OTHER, OTHER), (512, 512)
    engine, slices = VllmEngine(server.url), [slice(0, 64), (slice(None), slice(64, 128))]
    server.wants = [dict.fromkeys(model(0, 4), where) for where in slices]
    server.each(small_upload_buffer)
    server.each(cuda_stub.take_counts)
    job.each(lambda state: state.ps.publish("a", on(f"cuda:{TRAINERS}", model(0, 4, shape)), engine))
    tensors = model(0, 4, shape)
    assert server.served[-1] == [fingerprints({name: t[where] for name, t in tensors.items()}) for where in slices]
    wanted_bytes = sum(tensor.nbytes for tensor in tensors.values()) // 8
    # In the rank's own tensors, the second worker's columns lie on every page.
    most_bytes = [1.15 * wanted_bytes, 1.15 * wanted_bytes if route == "streamed" else 16_384]
    for counts, most in zip(server.each(cuda_stub.take_counts), most_bytes, strict=True):
        assert (counts["h2d_bytes"], counts["pageable_bytes"] - counts["d2h_bytes"]) == (wanted_bytes, 0)
        assert 0 < counts["pinned_bytes"] <= most


@pytest.mark.parametrize("tells_its_gpus", [True, False])
def test_a_worker_on_the_ranks_gpu_takes_the_ring_while_its_neighbour_fetches(rig, vllm, tells_its_gpus):
    job, server = trainer(rig), vllm(TRAINERS, OTHER)
    if not tells_its_gpus:
        server.answering = 1
    for seed, keep in enumerate([0, 2]):
        (report,) = job.each(publish, seed, VllmEngine(server.url), keep=keep, verify=True)
        assert server.served[-1] == [fingerprints(model(seed))] * 2
    assert [worker.device_id for worker in report.workers] == [cuda_stub.GPU_IDS[gpu] for gpu in server.gpus]
    calls = server.each(lambda state: [state.ledger.calls[name] > 0 for name in ("ipcOpenMemHandle", "hostRegister")])
    assert calls == [[True, False], [False, True]]


def test_a_worker_lets_go_of_all_when_its_trainer_dies_during_a_load(rig, vllm):
    job, server = trainer(rig), vllm(OTHER)
    pid = job.ranks[0].pid
    server.midway = lambda: os.kill(pid, signal.SIGKILL)
    job.errors(publish, 0, VllmEngine(server.url))
    rig.forget(job.ranks[0])
    assert (server.paused, server.served) == (True, [])


def test_a_worker_unpins_what_the_trainer_has_freed(rig, vllm):
    """Pinned pages stay in memory, whatever their owner does."""
    job, server = trainer(rig), vllm(OTHER)
    for seed in range(3):
        job.each(publish, seed, VllmEngine(server.url), keep=0)
        assert server.each(lambda state: state.ledger.held("hostRegister")) <= [1]
    server.each(
        lambda state: wait_until(lambda: not state.ledger.held("hostRegister"), "the last arena to be unpinned")
    )


@pytest.mark.parametrize("method", ["publish", "publish_async"])
def test_work_still_queued_on_another_stream_comes_before_the_snapshot(rig, vllm, method):
    job, server = trainer(rig), vllm(OTHER)
    engine = VllmEngine(server.url)

    def step(state, seed):
        torch.cuda.set_device(TRAINERS)
        weights, stepped = on("cuda", model(99)), on("cuda", model(seed))
        with torch.cuda.stream(torch.cuda.Stream()):
            for name, tensor in weights.items():
                tensor.copy_(stepped[name])
        getattr(state.ps, method)("a", weights, engine, keep=1)
        state.ps.store_based_barrier()

    for seed in range(3):  # Pinning a new arena may wait for the GPU by itself.
        job.each(step, seed)
        assert server.served[-1] == [fingerprints(model(seed))]


def test_two_ranks_overwrite_their_tensors_at_once_and_the_background_leaves_their_gpu_alone(rig, vllm):
    job, server, go = trainer(rig, 2), vllm(TRAINERS, OTHER), threading.Event()
    engine = VllmEngine(server.url)
    server.before["health"] = lambda body: go.wait(60) and None

    def tensors(rank, seed):
        return {**model(seed, 3, prefix=f"r{rank}."), "on both": model(seed)["w0"]}

    def train(state):
        weights, state.futures = on(f"cuda:{TRAINERS}", tensors(state.rank, 0)), []
        for seed in range(3):
            state.futures.append(state.ps.publish_async(str(seed), weights, engine, verify=True))
            for name, tensor in tensors(state.rank, seed + 1).items():
                weights[name].copy_(tensor)
        # A stream of the stub runs only when it is waited for, so the flag shows any wait for the trainer's.
        state.flag, state.one = torch.zeros(1).pin_memory(), torch.ones(1).to(f"cuda:{TRAINERS}")
        state.flag.copy_(state.one, non_blocking=True)

    def outcome(state):
        routes = {future.result(60).route for future in state.futures}
        nccl = [name for name in cuda_stub.take_counts() if name.startswith("nccl")]
        return routes, state.flag.item(), nccl, cuda_stub.communicators(), cuda_stub.contexts()

    try:
        job.each(train)
    finally:
        go.set()
    assert job.each(outcome) == [({"remote"}, 0, [], 0, {TRAINERS})] * 2
    assert server.served == [[fingerprints(tensors(0, seed) | tensors(1, seed))] * 2 for seed in range(3)]


@pytest.mark.parametrize("method", ["publish", "publish_async"])
def test_a_trainer_on_a_gpu_gives_fp8_to_an_engine_on_the_cpu(rig, method):
    job = trainer(rig)
    server = VllmProcess(SimpleNamespace(start=lambda: rig.start({"CUDA_VISIBLE_DEVICES": ""})), kind=Fp8Vllm)
    engine, weight = VllmEngine(server.url), numbers(20, 10).bfloat16()

    def give(state):
        getattr(state.ps, method)("a", on(f"cuda:{TRAINERS}", {"w": weight}), engine)
        state.ps.store_based_barrier()

    job.each(give)
    assert server.state[0] == [fingerprints(block_by_block(weight, 4, 3))]
