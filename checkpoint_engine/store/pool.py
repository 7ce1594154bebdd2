"""Arenas kept between checkpoints, so that a steady step allocates and pins nothing."""

import threading

from checkpoint_engine.devices.interface import Device
from checkpoint_engine.store.segments import Arena


class Pool:
    """It never waits: if every arena is in use, there is one more."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()  # A lease may end on any thread.
        self._idle: list[Arena] = []
        self._lent: set[Arena] = set()

    def take(self, expected_bytes: int | None) -> Arena:
        """The smallest arena that is large enough. Failing that, or if the size is unknown, the largest."""
        with self._lock:
            self._idle.sort(key=lambda arena: len(arena.memory))
            fits = [a for a in self._idle if expected_bytes is not None and len(a.memory) >= expected_bytes]
            arena = fits[0] if fits else self._idle[-1] if self._idle else Arena(self._device)
            self._idle = [other for other in self._idle if other is not arena]
            self._lent.add(arena)
        arena.used_bytes = 0
        return arena

    def give_back(self, arena: Arena) -> None:
        """Keeps the arena if it was taken here since the last `clear`, and frees it otherwise."""
        with self._lock:
            if arena in self._lent:
                self._lent.remove(arena)
                self._idle.append(arena)
                return
        arena.close()

    def clear(self) -> None:
        with self._lock:
            idle, self._idle, self._lent = self._idle, [], set()
        for arena in idle:
            arena.close()
