"""Tell what lies at a path, and index it. Registering, reading and inspecting all start here."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from checkpoint_engine.sources.files import candidates, folder, rank_files, safetensors_file, torch_file
from checkpoint_engine.sources.files.chain import index_chain
from checkpoint_engine.sources.files.deltas import Delta
from checkpoint_engine.sources.files.stored import Index, OpenFile


def index_paths(
    paths: list[Path], open_file: Callable[[Path], OpenFile], rank: int, world_size: int | None = None
) -> Iterator[tuple[Path, Index]]:
    """An index for each path; or just one, with the last delta's path, if they are a base and its deltas.

    No tensor is read yet. `open_file` is for the caller to keep track of what to close.
    """
    index_file = partial(_index_file, open_file=open_file, full_shapes=cache(rank_files.full_shapes))
    index = partial(_index_path, index_file=index_file, open_file=open_file, rank=rank, world_size=world_size)
    deltas = {path: delta for path in paths if len(paths) > 1 and (delta := Delta.at(path))}
    if deltas:
        yield index_chain([path for path in paths if path not in deltas], list(deltas.values()), index, open_file)
    else:
        yield from ((path, index(path)) for path in paths)


def _index_file(
    path: Path, open_file: Callable[[Path], OpenFile], full_shapes: Callable[[Path], Mapping[str, tuple[int, ...]]]
) -> Index:
    file = open_file(path)
    opening = os.pread(file.fd, 9, 0)
    by_torch = path.suffix in (".pt", ".pth", ".bin") or opening.startswith(torch_file.ZIP)
    if by_torch and opening[8:] != b"{":  # Some safetensors files have those suffixes too.
        return torch_file.read_index(file)
    index = safetensors_file.read_index(file)
    if not rank_files.OF_DCP_RANK.fullmatch(path.name):
        return index
    shapes = full_shapes(path.parent)
    tensors = [t._replace(kind=t.kind._replace(shape=shapes.get(t.name, t.kind.shape))) for t in index.tensors]
    return index._replace(tensors=tensors)


def _index_path(
    path: Path,
    index_file: Callable[[Path], Index],
    open_file: Callable[[Path], OpenFile],
    rank: int,
    world_size: int | None,
) -> Index:
    if not path.is_dir():
        return index_file(path)
    kind, paths, document = candidates.choose(path)
    match kind:
        case "ranks":
            return rank_files.index_own(paths, index_file, rank, world_size)
        case "dcp":
            from checkpoint_engine.sources.files import dcp_folder  # Importing DCP is slow.

            index = dcp_folder.index_folder(path, open_file)
        case "verl":
            index = rank_files.index_verl(paths, index_file)
        case "index":
            index = folder.index_listed(paths[0], document, index_file)
        case "files":
            index = folder.index_files(paths, index_file)
    return index._replace(divisible=True)
