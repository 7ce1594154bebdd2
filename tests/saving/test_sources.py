"""Every format, as a source for registering."""

import argparse
import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from checkpoint_engine.sources import nesting
from tests.saving.states import flat, training_state
from tests.saving.support import FORMATS, as_dcp, edit_metadata
from tests.support.jobs import delivered
from tests.support.round_trips import assert_refused, round_trip
from tests.support.tensors import fingerprints, model, noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("form", FORMATS)
def test_nested_state_is_flattened_and_its_values_kept(ps, shm, form):
    path = FORMATS[form](training_state(), shm / "a")
    assert round_trip(ps, files=[path]) == flat(training_state())

    rename = {"model.w0": "first", "model.w1": None}
    ps.register_checkpoint("a", files=path, named_tensors={"epoch": 1}, rename=rename, dtype=torch.float64)
    ps.gather_metas("a")
    got = delivered(ps, "a")
    assert got["first"] == fingerprints({"": training_state()["model"]["w0"].double()})[""]
    assert not {"model.w0", "model.w1"} & got.keys()
    state = nesting.restore(ps._runtime.registry.entries["a"].part.outline)
    assert (state["epoch"], state["model"]["w0"], state["model"]["w1"]) == (1, nesting.TensorName("first"), None)
    assert state["optimizer"]["param_groups"] == training_state()["optimizer"]["param_groups"]


def test_views_and_older_model_folders(ps, tmp_path):
    base = noise((6, 8))
    tensors = {"t": base.T, "tied": base, "part": base[2:, 1::2], "p": torch.nn.Parameter(base)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert round_trip(ps, files=tmp_path) == fingerprints(tensors)
    torch.save(model(), tmp_path / "b.bin")
    weight_map = {"t": "pytorch_model.bin", **dict.fromkeys(model(), "b.bin")}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert round_trip(ps, files=tmp_path) == fingerprints({"t": base.T, **model()})


@pytest.mark.slow
def test_ranks_divide_a_dcp_folder_and_take_their_own_files(job, tmp_path):
    def save(state):
        state.ps.init_process_group()
        mesh = init_device_mesh("cpu", (2,))
        sharded = {name: distribute_tensor(t, mesh, [Shard(1)]) for name, t in model().items()}
        dcp.save(sharded, checkpoint_id=tmp_path / "dcp")
        torch.save(sharded, tmp_path / f"checkpoint_{state.rank}.pt")

    def register(state, path):
        state.ps.register_checkpoint(path.name, files=[path])
        state.ps.gather_metas(path.name)
        return state.ps._runtime.registry.entries[path.name].part.nbytes

    pair = job(2)
    pair.each(save)
    for path in (tmp_path / "dcp", tmp_path):
        assert max(pair.each(register, path)) < 0.6 * 12 * 64 * 33 * 2
        assert pair.update(path.name) == [fingerprints(model())] * 2


class Creates:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_dcp_folder_runs(ps, tmp_path):
    folder = as_dcp({**model(), "args": Creates(tmp_path / "ran")}, tmp_path / "a")
    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", Creates(tmp_path / "ran")))
    ps.register_checkpoint("b", files=folder)
    assert list(ps._runtime.registry.entries["b"].part.outline["args"]) == ["$pickle"]
    assert round_trip(ps, files=folder) == fingerprints(model())
    assert not (tmp_path / "ran").exists()


def with_place(**fields):
    return lambda folder: edit_metadata(folder, lambda m: vars(next(iter(m.storage_data.values()))).update(fields))


BAD_DCP = {
    "extension 'stream.rot13/1'": with_place(transform_descriptors=["stream.rot13/1"]),
    "leaves the folder": with_place(relative_path="../x"),
    "__0_0.distcp: truncated": lambda folder: os.truncate(folder / "__0_0.distcp", 100),
    "__0_0.distcp: No such file": lambda folder: (folder / "__0_0.distcp").unlink(),
    ".metadata: No such file": lambda folder: (folder / ".metadata").unlink(),
    "not the metadata": lambda folder: (folder / ".metadata").write_text("oops"),
}


@pytest.mark.parametrize("cause", BAD_DCP)
def test_bad_dcp_folders(ps, tmp_path, cause):
    BAD_DCP[cause](folder := as_dcp(model(), tmp_path / "a"))
    assert_refused(ps, [str(folder), cause], files=folder)


BAD_FILES = {
    "argparse.Namespace": lambda path: torch.save({"args": argparse.Namespace()}, path),
    "holds a list, not a dict": lambda path: torch.save([1], path),
    "truncated": lambda path: (torch.save(model(), path), os.truncate(path, 5000)),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "'w' is sparse": lambda path: torch.save({"w": torch.eye(2).to_sparse()}, path),
    "named 'a.b'": lambda path: torch.save({"a.b": torch.ones(1), "a": {"b": torch.ones(2)}}, path),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_torch_files(ps, tmp_path, cause):
    BAD_FILES[cause](path := tmp_path / "bad.pt")
    assert_refused(ps, [str(path), cause], files=path)


def test_the_files_of_ranks_that_the_job_lacks_are_read_too(ps, tmp_path):
    for rank in range(3):
        torch.save(
            {"generator": torch.tensor(rank), **model(rank, 2, prefix=f"{rank}.")}, tmp_path / f"checkpoint_{rank}.pt"
        )
    whole = {name: tensor for rank in range(3) for name, tensor in model(rank, 2, prefix=f"{rank}.").items()}
    assert round_trip(ps, files=tmp_path) == fingerprints({"generator": torch.tensor(0), **whole})
    for rank in (1, 2):  # As if an earlier job with three ranks had left them.
        os.utime(tmp_path / f"checkpoint_{rank}.pt", (0, 0))
    ps.register_checkpoint("b", files=tmp_path)
    ps.gather_metas("b")
    assert delivered(ps, "b") == fingerprints({"generator": torch.tensor(0), **model(0, 2, prefix="0.")})
