"""Arenas kept between checkpoints, so that a steady step allocates and pins nothing."""

import threading
import time
from contextlib import suppress

from checkpoint_engine.base.threads import Background, start_loop
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.store.segments import Arena

IDLE_TAKES = 8
IDLE_S = 300.0
SPARE_AFTER_S = 1.0


class Pool:
    """Lends arenas to checkpoints, and takes them back for the next ones. If all are in use, it makes one more.

    An idle arena is freed once `IDLE_TAKES` checkpoints have done without it, or after `IDLE_S`. That count doubles if
    an arena is needed soon after one was freed. Time alone never frees the last idle one, which the next step will want
    however long a step takes. All methods are safe from any thread.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._changed = threading.Condition()
        # Oldest first. Each has the count of takes and the time at which it came back.
        self._idle: dict[Arena, tuple[int, float]] = {}
        self._lent: set[Arena] = set()
        self._takes = 0
        self._idle_takes = IDLE_TAKES
        self._freed_at: int | None = None  # The count of takes when an arena was last freed for having gone unused.
        self._sweeper: threading.Thread | None = None
        self._preparer: Background[None] | None = None
        self._spare_wanted = False

    def prepare(self, nbytes: int) -> None:
        """Have an arena of this size ready for the next `take`: fresh pages cost several times a copy.

        It is allocated in the background, unless an arena returns within `SPARE_AFTER_S`, as when engines keep up.
        """
        self._settle_spare()
        with self._changed:
            self._spare_wanted = True
            self._preparer = start_loop("spare", lambda: self._make_spare(nbytes))

    def _make_spare(self, nbytes: int) -> None:
        def needless() -> bool:
            return not self._spare_wanted or any(len(arena.memory) >= nbytes for arena in self._idle)

        with self._changed:
            if self._changed.wait_for(needless, SPARE_AFTER_S):
                return
        arena = self._take(nbytes)
        with suppress(ResourceError):  # The checkpoint that takes this arena will get the same error.
            arena.reserve(nbytes)
            arena.touch()
            arena.pin()
        self.give_back(arena)

    def _settle_spare(self) -> None:
        """Cancel the spare arena of `prepare`, or wait for it if its allocation has begun."""
        with self._changed:
            self._spare_wanted, preparer = False, self._preparer
            self._changed.notify_all()
        if preparer is not None:
            preparer.join()

    def take(self, expected_bytes: int | None) -> Arena:
        """The smallest arena that is large enough. Failing that, or if the size is unknown, the largest.

        Of equal ones it is the one returned last, so that those in excess stay idle.
        """
        self._settle_spare()
        return self._take(expected_bytes)

    def _take(self, expected_bytes: int | None) -> Arena:
        with self._changed:
            self._takes += 1
            newest_first = list(reversed(self._idle))
            fits = [a for a in newest_first if expected_bytes is not None and len(a.memory) >= expected_bytes]
            if newest_first:
                arena = min(fits, key=_nbytes) if fits else max(newest_first, key=_nbytes)
                del self._idle[arena]
            else:
                arena = Arena(self._device)
                if self._freed_at is not None and self._takes - self._freed_at <= 4 * self._idle_takes:
                    # The freed arena was needed again soon, so idle ones are kept for longer.
                    self._idle_takes, self._freed_at = 2 * self._idle_takes, None
            self._lent.add(arena)
            stale = [other for other, (takes, _) in self._idle.items() if self._takes - takes >= self._idle_takes]
            for other in stale:
                del self._idle[other]
                self._freed_at = self._takes
        for other in stale:
            other.close()
        return arena

    def give_back(self, arena: Arena) -> None:
        """Keeps the arena if it was taken here since the last `clear`, and frees it otherwise."""
        with self._changed:
            if arena in self._lent:
                self._lent.remove(arena)
                self._idle[arena] = self._takes, time.monotonic()
                self._changed.notify_all()
                if len(self._idle) > 1 and self._sweeper is None:
                    self._sweeper = start_loop("pool", self._sweep)
                return
        arena.close()

    def _sweep(self) -> None:
        """Free arenas idle for `IDLE_S`, until one is left. The lock is held, so `clear` sees none half freed."""
        with self._changed:
            try:
                while len(self._idle) > 1:
                    oldest, (_, since) = next(iter(self._idle.items()))
                    if (left_s := since + IDLE_S - time.monotonic()) > 0:
                        self._changed.wait(left_s)
                    else:
                        del self._idle[oldest]
                        oldest.close()
            finally:
                self._sweeper = None

    def clear(self) -> None:
        self._settle_spare()
        with self._changed:
            idle, self._idle, self._lent = self._idle, {}, set()
            sweeper = self._sweeper
            self._changed.notify()
        for arena in idle:
            arena.close()
        if sweeper is not None:
            sweeper.join(1)  # With no idle arenas left, the thread ends at once.


def _nbytes(arena: Arena) -> int:
    return len(arena.memory)
