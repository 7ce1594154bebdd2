"""What a rank and its writer tell each other. An order is a verb and file descriptors; long data goes in memfds."""

import mmap
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from checkpoint_engine.base import wire
from checkpoint_engine.layout.boxes import Boxes
from checkpoint_engine.layout.regions import Part
from checkpoint_engine.layout.tiling import Region

MAX_FDS = 200  # In one message.

Verb = Literal["begin", "hold", "prepare", "write", "commit", "clear", "end"]
Progress = Callable[[], None]


class Job(wire.Message):
    folder: str  # As `os.fsencode` has it, in hex: a path need not be valid Unicode.
    extra_files: list[str]  # Likewise.
    token: str  # Tells this save from all others.
    rank: int
    world_size: int
    version: str
    base: str | None  # Its version.
    shard_bytes: int

    @property
    def path(self) -> Path:
        return decode_path(self.folder)

    @property
    def tag(self) -> str:
        """Is in the name of each file, so that a save never writes to one of the save before."""
        return f"{''.join(filter(str.isalnum, self.version))[:8]}-{self.token}"


def encode_path(path: Path) -> str:
    return os.fsencode(path).hex()


def decode_path(text: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(text)))


class Reply(wire.Message):
    done: bool  # If not, it is a sign of progress.
    error_type: str | None = None
    error: str = ""


class Names(wire.Message):
    names: list[str]
    dtypes: list[str]  # By code.


class Numbering(wire.Message):
    first_segment: int  # The number, in the layout, of this rank's first.


class Tensors:
    """A layout, and one rank's segments, in a process without torch."""

    def __init__(self, catalogue: bytes, pieces: bytes, segment_fds: Sequence[int]) -> None:
        header, columns = wire.unpack(catalogue, Names, dtype=1, itemsize=1, ndim=1, shape=2)
        self.names = header.names
        self.dtypes = [header.dtypes[code] for code in columns["dtype"].tolist()]
        self.itemsize, self.shape = columns["itemsize"], columns["shape"]
        self.shapes = [
            tuple(row[:ndim]) for row, ndim in zip(self.shape.tolist(), columns["ndim"].tolist(), strict=True)
        ]
        numbering, boxes = wire.unpack(
            pieces, Numbering, tensor=1, owner=1, segment=1, offset=1, start=2, size=2, stride=2
        )
        self.pieces = Boxes(**boxes)
        self.segments = {
            number: memoryview(mmap.mmap(fd, 0, prot=mmap.PROT_READ))
            for number, fd in enumerate(segment_fds, numbering.first_segment)
            if os.fstat(fd).st_size
        }

    @cached_property
    def regions(self) -> list[Region]:
        """Of each piece."""
        ndims = [len(self.shapes[tensor]) for tensor in self.pieces.tensor.tolist()]
        rows = zip(ndims, self.pieces.start.tolist(), self.pieces.size.tolist(), strict=True)
        return [Region(tuple(start[:ndim]), tuple(size[:ndim])) for ndim, start, size in rows]

    def part(self, row: int) -> Part:
        """One of this rank's pieces."""
        memory = self.segments[self.pieces.segment.item(row)]
        return Part.of(self.regions[row], memory, self.pieces.offset.item(row), self.pieces.stride[row].tolist())
