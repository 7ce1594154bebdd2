"""How large buckets and the ring may be, for the memory that is free."""

from typing import NamedTuple

import numpy as np

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.layout import ring as sizing
from checkpoint_engine.layout.demand import Totals
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.transports.rings import Rings


class Budget(NamedTuple):
    """The memory that one process may use for the ring of one load."""

    totals: Totals
    settings: Settings
    rings: Rings
    reserve_bytes: int = 0  # What the worker's loader may need of the free memory.
    free_bytes: int = sizing.UNLIMITED

    def measured(self) -> "Budget":
        """This budget with `free_bytes` read from the device, which is slow."""
        # Torch's caches are emptied only if even small buckets would not fit, since a trainer pays to refill them.
        small = sizing.bucket_bytes(self.totals.total_bytes, sizing.UNLIMITED, self.settings.bucket_bytes)
        needed = sizing.STAGES * max(small, self.totals.largest_bytes)
        return self._replace(free_bytes=self.rings.free_bytes(int(needed / self._fraction) + self.reserve_bytes))

    @property
    def limit_bytes(self) -> int:
        return int(self._fraction * self.free_bytes)

    @property
    def room_bytes(self) -> int:
        """The memory that the ring is sized for. It takes more, up to `limit_bytes`, only for a large tensor."""
        return sizing.room_bytes(self.limit_bytes, self.free_bytes - self.reserve_bytes)

    @property
    def _fraction(self) -> float:
        return self.rings.mem_fraction or self.settings.mem_fraction

    @property
    def bucket_bytes(self) -> int:
        on_gpu = self.rings.device.torch_device.type != "cpu"
        return sizing.bucket_bytes(self.totals.total_bytes, self.room_bytes, self.settings.bucket_bytes, on_gpu)

    def ring_bytes(self, bucket_bytes: int) -> int:
        return sizing.ring_budget_bytes(self.totals.largest_bytes, bucket_bytes, self.room_bytes)

    def require_room_for(self, plan: Plan) -> None:
        if plan.ring_bytes > self.limit_bytes:
            name = self.totals.layout.catalogue.names[np.argmax(self.totals.bundle_bytes)]
            raise ResourceError(
                f"tensor {name!r} needs a ring of {plan.ring_bytes:,} bytes, but only {self.limit_bytes:,} may be used "
                f"on {self.rings.device.torch_device} (PS_MEM_FRACTION={self._fraction:g} of what is free). "
                "Free some memory on that device, or raise PS_MEM_FRACTION"
            )
