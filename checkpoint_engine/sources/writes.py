"""Notice writes to a trainer's tensors while they are being published, as far as torch's version counters show them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError


class WriteGuard:
    """Remembers the versions of tensors from the moment that each is watched."""

    def __init__(self) -> None:
        self._watched: list[tuple[str, Tensor, int]] = []

    def watch(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._watched += [(name, tensor, tensor._version) for name, tensor in tensors if not tensor.is_inference()]

    def require_unchanged(self) -> None:
        for name, tensor, version in self._watched:
            if tensor._version != version:
                raise SourceError(f"tensor {name!r} was written to while publish was reading it")


def await_writes(tensors: Iterable[Tensor]) -> None:
    """Wait for all work that is queued on these tensors' GPUs: an optimiser's step may be, on any stream."""
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(gpu)
