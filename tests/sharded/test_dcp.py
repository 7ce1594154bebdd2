"""torch.distributed.checkpoint, saving to and loading from a live server."""

import uuid
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import Replicate, Shard

from checkpoint_engine.dcp import ServerReader, ServerWriter
from tests.sharded.support import place, whole
from tests.support.jobs import delivered, update
from tests.support.tensors import fingerprints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TENSORS = {"model.w": whole((14, 5)), "model.one": whole((1, 1)), "moments.0": whole((6, 6)), "step": torch.tensor(3)}
VALUES = {
    "epoch": 7,
    "groups": [{"lr": float("inf"), "betas": (0.9, 0.95), "ids": [0, 1]}],
    "odd": Fraction(1, 3),
    "none": None,
}
BLANKS = {"epoch": 0, "groups": [{"lr": 0, "betas": (), "ids": []}], "odd": 0, "none": 1}


def nested(tensors, values, arrange=lambda tensor: tensor):
    model = {"w": arrange(tensors["model.w"]), "one": arrange(tensors["model.one"])}
    return {"model": model, "moments": [arrange(tensors["moments.0"])], "step": tensors["step"], **values}


def zeros():
    return {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}


class Watching(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        self.seen = storage_meta
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


@pytest.mark.slow
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()], ids=["save", "async"])
def test_save_update_and_load_into_another_sharding(four, save):
    def run(state):
        writer, planner = ServerWriter(state.ps, "a"), Watching()
        before = writer.storage_meta()
        save(nested(TENSORS, VALUES, lambda t: place(state, t, [Shard(0)])), storage_writer=writer, planner=planner)
        assert planner.seen == before == writer.storage_meta()
        got, report = update(state, "a")
        assert got == fingerprints(TENSORS)

        target = nested(zeros(), BLANKS, lambda tensor: place(state, tensor, [Replicate(), Shard(1)]))
        dcp.load(target, storage_reader=ServerReader(state.ps, "a"))
        assert torch.equal(target["model"]["w"].full_tensor(), TENSORS["model.w"])
        assert torch.equal(target["model"]["one"].full_tensor(), TENSORS["model.one"])
        assert torch.equal(target["moments"][0].full_tensor(), TENSORS["moments.0"])
        assert (target["step"].item(), {key: target[key] for key in VALUES}) == (3, VALUES)
        return before.checkpoint_id, before.save_id, report.version

    names, save_ids, versions = zip(*four.each(run), strict=True)
    assert (names, versions) == (("a",) * 4, (str(uuid.UUID(save_ids[0])),) * 4)


@pytest.mark.parametrize("method", ["resolve_data", "create_local_plan"])
def test_one_ranks_failure_reaches_all_and_frees_the_name(four, method):
    def run(state):
        source, planner = {"w": place(state, whole((8, 2)), [Shard(0)])}, dcp.DefaultSavePlanner()
        if state.rank == 2:
            setattr(planner, method, lambda *args: 1 / 0)
        with pytest.raises(CheckpointException, match="ZeroDivisionError"):
            dcp.save(source, storage_writer=ServerWriter(state.ps, "a"), planner=planner)
        dcp.save(source, storage_writer=ServerWriter(state.ps, "a"))
        return update(state, "a")[0]

    assert four.each(run) == [fingerprints({"w": whole((8, 2))})] * 4


def test_a_dcp_folder_is_a_source_that_ranks_divide(four, tmp_path):
    def run(state):
        dcp.save(nested(TENSORS, {"epoch": 7}, lambda t: place(state, t, [Shard(1), Shard(0)])), checkpoint_id=tmp_path)
        state.ps.register_checkpoint("a", files=[tmp_path])
        state.ps.gather_metas("a")
        target = nested(zeros(), {"epoch": 0})
        dcp.load(target, storage_reader=ServerReader(state.ps, "a"))
        return update(state, "a")[0], target["epoch"]

    assert four.each(run) == [(fingerprints(TENSORS), 7)] * 4


def test_a_rank_alone_and_the_life_of_a_save_id(ps):
    writer = ServerWriter(ps, "a", dtype=torch.bfloat16, rename=lambda name: name[6:] if "model" in name else None)
    dcp.save(nested(TENSORS, VALUES), storage_writer=writer, no_dist=True)
    assert delivered(ps, "a") == fingerprints({name: TENSORS[f"model.{name}"].bfloat16() for name in ("w", "one")})
    with pytest.raises(CheckpointException, match="Missing key"):
        dcp.load({"step": torch.tensor(0)}, storage_reader=ServerReader(ps, "a"), no_dist=True)
    first = writer.storage_meta()

    ps.unregister_checkpoint("a")
    with pytest.raises(CheckpointException, match=r"reset\(\)"):
        dcp.save({}, storage_writer=writer, no_dist=True)
    dcp.save({}, storage_writer=writer, checkpoint_id="b", no_dist=True)
    assert writer.storage_meta().checkpoint_id == "b"
    assert writer.storage_meta().save_id != first.save_id
    assert delivered(ps, "b") == {}


def test_what_was_registered_nested_loads_through_dcp(ps):
    values = {key: VALUES[key] for key in ("epoch", "groups", "none")}
    ps.register_checkpoint("a", named_tensors=nested(TENSORS, values))
    ps.gather_metas("a")
    assert delivered(ps, "a") == fingerprints(TENSORS)
    target = nested(zeros(), {key: BLANKS[key] for key in values})
    dcp.load(target, storage_reader=ServerReader(ps, "a"), no_dist=True)
    assert torch.equal(target["moments"][0], TENSORS["moments.0"])
    assert {key: target[key] for key in values} == values
    with pytest.raises(CheckpointException, match="has not been gathered"):
        dcp.load(target, storage_reader=ServerReader(ps, "b"), no_dist=True)
