"""Whether patches or whole blocks arrive sooner over one worker's link, by the time that each has taken."""

import threading
from collections import deque
from statistics import median

_SAMPLES = 5
_TRIALS_SHARE = 0.02  # The share of the time that may be spent on trying the slower way again.


class Pace:
    """A patch saves the link's time and costs both sides' cores, so only a measurement can tell which way is faster.

    Each batch is timed from its request until its bytes are verified. A trial of the slower way runs beside batches of
    the faster one, which leave it the link or the cores. So it errs towards a change, which the next batches correct.
    Any thread may call the methods.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples = {patches: deque[float](maxlen=_SAMPLES) for patches in (True, False)}  # Seconds for a byte.
        self._credit_s = 0.0

    def choose_patches(self, nbytes: int) -> bool:
        """Whether to ask for a patch to the next batch, which has so many bytes."""
        with self._lock:
            faster = self._faster()
            if self._credit_s <= self._cost(not faster) * nbytes:
                return faster
            self._credit_s = 0.0
            return not faster

    def record(self, patches: bool, changed_bytes: int, seconds: float) -> None:
        """`changed_bytes` counts the batch's blocks that have changed, whichever way they came."""
        with self._lock:
            if changed_bytes:
                if patches != self._faster():
                    self._samples[patches].clear()  # The link, or the share of weights that change, may differ by now.
                self._samples[patches].append(seconds / changed_bytes)
                self._credit_s += _TRIALS_SHARE * seconds

    def _faster(self) -> bool:
        return self._cost(True) <= self._cost(False)

    def _cost(self, patches: bool) -> float:
        """A way that has never been tried counts as free."""
        return median(self._samples[patches] or [0.0])
