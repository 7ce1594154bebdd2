"""A base and its deltas, restored in one call."""

import json
import os
import random
import shutil

import pytest
import torch

from checkpoint_engine import ParameterServer, Piece, errors, read_checkpoint
from checkpoint_engine.sources.files import chain, deltas
from tests.saving.states import contents, exact, flat, hold, on_disk, saved, slow, stepped
from tests.saving.support import FIXTURES, damaged, fixture_state
from tests.support.files import INDEX, write_folder
from tests.support.jobs import delivered
from tests.support.round_trips import round_trip
from tests.support.tensors import fingerprints, model, noise

STEPS = 50


def state_at(step):
    """Tensors change a little, change wholly, come, go and come back."""
    tensors = model(count=3)
    for tensor in tensors.values():
        tensor.view(-1).view(torch.int16)[: 3 * step : 3] += 1
    tensors |= {"dense": noise((50,), seed=step), "reshaped": noise((2 + step // 20, 3)), "empty": torch.empty(0, 2)}
    return tensors | ({"now and then": noise((9, 9))} if step % 7 < 3 else {}) | {"step": step}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A whole checkpoint and the deltas of the steps after it. Beside them lie `whole-3`, and `fork` from step 2."""
    place = tmp_path_factory.mktemp("chain")
    with ParameterServer(device="cpu") as ps:
        for step in range(STEPS + 1):
            saved(ps, hold(ps, str(step), state_at(step)), place / str(step), base=str(step - 1) if step else None)
        saved(ps, "3", place / "whole-3")
        saved(ps, "9", place / "fork", base="2")
    return [place / str(step) for step in range(STEPS + 1)]


def version_of(folder):
    return json.loads((folder / INDEX).read_text())["metadata"]["checkpoint_engine"]["version"]


def test_the_fiftieth_delta_in_one_call_and_any_order(ps, folders):
    shuffled, last = random.Random(0).sample(folders, len(folders)), state_at(STEPS)
    assert on_disk(shuffled) == exact(last)
    hold(ps, "from files", None, files=shuffled)
    hold(ps, "0", None, files=folders[0])
    hold(ps, "from a base", None, files=[folder for folder in shuffled if folder != folders[0]], base="0")
    for name in "from files", "from a base":
        gathered = ps._runtime.registry.find(name)
        assert (gathered.manifest.version, gathered.checkpoint.outline) == (version_of(folders[-1]), {"step": STEPS})
        assert delivered(ps, name) == flat(last)
    assert round_trip(ps, files=folders[3:0:-1], base=hold(ps, "a copy", state_at(0))) == flat(state_at(3))
    assert delivered(ps, "0") == flat(state_at(0))


def test_templates_casts_and_names_apply_to_the_result(ps, folders, monkeypatch):
    monkeypatch.setattr(chain, "_BUFFER_BYTES", 1)
    last, piece = state_at(8), Piece(torch.empty(5, 7, dtype=torch.bfloat16), (0, 20), (64, 33))
    template = {"w0": piece, "w1": torch.empty(33, 64, dtype=torch.bfloat16).T, "w2": None, "step": 0, "no": None}
    got, missing = read_checkpoint(folders[:9], template)
    assert (got["step"], missing) == (8, ["no"])
    assert exact([piece.tensor, got["w1"], got["w2"]]) == exact([last["w0"][:5, 20:27], last["w1"], last["w2"]])
    cast = {name.upper(): tensor.double() for name, tensor in last.items() if name != "step"}
    assert round_trip(ps, files=folders[:9], dtype=torch.float64, rename=str.upper) == fingerprints(cast)


def test_one_delta_is_open_at_a_time_and_tensors_are_patched_where_they_end_up(ps, folders, monkeypatch):
    counts, apply = [], deltas._apply_group
    monkeypatch.setattr(deltas, "_apply_group", lambda *a: counts.append(len(os.listdir("/proc/self/fd"))) or apply(*a))
    sizes, buffer = [], chain._buffer
    monkeypatch.setattr(chain, "_buffer", lambda stored, size: sizes.append(size) or buffer(stored, size))
    hold(ps, "a", None, files=folders)
    assert (len(counts), sizes) == (STEPS, [])
    assert max(counts) < counts[0] + 5


def test_ranks_take_a_share_each(job, folders):
    trio = job(3)
    trio.each(lambda state: state.rank and state.ps.register_checkpoint("a", folders[:9]))
    trio.each(lambda state: state.ps.gather_metas("a"))
    assert trio.update("a") == [flat(state_at(8))] * 3
    assert {report.version for report in trio.reports} == {version_of(folders[8])}
    held = trio.each(lambda state: state.rank and len(state.ps._runtime.registry.find("a").checkpoint.holdings.names))
    assert (sum(held), min(held[1:]) > 0) == (7, True)


def test_reading_starts_at_the_latest_whole_save(folders, tmp_path):
    whole, rotten = folders[0].parent / "whole-3", damaged(folders[0], tmp_path, "w1")
    assert on_disk([whole, rotten, *folders[1:6]]) == on_disk([*folders[2:6], whole]) == exact(state_at(5))
    assert on_disk([rotten, *folders[1:4], whole]) == exact(state_at(3))
    with pytest.raises(errors.VerificationError, match="tensor 'w1' differs"):
        read_checkpoint([rotten, *folders[1:3]])


def test_gaps_and_forks_are_refused_before_anything_is_read(ps, folders):
    place = folders[0].parent
    hold(ps, "0", None, files=folders[0])
    for names, cause in {
        "0 1 3 4": f"gap after {folders[1]}, .* {folders[3]} is a delta from version {version_of(folders[2])}",
        "0 2 3": f"gap after {folders[0]}",
        "0 1 2 3 fork": f"forks after {folders[2]}, which {folders[3]}, {place}/fork",
        "2 1": f"{folders[1]} is a delta from version {version_of(folders[0])}",
        "0 1 whole-3": "take one base",
    }.items():
        paths = [place / name for name in names.split()]
        for restore in read_checkpoint, lambda paths: ps.register_checkpoint("a", paths):
            with pytest.raises(errors.SourceError, match=cause):
                restore(paths)
    for base in "0", hold(ps, "a copy", state_at(0)):
        with pytest.raises(errors.SourceError, match=f"gap after {folders[1]}"):
            ps.register_checkpoint("a", [folders[1], folders[3]], base=base)
    with pytest.raises(errors.UsageError, match="unlink_files"):
        ps.register_checkpoint("a", folders[:2], unlink_files=True)
    with pytest.raises(errors.UsageError, match="a base and its deltas"):
        read_checkpoint([folders[0], place / "whole-3"])


def test_the_chain_survives_restarts(ps, folders, tmp_path):
    """Each name stands for a new job, which restores the last step in its own way and saves the next."""
    paths = folders[:2]
    for step, restore in enumerate(
        [
            lambda name: hold(ps, name, None, files=paths),
            lambda name: hold(ps, name, None, files=paths[1:], base=hold(ps, "whole", None, files=paths[0])),
            lambda name: hold(ps, name, read_checkpoint(paths)[0]),
            lambda name: hold(ps, name, None, files=paths, dtype=None, rename={}),
        ],
        2,
    ):
        base = restore(f"restored {step}")
        paths.append(saved(ps, hold(ps, str(step), state_at(step)), tmp_path / str(step), base=base))
        assert on_disk(paths[::-1]) == exact(state_at(step))
    bases = [json.loads((path / INDEX).read_text())["metadata"]["checkpoint_engine"]["base"] for path in paths[2:]]
    assert [base == version_of(path) for base, path in zip(bases, paths[1:], strict=False)] == [True, True, False, True]


def test_a_base_without_a_version_is_matched_by_digest(ps, tmp_path):
    hold(ps, "0", None, files=(released := write_folder(tmp_path / "released", model())))
    delta = saved(ps, hold(ps, "1", stepped(model())), tmp_path / "1", base="0")
    same = saved(ps, "1", tmp_path / "same", base="1")
    assert on_disk([same, delta, released]) == exact(stepped(model()))
    with pytest.raises(errors.SourceError, match="gap after"):
        read_checkpoint([delta, write_folder(tmp_path / "other", model(1))])


def test_only_an_unchanged_restore_keeps_the_version(ps, folders, tmp_path):
    pruned = shutil.copytree(folders[0], tmp_path / "pruned")
    index = json.loads((pruned / INDEX).read_text())
    del index["weight_map"]["w0"]
    (pruned / INDEX).write_text(json.dumps(index))

    def keeps(tensors=None, files=folders[0], **options):
        version = ps._runtime.registry.find(hold(ps, "a", tensors, files=files, **options)).manifest.version
        ps.unregister_checkpoint("a")
        return version == version_of(folders[0])

    assert keeps()
    assert not keeps(dtype=torch.float16)
    assert not keeps(rename={"w0": "w1", "w1": "w0"})
    assert not keeps(model(1, count=1))
    assert not keeps({"step": 1})
    assert not keeps(files=pruned)
    assert not keeps(files=next(folders[0].glob("*.safetensors")))
    assert not keeps(files=[folders[0], FIXTURES / "whole-1"])


def test_a_chain_of_format_1():
    assert on_disk([FIXTURES / "delta-1", FIXTURES / "whole-1"]) == exact(fixture_state(1))


@pytest.mark.parametrize("way", ["the same job", slow("restored"), slow("from a copy")])
def test_a_delta_never_replaces_its_own_base(ps, tmp_path, way):
    whole = saved(ps, hold(ps, "0", state_at(0)), tmp_path / "0")
    first = saved(ps, hold(ps, "1", state_at(1)), tmp_path / "1", base="0")
    (tmp_path / "link").symlink_to(first)
    before, base = contents(first), "1"
    if way != "the same job":
        source = (None, [whole, first]) if way == "restored" else (read_checkpoint([whole, first])[0], None)
        base = hold(ps, "again", source[0], files=source[1])
    with pytest.raises(errors.UsageError, match="holds the base of this delta"):
        saved(ps, hold(ps, "2", state_at(2)), tmp_path / "0" / ".." / "link", base=base)
    assert contents(first) == before
    assert on_disk([whole, saved(ps, "2", first, base="0")]) == exact(state_at(2))
