"""`publish` from a trainer's own GPU tensors, on one GPU."""

import threading

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from checkpoint_engine import receive_into
from checkpoint_engine.devices import cuda
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.store.checkpoint import Checkpoint
from tests import cuda_stub
from tests.gpu.support import DELAYED, numbers, on, publish
from tests.support.files import smollm
from tests.support.gpu_rig import await_aborts
from tests.support.jobs import load
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


def varied(rank, device):
    base, wave = numbers(40, 30, seed=rank).to(device), torch.complex(numbers(5, 7), numbers(5, 7, seed=1)).to(device)
    tensors = {
        **on(device, model(rank, count=4)),
        "transposed": base.t(),
        "columns": base[:, 5:20],
        "stepped": base[3:9, ::2],
        "expanded": base[0].expand(3, 30),
        "conjugate": wave.conj(),
        "scalar": base[1, 1],
        "empty": base[:0],
        "indices": noise((9, 4), torch.int64, rank).to(device).t(),
        "on the host": numbers(6, 8).t(),
    }
    return {f"r{rank}.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("size", "env"), [(1, {}), (1, DELAYED), (2, {}), (2, DELAYED)], ids=str)
def test_dicts_of_strided_tensors_arrive_with_or_without_casts_checks_and_a_snapshot(rig, size, env):
    device, job = rig.device, rig.job(size, env)
    job.each(lambda state: setattr(cuda, "PIN_CHUNK_BYTES", 8192))
    tensors = {name: tensor for rank in range(size) for name, tensor in varied(rank, "cpu").items()}
    cast = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    for options, expected in [
        ({"keep": 0}, tensors),
        ({"keep": 0, "verify": True, "dtype": torch.bfloat16}, cast),
        ({"keep": 1, "verify": True}, tensors),
        ({"keep": 1, "dtype": torch.bfloat16}, cast),
    ]:
        got = job.each(lambda state, options: publish(state, varied(state.rank, device), **options), options)
        assert got == [fingerprints(expected)] * size, options
        if options["keep"]:
            assert job.update("a", verify=True) == got, "the snapshot differs"


def test_every_dtype_arrives_from_a_transposed_tensor(rig):
    device, job = rig.device, rig.job(1)

    def tensors(device):
        return {str(dtype): noise((6, 4), dtype).to(device).t() for dtype in ALL_DTYPES}

    got = job.each(lambda state: publish(state, tensors(device), verify=True))
    assert got == job.update("a") == [fingerprints(tensors("cpu"))]


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(48, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 48))


@pytest.mark.parametrize("size", [1, 2])
def test_a_module_fills_a_workers_module(rig, size):
    device, job = rig.device, rig.job(size, DELAYED)

    def fill(state, address):
        receive_into(module := network(2).to(device), address)
        return fingerprints(module.state_dict())

    def run(state):
        got = []
        state.ps.publish(
            "a",
            network(1).to(device),
            lambda paths: got.append(state.worker.run(fill, paths[state.rank][1])),
            replicated=True,
        )
        return got[0]

    assert job.each(run) == job.update("a") == [fingerprints(network(1).state_dict())] * size


@pytest.mark.parametrize("keep", [0, 1])
def test_work_still_queued_on_another_stream_comes_first_and_later_work_changes_nothing(rig, keep):
    device, job = rig.device, rig.job(1, DELAYED)

    def step(state):
        torch.cuda.set_device(device)
        weights, stepped, ballast = on(device, model(0)), on(device, model(1)), torch.empty(2, 1 << 20, device=device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            for _ in range(20 if cuda_stub.ACTIVE else 20_000):  # So that a real GPU, too, is still busy.
                ballast[0].copy_(ballast[1])
            for name, tensor in weights.items():
                tensor.copy_(stepped[name])
        got = publish(state, weights, keep=keep)
        for tensor in weights.values():
            tensor.zero_()
        torch.cuda.synchronize(device)
        return got

    assert job.each(step) == [fingerprints(model(1))]
    if keep:
        assert job.update("a") == [fingerprints(model(1))]


def test_dtensors_are_cut_anew_beside_the_trainers_own_nccl_group(rig):
    device, job = rig.device, rig.job(2, DELAYED)
    placements = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate()}

    def whole(step):
        return {name: numbers(63, 48, seed=10 * step + index) for index, name in enumerate(placements)}

    def start(state):
        state.ps.init_process_group()
        state.mesh = init_device_mesh("cuda", (2,))
        return dist.get_backend()

    def train(state, step, want):
        loss = torch.full((1000,), state.rank + 1.0, device=device)
        reducing = dist.all_reduce(loss, async_op=True)  # It is in flight as publish begins.
        source = {
            name: distribute_tensor(tensor, state.mesh, [placements[name]], src_data_rank=None)
            for name, tensor in on(device, whole(step)).items()
        }
        got = publish(state, source, f"step-{step}", want, keep=step, verify=True, dtype=torch.bfloat16)
        reducing.wait()
        dist.all_reduce(loss)
        return got, loss.cpu().unique().tolist()

    assert job.each(start) == ["nccl"] * 2
    for step, region in enumerate([(slice(None),), (slice(20, 50), slice(10, 40))]):
        expected = fingerprints({name: tensor[region].bfloat16() for name, tensor in whole(step).items()})
        assert job.each(train, step, dict.fromkeys(placements, region)) == [(expected, [6])] * 2


