"""The regions of a checkpoint's tensors that one worker asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import zstandard

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, ProtocolError
from checkpoint_engine.layout.boxes import padded
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.regions import Region

Slices = tuple[slice, ...] | slice | None
Regions = Slices | list[Slices]
"""One region of a tensor, or a list of them. A list of nothing but slices is one region, as a tuple of them is."""


def several(regions: Regions) -> TypeGuard[list[Slices]]:
    return isinstance(regions, list) and not all(isinstance(part, slice) for part in regions)


@dataclass(frozen=True, eq=False)
class Want:
    """Distinct regions of tensors, sorted by tensor."""

    tensor: Ints
    start: Ints
    size: Ints

    @classmethod
    def everything(cls, catalogue: Catalogue) -> "Want":
        return cls(np.arange(len(catalogue)), np.zeros_like(catalogue.shape), catalogue.shape)

    @classmethod
    def of(cls, catalogue: Catalogue, wanted: Mapping[str, Regions]) -> "Want":
        regions = []
        for number, (name, given) in zip(catalogue.find(wanted).tolist(), wanted.items(), strict=True):
            for slices in given if several(given) else [given]:
                spans = _spans(name, slices, catalogue.shapes[number])
                regions.append((number, Region(tuple(span.start for span in spans), tuple(map(len, spans)))))
        return cls.of_regions(catalogue, regions)

    @classmethod
    def of_regions(cls, catalogue: Catalogue, regions: Iterable[tuple[int, Region]]) -> "Want":
        """Each region with its tensor's number."""
        rows, width = sorted(set(regions)), catalogue.shape.shape[1]
        return cls(
            np.array([tensor for tensor, _ in rows], np.int64),
            padded([region.start for _, region in rows], width, 0),
            padded([region.size for _, region in rows], width, 1),
        )

    def take(self, rows: Any) -> "Want":
        return Want(self.tensor[rows], self.start[rows], self.size[rows])

    @cached_property
    def encoded(self) -> bytes:
        """The want, compressed. Layers and experts repeat their regions, so 140,000 regions come to a few kilobytes."""
        steps = np.diff(self.tensor, prepend=0)
        return zstandard.compress(wire.pack(wire.Message(), step=steps, start=self.start, size=self.size), 1)

    @classmethod
    def decode(cls, blob: bytes, catalogue: Catalogue) -> "Want":
        """An empty blob means the whole checkpoint."""
        if not blob:
            return cls.everything(catalogue)
        try:
            if zstandard.frame_content_size(blob) > wire.MAX_MESSAGE_BYTES:
                raise ProtocolError("a worker's want is too large")
            packed = zstandard.decompress(blob)
        except zstandard.ZstdError as error:
            raise ProtocolError(f"malformed want: {error}") from None
        _, columns = wire.unpack(packed, wire.Message, step=1, start=2, size=2)
        want = cls(np.cumsum(columns["step"]), columns["start"], columns["size"])
        if not catalogue.holds(want.tensor, want.start, want.size) or not _ascending(
            np.column_stack([want.tensor, want.start, want.size])
        ):
            raise ProtocolError("a worker asked for regions that the checkpoint does not have")
        return want


def fragment_mask(catalogue: Catalogue, assembled: Iterable[int]) -> bytes:
    """A bit for each tensor, which says that a worker takes its regions in fragments. All but `assembled` are set."""
    mask = np.ones(len(catalogue), bool)
    mask[list(assembled)] = False
    return np.packbits(mask).tobytes()


def _ascending(rows: Ints) -> bool:
    """Whether each row comes after the one before it, as tuples compare."""
    steps = np.diff(rows, axis=0)
    return bool((steps[np.arange(len(steps)), (steps != 0).argmax(1)] > 0).all())


def _spans(name: str, slices: Regions, shape: tuple[int, ...]) -> list[range]:
    given = () if slices is None else slices if isinstance(slices, tuple | list) else (slices,)
    parts = [part for part in given if isinstance(part, slice) and part.step in (None, 1)]
    if len(given) > len(shape) or len(parts) < len(given):
        raise MismatchError(f"want[{name!r}] must be at most {len(shape)} slices of step 1, not {slices!r}")
    parts += [slice(None)] * (len(shape) - len(parts))
    for part, length in zip(parts, shape, strict=True):
        if any(bound is not None and abs(bound) > length for bound in (part.start, part.stop)):
            raise MismatchError(f"want[{name!r}] reaches outside the tensor's shape {list(shape)}: {part}")
    return [range(length)[part] for part, length in zip(parts, shape, strict=True)]
