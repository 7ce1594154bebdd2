"""What a traced tensor is made of, and how each operator that only moves or maps elements changes that."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.models.tracing.geometry import Geometry, TooIntricate

_aten = torch.ops.aten


class Step(NamedTuple):
    """An elementwise operator whose other arguments are scalars."""

    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    @classmethod
    def cast(cls, dtype: torch.dtype) -> "Step":
        return cls(_aten._to_copy.default, (), (("dtype", dtype),))

    def __call__(self, values: Tensor) -> Tensor:
        given = values.clone() if self.function._schema.is_mutable else values
        result: Tensor = self.function(given, *self.args, **dict(self.kwargs))
        return result


class Slot(NamedTuple):
    """One input of a tensor, and what is done to its values on the way."""

    source: str | None  # None for another rank's shard, which an all-gather has brought.
    steps: tuple[Step, ...] = ()


class Origin(NamedTuple):
    geometry: Geometry
    slots: tuple[Slot, ...]

    def then(self, step: Step) -> "Origin":
        return Origin(self.geometry, tuple(Slot(slot.source, (*slot.steps, step)) for slot in self.slots))

    @property
    def elsewhere(self) -> "Origin":
        """The same tensor on another rank."""
        return Origin(self.geometry, (Slot(None),) * len(self.slots))


class Origins:
    """Works out origins during one trace. Each geometry is worked out once. None stands for an unknown origin."""

    def __init__(self, width: int) -> None:
        """`width` is the most dimensions that any input has."""
        self._width = width
        self._geometries: dict[Hashable, Geometry | None] = {}

    def _made(self, key: Hashable, make: Callable[[], Geometry], slots: tuple[Slot, ...]) -> Origin | None:
        if key not in self._geometries:
            try:
                self._geometries[key] = make()
            except TooIntricate:
                self._geometries[key] = None
        geometry = self._geometries[key]
        return None if geometry is None else Origin(geometry, slots)

    def of_input(self, name: str, shape: tuple[int, ...]) -> Origin | None:
        return self._made(shape, lambda: Geometry.of_input(shape, self._width), (Slot(name),)) if all(shape) else None

    def unwritten(self, shape: tuple[int, ...]) -> Origin | None:
        return self._made(("new", shape), lambda: Geometry.unwritten(shape, self._width), ()) if all(shape) else None

    def viewed(self, origin: Origin | None, view: Strided, base: Strided) -> Origin | None:
        if origin is None or not all(view.shape):
            return None
        if view == base:
            return origin
        return self._made((origin.geometry, view, base), lambda: origin.geometry.viewed(view, base), origin.slots)

    def taken(self, origin: Origin | None, dim: int, index: Ints) -> Origin | None:
        if origin is None or index.ndim != 1 or not len(index) or not origin.geometry.shape:
            return None
        key, dim = (origin.geometry, dim, index.dtype, index.tobytes()), dim % len(origin.geometry.shape)
        return self._made(key, lambda: origin.geometry.taken(dim, index), origin.slots)

    def flipped(self, origin: Origin | None, dims: Sequence[int]) -> Origin | None:
        for dim in dims:
            if origin is not None and origin.geometry.shape:
                origin = self.taken(origin, dim, np.arange(origin.geometry.shape[dim])[::-1])
        return origin

    def joined(self, given: Sequence[Origin | None], dim: int, stacks: bool) -> Origin | None:
        if not (parts := list(filter(None, given))) or len(parts) < len(given):
            return None

        def join() -> Geometry:
            firsts = np.cumsum([0, *(len(part.slots) for part in parts)]).tolist()
            geometries = [part.geometry.renumbered(first) for part, first in zip(parts, firsts, strict=False)]
            return Geometry.joined([each.unsqueezed(dim) if stacks else each for each in geometries], dim)

        key = dim, stacks, tuple((part.geometry, len(part.slots)) for part in parts)
        return self._made(key, join, tuple(slot for part in parts for slot in part.slots))

    def overwritten(self, origin: Origin | None, view: Strided, base: Strided, values: Origin | None) -> Origin | None:
        """The origin of `base` after `values` is written to `view`. `origin` is its origin before the write."""
        if not all(view.shape):
            return origin
        if values is not None and view == base and values.geometry.shape == base.shape:
            return values
        if origin is None or values is None:
            return None

        def write() -> Geometry:
            return origin.geometry.overwritten(view, base, values.geometry.expanded(view.shape).renumbered(first))

        first = len(origin.slots)
        return self._made((origin.geometry, view, base, values.geometry, first), write, origin.slots + values.slots)
