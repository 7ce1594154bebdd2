"""A checkpoint on disk, opened by a process that has no server."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.files.indexing import index_paths
from checkpoint_engine.sources.files.reading import plan_reads, read_all
from checkpoint_engine.sources.files.stored import OpenFile, Read, StoredPiece

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Reader:
    """Reads any region of any tensor of one checkpoint: a file, a folder, or the folders of a base and its deltas.

    `plan` checks a request and reads nothing. `run` carries out many plans at once.
    """

    def __init__(self, paths: Paths, verify: bool = True) -> None:
        self._verify = verify
        self.files: list[OpenFile] = []
        self.pieces: dict[str, list[StoredPiece]] = {}
        try:
            indexed = list(index_paths(_existing(paths), self._open, _rank()))
            if len(indexed) != 1:
                raise UsageError(f"a list of paths must be a base and its deltas, not {len(indexed)} other checkpoints")
            self.path, self.index = indexed[0]
            for stored in self.index.tensors:
                known = self.pieces.setdefault(stored.name, [])
                if known and _clash(known[0], stored):
                    raise SourceError(f"tensor {stored.name!r} is in both {known[0].file.path} and {stored.file.path}")
                known.append(stored)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path) -> OpenFile:
        self.files.append(OpenFile(path))
        return self.files[-1]

    def dtype_and_shape(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        if name not in self.pieces:
            raise SourceError(f"{self.path}: its outline names tensor {name!r}, which it lacks")
        kind = self.pieces[name][0].kind
        return dtypes.TORCH[kind.dtype], kind.shape

    def extent(self, name: str) -> Region:
        """The region that can be read of a tensor: all of it, or only one piece if this is one rank's file."""
        shape, (first, *others) = self.dtype_and_shape(name)[1], self.pieces[name]
        return Region.whole(shape) if others or self.index.divisible else first.region

    def plan(self, name: str, target: Tensor, start: tuple[int, ...]) -> list[Read]:
        """The reads that fill `target` with the region at `start`."""
        return plan_reads(self.pieces[name], Region(start, tuple(target.shape)), target, self.path)

    def run(self, reads: Iterable[Read]) -> None:
        read_all(reads, verify=self._verify)
        for file in self.files:
            if file.changed:
                raise SourceError(f"{file.path} was rewritten while it was being read")

    def read(self, name: str, region: Region) -> Tensor:
        target = torch.empty(region.size, dtype=self.dtype_and_shape(name)[0], device="cpu")
        read_all(self.plan(name, target, region.start), verify=self._verify)
        return target

    def close(self) -> None:
        for file in self.files:
            file.close()


def _clash(first: StoredPiece, later: StoredPiece) -> bool:
    """Whether two pieces under one name cannot both be parts of one tensor."""
    if first.kind[:2] != later.kind[:2]:
        return True
    whole = any(piece.kind.size == piece.kind.shape for piece in (first, later))
    return later.fill is None and bool(first.nbytes and later.nbytes) and (whole or first.kind == later.kind)


def _existing(paths: Paths) -> list[Path]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    found = []
    for path in paths if several else [paths]:  # type: ignore[union-attr]
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"a checkpoint's path must be a path, not {path!r}")
        found.append(Path(os.path.expanduser(path)))
        if not os.path.exists(found[-1]) or path == "":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    return list(dict.fromkeys(found))


def _rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    text = os.environ.get("RANK", "").strip()
    return int(text) if text.isdecimal() else 0
