"""A changed byte in a saved folder is found, however the folder is read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_engine import ParameterServer, Piece, errors, read_checkpoint
from checkpoint_engine.layout import regions
from tests.saving.states import exact, hold, saved, slow
from tests.saving.support import FIXTURES, damaged, fixture_state, shard_of
from tests.support.files import INDEX
from tests.support.jobs import delivered, load
from tests.support.tensors import fingerprints, model, noise

TENSORS = model(count=4) | {"large": noise((1100, 2000)), "scalar": torch.tensor(3), "empty": torch.empty(0, 2)}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    with ParameterServer(device="cpu") as ps:
        return saved(ps, hold(ps, "a", TENSORS), tmp_path_factory.mktemp("sound"))


def publish(ps, source, **options):
    got = {}
    ps.publish("a", source, lambda paths: got.update(load(paths[0][1])), verify=True, **options)
    return got


WAYS = {
    "publish": publish,
    "publish a shard": lambda ps, folder: publish(ps, shard_of(folder)),
    "publish with keep=0": lambda ps, folder: publish(ps, folder, keep=0),
    "register": lambda ps, folder: hold(ps, "a", None, files=folder),
    "register a shard": lambda ps, folder: ps.register_checkpoint("a", shard_of(folder), unlink_files=True),
    "cast": lambda ps, folder: publish(ps, folder, dtype=torch.float64),
    "rename": lambda ps, folder: publish(ps, folder, rename=str.upper),
    "read": lambda ps, folder: read_checkpoint(folder),
    "read a shard": lambda ps, folder: read_checkpoint(shard_of(folder)),
    "read strided": lambda ps, folder: read_checkpoint(
        folder, {"w2": torch.empty(33, 64, dtype=torch.bfloat16).T, "large": torch.empty(2000, 1100).T}
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("where", "name", "at"), [("tmp_path", "w2", 77), slow("shm", "w2", 0), ("shm", "large", -1)])
def test_every_way_of_reading_names_the_tensor(ps, sound, request, way, where, name, at):
    folder = damaged(sound, request.getfixturevalue(where), name, at)
    with pytest.raises(errors.VerificationError, match=f"{shard_of(folder).name} is damaged: tensor '{name}' differs"):
        WAYS[way](ps, folder)
    assert shard_of(folder).exists()
    with pytest.raises(errors.CheckpointEngineError):
        delivered(ps, "a")


def test_a_new_save_cannot_hide_it(ps, sound, tmp_path):
    ps.register_checkpoint("a", damaged(sound, tmp_path, "large", 5_000_000))
    for _ in range(2):
        with pytest.raises(errors.VerificationError, match="'large'"):
            ps.gather_metas("a")
    with pytest.raises(errors.UsageError, match="has not been gathered"):
        ps.save("a", tmp_path / "again")


def test_what_is_left_out_is_not_checked(ps, sound, tmp_path):
    folder = damaged(sound, tmp_path, "w2")
    assert publish(ps, folder, rename={"w2": None}) == fingerprints({n: t for n, t in TENSORS.items() if n != "w2"})
    assert exact(read_checkpoint(folder, {"w1": None})[0]) == exact({"w1": TENSORS["w1"]})
    assert exact(read_checkpoint(folder, verify=False)[0]["w2"]) != exact(TENSORS["w2"])


def test_all_ranks_hear_of_one_rank_s_share(job, sound, tmp_path):
    folder, pair = damaged(sound, tmp_path, "w3"), job(2)
    for error in pair.errors(lambda state: hold(state.ps, "a", None, files=folder)):
        assert isinstance(error, errors.VerificationError)
        assert "tensor 'w3' differs" in str(error)


@pytest.mark.parametrize("block_bytes", [24, 700, 1 << 20])
def test_a_region_is_checked_by_the_saved_pieces_that_it_touches(tmp_path, monkeypatch, block_bytes):
    """Two ranks saved the fixture, each half of the columns."""
    monkeypatch.setattr(regions, "BLOCK_BYTES", block_bytes)
    weight, folder = fixture_state(0)["model"]["weight"], damaged(FIXTURES / "whole-1", tmp_path, "model.weight", -1)

    def read(folder, rows, columns):
        piece = Piece(torch.empty(len(rows), len(columns)), (rows[0], columns[0]), weight.shape)
        read_checkpoint(folder, {"model.weight": piece})
        return piece.tensor

    assert torch.equal(read(FIXTURES / "whole-1", range(5, 9), range(30, 40)), weight[5:9, 30:40])
    assert torch.equal(read(folder, range(3, 32), range(32)), weight[3:, :32])
    with pytest.raises(errors.VerificationError, match=r"'model.weight', region \[0:32, 32:64\], differs"):
        read(folder, range(2), range(31, 33))


def test_without_verify_only_the_region_is_read(sound):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    piece, before = Piece(torch.empty(10, 2000), (700, 0), (1100, 2000)), bytes_read()
    read_checkpoint(sound, {"large": piece}, verify=False)
    assert bytes_read() - before < 2 * piece.tensor.nbytes
    assert exact(piece.tensor) == exact(TENSORS["large"][700:710])


@pytest.mark.parametrize("text", [b"checkpoint_engine.digests", b'\\"w1\\"', b"[[[0,0],[64,33]", b"engine.version"])
def test_a_damaged_header_does_not_turn_the_check_off(sound, tmp_path, text):
    shard = shard_of(shutil.copytree(sound, tmp_path / "m"))
    shard.write_bytes(shard.read_bytes().replace(text, text[:-3] + b"7" + text[-2:], 1))
    with pytest.raises(errors.VerificationError, match=f"{shard.name} is damaged"):
        read_checkpoint(shard.parent)


def test_a_shard_that_was_edited_needs_its_index_edited_too(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "m")
    save_file(edited := load_file(shard_of(sound)) | model(1, count=1), shard_of(folder))
    with pytest.raises(errors.VerificationError, match=r"has been replaced.* remove metadata.checkpoint_engine"):
        read_checkpoint(folder)
    (folder / INDEX).write_text(json.dumps(json.loads((folder / INDEX).read_text()) | {"metadata": {}}))
    assert fingerprints(read_checkpoint(folder)[0]) == fingerprints(edited)
