"""Fill a module's or a state dict's own tensors in place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery.messages import Needs
from checkpoint_engine.delivery.worker.receiver import Choice
from checkpoint_engine.delivery.worker.views import Weights
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.sources.shards import Piece, Shards, is_sharded, shards_of


class Filler:
    """The loader of `receive_into`. It asks for just the regions that the target holds."""

    def __init__(self, target: torch.nn.Module | Mapping[str, Any], strict: bool) -> None:
        if not isinstance(target, torch.nn.Module | Mapping):
            raise UsageError(f"weights go into a module or a state dict, not a {type(target).__name__}")
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._target = target
        self._strict = strict
        self._whole: dict[str, Tensor] = {}
        self._parts: dict[str, dict[Region, list[Tensor]]] = {}

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, before anything is written, unless the checkpoint fits."""
        state = self._target.state_dict() if isinstance(self._target, torch.nn.Module) else self._target
        state = {name: Shards(list(value)) if _is_pieces(value) else value for name, value in state.items()}
        state = {name: value for name, value in state.items() if isinstance(value, Tensor) or is_sharded(value)}
        unfit = []
        names, shapes, codes = catalogue.names, catalogue.shapes, catalogue.dtype.tolist()
        for number in range(len(names)) if selected is None else selected.tolist():
            name = names[number]
            if (value := state.get(name)) is None:
                self.unexpected.append(name)
            elif trouble := self._take(name, value, shapes[number], dtypes.TORCH.get(codes[number])):
                unfit.append(f"{name!r} {trouble}")
        if selected is None and (absent := [name for name in state if name not in catalogue.index]):
            filled = {_identity(name, state[name]) for name in (*self._whole, *self._parts)}
            self.missing = [name for name in absent if _identity(name, state[name]) not in filled]

        troubles = [f"cannot take {name_some(unfit)}"] if unfit else []
        if self._strict and self.missing:
            troubles.append(f"missing from the checkpoint: {name_some(list(map(repr, self.missing)))}")
        if self._strict and self.unexpected:
            troubles.append(f"unexpected in the checkpoint: {name_some(list(map(repr, self.unexpected)))}")
        if troubles:
            raise MismatchError("; ".join(troubles))
        needs = Needs(missing=tuple(self.missing))
        if not (self._parts or self.unexpected):
            return Choice(None, needs)
        regions = [(name, Region.whole(tensor.shape)) for name, tensor in self._whole.items()]
        regions += [(name, region) for name, held in self._parts.items() for region in held]
        return Choice(Want.of_regions(catalogue, ((catalogue.index[name], region) for name, region in regions)), needs)

    def _take(self, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype | None) -> str | None:
        if not is_sharded(value):
            self._whole[name] = value
            return _trouble(value, tuple(value.shape), shape, dtype)
        held = self._parts[name] = {}
        for piece in shards_of(name, value).pieces:
            if trouble := _trouble(piece.tensor, piece.full_shape, shape, dtype):
                return trouble
            held.setdefault(Region(piece.offset, tuple(piece.tensor.shape)), []).append(piece.tensor)
        return None

    def run(self, weights: Weights, starts: Ints) -> None:
        # Inference mode may write to any tensor, also one that was made in it or that requires grad.
        with torch.inference_mode():
            for row, (name, tensor) in enumerate(weights):
                if (target := self._whole.get(name)) is not None:
                    target.copy_(tensor)
                else:
                    for place in self._parts[name][Region(tuple(starts[row, : tensor.ndim].tolist()), tensor.shape)]:
                        place.copy_(tensor)


def _is_pieces(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Piece) for item in value)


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
