"""`read_checkpoint`, of every format."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from checkpoint_engine import ParameterServer, Piece, errors, read_checkpoint
from checkpoint_engine.layout import regions
from tests.saving.states import exact, hold, saved, training_state
from tests.saving.support import FORMATS, edit_metadata
from tests.support.files import write_folder, write_unaligned
from tests.support.tensors import FILE_DTYPES, fingerprints, model, noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = training_state()


@pytest.fixture(scope="module", params=[*FORMATS, "saved"])
def path(request, tmp_path_factory):
    place = tmp_path_factory.mktemp("read") / "a"
    if request.param != "saved":
        return FORMATS[request.param](STATE, place)
    with ParameterServer(device="cpu") as ps:
        return saved(ps, hold(ps, "a", STATE), place)


def test_everything(path):
    descriptors = len(os.listdir("/proc/self/fd"))
    state, missing = read_checkpoint(path)
    assert (exact(state), missing) == (exact(STATE), [])
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert read_checkpoint(path, map_location="meta")[0]["model"]["w0"].is_meta


def test_a_template_picks_fills_and_tells_what_is_missing(path):
    whole = torch.nn.Parameter(torch.zeros(64, 33, dtype=torch.bfloat16))
    transposed = torch.zeros(33, 64, dtype=torch.bfloat16).T
    piece = Piece(torch.zeros(5, 7, dtype=torch.bfloat16), (9, 20), (64, 33))
    template = {
        "model": {"w0": whole, "w1": transposed, "w2": piece, "w9": None},
        "optimizer.state.w0": None,
        "history": [None, {"loss": 0.0, "gain": 1}, None],
        "epoch": 0,
        "scheduler": {"a": {"b": None}},
    }
    state, missing = read_checkpoint(path, template)
    assert missing == ["model.w9", "history.1.gain", "history.2", "scheduler"]
    assert state["model"]["w0"] is whole
    assert state.pop("model")["w2"] is piece
    weights = STATE["model"]
    assert exact([whole, transposed, piece.tensor]) == exact([weights["w0"], weights["w1"], weights["w2"][9:14, 20:27]])
    assert exact(state) == exact(
        {
            "optimizer.state.w0": STATE["optimizer"]["state"]["w0"],
            "history": [STATE["history"][0], {"loss": float("inf"), "gain": 1}, None],
            "epoch": 7,
            "scheduler": template["scheduler"],
        }
    )
    assert template["epoch"] == 0


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"model.w1": torch.zeros(64, 33)}, "is torch.bfloat16 [64, 33], but torch.float32 [64, 33]"),
        ({"model.w1": torch.zeros(64, dtype=torch.bfloat16)}, "but torch.bfloat16 [64]"),
        ({"epoch": torch.zeros(())}, "but a tensor in the template"),
    ],
)
def test_a_template_that_does_not_fit_is_left_alone(path, more, cause):
    first = torch.zeros(64, 33, dtype=torch.bfloat16)
    with pytest.raises(errors.MismatchError, match=re.escape(cause)):
        read_checkpoint(path, {"model.w0": first, **more})
    assert not first.any()


def test_safetensors_of_every_dtype_and_only_the_bytes_asked_for(tmp_path):
    tensors = {f"{dtype}": noise((3, 6), dtype) for dtype in FILE_DTYPES} | {"a.b.c": torch.tensor(1)}
    save_file(tensors, tmp_path / "a.safetensors")
    assert fingerprints(read_checkpoint(tmp_path / "a.safetensors")[0]) == fingerprints(tensors)
    assert read_checkpoint(tmp_path, {"a": {"b": None, "x": {"y": 1}}}) == (
        {"a": {"b": {"c": 1}, "x": {"y": 1}}},
        ["a.x"],
    )

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    large = model(count=3, shape=(1500, 1500))
    folder, piece = write_folder(tmp_path / "m", large), Piece(torch.empty(1500, 9).bfloat16(), (0, 70), (1500, 1500))
    assert fingerprints(read_checkpoint(folder)[0]) == fingerprints(large)
    before = bytes_read()
    read_checkpoint(folder, {"w1": piece})
    assert bytes_read() - before < 3 * piece.tensor.nbytes
    assert exact(piece.tensor) == exact(large["w1"][:, 70:79])


@given(st.data())
def test_any_region_in_blocks_of_any_size(tmp_path_factory, data):
    tensor = noise(data.draw(st.lists(st.integers(1, 5), max_size=4)), torch.int16)
    spans = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in tensor.shape]
    expected = tensor[tuple(slice(*span) for span in spans)]
    piece = Piece(torch.zeros_like(expected), [low for low, _ in spans], tensor.shape)
    file = write_unaligned(tmp_path_factory.getbasetemp() / "region.safetensors", {"w": tensor})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "BLOCK_BYTES", data.draw(st.integers(2, 300)))
        read_checkpoint(file, {"w": piece})
    assert torch.equal(piece.tensor, expected)


@pytest.mark.slow
def test_dtensors_read_their_regions_and_ranks_their_files(job, tmp_path):
    def run(state):
        state.ps.init_process_group()
        mesh, tensor = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
        dcp.save({"w": distribute_tensor(tensor, mesh, [Shard(1)])}, checkpoint_id=tmp_path / "dcp")
        rows = distribute_tensor(torch.zeros(5, 7), mesh, [Shard(0)])
        read_checkpoint(tmp_path / "dcp", {"w": rows})
        assert torch.equal(rows.full_tensor(), tensor)
        torch.save({"rank": state.rank, "w": rows}, tmp_path / f"checkpoint_{state.rank}.pt")
        own, _ = read_checkpoint(tmp_path)
        assert torch.equal(own["w"].tensor, rows.to_local())
        return own["rank"], own["w"].offset

    assert job(2).each(run) == [(0, (0, 0)), (1, (3, 0))]
    with pytest.raises(errors.SourceError, match=r"lacks region \[3:5, 0:7\] of tensor 'w'"):
        read_checkpoint(tmp_path, {"w": torch.zeros(5, 7)})
    edit_metadata(tmp_path / "dcp", lambda metadata: metadata.state_dict_metadata["w"].chunks.pop())
    with pytest.raises(errors.SourceError, match=r"lacks region \[0:5, 4:7\]"):
        read_checkpoint(tmp_path / "dcp")


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="nope"):
        read_checkpoint(tmp_path / "nope")
    for options in {"template": ["w"]}, {"map_location": "moon"}:
        with pytest.raises(errors.UsageError, match=next(iter(options))):
            read_checkpoint(tmp_path, **options)
    for name in "ab":
        save_file(model(), tmp_path / f"{name}.safetensors")
    with pytest.raises(errors.SourceError, match="'w0' is in both"):
        read_checkpoint(tmp_path)
