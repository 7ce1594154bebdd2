"""Shadows: shallow copies of modules, whose children and parameters can be replaced without changing the originals."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.models.tracing.cuts import pieces_of
from checkpoint_engine.models.tracing.origins import Origin, Origins
from checkpoint_engine.models.weight import Weight, gather

_BATCH_BYTES = 4 << 20


def shadow(module: Module, changes: Mapping[str, Module | Tensor | None]) -> Module:
    """The module with other children or parameters; None removes one. Without changes, the module itself."""
    if not changes:
        return module
    made = object.__new__(type(module))  # FSDP2's classes have a `__new__` that makes something else.
    state: dict[str, Any] = vars(made)
    state.update(vars(module), **{key: dict(vars(module)[key]) for key in ("_modules", "_parameters", "_buffers")})
    for name, value in changes.items():
        state.pop(name, None)
        home = next((state[key] for key in ("_modules", "_buffers") if name in state[key]), state["_parameters"])
        if value is None:
            home.pop(name, None)
        else:
            home[name] = value
    return made


def child_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def changed_children(module: Module, path: str, change: Callable[[Module, str], Module]) -> dict[str, Module]:
    """Those of a module's children for which `change` gives another."""
    children = ((name, child) for name, child in module._modules.items() if child is not None)
    return {name: new for name, child in children if (new := change(child, child_path(path, name))) is not child}


class StandIns:
    """Parameters on the meta device, which hold the place of weights in shadows and in their state dicts."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Parameter] = {}
        self._weights: dict[UntypedStorage, tuple[Tensor, Callable[[], Weight]]] = {}

    def add(
        self,
        key: Hashable,
        shape: Sequence[int],
        dtype: torch.dtype,
        weight: Callable[[], Weight],
        trains: bool = False,
    ) -> Parameter:
        """Equal keys give the same parameter, so tied weights stay tied. `weight` is called when it is needed."""
        if key not in self._made:
            made = self._made[key] = Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=trains)
            self._weights[made.untyped_storage()] = made, weight
        return self._made[key]

    def __contains__(self, value: object) -> bool:
        is_meta = type(value) in (Tensor, Parameter) and isinstance(value, Tensor) and value.is_meta
        return is_meta and value.untyped_storage() in self._weights  # type: ignore[attr-defined]

    def weight(self, name: str, value: Any) -> Weight:
        """The `Weight` behind a stand-in, a view of one, or any other tensor. Collective if an adapter is merged."""
        if value not in self:
            return Weight.of(name, value)
        made, weight = self._weights[value.untyped_storage()]
        if (value.dtype, Strided.of(value)) == (made.dtype, Strided.of(made)):
            return weight()
        if value.dtype != made.dtype or (origin := _origin_of_view(Strided.of(value), Strided.of(made))) is None:
            raise SourceError(f"the module's state_dict() changes {name!r} in a way that shards cannot follow")
        whole = weight()
        return replace(whole, shape=tuple(value.shape), pieces=pieces_of(origin, {"whole": whole}, whole.dtype))


@lru_cache(1 << 10)
def _origin_of_view(view: Strided, base: Strided) -> Origin | None:
    origins = Origins(len(base.shape))
    return origins.viewed(origins.of_input("whole", base.shape), view, base)


class Prefetcher:
    """Gathers small tensors that will be needed one after another, many in each collective."""

    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        self._expected: dict[int, tuple[str, Tensor]] = {}  # These two by the tensor's id.
        self._ready: dict[int, Tensor] = {}

    def expect(self, name: str, tensors: Iterable[Tensor]) -> None:
        self._expected |= {id(tensor): (name, tensor) for tensor in tensors}

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """Collective: all ranks must expect and ask in the same order."""
        if id(tensor) not in self._ready:
            batch, nbytes = {id(tensor): self._expected.pop(id(tensor), (name, tensor))}, tensor.nbytes
            while self._expected and nbytes < _BATCH_BYTES:
                key = next(iter(self._expected))
                batch[key] = self._expected.pop(key)
                nbytes += batch[key][1].nbytes
            self._ready |= zip(batch, gather([self._stand_ins.weight(*named) for named in batch.values()]), strict=True)
        return self._ready.pop(id(tensor))
