"""`inspect`, `diff` and the benchmark."""

import json

import pytest
import torch

from checkpoint_engine.cli import main
from tests.saving.states import hold, saved, stepped
from tests.support.files import write_folder
from tests.support.tensors import model, noise


@pytest.fixture
def command(capsys):
    def run(*words, code=0):
        assert main(list(map(str, words))) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return run


def test_inspect_shows_and_verifies(ps, tmp_path, command):
    (extra := tmp_path / "config.json").write_text("{}")
    hold(ps, "old", model(count=1))
    folder = saved(ps, hold(ps, "a", {**model(count=2), "epoch": 1}), tmp_path / "m", extra_files=extra)
    found, version = command("inspect", folder, "--json", "--verify"), ps.get_metas()["version"]
    assert found["tensors"]["w1"] == {"dtype": "BF16", "shape": [64, 33], "bytes": 4224}
    assert [found[key] for key in ("version", "total_bytes", "values", "damaged")] == [version, 8448, ["epoch"], []]
    assert all(phrase in command("inspect", folder) for phrase in ("w1  BF16  [64, 33]  4,224", version))

    delta = saved(ps, "a", tmp_path / "d", base="old")
    assert "a delta from version" in command("inspect", delta, "--verify")
    for file, at in (next(folder.glob("*.safetensors")), -1), (next(delta.glob("*.safetensors")), 2000):
        data = bytearray(file.read_bytes())
        data[at] ^= 1
        file.write_bytes(data)
    (folder / "config.json").write_text("[]")
    assert command("inspect", folder, "--verify", "--json", code=1)["damaged"] == ["w1", "config.json"]
    assert "DAMAGED: w1" in command("inspect", delta, "--verify", code=1)


def test_inspect_does_not_pass_what_has_no_digests(tmp_path, command, capsys):
    assert "version: none" in command("inspect", write_folder(tmp_path, model()))
    assert "has no digests" in command("inspect", tmp_path, "--verify", code=1)
    with pytest.raises(SystemExit):
        main(["inspect", str(tmp_path / "nope")])
    assert "nope: no such file" in capsys.readouterr().err


def test_diff_foretells_the_delta(ps, tmp_path, command):
    old = {**model(count=3), "gone": noise((2,)), "odd": noise((2,)), "none": torch.empty(0), "epoch": 1, "lr": 0.1}
    new = {**old, **stepped({"w1": old["w1"]}, 100), "come": noise((9,)), "odd": noise((3,)), "epoch": 2}
    del new["gone"]
    torch.save(old, tmp_path / "old.pt")
    hold(ps, "old", old)
    whole = saved(ps, hold(ps, "new", new), tmp_path / "new")
    (file,) = saved(ps, "new", tmp_path / "delta", base="old").glob("*.safetensors")
    assert command("diff", tmp_path / "old.pt", whole, "--json") == {
        "added": ["come"],
        "removed": ["gone"],
        "reshaped": ["odd"],
        "changed": {"w1": {"changed": 22, "elements": 2112}},
        "unchanged": 3,
        "values": ["epoch"],
        "total_bytes": 3 * 4224 + 48,
        "delta_bytes": pytest.approx(file.stat().st_size, rel=0.02),
    }
    assert "22 of 2,112 elements" in command("diff", tmp_path / "old.pt", whole)


@pytest.mark.slow
def test_the_benchmark_runs(command):
    rows = command("bench", "--suite", "persistence", "--scale", "0.001", "--repeats", "1", "--json")["rows"]
    assert [row["target"] for row in rows] == [0.02, 10, 1.2, 1, 0.05]
    assert all(row["value"] > 0 for row in rows)
