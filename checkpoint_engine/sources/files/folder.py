"""Index a Hugging Face model folder."""

import json
import os
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.errors import SourceError, VerificationError, name_some
from checkpoint_engine.formats.saved import INDEX, KEY, Saved
from checkpoint_engine.layout.shares import deal_runs
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.safetensors_file import MAX_HEADER_BYTES
from checkpoint_engine.sources.files.stored import Index, StoredPiece


def index_files(paths: list[Path], index_file: Callable[[Path], Index]) -> Index:
    """The tensors of a folder that has no index."""
    files = [index_file(path) for path in paths]
    outline = {key: node for file in files for key, node in file.outline.items()}
    return Index([tensor for file in files for tensor in file.tensors], outline=outline, version=files[0].version)


def index_listed(index: Path, document: Any, index_file: Callable[[Path], Index]) -> Index:
    """The tensors that a folder's index lists."""
    folder = index.parent
    saved = Saved.within(document, index)
    if saved and saved.base is not None:
        raise without_base(folder, saved)
    tensors, unlisted = [], 0
    shards = {} if saved and document.get("weight_map") == {} else weight_map(document, index)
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


def fingerprint(folder: Path, tensors: list[StoredPiece]) -> str:
    """A digest that is equal on ranks that seem to see the same folder, and so divide the reading.

    Hosts can each have their own files at one path, so samples of the bytes count too.
    """
    files = list(dict.fromkeys(tensor.file for tensor in tensors))
    samples = [os.pread(file.fd, 4096, file.nbytes * part // 8) for file in files for part in range(8)]
    places = [(tensor.name, tensor.kind, tensor.offset_bytes) for tensor in tensors]
    return wire.digest(str(folder.resolve()), json.dumps(places), *samples)


def share(tensors: list[StoredPiece], positions: Sequence[int], count: int) -> list[StoredPiece]:
    """Divide the tensors among `count` readers, and return those of the readers at `positions`, in the files' order."""
    if len(positions) in (0, count):
        return tensors if positions else []
    holders = deal_runs([tensor.name for tensor in tensors], [tensor.nbytes for tensor in tensors], count)
    return list(compress(tensors, np.isin(holders, positions)))


def weight_map(document: Any, index: Path) -> dict[str, set[str]]:
    """The tensor names in each shard file, as an index lists them."""
    mapping = document.get("weight_map") if isinstance(document, dict) else None
    if not mapping or not isinstance(mapping, dict) or not all(isinstance(v, str) for v in mapping.values()):
        raise SourceError(f"{index}: needs a 'weight_map' from tensor names to file names")
    listed: dict[str, set[str]] = {}
    for name, shard in mapping.items():
        listed.setdefault(shard, set()).add(name)
    shards: dict[str, set[str]] = {}
    for shard, names in listed.items():
        path = PureWindowsPath(shard)  # A Windows path accepts both kinds of separator.
        if path.anchor or ".." in path.parts:
            raise SourceError(f"{index}: the entry {shard!r} of tensor {min(names)!r} leaves the folder")
        shards.setdefault(path.as_posix(), set()).update(names)
    return shards
