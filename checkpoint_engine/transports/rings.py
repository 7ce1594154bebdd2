"""The life of a ring: the memory in which buckets are put together for a worker."""

import logging
from concurrent.futures import Future
from typing import Any, NamedTuple

from checkpoint_engine.base.process import Process
from checkpoint_engine.devices.interface import Buffer, Device

logger = logging.getLogger(__name__)


class _Parked(NamedTuple):
    ring: Buffer
    jobs: "list[Future[Any]]"
    worker: Process | None


class Rings:
    """The ring that is in use, and those of failed updates that cannot be freed yet."""

    def __init__(self, device: Device, mem_fraction: float | None = None) -> None:
        self.current: Buffer | None = None
        self.device = device
        self.mem_fraction = mem_fraction  # Overrides `PS_MEM_FRACTION`.
        self._parked: list[_Parked] = []

    @property
    def held_bytes(self) -> int:
        return self.current.handle.nbytes if self.current else 0

    def free_bytes(self, wanted_bytes: int) -> int:
        return self.held_bytes + self.device.free_bytes(wanted_bytes - self.held_bytes)

    def acquire(self, nbytes: int) -> Buffer | None:
        if not nbytes:
            return None
        if self.current is not None and self.current.handle.nbytes < nbytes:
            self._free()
        self.current = self.current or self.device.allocate(nbytes)
        return self.current

    def release(self) -> None:
        """Call this when the worker has closed the ring."""
        if not self.device.keeps_ring:
            self._free()

    def abandon(self, jobs: "list[Future[Any]]", worker: Process | None) -> None:
        """Give up the ring after a failure. GPU memory is freed only once `jobs` have ended and `worker` has let go."""
        if self.current is not None and self.current.handle.on_gpu:
            self._parked.append(_Parked(self.current, jobs, worker))
            self.current = None
        self._free()
        self.sweep()

    def sweep(self, returned: Process | None = None) -> None:
        """Free the rings that are safe by now. A worker that has `returned` for another update has let go."""
        parked, self._parked = self._parked, []
        for ring, jobs, worker in parked:
            if worker is not None and (worker == returned or worker.dead):
                worker = None
            if worker is None and all(job.done() for job in jobs):
                ring.close()
            else:
                self._parked.append(_Parked(ring, jobs, worker))

    def _free(self) -> None:
        ring, self.current = self.current, None
        if ring is not None:
            ring.close()

    def close(self) -> None:
        self._free()
        self.sweep()
        for parked in self._parked:
            logger.warning(
                "%d bytes of GPU memory stay allocated: a worker may have them open",
                parked.ring.handle.nbytes,
            )
