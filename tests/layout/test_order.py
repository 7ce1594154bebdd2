"""The order of delivery, as engines' loaders need it."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine.cli.bench import architectures
from checkpoint_engine.cli.bench.architectures import from_folder
from checkpoint_engine.cli.bench.order import order_of
from checkpoint_engine.layout import names, ring
from checkpoint_engine.layout.shares import Dealer
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive
from tests.support.jobs import bucket_setting

GIB = 1 << 30
LLAMA = architectures.llama_70b()


def shuffled(model):
    return dict(random.Random(0).sample(list(model.items()), len(model)))


@pytest.mark.parametrize(
    "together",
    [
        ["a.weight", "a.weight_scale_inv"],
        ["a.weight", "a.weight_scale", "a.weight_scale_2", "a.input_scale"],
        ["a.weight_packed", "a.weight_scale", "a.weight_zero_point", "a.weight_shape", "a.weight_g_idx"],
        ["a.qweight", "a.qzeros", "a.scales", "a.g_idx"],
        ["a.weight", "a.weight.absmax", "a.weight.quant_state.bitsandbytes__nf4"],
        ["a.gate_up_proj_blocks", "a.gate_up_proj_scales"],
        ["a.down_proj", "a.down_proj_scale_inv"],
        ["a.q_a_proj.weight", "a.q_a_proj.weight_scale_inv", "a.kv_a_proj_with_mqa.weight"],
        ["a.compressor.wkv.weight", "a.compressor.wgate.weight"],
        ["a.wq_a.weight", "a.wq_a.scale", "a.wkv.weight"],
    ],
    ids=lambda together: together[-1],
)
def test_bundles(together):
    apart = ["b.weight", "b.q_a_proj.weight", "a.bias", "a.q_b_proj.weight", "a.up_proj", "a.1", "a.2", "w"]
    expected = [*range(len(apart)), *[len(apart)] * len(together)]
    assert names.bundles(apart + together).tolist() == expected


def test_layers_are_in_the_models_order():
    listed = ["m.10.w", "head.w", "m.2.e.7.w", "m.2.w", "v.0.w", "m2.w", "m.3", "0.w"]
    assert names.layers(listed).tolist() == [3, 0, 2, 2, 4, 0, 0, 1]


@pytest.mark.parametrize("ranks", [8, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", ["folder", pytest.param("FSDP", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [architectures.llama_70b, architectures.qwen3_235b, architectures.deepseek_v3])
def test_large_models_go_layer_by_layer_with_pairs_whole(build, source, ranks):
    model = shuffled(build())
    order = order_of(model, from_folder(model, ranks) if source == "folder" else [None] * len(model), ranks)
    assert order.layers_held_back <= 2
    assert order.pairs_split == 0
    assert bool(order.pairs) == (build is architectures.deepseek_v3)
    assert order.owners_copying >= 6


@pytest.mark.parametrize("arrange", [dict, shuffled, lambda m: dict(sorted(m.items(), key=lambda kv: kv[0][::-1]))])
def test_replicated_tensors_are_dealt_well_in_any_order(arrange):
    model, dealer = arrange(LLAMA), Dealer(8)
    holders = [dealer.deal(name, kind.nbytes) for name, kind in model.items()]
    order = order_of(model, holders, 8)
    assert (order.layers_held_back <= 2, order.owners_copying >= 6) == (True, True)
    held = np.bincount(holders, [kind.nbytes for kind in model.values()])
    assert held.max() < 1.15 * held.mean()


@pytest.mark.parametrize("ranks_per_stage", [1, 2])
def test_a_pipelines_stages_all_copy_unless_a_worker_holds_layers_back(ranks_per_stage):
    stages = 8 // ranks_per_stage
    holders = [n * stages // len(LLAMA) * ranks_per_stage + n % ranks_per_stage for n in range(len(LLAMA))]
    assert order_of(LLAMA, holders, 8).owners_copying >= 6
    assert order_of(LLAMA, holders, 8, holds_layers=True).layers_held_back <= 2


@pytest.mark.slow
def test_a_terabyte_takes_few_loader_calls():
    model = architectures.kimi_k2()
    assert order_of(model, from_folder(model, 16), 16).loader_calls <= 400


def test_a_gpus_buckets_follow_its_free_memory():
    def on_gpu(total, room, setting=None):
        return ring.bucket_bytes(total, room, setting, on_gpu=True)

    assert [on_gpu(1000 * GIB, room * GIB) for room in (80, 16, 8)] == [4 * GIB, 4 * GIB, 2 * GIB]
    assert on_gpu(16 * GIB, 80 * GIB) == GIB
    assert on_gpu(1000 * GIB, 80 * GIB, 1 << 20) == 1 << 20
    for room in (GIB, GIB // 4):
        assert on_gpu(1000 * GIB, room) == ring.bucket_bytes(1000 * GIB, room, None)


def latent_model():
    modules = ("self_attn.q_a_proj", "mlp.up_proj", "mlp.down_proj", "self_attn.kv_a_proj_with_mqa")
    return {
        f"model.layers.{layer}.{module}.{leaf}": torch.zeros(size)
        for leaf, size in (("weight", 500), ("weight_scale_inv", 4))
        for module in modules
        for layer in range(12)
    }


@pytest.mark.parametrize("source", ["folder", "replicated", "whole layers"])
def test_what_real_workers_are_handed(job, route, tmp_path, source):
    save_file(latent_model(), tmp_path / "model.safetensors")

    def publish(state):
        calls = []

        def req_func(paths):
            holds = source == "whole layers" and state.rank == 1
            run = lambda bucket: calls.append([name for name, _ in bucket.weights()])  # noqa: E731
            receive(paths[state.rank][1], None, Loader(lambda *_: Choice(None, Needs(holds_layers=holds)), run, None))

        tensors = latent_model()
        if source == "whole layers":
            tensors = {name: t for name, t in tensors.items() if int(name.split(".")[2]) // 6 == state.rank}
        state.ps.publish("a", tmp_path if source == "folder" else tensors, req_func, replicated=source == "replicated")
        return calls

    for calls in job(2, route, bucket_setting(2500)).each(publish):
        layers = [int(name.split(".")[2]) for call in calls for name in call]
        assert layers == sorted(layers)
        assert [len(call) for call in calls if any("q_a_proj" in name for name in call)] == [4] * 12
        assert all(f"{name}_scale_inv" in call for call in calls for name in call if name.endswith("weight"))
