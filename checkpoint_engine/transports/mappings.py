"""Other processes' segments, kept mapped from one update to the next: mapping afresh costs as much as a copy."""

import os
from collections import deque
from collections.abc import Callable, Mapping

from checkpoint_engine.base.descriptors import require_descriptors
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.layout.copies import RING

MAX_DESCRIPTORS = 200  # In one datagram; Linux takes 253.
_KEPT_UPDATES = 4  # A pool takes turns between a few arenas.


class Mappings:
    def __init__(self) -> None:
        self._updates: deque[dict[Handle, host.Mapping]] = deque(maxlen=_KEPT_UPDATES)

    def open(
        self, handles: Mapping[int, Handle], descriptors: Callable[[list[int]], list[int]]
    ) -> dict[int, host.Mapping]:
        """Map these segments, reusing recent mappings. `descriptors` opens the others. Users' files are not cached."""
        kept = {handle: mapping for update in self._updates for handle, mapping in update.items()}
        mappings = {number: kept[handle] for number, handle in handles.items() if handle in kept}
        absent = [number for number in handles if number not in mappings]
        if absent:  # A mapping keeps a descriptor, and they come in batches.
            require_descriptors(len(absent) + min(len(absent), MAX_DESCRIPTORS), f"cannot map {len(absent):,} segments")
        for first in range(0, len(absent), MAX_DESCRIPTORS):
            numbers = absent[first : first + MAX_DESCRIPTORS]
            fds = descriptors(numbers)
            try:
                for number, fd in zip(numbers, fds, strict=True):
                    mappings[number] = host.Mapping(fd, handles[number], shared=number == RING)
            finally:
                for fd in fds:
                    os.close(fd)
        self._updates.append({handles[n]: mapping for n, mapping in mappings.items() if not handles[n].users_file})
        return mappings

    def forget_writes(self) -> None:
        """Drop the copy-on-write pages that a loader wrote. Doing so between updates saves the next one the search."""
        for update in self._updates:
            for mapping in update.values():
                mapping.forget_writes()

    def clear(self) -> None:
        self._updates.clear()
