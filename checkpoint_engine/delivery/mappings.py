"""Other processes' segments, kept mapped from one update to the next: mapping afresh costs as much as a copy."""

import os
import resource
from collections import deque
from collections.abc import Callable, Mapping

from torch import Tensor

from checkpoint_engine.delivery.messages import MAX_DESCRIPTORS
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.layout.copies import RING

_KEPT_UPDATES = 4  # A pool takes turns between a few arenas.
_FEW_FAULTS = 1024


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Mappings:
    def __init__(self) -> None:
        self._updates: deque[dict[Handle, host.Mapping]] = deque(maxlen=_KEPT_UPDATES)
        self._faults = 0

    def open(self, handles: Mapping[int, Handle], descriptors: Callable[[list[int]], list[int]]) -> dict[int, Tensor]:
        """`descriptors` opens the memories that are not mapped yet. Users' files are not kept."""
        kept = {handle: mapping for update in self._updates for handle, mapping in update.items()}
        for handle in set(handles.values()) & set(kept):
            kept[handle].forget_writes()
        mappings = {number: kept[handle] for number, handle in handles.items() if handle in kept}
        absent = [number for number in handles if number not in mappings]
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
        self._faults = _page_faults()
        return {number: mapping.memory for number, mapping in mappings.items()}

    def shed_writes(self) -> None:
        """After an update, free the pages that a loader wrote. Each cost a fault, so few faults spare the search."""
        if _page_faults() - self._faults > _FEW_FAULTS:
            for mapping in self._updates[-1].values():
                mapping.forget_writes()

    def clear(self) -> None:
        self._updates.clear()
