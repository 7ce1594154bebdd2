"""The pieces that one rank holds of one checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from pydantic import NonNegativeInt

from checkpoint_engine.base import wire
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.config import ModelConfig

MAX_TENSORS = 2_000_000
MAX_DIMS = 32


class Kind(NamedTuple):
    """A piece's dtype, full shape and region. A model has few distinct kinds, however many tensors it has."""

    dtype: NonNegativeInt
    shape: tuple[NonNegativeInt, ...]
    start: tuple[NonNegativeInt, ...]
    size: tuple[NonNegativeInt, ...]

    @classmethod
    def whole(cls, dtype: int, shape: tuple[int, ...]) -> "Kind":
        return cls(dtype, shape, (0,) * len(shape), shape)

    @property
    def nbytes(self) -> int:
        return prod(self.size) * int(dtypes.ITEMSIZE[self.dtype])


class _Header(wire.Message):
    names: list[str]
    kinds: list[Kind]
    segments: NonNegativeInt
    config: ModelConfig


@dataclass
class Holdings:
    """A row for each piece. Pieces are stored dense, in row-major order."""

    names: list[str] = field(default_factory=list)
    kind: list[int] = field(default_factory=list)
    segment: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    kinds: dict[Kind, int] = field(default_factory=dict)
    segments: int = 0
    config: ModelConfig = field(default_factory=ModelConfig)

    def number(self, kind: Kind) -> int:
        return self.kinds.setdefault(kind, len(self.kinds))

    def add(self, name: str, kind_number: int, segment: int, offset_bytes: int) -> None:
        self.names.append(name)
        self.kind.append(kind_number)
        self.segment.append(segment)
        self.offset.append(offset_bytes)

    def extend(self, names: Sequence[str], kind_numbers: Iterable[int], offsets_bytes: Iterable[int]) -> None:
        """Add many pieces of the first segment."""
        self.names += names
        self.kind += kind_numbers
        self.segment += [0] * len(names)
        self.offset += offsets_bytes

    def encode(self) -> bytes:
        header = _Header.model_construct(
            names=self.names, kinds=list(self.kinds), segments=self.segments, config=self.config
        )
        return wire.pack(header, kind=self.kind, segment=self.segment, offset=self.offset)

    @classmethod
    def decode(cls, blob: bytes) -> "Holdings":
        header, columns = wire.unpack(blob, _Header, kind=1, segment=1, offset=1)
        kind, segment, offset = columns["kind"], columns["segment"], columns["offset"]
        kinds = {kind: number for number, kind in enumerate(header.kinds)}
        if (
            len(header.names) != len(kind)
            or len(kinds) != len(header.kinds)
            or not all(map(_is_sound, kinds))
            or ((kind < 0) | (kind >= len(kinds)) | (offset < 0)).any()
            or ((segment < 0) | (segment >= header.segments)).any()
        ):
            raise ProtocolError("malformed table of pieces")
        return cls(
            header.names, kind.tolist(), segment.tolist(), offset.tolist(), kinds, header.segments, header.config
        )


def _is_sound(kind: Kind) -> bool:
    return (
        kind.dtype < len(dtypes.NAMES)
        and len(kind.shape) == len(kind.start) == len(kind.size) <= MAX_DIMS
        and prod(max(1, length) for length in kind.shape) < 1 << 56
        and all(low + count <= full for full, low, count in zip(*kind[1:], strict=True))
    )
