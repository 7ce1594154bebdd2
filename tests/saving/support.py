"""What the tests of saving share: saved folders, sound or damaged, and the formats of other writers."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

FIXTURES = Path(__file__).parent / "fixtures"


def fixture_state(step):
    weight = torch.arange(2048, dtype=torch.float32).reshape(32, 64)
    weight[3, 5] += step
    model = {"weight": weight, "bias": torch.arange(4, dtype=torch.bfloat16) + step, "none": torch.empty(0, 2)}
    return {"model": model, "betas": (0.9, float("inf")), "step": step}


def shard_of(folder):
    (shard,) = folder.glob("*.safetensors")
    return shard


def damaged(sound, place, name, at=0):
    """A copy with one bit of a tensor changed."""
    shard = shard_of(shutil.copytree(sound, place / "damaged"))
    data = bytearray(shard.read_bytes())
    data_at = 8 + int.from_bytes(data[:8], "little")
    data[data_at + range(*json.loads(data[8:data_at])[name]["data_offsets"])[at]] ^= 1
    shard.write_bytes(data)
    return shard.parent


def as_dcp(state, path, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **options), no_dist=True)
    return path


def as_zstandard(state, path):
    extension = pytest.importorskip("torch.distributed.checkpoint._extension")
    return as_dcp(state, path, _extensions=[extension.ZStandard()])


def as_file(state, path, suffix=".pt", **options):
    torch.save(state, path.with_suffix(suffix), **options)
    return path.with_suffix(suffix)


def as_rank_folder(state, path):
    path.mkdir()
    torch.save(state, path / "checkpoint_0.pt")
    return path


FORMATS = {
    "dcp": as_dcp,
    "zstandard": as_zstandard,
    "pt": as_file,
    "ckpt": lambda state, path: as_file(state, path, ".ckpt"),
    "before torch 1.6": lambda state, path: as_file(state, path, ".bin", _use_new_zipfile_serialization=False),
    "ranks": as_rank_folder,
}


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def writer_pid(ps):
    return ps._runtime.saver.coordinator.writer.pid
