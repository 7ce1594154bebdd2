"""How large buckets are, and where in the ring each one's slot lies."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

STAGES = 3
"""The pipeline's stages are copying in, broadcasting and loading. Each works on its own slot."""

SPACING_SHARE = 1 / 8
"""The most by which a slot grows when its parts are spaced evenly."""

UNLIMITED = 1 << 62

_RING_BYTES = 1 << 30
_MIN_BUCKET_BYTES = 1 << 26
_MAX_GPU_BUCKET_BYTES = 1 << 32


def room_bytes(limit_bytes: int, spare_bytes: int) -> int:
    """The memory that the ring may take: what the loader leaves spare, within the limit.

    The spare memory counts as at least three small buckets, since an engine may still free some.
    """
    return min(limit_bytes, max(spare_bytes, STAGES * _MIN_BUCKET_BYTES))


def bucket_bytes(total_bytes: int, room_bytes: int, setting_bytes: int | None, on_gpu: bool = False) -> int:
    """Choose the bucket size. Small buckets fill and drain the pipeline sooner, and large ones have less overhead.

    A GPU copies so fast that the cost of each step counts for more: a loader call, a collective and their waits.
    """
    wanted = min(max(total_bytes // 64, _MIN_BUCKET_BYTES), _RING_BYTES // STAGES)
    if on_gpu:  # The ring leaves a quarter of the room to the loader.
        wanted = max(wanted, min(total_bytes // 16, _MAX_GPU_BUCKET_BYTES, _steady(room_bytes) // (STAGES + 1)))
    return max(1, min(setting_bytes or wanted, _steady(room_bytes) // STAGES))


def ring_budget_bytes(largest_bytes: int, bucket: int, room_bytes: int) -> int:
    return min(max(_RING_BYTES, STAGES * bucket, STAGES * largest_bytes), _steady(room_bytes))


def lone_slot_bytes(room_bytes: int) -> int:
    """The most that a slot may take if it is the only one in use. It leaves a quarter of the room to the loader."""
    return _steady(room_bytes) // (STAGES + 1) * STAGES


def _steady(nbytes: int) -> int:
    """Round down by at most an eighth, so that a flicker in free memory does not change the plan."""
    shift = max(0, nbytes.bit_length() - 4)
    return nbytes >> shift << shift


class Slot(NamedTuple):
    offset_bytes: int
    nbytes: int
    after: int  # This many steps must have finished before the slot is written.


def place(sizes: Sequence[int], budget_bytes: int) -> list[Slot]:
    """Give each step the lowest free offset in the ring.

    With a small budget fewer steps overlap, and a step that exceeds the budget runs alone.
    """
    capacity = min(budget_bytes, STAGES * max(sizes, default=0))
    live: deque[tuple[int, int, int]] = deque()
    slots = []
    after = 0
    for step, nbytes in enumerate(sizes):
        offset = 0
        while nbytes and live:
            offset = 0
            for low, high in sorted(span[1:] for span in live):
                if offset + nbytes > low:
                    offset = high
            if offset + nbytes <= capacity and len(live) <= STAGES:
                break
            after, offset = live.popleft()[0] + 1, 0
        if nbytes:
            live.append((step, offset, offset + nbytes))
        slots.append(Slot(offset, nbytes, after))
    return slots
