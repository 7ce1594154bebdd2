"""A checkpoint on disk, opened to read any region of any tensor."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import describe
from checkpoint_engine.layout.regions import blocks, common, relative, runs, whole
from checkpoint_engine.layout.tiling import Region, tile
from checkpoint_engine.sources import torch_file
from checkpoint_engine.sources.formats import index_path
from checkpoint_engine.sources.safetensors_file import OpenFile, Stored

_THREADS = 8
_SMALL_BYTES = 1 << 16  # Reading less than this costs less than handing it to a thread.

Read = tuple[int, Callable[[], object]]
"""Its size in bytes, and what does it."""


class Reader:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"a checkpoint's path must be a path, not {path!r}")
        self.path = Path(path).expanduser()
        if not os.path.exists(self.path) or path == "":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        self.files: list[OpenFile] = []
        self.pieces: dict[str, list[Stored]] = {}
        try:
            self.index = index_path(self.path, self._open, _rank())
            for stored in self.index.tensors:
                known = self.pieces.setdefault(stored.name, [])
                if known and (known[0].kind[:2] != stored.kind[:2] or (stored.fill is None and stored.nbytes)):
                    raise SourceError(f"tensor {stored.name!r} is in both {known[0].file.path} and {stored.file.path}")
                known.append(stored)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path) -> OpenFile:
        self.files.append(OpenFile(path))
        return self.files[-1]

    def form(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        if name not in self.pieces:
            raise SourceError(f"{self.path}: its outline names tensor {name!r}, which it lacks")
        kind = self.pieces[name][0].kind
        return dtypes.TORCH[kind.dtype], kind.shape

    def extent(self, name: str) -> Region:
        """The whole tensor, unless this is one rank's file, with its piece of it."""
        shape, (first, *others) = self.form(name)[1], self.pieces[name]
        return whole(shape) if others or self.index.divisible else Region(first.kind.start, first.kind.size)

    def plan(self, name: str, target: Tensor, start: tuple[int, ...]) -> list[Read]:
        """How to fill `target`, which has the tensor's dtype, with the region at `start`."""
        wanted = Region(start, tuple(target.shape))
        found = [(stored, part) for stored in self.pieces[name] if (part := common(Region(*stored.kind[2:]), wanted))]
        if target.numel() and not any(part == wanted for _, part in found):
            inside = [Region(relative(part.start, wanted), part.size) for _, part in found]
            if gap := tile(wanted.size, inside).gap:
                where = describe([low + more for low, more in zip(start, gap.start, strict=True)], gap.size)
                raise SourceError(f"{self.path} lacks region {where} of tensor {name!r}")
        return [read for stored, part in found for read in _reads(stored, part, target, wanted)]

    def run(self, reads: Iterable[Read]) -> None:
        executor = ThreadPoolExecutor(_THREADS, "checkpoint-engine-read")
        try:
            futures = []
            for nbytes, read in reads:
                if nbytes < _SMALL_BYTES:
                    _run(read)
                else:
                    futures.append(executor.submit(_run, read))
            for future in futures:
                future.result()
        finally:
            executor.shutdown(cancel_futures=True)
        for file in self.files:
            if file.current_stamp() != file.stamp:
                raise SourceError(f"{file.path} was rewritten while it was being read")

    def read(self, name: str, region: Region) -> Tensor:
        target = torch.empty(region.size, dtype=self.form(name)[0], device="cpu")
        for _, read in self.plan(name, target, region.start):
            _run(read)
        return target

    def close(self) -> None:
        for file in self.files:
            file.close()


def _rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    text = os.environ.get("RANK", "").strip()
    return int(text) if text.isdecimal() else 0


def _run(read: Callable[[], object]) -> None:
    with torch.inference_mode():  # Lets any tensor be written, on any thread.
        read()


def _reads(stored: Stored, part: Region, target: Tensor, wanted: Region) -> Iterator[Read]:
    for block in blocks(part, target.itemsize) if stored.fill is None else [part]:
        view = target if block == wanted else torch_file.region(target, relative(block.start, wanted), block.size)
        start = relative(block.start, Region(*stored.kind[2:]))
        yield prod(block.size) * target.itemsize, partial(stored.fill or partial(_fill, stored), view, start)


def _fill(stored: Stored, target: Tensor, start: tuple[int, ...]) -> None:
    direct = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
    dense = target if direct else torch.empty(target.shape, dtype=target.dtype, device="cpu")
    memory = as_bytes(dense).numpy().data
    offsets, length = runs(Region(start, tuple(target.shape)), stored.kind.size, target.itemsize)
    for number, offset in enumerate(offsets):
        stored.file.read_into(memory[number * length : (number + 1) * length], stored.offset_bytes + offset)
    if not direct:
        torch_file.copy(target, dense)


def as_bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
