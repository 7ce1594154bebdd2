"""Folders that hold more than one checkpoint, and those of diffusers."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from checkpoint_engine import errors, read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DIFFUSION = "diffusion_pytorch_model"


def state(value):
    return {"a": torch.full((2,), value), "b": torch.full((3,), value)}


def single(name):
    return lambda folder, value: (save_file if name.endswith("safetensors") else torch.save)(
        state(value), folder / name
    )


def sharded(pattern="model-{}.safetensors", index="model.safetensors.index.json", shards=True):
    def write(folder, value):
        weight_map = {name: pattern.format(f"{number:05}-of-00002") for number, name in enumerate("ab", 1)}
        for name, file in weight_map.items() if shards else ():
            (save_file if file.endswith("safetensors") else torch.save)({name: state(value)[name]}, folder / file)
        if index:
            (folder / index).write_text(json.dumps({"weight_map": weight_map}))

    return write


FORMS = {
    "single": single("model.safetensors"),
    "shards": sharded(),
    "index alone": sharded(shards=False),
    "other shards": single("model-00001-of-00001.safetensors"),
    "stray shard": single("model-00001-of-00003.safetensors"),
    "bin": single("pytorch_model.bin"),
    "bin shards": sharded("pytorch_model-{}.bin", "pytorch_model.bin.index.json"),
    "adapter": single("adapter_model.safetensors"),
    "consolidated": single("consolidated.safetensors"),
    "dcp": lambda folder, value: dcp.save(state(value), checkpoint_id=folder, no_dist=True),
    "ranks": single("checkpoint_0.pt"),
    "verl": single("model_world_size_1_rank_0.pt"),
    "diffusers": single(f"{DIFFUSION}.safetensors"),
    "diffusers fp16": single(f"{DIFFUSION}.fp16.safetensors"),
    "diffusers shards": sharded(DIFFUSION + "-{}.safetensors", f"{DIFFUSION}.safetensors.index.json"),
    "diffusers fp16 shards": sharded(DIFFUSION + ".fp16-{}.safetensors", f"{DIFFUSION}.safetensors.index.fp16.json"),
    "older fp16 shards": sharded(DIFFUSION + "-{}.fp16.safetensors", f"{DIFFUSION}.safetensors.fp16.index.json"),
    "diffusers bin": single(f"{DIFFUSION}.bin"),
    "diffusers bin shards": sharded(DIFFUSION + "-{}.bin", f"{DIFFUSION}.bin.index.json"),
}


def write(folder, *forms):
    """Each a day after the one before, and filled with its position."""
    for position, form in enumerate(forms):
        before = set(folder.iterdir())
        FORMS[form](folder, float(position))
        for path in set(folder.iterdir()) - before:
            os.utime(path, (86400 * (1 + position),) * 2)
    return folder


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("checkpoint_engine")]


def values(folder):
    return {name: tensor.unique().item() for name, tensor in read_checkpoint(folder)[0].items()}


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"index alone", "stray shard"}))
def test_one_checkpoint_is_read_without_a_word(tmp_path, caplog, form):
    assert values(write(tmp_path, form)) == {"a": 0, "b": 0}
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("older", "newer", "warned"),
    [
        ("index alone", "single", True),
        ("single", "shards", True),
        ("dcp", "single", True),
        ("ranks", "dcp", True),
        ("bin", "verl", True),
        ("bin", "bin shards", True),
        ("diffusers", "diffusers shards", True),
        ("stray shard", "shards", False),
        ("bin", "single", False),
        ("diffusers fp16", "diffusers", False),
        ("diffusers fp16 shards", "diffusers", False),
        ("older fp16 shards", "diffusers shards", False),
    ],
)
def test_the_newer_is_read(tmp_path, caplog, older, newer, warned):
    assert values(write(tmp_path, older, newer)) == {"a": 1, "b": 1}
    assert ["and not the older" in message for message in warnings_in(caplog)] == [True] * warned


@pytest.mark.parametrize(
    ("older", "newer"),
    [("single", "bin"), ("shards", "consolidated"), ("shards", "adapter"), ("diffusers", "diffusers fp16")],
)
def test_a_newer_one_that_is_left_out_by_convention_is_named(tmp_path, caplog, older, newer):
    assert values(write(tmp_path, older, newer)) == {"a": 0, "b": 0}
    (message,) = warnings_in(caplog)
    assert f"though {max(tmp_path.iterdir(), key=os.path.getmtime).name} is newer" in message


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("shards", "single"),
        ("shards", "other shards"),
        ("single", "index alone"),
        ("single", "dcp"),
        ("single", "verl"),
        ("dcp", "ranks"),
        ("ranks", "bin"),
        ("bin shards", "bin"),
        ("bin", "adapter"),
        ("dcp", "adapter"),
        ("diffusers shards", "diffusers"),
        ("diffusers bin", "diffusers fp16"),
    ],
)
def test_an_older_or_lesser_one_is_never_read(ps, tmp_path, older, newer):
    write(tmp_path, older, newer)
    with pytest.raises(errors.SourceError, match="holds two checkpoints"):
        read_checkpoint(tmp_path)
    with pytest.raises(errors.SourceError, match="holds two checkpoints"):
        ps.register_checkpoint("a", files=tmp_path)


def test_a_pipeline_names_its_components(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    for component in "unet", "vae":
        (tmp_path / component).mkdir()
        (write(tmp_path / component, "diffusers") / "config.json").write_text("{}")
    with pytest.raises(errors.SourceError, match=r"diffusers pipeline: .*\(unet, vae\)"):
        read_checkpoint(tmp_path)
