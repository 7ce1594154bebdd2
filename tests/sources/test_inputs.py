"""Ordinary input gives the same result as clean input. Bad input names its cause and changes nothing."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, Piece, errors
from checkpoint_engine.sources.memory import tensors as tensor_source
from tests.support.files import INDEX, write_folder, write_raw, write_unaligned
from tests.support.round_trips import assert_refused, round_trip
from tests.support.tensors import ALL_DTYPES, FILE_DTYPES, fingerprints, model, noise


@pytest.fixture(params=["disk", "shm"])
def place(request, tmp_path, shm):
    return shm if request.param == "shm" else tmp_path


@pytest.mark.parametrize("rows", [6, 600])
def test_tensors_as_trainers_have_them(ps, route, rows):
    base, complex_ = torch.randn(rows, 40), torch.randn(rows, 20, dtype=torch.complex64)
    with torch.inference_mode():
        inference = base * 2
    tensors = {
        "transposed": base.T,
        "sliced": base[1:5, 3::2],
        "offset": base[2:],
        "one strided element": base[2:3, 5:6].T,
        "expanded": base[0].expand(rows, 40),
        "conjugate": complex_.conj(),
        "negated": complex_.conj().imag,
        "tied": base,
        "tied too": base,
        "0-dim": torch.tensor(3.5),
        "empty": torch.empty(0, 7),
        "requires_grad": base.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(base),
        "inference": inference,
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        'with spaces, ünïcödé and 权重\n"': base,
        "": base,
        **{f"{dtype}": noise((rows, 20), dtype) for dtype in ALL_DTYPES},
        **{f"{dtype} transposed": noise((rows, 20), dtype).T for dtype in ALL_DTYPES},
    }
    assert round_trip(ps, named_tensors=tensors) == fingerprints(tensors)


def test_a_lazy_source_may_reuse_its_buffer(ps, route):
    def produce():
        buffer = torch.empty(300, 300)
        for index in range(40):
            yield f"w{index}", buffer.fill_(index)

    expected = {f"w{index}": torch.full((300, 300), float(index)) for index in range(40)}
    assert round_trip(ps, named_tensors=produce()) == fingerprints(expected)


def test_every_dtype_in_a_file(ps, route, place):
    tensors = {f"{dtype} {shape}": noise(shape, dtype) for dtype in FILE_DTYPES for shape in [(3, 6), (0, 2)]}
    tensors["scalar"] = torch.tensor(7)
    save_file(tensors, place / "all.safetensors")
    assert round_trip(ps, files=[place / "all.safetensors"]) == fingerprints(tensors)


def test_unaligned_and_empty_files(ps, route, place):
    tensors = {f"{dtype}": noise((3, 5), dtype) for dtype in (torch.uint8, torch.float64, torch.bfloat16, torch.int32)}
    save_file({}, place / "none.safetensors")
    files = [write_unaligned(place / "odd.safetensors", tensors), place / "none.safetensors"]
    assert round_trip(ps, files=files) == fingerprints(tensors)


def test_no_input_is_an_empty_checkpoint(ps, route):
    assert round_trip(ps) == round_trip(ps, files=[], named_tensors=iter(())) == {}


def test_sources_mix_and_tensors_override_files(ps, route, tmp_path, shm):
    save_file(model(0, prefix="shm"), shm / "a.safetensors")
    save_file({**model(1, prefix="disk"), **model(0, 3, prefix="shm")}, tmp_path / "b.safetensors")
    folder = write_folder(tmp_path / "folder", model(2, prefix="folder"))
    own = {name: torch.ones(2) for name in ("own", "shm0", "disk5", "folder1")}
    expected = {**model(0, prefix="shm"), **model(1, prefix="disk"), **model(2, prefix="folder"), **own}
    files = [shm / "a.safetensors", str(tmp_path / "b.safetensors"), folder]
    assert round_trip(ps, files=files, named_tensors=own) == fingerprints(expected)


def test_dtype_and_rename_apply_to_every_source(ps, place):
    weights = {
        "a.w": torch.randn(3000, 1500),
        "a.n": torch.arange(5),
        "a.q": noise((4,), torch.float8_e4m3fn),
        "b": torch.ones(1),
    }
    save_file(weights, place / "w.safetensors")
    expected = fingerprints({"w": weights["a.w"].bfloat16(), "n": weights["a.n"], "q": weights["a.q"]})
    for source in ({"named_tensors": weights}, {"files": place / "w.safetensors"}, {"files": place}):
        for rename in (lambda name: name[2:] or None, {"a.w": "w", "a.n": "n", "a.q": "q", "b": None}):
            assert round_trip(ps, **source, dtype=torch.bfloat16, rename=rename) == expected


def windows_index(folder, encoding):
    (folder / "sub").mkdir()
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    for file in set(weight_map.values()):
        (folder / file).rename(folder / "sub" / file)
    text = json.dumps({"weight_map": {name: f".\\sub\\{file}" for name, file in weight_map.items()}}, indent=1)
    (folder / INDEX).write_text(text.replace("\n", "\r\n"), encoding)


def as_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


FOLDERS = {
    "plain": lambda folder: None,
    "no index": lambda folder: (folder / INDEX).unlink(),
    "consolidated too": lambda folder: save_file(model(9), folder / "consolidated.safetensors"),
    "consolidated and no index": lambda f: (save_file(model(9), f / "consolidated.safetensors"), (f / INDEX).unlink()),
    "copied by macOS": lambda folder: ((folder / "._model.safetensors").write_text("x"), (folder / INDEX).unlink()),
    "index with a BOM": lambda folder: windows_index(folder, "utf-8-sig"),
    "index in UTF-16": lambda folder: windows_index(folder, "utf-16"),
    "Hugging Face cache": as_cache,
}


@pytest.mark.parametrize("form", FOLDERS)
def test_folders_as_people_have_them(ps, place, form, monkeypatch):
    FOLDERS[form](write_folder(place / "my mödel [v1] 模型", model()))
    monkeypatch.setenv("HOME", str(place))
    assert round_trip(ps, files=["~/my mödel [v1] 模型"]) == fingerprints(model())


@pytest.mark.slow
def test_ranks_divide_a_folder_even_with_more_ranks_than_files(job, route, place):
    folder, trio = write_folder(place / "m", model(), shards=1), job(3, route)
    trio.each(lambda state: state.ps.register_checkpoint("a", files=[folder]))
    trio.each(lambda state: state.ps.gather_metas("a"))
    assert trio.update("a") == [fingerprints(model())] * 3
    assert trio.each(lambda state: len(state.ps._runtime.registry.entries["a"].part.holdings.names)) == [4, 4, 4]

    trio.ranks[2].run(lambda state: state.ps.unregister_checkpoint("a"))
    assert all("unregistered its share" in str(e) for e in trio.errors(lambda state: state.ps.gather_metas("a")))


def test_files_stay_unless_asked(ps, tmp_path, shm):
    files = [shm / "a.safetensors", tmp_path / "b.safetensors", write_folder(shm / "m", model(2, prefix="c"), 1, False)]
    save_file(model(0, prefix="a"), files[0])
    save_file(model(1, prefix="b"), files[1])
    expected = round_trip(ps, files=files)
    assert len(expected) == 36
    assert round_trip(ps, files=files, unlink_files=True) == expected
    assert (files[0].exists(), files[1].exists(), list(files[2].iterdir())) == (False, True, [])


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def sound_file(path):
    save_file(model(), path)
    return path


BAD_FILES = {
    "truncated: its header describes": lambda path: os.truncate(sound_file(path), 3000),
    "truncated: its header alone": lambda path: os.truncate(sound_file(path), 30),
    "truncated: it has only 0 bytes": lambda path: path.touch(),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\n"),
    "HTML": lambda path: path.write_text("\n<!DOCTYPE html><html><body>403</body></html>"),
    "the limit is 100,000,000": lambda path: path.write_bytes(b"\xff" * 64),
    "No such file": lambda path: None,
    "not a regular file": os.mkfifo,
    "Invalid JSON": lambda path: write_raw(path, b"{oops"),
    "trailing bytes": lambda path: write_raw(path, {"w": entry()}, bytes(5)),
    "'w' needs 8 bytes": lambda path: write_raw(path, {"w": entry(shape=[2])}, bytes(4)),
    "'v' overlaps": lambda path: write_raw(path, {"w": entry(), "v": entry(offsets=[2, 6])}, bytes(6)),
    "'w' follows a gap": lambda path: write_raw(path, {"w": entry(offsets=[4, 8])}, bytes(8)),
    "at w.shape.0": lambda path: write_raw(path, {"w": entry(shape=[-1])}, bytes(4)),
    "'w' has dtype F6_E2M3": lambda path: write_raw(path, {"w": entry("F6_E2M3", [4], [0, 3])}, bytes(3)),
    "'w' is F4": lambda path: write_raw(path, {"w": entry("F4", [2, 3], [0, 3])}, bytes(3)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files(ps, tmp_path, cause):
    BAD_FILES[cause](path := tmp_path / "bad.safetensors")
    assert_refused(ps, [str(path), cause], files=[sound_file(tmp_path / "good.safetensors"), path])


def with_map(weight_map):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


SHARD = "model-00002-of-00003.safetensors"
BAD_FOLDERS = {
    f"{SHARD} is missing": lambda folder: (folder / SHARD).unlink(),
    "only 2 of the 3 shards": lambda folder: ((folder / SHARD).unlink(), (folder / INDEX).unlink()),
    "holds no safetensors": lambda folder: [file.unlink() for file in folder.iterdir()],
    "'../x.safetensors' of tensor 'w' leaves": with_map({"w": "../x.safetensors"}),
    "'/x.safetensors' of tensor 'w' leaves": with_map({"w": "/x.safetensors"}),
    "of tensor 'v' leaves": with_map({"v": "a\\..\\..\\x.safetensors"}),
    f"{SHARD} lacks 'nope'": with_map({"nope": SHARD}),
    "needs a 'weight_map'": with_map(["w"]),
    "cannot be read as JSON": lambda folder: (folder / INDEX).write_text("<html>"),
}


@pytest.mark.parametrize("cause", BAD_FOLDERS)
def test_bad_folders(ps, tmp_path, cause):
    BAD_FOLDERS[cause](folder := write_folder(tmp_path / "m", model()))
    assert_refused(ps, [str(folder), cause], files=[folder])


def freed():
    tensor = torch.ones(9)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "meta device": lambda: torch.empty(3, device="meta"),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "is a ndarray": lambda: torch.ones(2).numpy(),
    "has been freed": freed,
    "the limit is 32": lambda: torch.ones([1] * 33),
    "cannot be delivered": lambda: torch.empty(2, dtype=torch.bits8),
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
@pytest.mark.parametrize("form", [dict, iter])
def test_bad_tensors(ps, cause, form):
    assert_refused(ps, ["'bad'", cause], named_tensors=form([("good", torch.ones(2)), ("bad", BAD_TENSORS[cause]())]))


def test_too_many_tensors(ps, monkeypatch):
    monkeypatch.setattr(tensor_source, "MAX_TENSORS", 20)
    assert_refused(ps, ["limit of 20"], named_tensors=model(count=21))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"files": [3]}, "must be paths"),
        ({"named_tensors": [torch.ones(2)]}, "pairs"),
        ({"dtype": torch.int8}, "dtype"),
    ],
)
def test_bad_arguments(ps, source, cause):
    assert_refused(ps, [cause], errors.UsageError, **source)


def test_a_piece_must_lie_within_its_tensor():
    with pytest.raises(errors.SourceError, match=r"\[4\] at \[3\] does not lie within \[6\]"):
        Piece(torch.ones(4), [3], [6])


@pytest.mark.parametrize(
    "setting",
    [
        "PS_ROUTE=fast",
        "PS_MAX_BUCKET_SIZE_GB=8GB",
        "PS_MAX_BUCKET_SIZE_GB=0",
        "PS_MEM_FRACTION=0,9",
        "PS_MEM_FRACTION=nan",
    ],
)
def test_malformed_settings(monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(errors.UsageError, match=f"{name}='{value}'"):
        ParameterServer(device="cpu")


def test_a_single_path_is_a_list_of_one(ps, tmp_path):
    path = sound_file(tmp_path / "a.safetensors")
    assert round_trip(ps, files=str(path)) == round_trip(ps, files=Path(path)) == fingerprints(model())
