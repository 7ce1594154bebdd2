"""A fast first look for NaN, infinities and values too large for float16.

It names *suspects*: every tensor that has such a value, and perhaps a few that have none. Bytes are read once, nothing
is allocated for each element, and a GPU is waited for once.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import group_starts, spans

CACHED_BYTES = 512 << 10
"""So many bytes stay in a core's cache from one operation to the next."""
FLOAT16_MAX = torch.finfo(torch.float16).max


def can_be_nan(dtype: torch.dtype) -> bool:
    return dtype.is_complex or (dtype.is_floating_point and dtype is not dtypes.TORCH.get(dtypes.NAMES.index("F4")))


def as_real(values: Tensor) -> Tensor:
    """The same numbers, with a complex one as two."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _nan_is_least(dtype: torch.dtype) -> bool:
    """Whether the dtype's NaN has the bits of a negative zero, which read as the least signed integer."""
    return str(dtype).endswith("fnuz")


def _is_suspect(values: Tensor, limit: float) -> Any:
    return (~(values.double().abs() <= limit)).numpy()


class Screen:
    """Screens tensors on the devices where they lie, on the current streams."""

    def __init__(self) -> None:
        self._extremes: dict[tuple[torch.device, torch.dtype, float], tuple[list[int], list[Tensor]]] = {}

    def add(self, key: int, values: Tensor, cast: torch.dtype) -> None:
        """Screen a non-empty tensor that will be cast to `cast`. Several may have one key."""
        values = as_real(values)
        if values.itemsize > 1:
            pair = values.aminmax()
            found = [pair.min, pair.max]
        else:  # Torch has no reductions of 8-bit floats, but their bits order them by magnitude within each sign.
            least, greatest = values.view(torch.int8).aminmax()
            found = [(least if _nan_is_least(values.dtype) else greatest).view(torch.uint8)]
            found.append(values.view(torch.uint8).amax())
        limit = min(FLOAT16_MAX, torch.finfo(cast).max)
        keys, extremes = self._extremes.setdefault((values.device, values.dtype, limit), ([], []))
        keys.append(key)
        extremes += found

    def suspects(self) -> Ints:
        """The keys of the suspects, in order."""
        found = [np.empty(0, np.int64)]
        for (device, dtype, limit), (keys, extremes) in self._extremes.items():
            with torch.autocast(device.type, enabled=False):
                suspect = _is_suspect(torch.stack(extremes).cpu().view(dtype), limit)
            found.append(np.array(keys)[suspect.reshape(-1, 2).any(1)])
        return np.unique(np.concatenate(found))


class _Block(NamedTuple):
    """The pieces of one dtype within `CACHED_BYTES` of memory."""

    end_bytes: int
    signed: Any  # The memory up to that end, as integers of the dtype's width.
    unsigned: Any
    reduce_signed: Callable[..., object]
    bounds: Ints  # Where each piece starts and ends, but for the last end. So every other result is of a gap.
    signed_results: Any
    unsigned_results: Any


class _Extremes(NamedTuple):
    """The results of all blocks of one dtype."""

    dtype: torch.dtype
    rows: Ints
    signed: Any
    unsigned: Any


class HostScreen:
    """Screens dense pieces in a segment of host memory. Its work in Python grows with their bytes, not their number.

    A float's bits order it by magnitude within its sign, with NaN last. So the greatest signed integer and the greatest
    unsigned one are a piece's extremes.
    """

    def __init__(self, memory: Tensor, dtype: Ints, offset_bytes: Ints, nbytes: Ints) -> None:
        """Each argument after `memory` has an entry for each piece. The memory is not read yet."""
        self._extremes: list[_Extremes] = []
        blocks: list[_Block] = []
        for code in np.flatnonzero(np.bincount(dtype)).tolist():
            if can_be_nan(found := dtypes.TORCH[code]):
                real = found.to_real() if found.is_complex else found
                rows = np.flatnonzero((dtype == code) & (nbytes > 0))
                rows = rows[np.argsort(offset_bytes[rows], kind="stable")]
                skew = offset_bytes[rows] % real.itemsize  # A file need not align its tensors.
                for alike in (rows[skew == value] for value in np.flatnonzero(np.bincount(skew))):
                    blocks += self._cut(memory.numpy(), real, alike, offset_bytes[alike], nbytes[alike])
        self._blocks = deque(sorted(blocks, key=lambda block: block.end_bytes))

    def _cut(self, memory: Any, dtype: torch.dtype, rows: Ints, offset_bytes: Ints, nbytes: Ints) -> Iterable[_Block]:
        width = dtype.itemsize
        skew, per_block = int(offset_bytes[0]) % width, CACHED_BYTES // width
        signed = memory[skew : skew + (len(memory) - skew) // width * width].view(f"i{width}")
        unsigned = signed.view(f"u{width}")
        low, high = offset_bytes // width, (offset_bytes + nbytes) // width
        piece, block = spans(low // per_block, (high - 1) // per_block + 1)
        low, high = np.maximum(low[piece], block * per_block), np.minimum(high[piece], (block + 1) * per_block)
        bounds = np.column_stack([low, high]).reshape(-1)
        results = np.zeros(len(bounds), signed.dtype), np.zeros(len(bounds), unsigned.dtype)
        self._extremes.append(_Extremes(dtype, rows[piece], *results))
        reduce = (np.minimum if _nan_is_least(dtype) else np.maximum).reduceat
        firsts = 2 * group_starts(block)
        lasts = np.append(firsts[1:], len(bounds)) - 1
        for at, end in zip(map(slice, firsts.tolist(), lasts.tolist()), bounds[lasts].tolist(), strict=True):
            yield _Block(
                skew + end * width, signed[:end], unsigned[:end], reduce, bounds[at], results[0][at], results[1][at]
            )

    def advance(self, end_bytes: int) -> None:
        """Screen what lies before `end_bytes`. This is far cheaper while those bytes are still in the cache."""
        blocks = self._blocks
        while blocks and blocks[0].end_bytes <= end_bytes:
            _, signed, unsigned, reduce_signed, bounds, signed_results, unsigned_results = blocks.popleft()
            reduce_signed(signed, bounds, 0, None, signed_results)
            np.maximum.reduceat(unsigned, bounds, 0, None, unsigned_results)

    def suspects(self, progress: Progress) -> Ints:
        """Screen all that is left. Returns the positions of the suspects among the pieces, in order."""
        while self._blocks:
            self.advance(self._blocks[0].end_bytes)
            progress(1)
        found = [np.empty(0, np.int64)]
        for dtype, rows, *both in self._extremes:
            for results in both:
                values = torch.from_numpy(results.view(np.uint8)).view(dtype)[::2]
                found.append(rows[_is_suspect(values, FLOAT16_MAX)])
        return np.unique(np.concatenate(found))
