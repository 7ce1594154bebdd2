"""For `verify=True`: a worker's proof that its own tensors hold what it was given."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import VerificationError, name_some

Write = tuple[Tensor, Tensor, torch.dtype | None]
"""A place in a worker's tensors, the delivered values that go there, and a dtype that they are rounded to first."""


class _Written(NamedTuple):
    name: str
    place: Tensor
    digest: int
    delivered_bytes: int
    may_differ: bool


class ReadBack:
    """Keeps a digest of each write's values, since a bucket's memory is reused.

    All places are read after the last bucket, which also finds one that a later write has overwritten.
    """

    def __init__(self, device: Device, waiter: Waiter) -> None:
        self.proved_bytes = 0
        self._device, self._waiter = device, waiter
        self._written: list[_Written] = []

    def expect(self, writes: Iterable[tuple[str, Write]], may_differ: bool = False) -> None:
        """Each write comes with a name for errors.

        With `may_differ`, the engine may repack the values on their way. A mismatch then only counts as unverified.
        """
        listed = [(name, place, values, cast) for name, (place, values, cast) in writes if place.numel()]
        digests = self._digests(values.to(cast or place.dtype).to(place.dtype) for _, place, values, cast in listed)
        for (name, place, values, _), digest in zip(listed, digests, strict=True):
            self._written.append(_Written(name, place, digest, values.nbytes, may_differ))

    def check(self) -> None:
        """Read back every expected write, and raise if one differs from its digest."""
        listed, self._written, wrong = self._written, [], dict[str, None]()
        for write, digest in zip(listed, self._digests(write.place for write in listed), strict=True):
            if digest == write.digest:
                self.proved_bytes += write.delivered_bytes
            elif not write.may_differ:
                wrong[write.name] = None
        if wrong:
            raise VerificationError(f"the values read back from {name_some(list(wrong))} differ from those written")

    def _digests(self, tensors: Iterable[Tensor]) -> list[int]:
        found: list[int] = self._device.digests(tensors, lambda nbytes: self._waiter.progress()).tolist()
        return found
