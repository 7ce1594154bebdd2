"""Index a Hugging Face model folder."""

import json
import os
import re
from collections.abc import Callable
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.errors import SourceError, VerificationError, name_some
from checkpoint_engine.formats.saved import INDEX, KEY, WORK, Saved
from checkpoint_engine.layout.shares import deal_runs
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.safetensors_file import MAX_HEADER_BYTES
from checkpoint_engine.sources.stored import Index, Stored

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def index_folder(folder: Path, index_file: Callable[[Path], Index]) -> Index:
    """The tensors that the folder's index lists or, without one, those of all its weights' files."""
    index = _find_index(folder)
    if index is None:
        files = [index_file(path) for path in _unlisted_files(folder)]
        outline = {key: node for file in files for key, node in file.outline.items()}
        return Index([tensor for file in files for tensor in file.tensors], outline=outline, version=files[0].version)
    document = read_json(index)
    saved = Saved.within(document, index)
    if saved and saved.base is not None:
        raise without_base(folder, saved)
    tensors, unlisted = [], 0
    shards = {} if saved and document.get("weight_map") == {} else _weight_map(document, index)
    for shard, names in sorted(shards.items()):
        if not (folder / shard).exists():
            raise SourceError(f"{folder / shard} is missing, but {index.name} lists it")
        file = index_file(folder / shard)
        if saved and file.version != saved.version:
            raise VerificationError(
                f"{folder / shard} is damaged or has been replaced: it has version {file.version}, and {index.name} "
                f"{saved.version}. To use a folder that was edited on purpose, remove metadata.{KEY} from its index"
            )
        listed = [tensor for tensor in file.tensors if tensor.name in names]
        unlisted += len(file.tensors) - len(listed)
        if absent := sorted(map(repr, names - {tensor.name for tensor in listed})):
            raise SourceError(f"{folder / shard} lacks {name_some(absent)}, which {index.name} says it holds")
        tensors += listed
    if saved is None:
        return Index(tensors)
    complete = not unlisted and len(shards) == len(saved.files)
    return Index(tensors, read_outline(folder, saved), saved.version, complete_save=complete)


def without_base(folder: Path, saved: Saved) -> SourceError:
    return SourceError(
        f"{folder} is a delta from version {saved.base}: name the folders that lead up to it as well, "
        "or register it with that checkpoint as base="
    )


def find_saved(folder: Path) -> Saved | None:
    return Saved.within(read_json(folder / INDEX), folder / INDEX) if (folder / INDEX).is_file() else None


def read_outline(folder: Path, saved: Saved) -> nesting.Outline:
    if saved.state is None:
        return {}
    outline = read_json(folder / saved.state)
    try:
        return {key: nesting.outline(nesting.restore(node), key, lambda name, _: name) for key, node in outline.items()}
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise SourceError(f"{folder / saved.state}: not an outline of nested state: {error}") from None


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > 4 * MAX_HEADER_BYTES:
            raise ValueError(f"larger than the limit of {4 * MAX_HEADER_BYTES:,} bytes")
        if not path.is_file():
            raise ValueError("not a regular file")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"{path}: cannot be read as JSON: {error}") from error


def fingerprint(folder: Path, tensors: list[Stored]) -> str:
    """Equal on ranks that may divide the reading.

    Hosts can each have their own files at one path, so samples of the bytes count too.
    """
    files = list(dict.fromkeys(tensor.file for tensor in tensors))
    samples = [os.pread(file.fd, 4096, file.nbytes * part // 8) for file in files for part in range(8)]
    places = [(tensor.name, tensor.kind, tensor.offset_bytes) for tensor in tensors]
    return wire.digest(str(folder.resolve()), json.dumps(places), *samples)


def share(tensors: list[Stored], position: int, count: int) -> list[Stored]:
    """The tensors that fall to one of `count` readers, in the files' order."""
    if count == 1:
        return tensors
    holders = deal_runs([tensor.name for tensor in tensors], [tensor.nbytes for tensor in tensors], count)
    return list(compress(tensors, holders == position))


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
    if not indexes and not _visible(folder, "*.safetensors"):
        indexes = _visible(folder, "pytorch_model.bin.index.json")
    return indexes[0] if indexes else None


def _unlisted_files(folder: Path) -> list[Path]:
    if _visible(folder, "*.safetensors") and any(folder.glob(f"{WORK}*")):
        raise SourceError(f"{folder} holds only what an unfinished save left")
    paths = _visible(folder, "*.safetensors") or _visible(folder, "pytorch_model.bin")
    if not paths:
        raise SourceError(f"{folder} holds no safetensors files, nor a checkpoint of DCP or of torch.save")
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


def _weight_map(document: Any, index: Path) -> dict[str, set[str]]:
    """The names in each shard."""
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
