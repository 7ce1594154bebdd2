"""Real models by the compiled path, from trainers' processes into workers' fused parameters."""

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_engine import model_tensors
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.sources.shards import Piece, Shards
from tests import cuda_stub
from tests.gpu.support import DELAYED, on
from tests.support.files import smollm
from tests.support.fused import FusedWorker, share_of
from tests.support.jobs import bucket_setting
from tests.support.tensors import fingerprints, noise

LARGE_BUCKETS = bucket_setting(30_000_000)


def start_workers(job, device, state_dict):
    """Returns what each should come to hold."""
    shares = [share_of(state_dict, rank, len(job.workers)) for rank in range(len(job.workers))]
    for rank, (worker, share) in enumerate(zip(job.workers, shares, strict=True)):
        like = {name: torch.empty_like(tensor, device="meta") for name, tensor in share.items()}
        worker.run(lambda state, *args: setattr(state, "fused", FusedWorker(*args)), like, device, rank, len(shares))
    return list(map(fingerprints, shares))


def publish(state, source, **options):
    """What the worker then holds. Over the stub, also the launches of the rank and of the worker."""

    def load(worker, address):
        for parameter in worker.fused.model.parameters():
            parameter.zero_()
        launches()
        worker.fused.load(address)
        return launches(), worker.fused.fingerprints()

    def launches():
        counts = cuda_stub.take_counts() if cuda_stub.ACTIVE else None
        return counts and counts["kernels"] + counts["copies"]

    got = []
    launches()
    state.ps.publish("a", source, lambda paths: got.extend(state.worker.run(load, paths[state.rank][1])), **options)
    return got[1], (launches(), got[0])


def fused(experts):
    shapes = {"gate_up_proj": (experts, 64, 48), "down_proj": (experts, 48, 32)}
    names = [(f"layers.{layer}.experts.{name}", shape) for layer in range(3) for name, shape in shapes.items()]
    return {name: noise(shape, torch.bfloat16, seed) for seed, (name, shape) in enumerate(names)}


def as_fsdp_holds(tensors, rank, size, device):
    for name, whole in tensors.items():
        (layer, _, kind), own = name.rpartition("."), whole.chunk(size)[rank].to(device)
        parts = {"down": own} if kind == "down_proj" else dict(zip(("gate", "up"), own.chunk(2, 1), strict=True))
        for projection, part in parts.items():
            names = [f"{layer}.{expert}.{projection}_proj.weight" for expert in range(len(whole))]
            piece = Piece(part, (rank * len(own), 0, 0), (len(whole), *part.shape[1:]))
            yield names[0], Stack(names, Shards([piece]))


@pytest.mark.parametrize("size", [1, 2])
def test_sharded_experts_arrive_in_launches_that_do_not_grow_with_their_number(rig, size):
    device, job, launches = rig.device, rig.job(size, {**DELAYED, **LARGE_BUCKETS}), {}

    def train(state, experts, **options):
        return publish(state, list(as_fsdp_holds(fused(experts), state.rank, size, device)), **options)

    for experts in (40, 160):
        expected = start_workers(job, device, fused(experts))
        for options in ({"keep": 1, "verify": True}, {"keep": 0}):
            held, launches[experts] = zip(*job.each(train, experts, **options), strict=True)
            assert list(held) == expected
    assert launches[40] == launches[160]


def test_a_qwen3_moe_of_transformers_arrives_bit_for_bit(rig):
    pytest.importorskip("transformers.core_model_loading")
    from tests.support import tiny

    device, job = rig.device, rig.job(2, {**DELAYED, **LARGE_BUCKETS})
    expected = start_workers(job, device, tiny.build("qwen3_moe", num_experts=16).state_dict())

    def train(state):
        master = tiny.build("qwen3_moe", num_experts=16).float().to(device)
        options = {"dtype": torch.bfloat16, "replicated": True}
        return [publish(state, model_tensors(master), keep=keep, **options)[0] for keep in (0, 1)]

    assert job.each(train) == [[share] * 2 for share in expected]


@pytest.mark.slow
def test_smollm2_arrives_bit_for_bit(rig):
    device, file, job = rig.device, smollm() / "model.safetensors", rig.job(1, LARGE_BUCKETS)
    expected = start_workers(job, device, load_file(file))
    assert job.each(lambda state: publish(state, on(device, load_file(file)), verify=True)[0]) == expected
