"""Index a safetensors file. The library of that name does not tell where in a file the tensors lie."""

import os
import stat
from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from checkpoint_engine.errors import SourceError
from checkpoint_engine.formats.saved import KEY
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import MAX_DIMS, Kind

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

_Count = Annotated[int, Field(ge=0, lt=1 << 56, strict=True)]


class _Described(BaseModel):
    dtype: str
    shape: tuple[_Count, ...] = Field(max_length=MAX_DIMS)
    data_offsets: tuple[_Count, _Count]


class _Header(BaseModel):
    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, _Described] = Field(init=False)
    metadata: dict[str, str] | None = Field(None, alias="__metadata__")


class OpenFile:
    """A file held open, so that it stays the same file if its path is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO must not wait for a writer.
        except OSError as error:
            raise SourceError(f"{path}: {error.strerror}") from error
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            self.close()
            raise SourceError(f"{path}: not a regular file")
        self.stamp = self.current_stamp()

    @property
    def nbytes(self) -> int:
        return self.stamp[0]

    @property
    def alias(self) -> str:
        """For libraries that want a path."""
        return f"/proc/self/fd/{self.fd}"

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    def restamp(self) -> None:
        """Accept a new time of change, though not a new size."""
        if self.fd >= 0:
            self.stamp = self.nbytes, self.current_stamp()[1]

    def check_unchanged(self) -> None:
        if self.current_stamp() != self.stamp:
            raise SourceError(
                f"{self.path} was rewritten or truncated in place after it was registered. "
                "Register it again; to replace a file safely, write a new one and rename it"
            )

    def read_into(self, target: memoryview, offset_bytes: int) -> None:
        while len(target):
            try:
                count = os.preadv(self.fd, [target], offset_bytes)
            except OSError as error:
                raise SourceError(f"{self.path}: {error.strerror}") from error
            if not count:
                raise SourceError(f"{self.path} was truncated while it was being read")
            target, offset_bytes = target[count:], offset_bytes + count

    def read(self, offset_bytes: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self.read_into(memoryview(data), offset_bytes)
        return data

    def unlink(self) -> None:
        """Remove the path, unless it has come to name another file."""
        try:
            if os.path.samestat(self.path.stat(), os.fstat(self.fd)):
                self.path.unlink()
        except FileNotFoundError:
            pass  # Another rank named it too.
        except OSError as error:
            raise SourceError(f"cannot remove {self.path}: {error.strerror}") from error

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class Stored(NamedTuple):
    """A piece in a file. It lies there dense, unless it has a `fill`."""

    name: str
    kind: Kind
    file: OpenFile
    offset_bytes: int
    nbytes: int
    fill: Callable[[Tensor, tuple[int, ...]], object] | None = None  # From the region that starts there in the piece.


class Index(NamedTuple):
    tensors: list[Stored]  # In the file's order.
    metadata: Mapping[str, str] = {}
    outline: Mapping[str, Any] = {}
    version: str | None = None
    divisible: bool = False  # Whether ranks that name it read a share each.


def read_index(file: OpenFile, delta: bool = False) -> Index:
    try:
        return _read_index(file, delta)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise SourceError(f"{file.path}: malformed safetensors header{where}: {first['msg']}") from None
    except _Malformed as error:
        raise SourceError(f"{file.path}: {error}") from None


class _Malformed(Exception):
    pass


def _read_index(file: OpenFile, delta: bool) -> Index:
    opening = os.pread(file.fd, 256, 0)
    header_bytes = int.from_bytes(opening[:8], "little")
    if len(opening) < 8 or header_bytes > MAX_HEADER_BYTES:
        raise _Malformed(
            not_weights(opening)
            or f"not a safetensors file: its header claims {header_bytes:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    data_at = 8 + header_bytes
    if data_at > file.nbytes:
        raise _Malformed(f"truncated: its header alone takes {data_at:,} bytes, but it has {file.nbytes:,}")
    header = _Header.model_validate_json(file.read(8, header_bytes))

    tensors, kinds, end = [], {}, 0
    for name, entry in sorted(header.__pydantic_extra__.items(), key=lambda pair: pair[1].data_offsets):
        if (form := (entry.dtype, entry.shape)) not in kinds:
            kind = _kind(name, entry)
            kinds[form] = kind, kind.nbytes
        kind, nbytes = kinds[form]
        low, high = entry.data_offsets
        if high - low != nbytes:
            raise _Malformed(f"tensor {name!r} needs {nbytes:,} bytes for its shape, but is given {high - low:,}")
        if low != end:
            raise _Malformed(f"tensor {name!r} {'overlaps another' if low < end else 'follows a gap'}")
        tensors.append(Stored(name, kind, file, data_at + low, nbytes))
        end = high
    if data_at + end != file.nbytes:
        trouble = "truncated" if data_at + end > file.nbytes else "trailing bytes"
        raise _Malformed(f"{trouble}: its header describes {data_at + end:,} bytes, but it has {file.nbytes:,}")
    metadata = header.metadata or {}
    if f"{KEY}.base" in metadata and not delta:
        raise _Malformed("part of a delta: register its folder, with base=")
    return Index(tensors, metadata, version=metadata.get(f"{KEY}.version"))


def _kind(name: str, entry: _Described) -> Kind:
    if entry.dtype not in dtypes.CODE_BY_NAME:
        raise _Malformed(f"tensor {name!r} has dtype {entry.dtype}, which this release of torch lacks")
    shape = entry.shape
    if prod(max(1, length) for length in shape) >= 1 << 56:
        raise _Malformed(f"tensor {name!r} has an impossible shape, {list(shape)}")
    if entry.dtype == "F4":
        if not shape or shape[-1] % 2:
            raise _Malformed(f"tensor {name!r} is F4 of shape {list(shape)}; torch needs an even last dimension")
        shape = (*shape[:-1], shape[-1] // 2)
    return Kind.whole(dtypes.CODE_BY_NAME[entry.dtype], shape)


def not_weights(opening: bytes) -> str | None:
    """What a file that starts so is instead, if that is plain to see."""
    text = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the weights: run `git lfs pull`"
    if text.startswith(b"<"):
        return "an HTML or XML page, not the weights: the download probably failed"
    if len(opening) < 8:
        return f"truncated: it has only {len(opening)} bytes"
    return None
