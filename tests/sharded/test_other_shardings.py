"""Interleaved shards, FSDP1 as a target, and the files that trainers write for each rank."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from checkpoint_engine import errors, read_checkpoint
from checkpoint_engine.dcp import ServerReader
from tests.sharded.support import into, place, whole
from tests.support.jobs import load
from tests.support.round_trips import round_trip
from tests.support.tensors import fingerprints

INTERLEAVED = [
    ((16, 6), [_StridedShard(0, split_factor=2)]),
    ((3, 24), [_StridedShard(1, split_factor=3)]),
    ((13, 2), [_StridedShard(0, split_factor=2)]),
    ((8, 6), [Replicate(), _StridedShard(0, split_factor=2)]),
    ((8, 6), [Shard(1), _StridedShard(0, split_factor=2)]),
    ((16, 6), [Shard(0), _StridedShard(0, split_factor=2)]),
    ((8, 12), [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]),
    ((8, 6), [_StridedShard(0, split_factor=2), Shard(0)]),
]


@pytest.mark.slow
def test_interleaved_shards_as_source_and_target(four, tmp_path):
    wholes = {str(number): whole(shape) for number, (shape, _) in enumerate(INTERLEAVED)}
    torch.save(wholes, tmp_path / "a.pt")

    def run(state):
        def placed(scale):
            return {name: place(state, scale * wholes[name], INTERLEAVED[int(name)][1]) for name in wholes}

        received, read, got = placed(0), placed(0), []
        state.ps.publish("a", wholes, into(state, received), replicated=True, verify=True)
        read_checkpoint(tmp_path / "a.pt", read)
        state.ps.publish("b", placed(1), lambda paths: got.append(load(paths[state.rank][1])))
        local = [fingerprints({k: v.to_local() for k, v in held.items()}) for held in (placed(1), received, read)]
        assert local[0] == local[1] == local[2]
        return got[0]

    assert four.each(run) == [fingerprints(wholes)] * 4


@pytest.mark.parametrize(("shape", "placements"), INTERLEAVED)
def test_interleaved_shards_are_filled_through_dcp(four, shape, placements):
    def run(state):
        source, target = ({"w": place(state, scale * whole(shape), placements)} for scale in (1, 0))
        state.ps.register_checkpoint("a", named_tensors=source)
        state.ps.gather_metas("a")
        dcp.load(target, storage_reader=ServerReader(state.ps, "a"))
        assert torch.equal(target["w"].to_local(), source["w"].to_local())

    four.each(run)


def test_two_strides_in_one_dimension_are_refused(four):
    def run(state):
        state.ps.publish("a", {"w": place(state, whole((16,)), [_StridedShard(0, split_factor=2)] * 2)}, print)

    assert all("tensor 'w' has placements" in str(error) for error in four.errors(run))


def tied(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Embedding(7, 3), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nn.Linear(3, 7))
    module[2].weight = module[0].weight
    module(torch.arange(7))
    return module.eval()


def wrapped(state, form):
    warnings.simplefilter("ignore")
    module = tied(2)
    if form == "fsdp2":
        return fsdp.fully_shard(module, mesh=state.meshes[1])
    options = {"device_id": torch.device("cpu"), "use_orig_params": form == "original parameters"}
    options |= {"device_mesh": state.meshes[1]} if form == "mesh" else {}
    module[1] = fsdp.FullyShardedDataParallel(module[1], **options)
    module = fsdp.FullyShardedDataParallel(module, **options)
    if form == "rank 0 only":
        config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
        module.set_state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, config)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flat", "original parameters", "mesh", "rank 0 only", "fsdp2"])
def test_a_wrapped_target_computes_with_the_new_weights(four, form):
    @torch.no_grad()
    def run(state):
        served, tokens = wrapped(state, form), torch.arange(7)
        for seed, omitted in (1, None), (3, "2.weight"):
            source = {name: tensor for name, tensor in tied(seed).state_dict().items() if name != omitted}
            state.ps.publish("a", source, into(state, served), replicated=True, keep=0)
            assert torch.equal(served(tokens), tied(seed)(tokens))
        state.ps.publish("a", {"2.bias": torch.ones(7)}, into(state, served, strict=False), replicated=True, keep=0)
        (expected := tied(3))[2].bias.fill_(1)
        assert torch.equal(served(tokens), expected(tokens))
        with pytest.raises(errors.CheckpointEngineError, match="are tied") as raised:
            different = {"2.weight": place(state, torch.ones(7, 3), [Shard(1)])}
            state.ps.publish("a", source | different, into(state, served), replicated=True)
        assert set(raised.value.workers.values()) == {"untouched"}
        same = {"2.weight": place(state, source["0.weight"], [Shard(1)])}
        state.ps.publish("a", source | same, into(state, served), replicated=True)
        assert torch.equal(served(tokens), tied(3)(tokens))

    four.each(run)


WHOLES = {"ones": torch.ones(8), "rows": whole((14, 5)), "columns": whole((3, 6)), "tiny": whole((1, 2))}
BUFFERS = {"count": torch.tensor(3), "mean": whole((5,))}


def sharded(state, placements):
    return {name: place(state, t, placements(int(name == "columns"))) for name, t in WHOLES.items()} | BUFFERS


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="needs a later torch")
@pytest.mark.parametrize("files", [1, 2])
def test_an_unconsolidated_folder_of_dcps_hugging_face_writer(four, ps, tmp_path, files):
    def run(state):
        mapping = {name: files if name in BUFFERS else 1 for name in WHOLES | BUFFERS}
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), mapping, save_distributed=True)
        dcp.save(sharded(state, lambda dim: [Shard(dim)]), storage_writer=writer)
        state.ps.register_checkpoint("a", files=tmp_path)
        state.ps.gather_metas("a")

    four.each(run)
    expected, paths = fingerprints(WHOLES | BUFFERS), sorted(tmp_path.iterdir())
    assert four.update("a") == [expected] * 4
    assert fingerprints(read_checkpoint(tmp_path)[0]) == round_trip(ps, files=paths) == expected
    assert read_checkpoint(paths[0])[0]["ones"].full_shape == (8,)

    shutil.copy(paths[0], stale := tmp_path / paths[0].name.replace("shard-00001", "shard-00005"))
    with pytest.raises(errors.SourceError, match="left from an earlier save"):
        read_checkpoint(tmp_path)
    stale.unlink()
    next(tmp_path.glob("shard-00002-model-00001-*")).unlink()
    with pytest.raises(errors.SourceError, match="lacks region"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("replicas", [[], [Replicate()]], ids=["fsdp", "hsdp"])
def test_a_folder_of_verl(four, ps, tmp_path, replicas):
    def run(state):
        torch.save(sharded(state, lambda dim: [*replicas, Shard(dim)]), tmp_path / name.format(state.rank))
        torch.save({"step": 1}, tmp_path / f"optim_world_size_4_rank_{state.rank}.pt")
        dist.barrier()
        state.ps.register_checkpoint("a", files=tmp_path)
        state.ps.gather_metas("a")

    name, expected = "model_world_size_4_rank_{}.pt", fingerprints(WHOLES | BUFFERS)
    four.each(run)
    assert four.update("a") == [expected] * 4
    assert fingerprints(read_checkpoint(tmp_path)[0]) == round_trip(ps, files=tmp_path) == expected

    torch.save({"mean": torch.zeros(5)}, tmp_path / name.format(2))
    with pytest.raises(errors.SourceError, match="'mean' is no DTensor, and differs"):
        read_checkpoint(tmp_path)
    (tmp_path / name.format(2)).unlink()
    with pytest.raises(errors.SourceError, match=f"lacks {name.format(2)}"):
        read_checkpoint(tmp_path)
