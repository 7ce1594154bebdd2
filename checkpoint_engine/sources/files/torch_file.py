"""Index what `torch.save` wrote. Only torch's weights-only loader opens it, so no code in the file runs."""

import os
import re
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.reading import copy
from checkpoint_engine.sources.files.safetensors_file import not_weights
from checkpoint_engine.sources.files.stored import Index, OpenFile, StoredPiece
from checkpoint_engine.sources.kinds import kind_of
from checkpoint_engine.sources.shards import Piece, is_sharded, shards_of

ZIP = b"PK\x03\x04"


def read_index(file: OpenFile) -> Index:
    state = _load(file)
    if not isinstance(state, Mapping):
        raise SourceError(f"{file.path} holds a {type(state).__name__}, not a dict")
    try:
        return index_state(state, file)
    except (SourceError, RecursionError) as error:
        raise SourceError(f"{file.path}: {error}") from None


def _load(file: OpenFile) -> Any:
    opening = os.pread(file.fd, 256, 0)
    if cause := not_weights(opening):
        raise SourceError(f"{file.path}: {cause}")
    # Files from before torch 1.6 are no archives, and cannot be mapped.
    load = partial(torch.load, file.alias, map_location="cpu", weights_only=True, mmap=opening.startswith(ZIP))
    try:
        try:
            return load()
        except UnpicklingError as error:
            if "torch.distributed" not in str(error):
                raise
            import_module("torch.distributed.tensor")  # This slow import lets the weights-only loader accept DTensors.
            return load()
    except Exception as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise SourceError(f"{file.path} holds a {found[1]}, which only running its code could restore") from error
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise SourceError(f"{file.path}: truncated, or not written by torch.save ({cause})") from error


def index_state(state: Mapping[Any, Any], file: OpenFile) -> Index:
    """Index nested state that was loaded from a file."""
    tensors: dict[str, list[StoredPiece]] = {}

    def take(name: str, value: Any) -> str:
        if name in tensors:
            raise SourceError(f"two tensors are named {name!r} once their keys are joined by dots")
        if isinstance(value, Chunks):
            tensors[name] = [stored._replace(name=name) for stored in value.stored]
        elif is_sharded(value):
            tensors[name] = [
                _stored(name, piece, file)._replace(placed=True) for piece in shards_of(name, value).pieces
            ]
        elif value.is_meta or value.is_nested or value.layout is not torch.strided:
            raise SourceError(f"tensor {name!r} is sparse, nested or without data")
        else:
            tensors[name] = [_stored(name, Piece.whole(value), file)]
        return name

    nodes = {str(key): nesting.outline(value, str(key), take) for key, value in state.items()}
    outline = {key: node for key, node in nodes.items() if node != {"$tensor": key}}
    return Index([stored for pieces in tensors.values() for stored in pieces], outline)


class Chunks:
    """A placeholder, in nested state, for a tensor that is still on disk."""

    __create_write_items__ = None  # Makes it count as a tensor in an outline.

    def __init__(self, stored: list[StoredPiece]) -> None:
        self.stored = stored


def _stored(name: str, piece: Piece, file: OpenFile) -> StoredPiece:
    kind = kind_of(name, piece.tensor.dtype, piece.full_shape, piece.offset, piece.tensor.shape)
    return StoredPiece(name, kind, file, 0, kind.nbytes, partial(_fill, piece.tensor.detach()))


def _fill(source: Tensor, target: Tensor, start: tuple[int, ...]) -> None:
    copy(target, source[Region(start, target.shape).slices])
