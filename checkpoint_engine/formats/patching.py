"""Lossless patches from old bytes to new ones, for any dtype. Pure functions of arrays.

A patch covers a list of spans. Elements are compared as unsigned integers, so NaNs are no special case. For the
spans of each width, laid end to end, it holds the gaps between changed elements and the differences, which wrap
around and are zigzagged so that small ones of either sign have zero high bytes. Each byte plane of the two is
compressed by itself.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from checkpoint_engine.errors import ProtocolError

FORMAT = 1
MAX_BYTES = (1 << 32) - 1
"""The most bytes that one patch can cover. Encoding and applying take memory in proportion, so prefer a few MB."""

Bytes = NDArray[np.uint8]

_MAGIC = b"CED"
_WIDTHS = (1, 2, 4, 8)
_GAP = np.dtype("<u4")
_NUMBER = struct.Struct("<I")
_CHUNK = 1 << 19  # Elements scanned at a time, so that the changed ones are picked from the cache.
_COUNTING = np.arange(_CHUNK // 8)
_DENSE = 3  # A span in which more than one in this many elements changed is left out.
_PROBES = np.arange(64) * (5**0.5 - 1) / 2 % 1  # Fractions of a span: evenly spread, but in step with no row length.
# Planes repeat by chance, and such matches cost more than they save. With a tiny table, few are found.
_MOSTLY_HUFFMAN = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


class Patched(NamedTuple):
    """Two runs of bytes of one length. `apply` writes `new`, which may be `old` itself."""

    old: Bytes
    new: Bytes
    itemsize: int


def encode(spans: Sequence[Patched]) -> tuple[list[bool], bytes]:
    """Which spans the patch covers, and the patch, which is smaller than they are. The rest are best sent whole."""
    if sum(len(span.new) for span in spans) > MAX_BYTES:
        raise ValueError("too many bytes for one patch")
    covered, parts = [False] * len(spans), [_MAGIC, bytes([FORMAT])]
    compressor = zstandard.ZstdCompressor(compression_params=_MOSTLY_HUFFMAN)
    for width in _WIDTHS:
        places: list[NDArray[Any]] = []
        steps: list[NDArray[Any]] = []
        passed = 0
        for number, old, new in _of_width(spans, width):
            if found := _changes(old, new, passed):
                covered[number] = True
                places += found[0]
                steps += found[1]
                passed += len(new)
        count = sum(map(len, places))
        parts.append(_NUMBER.pack(count))
        if count:
            gaps = np.diff(np.concatenate([np.zeros(1, _GAP), *places]))
            signed = np.concatenate(steps).view(f"<i{width}")
            for column in (gaps, (signed << 1) ^ (signed >> (8 * width - 1))):
                for frame in _compress_planes(column, compressor):
                    parts += [_NUMBER.pack(len(frame)), frame]
    patch = b"".join(parts)
    if len(patch) >= sum(len(span.new) for span, inside in zip(spans, covered, strict=True) if inside):
        return [False] * len(spans), b""
    return covered, patch


def apply(patch: bytes | memoryview, spans: Sequence[Patched]) -> None:
    """Apply a patch to the `spans` that it covers, given in order. The caller must check digests."""
    reader = _Reader(patch)
    if reader.take(len(_MAGIC)) != _MAGIC:
        raise ProtocolError("malformed delta: it does not start like one")
    if (found := reader.take(1)[0]) != FORMAT:
        raise ProtocolError(
            f"the delta has format {found}, and this release reads format {FORMAT}: upgrade checkpoint-engine"
        )
    for width in _WIDTHS:
        views = [(old, new) for _, old, new in _of_width(spans, width)]
        ends = np.cumsum([0, *(len(new) for _, new in views)])
        count = reader.number()
        if count > ends[-1]:
            raise ProtocolError("malformed delta: it has more changes than there are elements")
        place = reader.column(count, _GAP).astype(np.int64)
        place.cumsum(out=place)
        zigzag = reader.column(count, np.dtype(f"<u{width}"))
        step = (zigzag >> 1) ^ -(zigzag & 1)
        if count and place[-1] >= ends[-1]:
            raise ProtocolError("malformed delta: a change lies beyond the end")
        bounds = np.searchsorted(place, ends).tolist()
        for (old, new), passed, low, high in zip(views, ends.tolist(), bounds, bounds[1:], strict=False):
            np.copyto(new, old)
            at = place[low:high] - passed
            new[at] = new.take(at) + step[low:high]
    if reader.left:
        raise ProtocolError("malformed delta: it goes on after its end")


def _of_width(spans: Sequence[Patched], width: int) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    dtype = np.dtype(f"<u{width}")
    for number, (old, new, itemsize) in enumerate(spans):
        if min(itemsize, _WIDTHS[-1]) == width:
            yield number, old.view(dtype), new.view(dtype)


def _changes(old: NDArray[Any], new: NDArray[Any], passed: int) -> tuple[list[Any], list[Any]] | None:
    """The positions and the differences of the changed elements, by chunk. None if too many elements changed."""
    if len(new) >= _CHUNK // 8:  # A long span that is nearly all new is not worth reading.
        probes = (_PROBES * len(new)).astype(np.int64)
        if np.count_nonzero(old.take(probes) != new.take(probes)) > 0.75 * len(probes):
            return None
    places, steps, allowed = [], [], len(new) // _DENSE
    for low in range(0, len(new), _CHUNK):
        before, after = old[low : low + _CHUNK], new[low : low + _CHUNK]
        at = _places(before != after, allowed)
        if at is None:
            return None
        allowed -= len(at)
        steps.append(after.take(at) - before.take(at))
        places.append(at.astype(_GAP) + _GAP.type(passed + low))
    return places, steps


def _places(mask: NDArray[np.bool_], most: int) -> NDArray[Any] | None:
    """As `nonzero`; None if there are too many.

    Unless over a tenth of the mask is set, `nonzero` mispredicts a branch for each hit. So a sparse mask is searched by
    words, then by bytes, then by bits, which keeps the share of hits high at each level.
    """
    if len(mask) >= _CHUNK // 8 and not len(mask) % 32:
        words = np.packbits(mask, bitorder="little").view(np.uint32)
        word = (words != 0).nonzero()[0]
        if len(word) < 0.95 * len(words):
            octets = words.take(word).view(np.uint8)
            octet = (octets != 0).nonzero()[0]
            bit = np.unpackbits(octets.take(octet), bitorder="little").view(bool).nonzero()[0]
            # What to add to an index into the hits of one level, to get one into all of it.
            word -= _COUNTING[: len(word)]
            word <<= 2
            octet += word.take(octet >> 2)
            octet -= _COUNTING[: len(octet)]
            octet <<= 3
            bit += octet.take(bit >> 3)
            return bit if len(bit) <= most else None
    return mask.nonzero()[0] if np.count_nonzero(mask) <= most else None


def _compress_planes(column: NDArray[Any], compressor: zstandard.ZstdCompressor) -> Iterator[bytes]:
    """Compress each byte plane, least significant first. A plane of zeros takes no bytes."""
    used = int(np.bitwise_or.reduce(column))
    for plane in range(column.itemsize):
        yield compressor.compress((column >> 8 * plane).astype(np.uint8).data) if used >> 8 * plane & 255 else b""


class _Reader:
    """Takes the fields of a patch in order, and refuses one that ends early."""

    def __init__(self, patch: bytes | memoryview) -> None:
        self.left = memoryview(patch)
        self._decompressor = zstandard.ZstdDecompressor()

    def take(self, nbytes: int) -> memoryview:
        if nbytes > len(self.left):
            raise ProtocolError("malformed delta: it ends early")
        taken, self.left = self.left[:nbytes], self.left[nbytes:]
        return taken

    def number(self) -> int:
        return int(_NUMBER.unpack(self.take(_NUMBER.size))[0])

    def column(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        column = np.zeros(count, dtype)
        for plane in range(dtype.itemsize if count else 0):
            if frame := self.take(self.number()):
                try:
                    if zstandard.frame_content_size(frame) != count:
                        raise ProtocolError("malformed delta: a plane has the wrong length")
                    data = np.frombuffer(self._decompressor.decompress(frame), np.uint8)
                except zstandard.ZstdError as error:
                    raise ProtocolError(f"malformed delta: {error}") from None
                column |= np.left_shift(data, 8 * plane, dtype=dtype)
        return column
