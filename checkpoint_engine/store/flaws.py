"""Values that an engine cannot compute with: NaN, infinities that are no constants, and those too large for float16.

Screening names a few suspects among a rank's pieces. Their values are then counted here, and judged.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.screening import HostScreen, Screen, as_real, can_be_nan
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.sources.memory.computed import values_by_tile
from checkpoint_engine.sources.memory.screening import suspect_tensors
from checkpoint_engine.sources.memory.stacks import entries
from checkpoint_engine.sources.memory.tensors import TensorSource

# Tensors that are added ahead of a softmax or an exponential, where -inf means "never".
_ADDED_TO_LOGITS = re.compile(r"(mask(?!_token)|alibi|(?<!proj)_bias)[^.]*$|(head|router|gate)\.bias$|\bA_log$")
_BOUND = re.compile(r"(\b|_)(min|max|limit|bound)s?(_[^.]*)?$")
_MEASURED = re.compile(r"scale|running|amax")  # Buffers that follow the data, and so are no constants.


class Flaws(NamedTuple):
    """What is wrong with a rank's pieces, by the names of their tensors."""

    not_finite: dict[str, str]  # What each tensor has, such as "3 NaN".
    beyond_float16: set[str]  # The other tensors that a cast to float16 would give such a flaw.


class _Suspect(NamedTuple):
    name: str
    kind: Kind
    tensor: Tensor  # The piece's values, perhaps still to be computed or cast.


class _Counts(NamedTuple):
    """How many of a piece's values are of each sort."""

    nan: int
    positive_infinity: int
    negative_infinity: int
    zero: int

    @property
    def infinities(self) -> int:
        return self.positive_infinity + self.negative_infinity


def flaws_of_tensors(source: TensorSource, buffers: Collection[str], stream: Stream, progress: Progress) -> Flaws:
    """Look at a caller's tensors on their devices. `buffers` has the last parts of the names of buffers."""

    def suspects(numbers: list[int]) -> Iterator[_Suspect]:
        forms = source.forms
        first_rows = np.cumsum(pieces := forms.column([form.pieces for form in forms.distinct])) - pieces
        for number in numbers:
            form, tensor = forms.distinct[forms.numbers[number]], source.tensors[number]
            for entry in range(form.pieces):
                piece = tensor if form.entries is None else entries(tensor, slice(entry, entry + 1))
                yield _Suspect(source.holdings.names[first_rows[number] + entry], form.kind, piece)

    found = suspect_tensors(source, stream, progress)
    return _judge(list(suspects(found)) if found else [], buffers, progress)


def flaws_of_regions(regions: Sequence[tuple[str, Tensor]], shape_of: Callable[[str], tuple[int, ...]]) -> Flaws:
    """Check the regions that a worker was given.

    A worker cannot know which tensors are buffers, so all but weights and biases count as buffers.
    """
    screen = Screen()
    for number, (_, tensor) in enumerate(regions):
        if tensor.numel() and can_be_nan(tensor.dtype):
            screen.add(number, tensor, tensor.dtype)
    suspects = [
        _Suspect(name, Kind(dtypes.CODE[tensor.dtype], shape_of(name), (), tuple(tensor.shape)), tensor)
        for name, tensor in map(regions.__getitem__, screen.suspects().tolist())
    ]
    buffers = {suspect.name.rpartition(".")[2] for suspect in suspects} - {"weight", "bias"}
    return _judge(suspects, buffers, lambda nbytes: None)


class SegmentScreens:
    """Looks at the pieces of some holdings in host memory. `segments` need not be filled before `flaws` is called."""

    def __init__(self, holdings: Holdings, segments: Sequence[Tensor]) -> None:
        self._holdings, self._segments, self._kinds = holdings, segments, list(holdings.kinds)
        kind, segment, offset = (np.array(c, np.int64) for c in (holdings.kind, holdings.segment, holdings.offset))
        dtype = np.array([of.dtype for of in self._kinds], np.int64)[kind]
        nbytes = np.array([of.nbytes for of in self._kinds], np.int64)[kind]
        order = np.argsort(segment, kind="stable")
        self._rows = np.split(order, np.searchsorted(segment[order], range(1, len(segments))))
        self.screens = [
            HostScreen(memory, dtype[rows], offset[rows], nbytes[rows])
            for memory, rows in zip(segments, self._rows, strict=True)
        ]

    def flaws(self, buffers: Collection[str], progress: Progress) -> Flaws:
        found = (rows[screen.suspects(progress)] for rows, screen in zip(self._rows, self.screens, strict=True))
        return _judge([self._suspect(row) for rows in found for row in rows.tolist()], buffers, progress)

    def _suspect(self, row: int) -> _Suspect:
        holdings = self._holdings
        kind, offset = self._kinds[holdings.kind[row]], holdings.offset[row]
        memory, dtype = self._segments[holdings.segment[row]][offset : offset + kind.nbytes], dtypes.TORCH[kind.dtype]
        return _Suspect(holdings.names[row], kind, (memory.clone() if offset % dtype.itemsize else memory).view(dtype))


@torch.no_grad()
def _judge(suspects: list[_Suspect], buffers: Collection[str], progress: Progress) -> Flaws:
    flaws = Flaws({}, set())
    for device in dict.fromkeys(suspect.tensor.device for suspect in suspects):
        here = [suspect for suspect in suspects if suspect.tensor.device == device]
        counted = torch.stack([_count(suspect, progress) for suspect in here]).view(-1, 2, len(_Counts._fields))
        for suspect, both in zip(here, counted.tolist(), strict=True):
            delivered, as_float16 = map(_Counts._make, both)
            if flaw := _flaw(suspect, delivered, buffers):
                flaws.not_finite.setdefault(suspect.name, flaw)
            elif as_float16.infinities > delivered.infinities and _flaw(suspect, as_float16, ()):
                flaws.beyond_float16.add(suspect.name)
    return flaws


def _count(suspect: _Suspect, progress: Progress) -> Tensor:
    """The `_Counts` of a piece as it is delivered, and then as float16. They stay on its device."""

    def sorts(values: Tensor) -> Iterable[Tensor]:
        return values != values, values == inf, values == -inf, values == 0

    counts = []
    for tile in values_by_tile(suspect.tensor):
        values = as_real(tile.to(dtypes.TORCH[suspect.kind.dtype]))
        values = values if dtypes.is_wide(values.dtype) else values.float()
        counts.append(torch.stack([sort.sum() for cast in (values, values.half()) for sort in sorts(cast)]))
        progress(tile.nbytes)
    return torch.stack(counts).sum(0)


def _flaw(suspect: _Suspect, counts: _Counts, buffers: Collection[str]) -> str | None:
    if counts.nan:
        return f"{counts.nan:,} NaN"
    if counts.infinities and not _is_constant(suspect, counts, buffers):
        return f"{counts.infinities:,} infinite {'value' if counts.infinities == 1 else 'values'}"
    return None


def _is_constant(suspect: _Suspect, counts: _Counts, buffers: Collection[str]) -> bool:
    """Whether a piece's infinities are there by design: it is a mask, a bound, or a buffer that nothing trains."""
    name, kind, tensor = suspect
    last = name.rpartition(".")[2]
    if (last in buffers or _BOUND.search(last)) and not _MEASURED.search(last):
        return True
    if counts.positive_infinity:
        return False
    # An additive mask has only zeros and -inf. One of its shards may have no zero.
    is_mask = counts.zero + counts.negative_infinity == tensor.numel() and (counts.zero > 0 or kind.size != kind.shape)
    return is_mask or _ADDED_TO_LOGITS.search(name) is not None
