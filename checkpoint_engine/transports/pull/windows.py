"""The life of one process's window, and how large it may be."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.transports.pull.window import Window

logger = logging.getLogger(__name__)

NewWindow = Callable[[Device, int], Window]

_LEAVING_S = 0.5  # How long readers get to let go after a failure.
_SMALL_RING_BYTES = 256 << 20  # Torch's caches are emptied only if less than this is free.


class Windows:
    """The window that is in use, and earlier ones that a reader or a stuck copy still keeps from being freed."""

    def __init__(self, device: Device, new_window: NewWindow, mem_fraction: float | None = None) -> None:
        self.current: Window | None = None
        self.device = device
        self._new_window, self._mem_fraction = new_window, mem_fraction
        self._refusal: str | None = None  # The error of an earlier failure to create a window.
        self._retired: list[tuple[Window, list[Future[Any]]]] = []

    def room_bytes(self, settings: Settings, reserve_bytes: int = 0) -> int:
        """What the ring may take, if a loader needs `reserve_bytes` beside it."""
        held_bytes = len(self.current.ring) if self.current else 0
        free_bytes = held_bytes + self.device.free_bytes(_SMALL_RING_BYTES + reserve_bytes - held_bytes)
        limit_bytes = int((self._mem_fraction or settings.mem_fraction) * free_bytes)
        return sizing.room_bytes(limit_bytes, free_bytes - reserve_bytes)

    def acquire(self, nbytes: int) -> Window:
        if self.current is not None and len(self.current.ring) < nbytes:
            self.retire()
        self.sweep()
        try:
            self.current = self.current or self._create(nbytes)
        except ResourceError as error:
            self._refusal = str(error)
            raise
        return self.current

    def _create(self, nbytes: int) -> Window:
        if nbytes > (free_bytes := self.device.free_bytes(nbytes)):
            where = self.device.torch_device
            raise ResourceError(
                f"the largest step needs a ring of {nbytes:,} bytes, but {where} has {free_bytes:,} free"
            )
        with torch.inference_mode(False):  # Other threads could not write to a tensor made in inference mode.
            return self._new_window(self.device, nbytes)

    def acquire_for_probe(self) -> Window:
        """A tiny window for a probe.

        This raises if a full-size window has failed before, as under a low `ulimit -l`, since the tiny one could work
        and so mislead.
        """
        if self._refusal is not None:
            raise ResourceError(self._refusal)
        return self.acquire(0)

    def release(self) -> None:
        """Call this when a load or a probe has ended well."""
        if self.current is not None and not self.current.is_kept:
            self.retire()

    def retire(self, jobs: "Iterable[Future[Any]]" = ()) -> None:
        """Free the current window once its readers have left and these jobs, which write to it, have ended."""
        window, self.current = self.current, None
        if window is not None:
            self._retired.append((window, list(jobs)))
        self.sweep()

    def sweep(self, patiently: bool = False) -> None:
        deadline = Deadline(_LEAVING_S if patiently else 0)
        while True:
            for entry in list(self._retired):
                window, jobs = entry
                if window.withdraw() and all(job.done() for job in jobs):
                    self._retired.remove(entry)
                    window.close()
            if not self._retired or deadline.expired:
                return
            time.sleep(0.005)

    def close(self) -> None:
        self.retire()
        self.sweep(patiently=True)
        for window, _ in self._retired:
            logger.warning("%d bytes of GPU memory stay allocated: a worker may have them open", len(window.ring))
