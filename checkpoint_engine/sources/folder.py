"""Index a Hugging Face model folder."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from checkpoint_engine import wire
from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.sources.safetensors_file import MAX_HEADER_BYTES, OpenFile, Stored, read_index

INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def index_folder(folder: Path, open_file: Callable[[Path], OpenFile]) -> list[Stored]:
    """The tensors that the folder's index lists or, without one, those of all its safetensors files."""
    index = _find_index(folder)
    if index is None:
        return [tensor for path in _unlisted_files(folder) for tensor in read_index(open_file(path)).tensors]
    tensors = []
    for shard, names in sorted(_read_weight_map(index).items()):
        if not (folder / shard).exists():
            raise SourceError(f"{folder / shard} is missing, but {index.name} lists it")
        listed = [tensor for tensor in read_index(open_file(folder / shard)).tensors if tensor.name in names]
        if absent := sorted(map(repr, names - {tensor.name for tensor in listed})):
            raise SourceError(f"{folder / shard} lacks {name_some(absent)}, which {index.name} says it holds")
        tensors += listed
    return tensors


def fingerprint(folder: Path, tensors: list[Stored]) -> str:
    """Equal on ranks that may divide the reading.

    Hosts can each have their own files at one path, so samples of the bytes count too.
    """
    files = list(dict.fromkeys(tensor.file for tensor in tensors))
    samples = [os.pread(file.fd, 4096, file.nbytes * part // 8) for file in files for part in range(8)]
    places = [(tensor.name, tensor.kind, tensor.offset_bytes) for tensor in tensors]
    return wire.digest(str(folder.resolve()), json.dumps(places), *samples)


def share(tensors: list[Stored], position: int, count: int) -> list[Stored]:
    """One of `count` consecutive runs of about equal size."""
    total = sum(tensor.nbytes for tensor in tensors) + 1
    mine, before = [], 0
    for tensor in tensors:
        if (before + tensor.nbytes // 2) * count // total == position:
            mine.append(tensor)
        before += tensor.nbytes
    return mine


def _visible(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a "._" twin beside each file that it copies.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _find_index(folder: Path) -> Path | None:
    if os.path.lexists(folder / INDEX):
        return folder / INDEX
    indexes = _visible(folder, "*.safetensors.index.json")
    if (folder / "model.safetensors").exists():
        return None
    if len(indexes) > 1:
        raise SourceError(f"{folder} has several indexes ({name_some([p.name for p in indexes])}): name the files")
    return indexes[0] if indexes else None


def _unlisted_files(folder: Path) -> list[Path]:
    paths = _visible(folder, "*.safetensors")
    if not paths:
        raise SourceError(f"{folder} holds no safetensors files")
    if any(path.name.startswith("model") for path in paths):  # Mistral ships each model twice, under other names.
        paths = [path for path in paths if not path.name.startswith("consolidated")]
    series: dict[tuple[str, int], int] = {}
    for match in filter(None, (_SHARD.fullmatch(path.name) for path in paths)):
        key = (match[1], int(match[3]))
        series[key] = series.get(key, 0) + 1
    for (stem, total), found in series.items():
        if found < total:
            raise SourceError(f"{folder} has only {found} of the {total} shards named {stem}-*-of-*.safetensors")
    return paths


def _read_weight_map(index: Path) -> dict[str, set[str]]:
    """The names in each shard."""
    try:
        if index.stat().st_size > 4 * MAX_HEADER_BYTES:
            raise ValueError(f"larger than the limit of {4 * MAX_HEADER_BYTES:,} bytes")
        document = json.loads(index.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"{index}: cannot be read as JSON: {error}") from error
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise SourceError(f"{index}: needs a 'weight_map' from tensor names to file names")
    listed: dict[str, set[str]] = {}
    for name, shard in weight_map.items():
        listed.setdefault(shard, set()).add(name)
    shards: dict[str, set[str]] = {}
    for shard, names in listed.items():
        path = PureWindowsPath(shard)  # Takes both kinds of separator.
        if path.anchor or ".." in path.parts:
            raise SourceError(f"{index}: the entry {shard!r} of tensor {min(names)!r} leaves the folder")
        shards.setdefault(path.as_posix(), set()).update(names)
    return shards
