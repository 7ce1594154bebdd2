"""Names under which a caller gave the same memory, as a state dict does for tied weights."""

from collections.abc import Sequence
from itertools import compress, count

import numpy as np
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.sources.shards import Piece

_MOST_NAMES = 128  # All ranks are told the aliases. A name that is left out is only compared by its values.


class GivenTensors:
    """Every tensor that a rank was given, even if another replica keeps it. They are held so no address is reused."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._regions: dict[int, object] = {}  # By row, for the tensors that are pieces.

    def add_whole(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        self._names += names
        self._tensors += tensors

    def add_piece(self, name: str, piece: Piece) -> None:
        self._regions[len(self._names)] = piece.offset, piece.full_shape
        self.add_whole([name], [piece.tensor])

    def aliases(self) -> dict[str, str]:
        """Map each name whose pieces are the same memory as an earlier name's to that earlier name."""
        tensors, all_plain = self._tensors, set(map(type, self._tensors)) <= set(PLAIN_TENSORS)
        addresses = np.fromiter(map(Tensor.data_ptr if all_plain else _address, tensors), np.int64, len(tensors))
        ordered = np.sort(addresses)
        repeated = ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)]
        candidates = {self._names[row] for row in np.flatnonzero(np.isin(addresses, repeated))[:_MOST_NAMES].tolist()}
        memory: dict[str, list[object]] = {}
        for row in compress(count(), map(candidates.__contains__, self._names)) if candidates else ():
            memory.setdefault(self._names[row], []).append((_identity(tensors[row]), self._regions.get(row)))
        firsts: dict[object, str] = {}
        return {name: first for name, key in memory.items() if (first := firsts.setdefault(tuple(key), name)) != name}


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in PLAIN_TENSORS else id(tensor)


def _identity(tensor: Tensor) -> object:
    if type(tensor) not in PLAIN_TENSORS:
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view
