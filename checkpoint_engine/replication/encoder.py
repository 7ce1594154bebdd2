"""How a source rank sends each block of a request: not at all, in a patch, or whole."""

import os
import threading
from contextlib import ExitStack
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.formats import patching
from checkpoint_engine.replication.blocks import BlockIndex, CheckpointBlocks
from checkpoint_engine.replication.messages import Encoding, Extent

_MOST_CORES = 8
_LOCKS = 1021


class Encoded(NamedTuple):
    digests: list[int]
    encodings: list[Encoding]
    patch: bytes


class Encoder:
    """Encodes blocks for any number of threads, a few at a time. Equal requests are hashed and encoded once."""

    def __init__(self, index: BlockIndex, rank: int) -> None:
        self._index, self._rank = index, rank
        self._cores = threading.Semaphore(min(_MOST_CORES, len(os.sched_getaffinity(0))))
        self._locks = [threading.Lock() for _ in range(_LOCKS)]  # By a request's first block.
        self._keeping = threading.Lock()

    def encode(
        self, blocks: CheckpointBlocks, extents: list[Extent], bases: list[int | None], patch_share: float
    ) -> Encoded:
        """The arguments are those of a `BlockRequest`."""
        with self._locks[hash(tuple(extents[:1])) % _LOCKS], self._cores:
            digests = list(map(blocks.digest, extents))
            plain = [
                Encoding.WHOLE if base is None else Encoding.SAME if base == digest else Encoding.NO_BASE
                for digest, base in zip(digests, bases, strict=True)
            ]
            if patch_share and Encoding.NO_BASE in plain:
                key = wire.digest(repr((extents, bases)))
                encodings, patch = blocks.patches.get(key) or self._patch(blocks, extents, bases, plain, key)
                rows = zip(extents, encodings, strict=True)
                covered_bytes = sum(extent.nbytes for extent, encoding in rows if encoding is Encoding.PATCHED)
                if len(patch) <= patch_share * covered_bytes:
                    return Encoded(digests, encodings, patch)
        return Encoded(digests, plain, b"")

    def _patch(
        self, blocks: CheckpointBlocks, extents: list[Extent], bases: list[int | None], plain: list[Encoding], key: str
    ) -> tuple[list[Encoding], bytes]:
        """Look for each base among the rank's other checkpoints. The patch is kept under `key`."""
        encodings, spans = list(plain), dict[int, patching.Patched]()
        with ExitStack() as cleanup:
            for gathered in self._index.with_parts():
                lacking = [row for row, encoding in enumerate(encodings) if encoding is Encoding.NO_BASE]
                other = self._index.lease(gathered, cleanup) if lacking else None
                if other is None or other is blocks:
                    continue
                if any(file.changed for file in (gathered.checkpoint.open_files if gathered.checkpoint else [])):
                    continue
                counterparts = blocks.layout.piece_counterparts(other.layout)
                for row in lacking:
                    new = extents[row]
                    old = Extent(counterparts.item(new.piece), *new[1:])
                    if (
                        old.piece >= 0
                        and other.layout.owner[old.piece] == self._rank
                        and other.digest(old) == bases[row]
                    ):
                        encodings[row] = Encoding.WHOLE
                        spans[row] = patching.Patched(
                            other.data(old), blocks.data(new), blocks.layout.itemsize.item(new.piece)
                        )
            if not spans:
                return encodings, b""
            covered, patch = patching.encode([spans[row] for row in sorted(spans)])
        for row, inside in zip(sorted(spans), covered, strict=True):
            encodings[row] = Encoding.PATCHED if inside else Encoding.WHOLE
        with self._keeping:
            if blocks.patch_bytes + len(patch) <= blocks.nbytes:  # Joiners with many bases could fill any memory.
                blocks.patches[key] = encodings, patch
                blocks.patch_bytes += len(patch)
        return encodings, patch
