"""Tell what lies at a path, and index it. Registering, reading and inspecting all start here."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from checkpoint_engine.errors import SourceError
from checkpoint_engine.sources import folder, safetensors_file, torch_file
from checkpoint_engine.sources.chain import index_chain
from checkpoint_engine.sources.deltas import Delta
from checkpoint_engine.sources.stored import Index, OpenFile

logger = logging.getLogger(__name__)

_OF_RANK = re.compile(r"checkpoint_(0|[1-9]\d*)\.pt")


def index_paths(
    paths: list[Path], open_file: Callable[[Path], OpenFile], rank: int, world_size: int | None = None
) -> Iterator[tuple[Path, Index]]:
    """An index for each path; or just one, with the last delta's path, if they are a base and its deltas.

    No tensor is read yet. `open_file` is for the caller to keep track of what to close.
    """
    index = partial(_index_path, open_file=open_file, rank=rank, world_size=world_size)
    deltas = {path: delta for path in paths if len(paths) > 1 and (delta := Delta.at(path))}
    if deltas:
        yield index_chain([path for path in paths if path not in deltas], list(deltas.values()), index, open_file)
    else:
        yield from ((path, index(path)) for path in paths)


def _index_path(path: Path, open_file: Callable[[Path], OpenFile], rank: int, world_size: int | None) -> Index:
    def index_file(path: Path) -> Index:
        file = open_file(path)
        opening = os.pread(file.fd, 9, 0)
        by_torch = path.suffix in (".pt", ".pth", ".bin") or opening.startswith(torch_file.ZIP)
        if by_torch and opening[8:] != b"{":  # Safetensors go by those names too.
            return torch_file.read_index(file)
        return safetensors_file.read_index(file)

    if not path.is_dir():
        return index_file(path)
    try:
        names = os.listdir(path)
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}") from error
    if not any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        if ".metadata" in names or any(name.endswith(".distcp") for name in names):
            from checkpoint_engine.sources import dcp_folder  # Importing DCP is slow.

            return dcp_folder.index_folder(path, open_file)._replace(divisible=True)
        if ranks := [int(match[1]) for match in map(_OF_RANK.fullmatch, names) if match]:
            if world_size is not None and max(ranks) >= world_size and rank == 0:
                logger.warning(
                    "%s has files up to rank %d; those from %d on are left out", path, max(ranks), world_size
                )
            return index_file(path / f"checkpoint_{rank}.pt")
    return folder.index_folder(path, index_file)._replace(divisible=True)
