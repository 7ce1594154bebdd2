"""Index a safetensors file. The library of that name does not tell where in a file the tensors lie."""

import json
import os
from functools import cached_property, partial
from math import prod
from operator import index
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from checkpoint_engine.errors import SourceError, VerificationError
from checkpoint_engine.formats.saved import FORMAT, KEY
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import MAX_DIMS, Kind
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources.files.stored import Index, OpenFile, SavedDigest, StoredPiece

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

_Count = Annotated[int, Field(ge=0, lt=1 << 56, strict=True)]


class _HeaderEntry(TypedDict):
    """One tensor's entry in the header. It is a TypedDict, since a pydantic model costs several times as much."""

    dtype: str
    shape: Annotated[tuple[_Count, ...], Field(max_length=MAX_DIMS)]
    data_offsets: tuple[_Count, _Count]


class _DcpOffsets(TypedDict):
    saved_offsets: tuple[_Count, ...]


_DCP_OFFSETS = "DCP_SHARDING_INFO"
_OFFSETS = TypeAdapter(dict[str, _DcpOffsets])


class _SafetensorsHeader(BaseModel):
    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, _HeaderEntry] = Field(init=False)
    metadata: dict[str, str] | None = Field(None, alias="__metadata__")


class _SavedDigests:
    """The digests in the header of a shard that `save` wrote. They are parsed when first needed."""

    def __init__(self, file: OpenFile, text: str) -> None:
        self._file, self._text = file, text

    @cached_property
    def _listed(self) -> Any:
        return json.loads(self._text)

    def of(self, name: str, shape: tuple[int, ...]) -> list[SavedDigest]:
        whole = Region.whole(shape)
        try:
            listed = self._listed[name]
            # Most tensors have one digest for the whole.
            if len(listed) == 1 and listed[0][:2] == [list(whole.start), list(shape)] and all(shape):
                return [SavedDigest(name, whole, listed[0][2])]
            found = [
                SavedDigest(name, Region(tuple(map(index, start)), tuple(map(index, size))), digest)
                for start, size, digest in listed
            ]
            if all(len(one.region.start) == len(shape) and whole.contains(one.region) for one in found) and (
                sum(one.region.numel for one in found) == whole.numel
            ):
                return found
        except (LookupError, TypeError, ValueError, RecursionError):
            pass
        raise VerificationError(
            f"{self._file.path} is damaged: its digests of tensor {name!r} are missing or malformed"
        )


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
    header = _SafetensorsHeader.model_validate_json(file.read(8, header_bytes))
    metadata = header.metadata or {}
    if f"{KEY}.base" in metadata and not delta:
        raise _Malformed("part of a delta: name its folder instead, together with the base's folder or with base=")
    if (found := metadata.get(f"{KEY}.format", str(FORMAT))) != str(FORMAT):
        raise _Malformed(f"it has format {found}, and this release reads format {FORMAT}: upgrade checkpoint-engine")
    by_save = not delta and any(key.startswith(f"{KEY}.") for key in metadata)
    saved = _SavedDigests(file, metadata.get(f"{KEY}.digests", "")) if by_save else None

    tensors, kinds, end = [], {}, 0
    for name, entry in sorted(header.__pydantic_extra__.items(), key=lambda pair: pair[1]["data_offsets"]):
        if (spec := (entry["dtype"], entry["shape"])) not in kinds:
            kind = _kind(name, *spec)
            kinds[spec] = kind, kind.nbytes
        kind, nbytes = kinds[spec]
        low, high = entry["data_offsets"]
        if high - low != nbytes:
            raise _Malformed(f"tensor {name!r} needs {nbytes:,} bytes for its shape, but is given {high - low:,}")
        if low != end:
            raise _Malformed(f"tensor {name!r} {'overlaps another' if low < end else 'follows a gap'}")
        digests = partial(saved.of, name, kind.shape) if saved else None
        tensors.append(StoredPiece(name, kind, file, data_at + low, nbytes, digests=digests))
        end = high
    if data_at + end != file.nbytes:
        trouble = "truncated" if data_at + end > file.nbytes else "trailing bytes"
        raise _Malformed(f"{trouble}: its header describes {data_at + end:,} bytes, but it has {file.nbytes:,}")
    if _DCP_OFFSETS in metadata:
        offsets = _OFFSETS.validate_json(metadata[_DCP_OFFSETS])
        tensors = [_placed(stored, offsets[stored.name]) if stored.name in offsets else stored for stored in tensors]
    return Index(tensors, version=metadata.get(f"{KEY}.version"))


def _placed(stored: StoredPiece, place: _DcpOffsets) -> StoredPiece:
    """Give a shard that DCP wrote its offset, within the smallest tensor that has room for it."""
    start, size = place["saved_offsets"], stored.kind.size
    if len(start) != len(size):
        raise _Malformed(f"tensor {stored.name!r} has shape {list(size)}, but lies at {list(start)}")
    return stored._replace(kind=stored.kind._replace(shape=Region(start, size).stop, start=start), placed=True)


def _kind(name: str, dtype: str, shape: tuple[int, ...]) -> Kind:
    if dtype not in dtypes.CODE_BY_NAME:
        raise _Malformed(f"tensor {name!r} has dtype {dtype}, which this release of torch lacks")
    if prod(max(1, length) for length in shape) >= 1 << 56:
        raise _Malformed(f"tensor {name!r} has an impossible shape, {list(shape)}")
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise _Malformed(f"tensor {name!r} is F4 of shape {list(shape)}; torch needs an even last dimension")
        shape = (*shape[:-1], shape[-1] // 2)
    return Kind.whole(dtypes.CODE_BY_NAME[dtype], shape)


def not_weights(opening: bytes) -> str | None:
    """Say what a file with these first bytes is, if it is plainly not weights."""
    text = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the weights: run `git lfs pull`"
    if text.startswith(b"<"):
        return "an HTML or XML page, not the weights: the download probably failed"
    if len(opening) < 8:
        return f"truncated: it has only {len(opening)} bytes"
    return None
