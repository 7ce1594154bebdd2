"""The tensors that a conversion reads besides its argument. They decide whether its trace holds at a later step."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves


class Outside:
    """Tracks which plain tensors a conversion created. Any other tensor that it reads is `in` this collection."""

    def __init__(self) -> None:
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._read: dict[int, ref[Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return type(tensor) is not Tensor or tensor.untyped_storage() not in self._made

    def note_made(self, result: Any) -> Any:
        self._made.update(leaf.untyped_storage() for leaf in tree_leaves(result) if type(leaf) is Tensor)
        return result

    def note_read(self, tensor: Tensor) -> None:
        if tensor in self:
            self._read[id(tensor)] = ref(tensor)

    def guard(self) -> "Guard":
        """Guards the tensors that outlive the run. Any other, such as one read from a file, cannot change."""
        return Guard(tensor for read in self._read.values() if (tensor := read()) is not None)


class Guard:
    """Tells whether the tensors that a trace read from elsewhere are unchanged.

    Indices are small, so they are compared with copies. Weights, such as a second model's, always count as changed.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._copies = [(ref(tensor), None if tensor.is_floating_point() else tensor.clone()) for tensor in tensors]

    @property
    def holds(self) -> bool:
        pairs = ((read(), copy) for read, copy in self._copies)
        return all(
            now is not None and then is not None and torch.equal(now.to(then.device), then) for now, then in pairs
        )
