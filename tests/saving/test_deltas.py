"""Deltas through a folder."""

import json
import os
import shutil

import pytest
import torch

from checkpoint_engine import errors, read_checkpoint
from checkpoint_engine.cli import main
from tests.saving.states import contents, exact, hold, on_disk, pieces, saved, stepped
from tests.saving.support import FIXTURES, fixture_state
from tests.support.files import INDEX
from tests.support.jobs import delivered, load
from tests.support.round_trips import assert_refused, round_trip
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


def test_every_kind_of_change(ps, tmp_path):
    old = {f"{dtype}": noise((40, 30), dtype) for dtype in ALL_DTYPES} | {"large": noise((2, 1_200_000))}
    same = {"same": noise((50, 50)), "scalar": torch.tensor(2), "empty": torch.empty(0, 2)}
    new = stepped(old) | same | {"dense": noise((99,), seed=1), "reshaped": noise((3, 2)), "added": noise((5,))}
    hold(ps, "old", old | same | {"dense": noise((99,)), "reshaped": noise((2, 3)), "removed": noise((5,))})
    saved(ps, hold(ps, "new", new | {"epoch": 8}), tmp_path, base="old")
    assert sum(map(len, contents(tmp_path).values())) < 0.02 * sum(tensor.nbytes for tensor in new.values())
    assert round_trip(ps, files=[tmp_path], base="old") == fingerprints(new)
    got = {}
    ps.publish("again", tmp_path, lambda paths: got.update(load(paths[0][1])), base="old")
    assert (got, ps._runtime.registry.entries["again"].part.outline) == (fingerprints(new), {"epoch": 8})


@pytest.mark.slow
def test_a_chain_from_shards_to_other_ranks(job, ps, tmp_path):
    steps = [model(), stepped(model()), stepped(model(), 31) | {"added": noise((4, 4))}]
    trainer = job(2)
    for step, tensors in enumerate(steps):
        trainer.register(str(step), lambda rank, tensors=tensors: pieces(tensors, 1, rank, 2))
        base = str(step - 1) if step else None
        trainer.each(lambda state, step=str(step), base=base: saved(state.ps, step, tmp_path / step, base=base))

    def follow(state, first, ranks=range(3)):
        for name, step, base in [(f"{first}1", "1", first), (f"{first}2", "2", f"{first}1")]:
            if state.rank in ranks:
                state.ps.register_checkpoint(name, files=[tmp_path / step], base=base)
            state.ps.gather_metas(name)

    trainer.each(follow, "0")
    assert trainer.update("02") == [fingerprints(steps[2])] * 2
    others = job(3)
    for name in "ab":
        others.register(name, lambda rank: None, files=[tmp_path / "0"])
    others.each(follow, "a")
    assert others.update("a2") == [fingerprints(steps[2])] * 3
    assert all("share" in str(error) for error in others.errors(follow, "b", [0, 1]))
    others.register("rows", lambda rank: pieces(model(), 0, rank, 3))
    assert all("in several pieces" in str(error) for error in others.errors(follow, "rows"))


@pytest.fixture
def delta(ps, tmp_path):
    hold(ps, "old", model())
    return saved(ps, hold(ps, "new", stepped(model())), tmp_path / "delta", base="old")


def test_a_wrong_base_is_refused(ps, delta, tmp_path):
    dense = saved(ps, hold(ps, "dense", model(5)), tmp_path / "dense", base="old")
    hold(ps, "nearly", model() | stepped({"w7": model()["w7"]}, 10_000))
    hold(ps, "fewer", model(count=11))
    for folder in delta, dense:
        for base, cause in ("nearly", "'w7' has another digest"), ("fewer", "no tensor 'w11'"):
            with pytest.raises(errors.VerificationError, match=f"'{base}' is not the base of .*{cause}"):
                ps.register_checkpoint("a", files=folder, base=base)
    assert_refused(ps, [str(delta), "base="], files=delta)
    assert delivered(ps, "old") == fingerprints(model())


def test_misuse(ps, delta, tmp_path):
    whole = saved(ps, "old", tmp_path / "whole")
    for cause, call in {
        "which a delta cannot replace": lambda: saved(ps, "new", whole, base="old"),
        "not the folder of a delta": lambda: ps.register_checkpoint("a", files=whole, base="old"),
        "takes one delta's folder": lambda: ps.register_checkpoint("a", files=delta, base="old", dtype=torch.half),
        "is a delta from version": lambda: read_checkpoint(delta),
        "part of a delta": lambda: read_checkpoint(next(delta.glob("*.safetensors"))),
    }.items():
        with pytest.raises(errors.CheckpointEngineError, match=cause):
            call()
    assert on_disk(whole) == exact(model())


def test_damage_anywhere_is_refused(ps, delta):
    (file,) = delta.glob("*.safetensors")
    sound = file.read_bytes()
    for at in range(1024, len(sound), 29):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 0xFF]) + sound[at + 1 :])
        with pytest.raises(errors.CheckpointEngineError, match=f"{file.name}.* damaged"):
            ps.register_checkpoint("a", files=delta, base="old")
    os.truncate(file, len(sound) - 1)
    assert_refused(ps, [str(file), "truncated"], files=delta, base="old")


def test_format_1_opens_for_good(ps, tmp_path):
    """Two ranks wrote these, each with half of the columns. They must never be written again."""
    whole, delta = FIXTURES / "whole-1", FIXTURES / "delta-1"
    assert on_disk(whole) == exact(fixture_state(0))
    assert [main(["inspect", "--verify", str(folder)]) for folder in (whole, delta)] == [0, 0]
    hold(ps, "0", None, files=whole)
    hold(ps, "1", None, files=delta, base="0")
    assert on_disk(saved(ps, "1", shutil.copytree(whole, tmp_path / "m"))) == exact(fixture_state(1))


def test_a_later_format_is_neither_read_nor_replaced(ps, tmp_path):
    index = shutil.copytree(FIXTURES / "whole-1", tmp_path / "m") / INDEX
    document = json.loads(index.read_text())
    document["metadata"]["checkpoint_engine"]["format"] = 2
    index.write_text(json.dumps(document))
    for call in lambda: read_checkpoint(index.parent), lambda: saved(ps, hold(ps, "a", model()), index.parent):
        with pytest.raises(errors.SourceError, match=r"has format 2, .* upgrade"):
            call()
