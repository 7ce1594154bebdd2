"""What needs two GPUs, or a driver that can be told how to behave."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from checkpoint_engine import ParameterServer, update_weights_from_ipc
from checkpoint_engine.cli.bench import gpu as bench
from checkpoint_engine.cli.bench.measuring import Options
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.devices.interface import NEVER, Handle
from checkpoint_engine.errors import ProtocolError, ResourceError, WorkerError
from checkpoint_engine.ps import _get_physical_gpu_id
from tests.cuda.fake.machine import GPU_BYTES, UUIDS
from tests.cuda.fake.runtime import CUDARuntimeError
from tests.support.tensors import fingerprints, model


def test_workers_pair_by_uuid_whatever_order_they_see_gpus_in(rig):
    workers = [rig.start({"CUDA_VISIBLE_DEVICES": visible}) for visible in ("1,0", "1")]
    job = rig.job(2, workers=workers, device="cuda")
    job.register("a", lambda rank: model(prefix=f"r{rank}."))

    def take(_, paths, index):
        got, own = {}, _get_physical_gpu_id(SimpleNamespace(device_type="cuda"), index)

        def run(weights):
            assert {tensor.device.index for _, tensor in weights} == {index}
            got.update(fingerprints(weights))

        update_weights_from_ipc(None, dict(paths)[own], index, run=run)
        return own, got

    def update(state):
        results = []
        state.ps.update("a", lambda paths: results.append(state.worker.run(take, paths, 1 - state.rank)))
        return results[0]

    everything = fingerprints({**model(prefix="r0."), **model(prefix="r1.")})
    assert job.each(update) == [(f"GPU-{uuid}", everything) for uuid in UUIDS]


def test_a_worker_that_cannot_see_the_gpu_says_so(rig):
    job = rig.job(1, workers=[rig.start({"CUDA_VISIBLE_DEVICES": "0"})])
    job.register("a", lambda rank: model())
    with pytest.raises(WorkerError, match=f"uses GPU-{UUIDS[1]}, but this worker sees only .*{UUIDS[0]}"):
        job.update("a")


def test_local_rank_chooses_the_gpu(rig):
    def choose(state):
        with ParameterServer() as ps:
            return torch.cuda.current_device(), ps.device_manager.backend

    assert rig.process({"LOCAL_RANK": "1"}).run(choose) == (1, "nccl")
    with pytest.raises(ResourceError, match="there is no cuda:2"):
        rig.process({"LOCAL_RANK": "2"}).run(choose)


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_a_gpu_without_cupy_is_an_error_that_gives_the_command(rig, cuda):
    def create(state):
        sys.modules["cupy"], torch.version.cuda = None, f"{cuda}.0"
        ParameterServer()

    with pytest.raises(ResourceError, match=f"pip install cupy-cuda{cuda}x"):
        rig.process().run(create)


def test_torchs_cache_is_emptied_only_if_the_ring_needs_the_room(rig):
    job = rig.job(1)
    job.register("a", lambda rank: model())
    for cached, left in ((GPU_BYTES // 2, GPU_BYTES // 2), (GPU_BYTES, 0)):
        job.each(lambda state, nbytes: setattr(state.driver, "cached_bytes", nbytes), cached)
        assert job.update("a") == [fingerprints(model())]
        assert job.each(lambda state: state.driver.cached_bytes) == [left]


def fail_once(state, name):
    real = getattr(state.runtime, name)

    def fail(*args):
        setattr(state.runtime, name, real)
        raise CUDARuntimeError(2)

    setattr(state.runtime, name, fail)


def test_a_failed_driver_call_leaves_the_weights_untouched_and_nothing_open(rig):
    job = rig.job(1)
    job.register("a", lambda rank: model())
    for actors, name, error, words in [
        (job.ranks, "malloc", ResourceError, "cannot allocate"),
        (job.ranks, "ipcGetMemHandle", ResourceError, "cannot allocate and export"),
        (job.workers, "ipcOpenMemHandle", WorkerError, "containers must share"),
    ]:
        actors[0].run(fail_once, name)
        with pytest.raises(error, match=words) as refusal:
            job.update("a")
        assert refusal.value.workers == {0: "untouched"}
    assert job.update("a") == [fingerprints(model())]


def test_a_failure_to_unpin_does_not_stop_the_closing(rig):
    job = rig.job(1)
    job.register("a", lambda rank: model())
    job.register("b", lambda rank: model())
    job.each(fail_once, "hostUnregister")
    job.each(lambda state: state.ps.close())
    assert job.each(lambda state: state.ledger.left_open()) == [{"hostRegister": 1}]
    rig.kill(*job.ranks)


@pytest.mark.parametrize("key", ["ab" * 63, "not hex"], ids=["short", "not hex"])
def test_a_malformed_handle_never_reaches_the_driver(rig, key):
    with pytest.raises(ProtocolError, match="malformed"):
        rig.process().run(lambda state: CudaDevice(0).open(Handle(key=key, nbytes=1, on_gpu=True)))


def connect(backend):
    backend.connect(dist.HashStore(), 0, 1, "127.0.0.1", NEVER)


@pytest.mark.parametrize("release", ["2.6.0+cu124", "2.11.0+cu130"])
def test_a_group_is_built_safely_and_the_callers_variables_are_put_back(rig, release):
    def run(state):
        torch.__version__, before, backend = TorchVersion(release), dict(os.environ), CudaDevice(0).new_backend()
        connect(backend)
        opened = state.driver.left_open()
        backend.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            backend.broadcast([])
        return opened, dict(os.environ) == before

    assert rig.process({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}).run(run) == (["NCCL communicator"], True)


def test_an_abort_that_overtakes_the_connecting_still_frees_the_communicator(rig):
    def run(state):
        backend, nccl = CudaDevice(0).new_backend(), dist.ProcessGroupNCCL
        real = nccl.eager_connect_single_device
        nccl.eager_connect_single_device = lambda group, device: (backend.abort(), real(group, device))
        with pytest.raises(RuntimeError, match="aborted"):
            connect(backend)
        return len(state.driver.groups), state.driver.left_open()

    assert rig.process().run(run) == (1, [])


def test_the_gpu_benchmark_delivers_and_keeps_the_ring_in_its_budget(rig):
    def run(state):
        def child(make, *args):
            worker = make(*args)
            return nullcontext(SimpleNamespace(call=lambda method, *args: getattr(worker, method)(*args)))

        bench.Child = child  # The command's own processes would lack the fake.
        return bench._one_gpu(Options(scale=0.001, repeats=1))

    speed, ring = rig.process().run(run)
    assert speed.ratio > 0
    assert ring.value > 0
    assert ring.met
