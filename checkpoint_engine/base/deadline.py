"""Bounds on waiting."""

import time
from collections.abc import Callable
from typing import Protocol

TICK_S = 0.1
"""How often a waiting process looks for dead peers and tells the living that it is still there."""

Progress = Callable[[int], None]
"""Called often during long work, with the number of bytes done since the last call. It may raise to stop it."""


class Deadline:
    """Expires after `seconds` without progress."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._start = time.monotonic()

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._start

    @property
    def left_s(self) -> float:
        return max(0.0, self.seconds - self.waited_s)

    @property
    def expired(self) -> bool:
        return self.waited_s >= self.seconds


class Waiter(Protocol):
    """The owner of a wait, such as a collective call. It supplies the timeout and the heartbeat."""

    timeout_s: float

    def progress(self) -> None:
        """Called at least once a tick. It keeps the waiter's peers waiting, and raises if they have failed."""


def timed_out(what: str, seconds: float) -> str:
    return f"{what} within {seconds:g} s (to wait longer, raise timeout= or PS_TIMEOUT_SECONDS)"
