"""Fill a module's or a state dict's own tensors in place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery.worker.views import Weights
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Slices, Want
from checkpoint_engine.sources.shards import is_sharded, shards_of


class _Place(NamedTuple):
    tensor: Tensor
    within: tuple[slice, ...] | None  # Its region of what is delivered, if not all of it.


class Filler:
    def __init__(self, target: torch.nn.Module | Mapping[str, Any], strict: bool) -> None:
        if not isinstance(target, torch.nn.Module | Mapping):
            raise UsageError(f"weights go into a module or a state dict, not a {type(target).__name__}")
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._target = target
        self._strict = strict
        self._whole: dict[str, Tensor] = {}
        self._parts: dict[str, list[_Place]] = {}

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Want | None:
        """Raises, before anything is written, unless the checkpoint fits."""
        state = self._target.state_dict() if isinstance(self._target, torch.nn.Module) else self._target
        state = {name: value for name, value in state.items() if isinstance(value, Tensor) or is_sharded(value)}
        regions: dict[str, Slices] = {}
        unfit = []
        names, shapes, codes = catalogue.names, catalogue.shapes, catalogue.dtype.tolist()
        for number in range(len(names)) if selected is None else selected.tolist():
            name = names[number]
            if (value := state.get(name)) is None:
                self.unexpected.append(name)
            elif trouble := self._take(name, value, shapes[number], dtypes.TORCH.get(codes[number]), regions):
                unfit.append(f"{name!r} {trouble}")
        if selected is None and (absent := [name for name in state if name not in catalogue.index]):
            filled = {_identity(name, state[name]) for name in regions}
            self.missing = [name for name in absent if _identity(name, state[name]) not in filled]

        troubles = [f"cannot take {name_some(unfit)}"] if unfit else []
        if self._strict and self.missing:
            troubles.append(f"missing from the checkpoint: {name_some(list(map(repr, self.missing)))}")
        if self._strict and self.unexpected:
            troubles.append(f"unexpected in the checkpoint: {name_some(list(map(repr, self.unexpected)))}")
        if troubles:
            raise MismatchError("; ".join(troubles))
        return Want.of(catalogue, regions) if self._parts or self.unexpected else None

    def _take(
        self,
        name: str,
        value: Any,
        shape: tuple[int, ...],
        dtype: torch.dtype | None,
        regions: dict[str, Slices],
    ) -> str | None:
        if not is_sharded(value):
            self._whole[name], regions[name] = value, None
            return _trouble(value, tuple(value.shape), shape, dtype)
        pieces = shards_of(name, value).pieces
        for piece in pieces:
            if trouble := _trouble(piece.tensor, piece.full_shape, shape, dtype):
                return trouble
        pieces = [piece for piece in pieces if piece.tensor.numel()]
        starts = np.array([piece.offset for piece in pieces], np.int64).reshape(len(pieces), len(shape))
        ends = starts + np.array([piece.tensor.shape for piece in pieces], np.int64).reshape(starts.shape)
        # Several local shards of one tensor are cut from the region that spans them all.
        low, high = starts.min(0, initial=max(shape, default=0)), ends.max(0, initial=0)
        regions[name] = _slices(np.minimum(low, high), high)
        self._parts[name] = [
            _Place(piece.tensor, _slices(start - low, end - low) if len(pieces) > 1 else None)
            for piece, start, end in zip(pieces, starts, ends, strict=True)
        ]
        return None

    def run(self, weights: Weights) -> None:
        # Inference mode may write to any tensor, also one that was made in it or that requires grad.
        with torch.inference_mode():
            for name, tensor in weights:
                if (whole := self._whole.get(name)) is not None:
                    whole.copy_(tensor)
                else:
                    for place, within in self._parts[name]:
                        place.copy_(tensor if within is None else tensor[within])


def _slices(start: Ints, end: Ints) -> tuple[slice, ...]:
    return tuple(map(slice, start.tolist(), end.tolist()))


def _trouble(
    held: Tensor, full_shape: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype | None
) -> str | None:
    if full_shape != shape:
        return f"(shape {list(shape)} in the checkpoint, {list(full_shape)} here)"
    if held.dtype != dtype and not all(d and d.is_floating_point and d.itemsize > 1 for d in (held.dtype, dtype)):
        return f"({dtype} in the checkpoint, {held.dtype} here)"
    if held.is_meta:
        return "(on the meta device here, so it can hold no data)"
    return None


def _identity(name: str, value: Any) -> object:
    """Equal for tied weights."""
    tensors = [piece.tensor for piece in shards_of(name, value).pieces] if is_sharded(value) else [value]
    return tuple((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)