def test_the_trainers_nccl_group_outlives_an_abort_of_ours(rig):
    device, job = rig.device, rig.job(2)

    def total(state):
        state.ps.init_process_group()
        dist.all_reduce(loss := torch.ones(8, device=device))
        return loss.cpu().unique().tolist()

    def run(state, **options):
        return publish(state, on(device, model(state.rank, prefix=f"r{state.rank}.")), keep=0, **options)

    everything = [fingerprints({**model(0, prefix="r0."), **model(1, prefix="r1.")})] * 2
    assert (job.each(total), job.each(run)) == ([[2]] * 2, everything)
    assert all(isinstance(error, CheckpointEngineError) for error in job.errors(run, want={"absent": None}))
    job.each(await_aborts)
    assert (job.each(total), job.each(run)) == ([[2]] * 2, everything)


def test_a_publish_works_after_one_whose_snapshot_failed(rig):
    device, job = rig.device, rig.job(1)

    def fail_once(state):
        real = Checkpoint.copy_borrowed

        def copy_borrowed(*_):
            Checkpoint.copy_borrowed = real
            raise OSError(f"no copy on {threading.current_thread().name}")

        Checkpoint.copy_borrowed = copy_borrowed

    job.each(fail_once)
    with pytest.raises(CheckpointEngineError, match="no copy on checkpoint-engine-snapshot"):
        job.each(lambda state: publish(state, on(device, model(0))))
    assert job.each(lambda state: publish(state, on(device, model(1)))) == job.update("a") == [fingerprints(model(1))]


@cuda_stub.required
@pytest.mark.parametrize("size", [1, 2])
def test_a_steady_publish_sends_the_model_to_the_host_once_or_never_and_nothing_back(rig, size):
    device, job = rig.device, rig.job(size)
    nbytes = 12 * 64 * 512 * 2  # Of each rank, as delivered.

    def fill(state, address):
        state.weights = getattr(state, "weights", None) or {
            name: torch.empty_like(tensor, device=device)
            for rank in range(size)
            for name, tensor in model(shape=(64, 512), prefix=f"r{rank}.").items()
        }
        cuda_stub.take_counts()
        receive_into(state.weights, address)
        return cuda_stub.take_counts()

    def steady(state, **options):
        """The counts of the rank and its worker together."""
        tensors = {f"r{state.rank}.{index}": numbers(64, 512, seed=index).to(device) for index in range(12)}
        for _ in range(2):
            cuda_stub.take_counts()
            of_worker = []
            state.ps.publish(
                "a",
                tensors,
                lambda paths, found=of_worker: found.append(state.worker.run(fill, paths[state.rank][1])),
                dtype=torch.bfloat16,
                **options,
            )
        return cuda_stub.take_counts() + of_worker[0]

    for keep in (0, 1):
        for counts in job.each(steady, keep=keep):
            moved = [counts[f"{kind}_bytes"] for kind in ("d2h", "h2d", "pageable", "pinned")]
            assert moved == pytest.approx([keep * nbytes, 0, 0, 0], abs=32)  # The checks of values read a few results.
    for counts in job.each(steady, keep=0, verify=True):
        # The owner hashes its bytes once. The worker hashes all ranks' thrice: to check, to expect and to read back.
        assert 0 < counts["d2h_bytes"] + counts["h2d_bytes"] < (1 + 3 * size) * nbytes * 20 / 4096


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("on_gpu", [1, 11], ids=["offloaded", "one stray tensor"])
def test_tensors_on_the_host_are_cast_before_the_pause(rig, keep, on_gpu):
    device, job = rig.device, rig.job(1, DELAYED)
    tensors = {f"w{index}": numbers(64, 512, seed=index) for index in range(12)}

    def steady(state):
        source = {name: t.to(device) if index < on_gpu else t for index, (name, t) in enumerate(tensors.items())}
        got, counts = {}, {}

        def req_func(paths):
            before = cuda_stub.take_counts() if cuda_stub.ACTIVE else {}
            got.update(state.worker.run(lambda _, address: load(address), paths[0][1]))
            counts.update(cuda_stub.take_counts() if cuda_stub.ACTIVE else {}, pinned_before=before.get("pinned_bytes"))

        for _ in range(2):
            state.ps.publish("a", source, req_func, keep=keep, dtype=torch.bfloat16)
        return got, counts

    ((got, counts),) = job.each(steady)
    assert got == fingerprints({name: tensor.bfloat16() for name, tensor in tensors.items()})
    assert not counts.get("pageable_bytes") and not counts["pinned_before"]
    assert not keep or job.update("a") == [got]


@pytest.mark.slow
def test_smollm2_goes_from_a_trainer_to_a_worker_bit_for_bit(rig):
    device, file, job = rig.device, smollm() / "model.safetensors", rig.job(1, {"PS_MAX_BUCKET_SIZE_GB": "0.03"})
    expected = fingerprints(load_file(file))
    assert len(expected) == 272

    def blank(state):
        state.weights = {name: torch.zeros_like(tensor, device=device) for name, tensor in load_file(file).items()}

    def train(state, **options):
        master = {name: tensor.float().to(device) for name, tensor in load_file(file).items()}

        def req_func(paths):
            state.worker.run(lambda worker, address: receive_into(worker.weights, address), paths[0][1])

        return state.ps.publish("a", master, req_func, dtype=torch.bfloat16, **options).workers[0].delivered_bytes

    for options in ({"keep": 0, "verify": True}, {"keep": 1}):
        job.workers[0].run(blank)
        assert job.each(train, **options) == [269_030_016]
        assert job.workers[0].run(lambda state: fingerprints(state.weights)) == expected
    assert job.update("a") == [expected]
