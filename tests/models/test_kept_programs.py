"""Copy programs are kept from step to step: they cost no more for more experts, and are never stale."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import Parameter

from checkpoint_engine import Piece, model_tensors, receive_into
from checkpoint_engine.devices import cpu
from checkpoint_engine.layout import plan
from checkpoint_engine.loaders import filling, load_program
from checkpoint_engine.sources.memory import computed, read_program
from tests.models.support import saved
from tests.support import trainers
from tests.support.fused import FusedWorker, share_of
from tests.support.jobs import delivered, load
from tests.support.tensors import fingerprints, model, noise

SMALL = {"hidden_size": 32, "moe_intermediate_size": 16}


def experts_model(count=8, **changes):
    return trainers.build("qwen3_moe", num_experts=count, **SMALL, **changes)


def published(ps, source, **options):
    got = {}
    ps.publish("a", source, lambda paths: got.update(load(paths[ps.rank][1])), **options)
    if options.get("keep"):
        assert delivered(ps, "a") == got
        ps.unregister_checkpoint("a")
    return got


def counted_step(ps, trainer, worker, keep):
    """The copies and the compilations of one publish, on the rank and in its worker together."""
    counts = Counter()

    def counting(owner, name, label):
        real = getattr(owner, name)
        return patch.object(owner, name, lambda *args: counts.update([label]) or real(*args))

    with (
        counting(cpu._Immediate, "copy", "copies"),
        counting(plan, "compile_copies", "compiled"),
        counting(read_program, "compile_copies", "compiled"),
        counting(load_program, "compile_copies", "compiled"),
    ):
        report = ps.publish("a", model_tensors(trainer), lambda paths: worker.load(paths[ps.rank][1]), keep=keep)
    assert report.stages["assembly"] == 0
    return counts


@pytest.mark.parametrize("keep", [0, 1])
def test_a_steady_step_compiles_nothing_and_makes_as_many_copies_for_any_number_of_experts(ps, route, keep):
    steady = []
    for count in (4, 64):
        trainer = experts_model(count)
        worker = FusedWorker(trainer.state_dict())
        assert counted_step(ps, trainer, worker, keep)["compiled"]
        steady.append(counted_step(ps, trainers.trained(trainer), worker, keep))
        assert worker.fingerprints() == fingerprints(trainer.state_dict())
    assert steady[0] == steady[1]
    assert not steady[0]["compiled"]


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("wrapper", ["fsdp2", "fsdp2 by columns", "fsdp1"])
def test_workers_take_their_slices_of_shards_in_fragments(two, wrapper, keep):
    def run(state):
        trainer = experts_model()
        share = share_of(trainer.state_dict(), state.rank, 2)
        worker, expected = FusedWorker(share, "cpu", state.rank, 2), fingerprints(share)
        wrapped = trainers.WRAPPERS[wrapper](trainer)
        for _ in range(2):
            counts = counted_step(state.ps, wrapped, worker, keep)
        assert worker.fingerprints() == expected
        return counts["compiled"]

    assert two.each(run) == [0, 0]


def experts_of(trainer):
    return trainer.model.layers[1].mlp.experts


def replace(trainer):
    experts_of(trainer).down_proj = Parameter(torch.randn_like(experts_of(trainer).down_proj))


def move_into_a_flat_buffer(trainer):
    flat = torch.cat([torch.zeros(3, dtype=torch.bfloat16), *(p.detach().flatten() for p in trainer.parameters())]) * 2
    for parameter, part in zip(
        trainer.parameters(), flat[3:].split([p.numel() for p in trainer.parameters()]), strict=True
    ):
        parameter.data = part.view(parameter.shape)


def change_strides(trainer):
    for parameter in trainer.parameters():
        parameter.data = parameter.data.transpose(0, -1).contiguous().transpose(0, -1)


def offload_and_bring_back(trainer):
    for parameter in trainer.parameters():
        values, storage = parameter.detach() * 2, parameter.untyped_storage()
        storage.resize_(0)
        storage.resize_(values.nbytes)
        parameter.data.copy_(values)


def drop_experts(trainer):
    for name, parameter in experts_of(trainer).named_parameters():
        setattr(experts_of(trainer), name, Parameter(parameter[1:6].clone()))


CHANGES = {
    "replaced": replace,
    "moved": move_into_a_flat_buffer,
    "given other strides": change_strides,
    "offloaded": offload_and_bring_back,
    "resized": lambda trainer: trainer.resize_token_embeddings(512, mean_resizing=False),
    "fewer experts": drop_experts,
    "recast": lambda trainer: trainer.half(),
    "one recast": lambda trainer: experts_of(trainer).float(),
}


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": 1, "dtype": torch.bfloat16}], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_trainer_that_has_changed_arrives_as_it_is_now(ps, monkeypatch, change, options):
    monkeypatch.setenv("PS_ROUTE", "streamed")
    trainer = experts_model()
    for _ in range(2):
        expected = {
            name: tensor.to(options.get("dtype", tensor.dtype)) for name, tensor in trainers.saved(trainer).items()
        }
        assert published(ps, model_tensors(trainer), **options) == fingerprints(expected)
        CHANGES[change](trainer)


@pytest.mark.parametrize("tile", [700, 1 << 18])
def test_another_active_adapter_arrives_merged(ps, monkeypatch, tile):
    monkeypatch.setattr(computed, "_CPU_TILE", tile)
    trainer, seen = trainers.adapted(experts_model(), trainers.EXPERTS, {"target_modules": ["v_proj"]}), []
    for active in (["a0"], ["a1"], ["a0", "a1"], ["a0"]):
        trainer.base_model.set_adapter(active)
        seen.append(published(ps, model_tensors(trainer), keep=0, verify=True))
        assert seen[-1] == published(ps, model_tensors(trainer), keep=1) == fingerprints(model_tensors(trainer))
        torch.testing.assert_close(dict(model_tensors(trainer)), trainers.saved(trainer), rtol=2**-7, atol=1e-6)
    with trainer.disable_adapter():
        assert published(ps, model_tensors(trainer), keep=0) == fingerprints(trainers.saved(experts_model()))
    assert seen[0] == seen[3] != seen[1] != seen[2]


@pytest.mark.parametrize("keep", [0, 1])
def test_rename_and_dtype_may_treat_each_expert_otherwise_at_each_step(ps, keep):
    trainer = experts_model()
    for odd in (2, 5):

        def rename(name, odd=odd):
            return None if f".experts.{odd}.up" in name else f"new.{name}"

        def dtype(name, odd=odd):
            return torch.float32 if f".experts.{odd + 1}." in name else None

        kept = {rename(name): tensor for name, tensor in trainers.saved(trainer).items() if rename(name)}
        expected = {name: tensor.to(dtype(name) or tensor.dtype) for name, tensor in kept.items()}
        assert published(ps, model_tensors(trainer), keep=keep, rename=rename, dtype=dtype) == fingerprints(expected)


@pytest.mark.parametrize("kind", ["replicated=True", "HSDP"])
def test_replicas_share_out_a_layers_experts(two, kind):
    def run(state):
        trainer = experts_model(7)
        expected = fingerprints(saved(trainer))
        if kind == "HSDP":
            trainers.fsdp2(trainer, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards")))
        got = {}
        options = {"keep": 1, "replicated": kind != "HSDP"}
        state.ps.publish("a", model_tensors(trainer), lambda paths: got.update(load(paths[state.rank][1])), **options)
        assert got == expected
        layout = state.ps._runtime.registry.find("a").manifest.layout
        state.ps.unregister_checkpoint("a")
        own = [layout.catalogue.names[tensor] for tensor in layout.pieces.tensor[layout.pieces.owner == state.rank]]
        return len(layout.twins), [sum(f"layers.{layer}.mlp.experts." in name for name in own) for layer in range(2)]

    twins, counts = zip(*two.each(run), strict=True)
    assert twins == (0, 0)
    assert all(min(of_layer) > 0 and sum(of_layer) == 21 for of_layer in zip(*counts, strict=True))


@pytest.mark.parametrize("keep", [0, 1])
def test_many_tiny_tensors_of_mixed_forms_arrive_in_slices(ps, monkeypatch, keep):
    monkeypatch.setattr(computed, "_CPU_TILE", 200)
    monkeypatch.setenv("PS_ROUTE", "streamed")
    cuts = [lambda t: t, lambda t: t.transpose(1, 2), lambda t: t[0, 0, 0], lambda t: t[:0], lambda t: t.to(torch.int8)]
    tensors = {f"w{n}": cuts[n % 5](torch.randn(2, 3, 4) * 9) for n in range(150)}
    cast = {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}
    want, got = {name: (slice(None), slice(1, 3))[: t.ndim] for name, t in tensors.items()}, {}
    ps.publish("a", tensors, lambda paths: got.update(load(paths[0][1], want=want)), keep=keep, dtype=torch.half)
    assert got == fingerprints({name: cast[name][want[name]] for name in tensors})
    assert not keep or delivered(ps, "a") == fingerprints(cast)


def test_autocast_changes_nothing_of_a_snapshot(ps):
    tensors = model(shape=(3, 4), dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert published(ps, tensors, keep=1) == fingerprints(tensors)


def test_receive_into_follows_a_target_that_has_changed(ps, route, monkeypatch):
    monkeypatch.setattr(filling, "COMPILED_BYTES", 0)
    whole = {**model(count=3, shape=(12, 10), dtype=torch.int32), "cast": torch.randn(12, 10)}
    cuts = [((0, 0), (5, 10)), ((5, 0), (7, 4)), ((5, 4), (7, 6))]
    pieces = [
        (name, Piece(t[y : y + h, x : x + w], (y, x), t.shape)) for name, t in whole.items() for (y, x), (h, w) in cuts
    ]
    target = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    changes = [
        {},
        {"w0": noise((12, 10), torch.int32)},
        {"w1": noise((10, 13), torch.int32)[:, 1:].T},
        {"cast": torch.zeros(12, 10, dtype=torch.bfloat16)},
        {"w2": Piece(noise((6, 3), torch.int32), (2, 3), (12, 10))},
    ]
    for change in changes:
        target.update(change)
        held = {name: getattr(entry, "tensor", entry).zero_() for name, entry in target.items()}
        report = ps.publish("a", pieces, lambda paths: receive_into(target, paths[0][1]), keep=1, verify=True)
        regions = {name: entry.region.slices if isinstance(entry, Piece) else () for name, entry in target.items()}
        assert fingerprints(held) == fingerprints({n: whole[n][regions[n]].to(held[n].dtype) for n in held})
        assert report.stages["assembly"] == 0
