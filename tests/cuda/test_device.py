"""What needs two GPUs, or a driver that can be told how to behave."""

import sys
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine import ParameterServer, update_weights_from_ipc
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.errors import ProtocolError, ResourceError, WorkerError
from checkpoint_engine.ps import _get_physical_gpu_id
from tests.cuda_stub import GPU_IDS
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
    assert job.each(update) == [(gpu, everything) for gpu in GPU_IDS]


def test_a_worker_that_cannot_see_the_gpu_says_so(rig):
    job = rig.job(1, workers=[rig.start({"CUDA_VISIBLE_DEVICES": "0"})])
    job.register("a", lambda rank: model())
    with pytest.raises(WorkerError, match=f"uses {GPU_IDS[1]}, but this worker sees only .*{GPU_IDS[0]}"):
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
    gpu_bytes, device = 1 << 30, rig.device
    job = rig.job(1, {"CUDA_STUB_GPU_BYTES": str(gpu_bytes)})
    job.register("a", lambda rank: model())

    def fill_cache(state, nbytes):
        torch.cuda.empty_cache()
        torch.empty(nbytes, dtype=torch.uint8, device=device)

    for cached, left in ((gpu_bytes // 2, gpu_bytes // 2), (gpu_bytes, 0)):
        job.each(fill_cache, cached)
        assert job.update("a") == [fingerprints(model())]
        assert job.each(lambda state: torch.cuda.memory_reserved(device)) == [left]


def fail_once(state, name):
    real = getattr(state.runtime, name)

    def fail(*args):
        setattr(state.runtime, name, real)
        raise state.runtime.CUDARuntimeError(2)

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


def test_lanes_get_streams_that_torch_deals_to_nobody_and_reuse_them(rig):
    def run(state):
        device = CudaDevice(1)
        shared = {torch.cuda.Stream(1).cuda_stream for _ in range(64)}
        streams = [device.new_stream() for _ in range(40)]
        private = {stream._stream.cuda_stream for stream in streams}
        del streams
        return len(private), private & shared, device.new_stream()._stream.cuda_stream in private

    assert rig.process().run(run) == (40, set(), True)


def test_rocm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ResourceError, match="ROCm is not supported"):
        ParameterServer(world_size=1)
