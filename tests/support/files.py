"""Safetensors files and model folders, sound or not."""

import json
import struct
from pathlib import Path

from safetensors.torch import save_file

from checkpoint_engine.layout import dtypes

INDEX = "model.safetensors.index.json"


def write_raw(path, header, data=b"", pad=b""):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + pad
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_unaligned(path, tensors):
    """Packed in the given order after an odd-sized header, as writers other than the library may do."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        raw = tensor.reshape(-1).view(dtypes.TORCH[1]).numpy().tobytes()
        dtype = dtypes.NAMES[dtypes.CODE[tensor.dtype]]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    return write_raw(path, header, data, pad=b" " * (1 - len(json.dumps(header)) % 2))


def write_folder(folder, tensors, shards=3, index=True):
    folder.mkdir(exist_ok=True)
    names, weight_map = list(tensors), {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        save_file({name: tensors[name] for name in names[shard::shards]}, folder / file)
        weight_map.update(dict.fromkeys(names[shard::shards], file))
    if index:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def smollm():
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )
