"""Notice writes to a trainer's tensors while they are being published, as far as torch's version counters show them."""

from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter, ne, not_

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError

_version = attrgetter("_version")


class WriteGuard:
    """Remembers the versions of tensors from the moment that each is watched."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []

    def watch(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        counted = list(map(not_, map(Tensor.is_inference, tensors)))  # An inference tensor has no version counter.
        self._names += compress(names, counted)
        self._tensors += compress(tensors, counted)
        self._versions += map(_version, compress(tensors, counted))

    def require_unchanged(self) -> None:
        for name in compress(self._names, map(ne, map(_version, self._tensors), self._versions)):
            raise SourceError(f"tensor {name!r} was written to while publish was reading it")


def await_writes(devices: Iterable[torch.device]) -> None:
    """Wait for all work that is queued on the GPUs among these devices: an optimiser's step may be, on any stream."""
    for gpu in {device for device in devices if device.type == "cuda"}:
        torch.cuda.synchronize(gpu)
