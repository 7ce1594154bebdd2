"""Load a traced checkpoint by plain copies, with none of the engine's loaders in between."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.geometry import Strided
from checkpoint_engine.engines.tracing.trace import Move, Replayed, Trace
from checkpoint_engine.errors import ProtocolError, name_some
from checkpoint_engine.layout.regions import Region

Process = Callable[[Module, Mapping[str, Tensor]], None]
"""Given a layer and new tensors in the checkpoint's form: repack them as at start-up, into what the kernels use."""


class Replayer:
    """Outlives updates: it keeps the staging memory, and learns which layers need none.

    A layer is first loaded into staging memory and processed by the engine. If that did nothing but copy each tensor
    into its parameter, and kept none of them, later updates copy straight into the parameters.
    """

    def __init__(self, device: torch.device, always_staged: Iterable[str] = ()) -> None:
        self.examined = set(always_staged)  # Layers.
        self.only_copied: dict[str, list[weakref.ref[UntypedStorage]]] = {}  # With the staging memory of that time.
        self._device = device
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)  # Host memory, by size.

    def staging(self, like: Tensor) -> Tensor:
        """On the CPU new pages cost several times a copy, so memory comes back here once nothing refers to it."""
        nbytes = like.untyped_storage().nbytes()
        if self._device.type != "cpu" or not nbytes:
            return torch.empty_like(like, device=self._device)
        idle = self._idle[nbytes]
        memory = idle.pop() if idle else torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy()
        loan = np.asarray(memory).view()
        weakref.finalize(loan, idle.append, memory)
        return Strided.of(like).cut(torch.from_numpy(loan).view(like.dtype))


class Replay:
    """The replayed layers of one update. Each is processed as soon as its last region has come."""

    def __init__(self, trace: Trace, replayer: Replayer, layers: Mapping[str, Module], process: Process | None) -> None:
        """Without `process`, all layers are loaded in place."""
        self.staged = {
            name for name, layer in trace.replayed.items() if process and not _in_place(name, layer, replayer)
        }
        self._trace, self._replayer, self._layers, self._process = trace, replayer, layers, process
        self._left = {name: layer.moves for name, layer in trace.replayed.items()}
        self._open: dict[str, dict[str, Tensor]] = {}
        self._live = {name: _own_tensors(layers[name]) for name in trace.replayed}  # Before any goes to meta.
        self._waiting: dict[str, Tensor] = {}

    @property
    def unfinished(self) -> list[str]:
        return [*self._left, *self._waiting]

    def require_finished(self) -> None:
        if self.unfinished:
            raise ProtocolError(f"regions of {name_some(self.unfinished)} were asked for, and never came")

    def load(self, moves: Sequence[Move], region: Tensor) -> None:
        for move in moves:
            name, attribute = move.target
            move.run(region, (self._open.get(name) or self._begin(name))[attribute])
            self._left[name] -= 1
            if not self._left[name]:
                del self._left[name]
                self._end(name)

    def for_loader(self, weights: Sequence[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Of borrowed tensors, those that the loader can have now. One that it combines with others waits for them."""
        present, earlier = self._waiting | dict(weights), self._waiting
        early = {name for name in present if not self._trace.partners.get(name, set()) <= present.keys()}
        self._waiting = {name: earlier[name] if name in earlier else present[name].clone() for name in early}
        return [(name, tensor) for name, tensor in present.items() if name not in early]

    def _begin(self, name: str) -> dict[str, Tensor]:
        traced, live = self._trace.replayed[name], self._live[name]
        tensors = self._open[name] = {}
        for attribute, stand_in in traced.tensors.items():
            if name not in self.staged or not stand_in.is_meta:
                tensors[attribute] = live[attribute].data if attribute in live else stand_in
                continue
            staged = tensors[attribute] = self._replayer.staging(stand_in)
            if attribute not in traced.written and _alike(live.get(attribute), stand_in):
                staged.copy_(live[attribute])
            elif attribute not in traced.filled:
                staged.zero_()
        for attribute, view in traced.zeroed:
            view.cut(tensors[attribute]).zero_()
        return tensors

    def _end(self, name: str) -> None:
        tensors, traced, live = self._open.pop(name), self._trace.replayed[name], self._live[name]
        if self._process is None or name not in self.staged:
            return
        staged = {attribute: tensors[attribute] for attribute, like in traced.tensors.items() if like.is_meta}
        if name in self._replayer.examined or not all(_alike(live.get(a), like) for a, like in traced.tensors.items()):
            self._process(self._layers[name], staged)
            return
        with _OnlyCopies(tensors, live) as watch:
            self._process(self._layers[name], staged)
        self._replayer.examined.add(name)
        if watch.copied >= {attribute for attribute in staged if staged[attribute].numel()} and not watch.other_use:
            self._replayer.only_copied[name] = [weakref.ref(tensor.untyped_storage()) for tensor in staged.values()]


class _OnlyCopies(TorchDispatchMode):
    """Notes which of a layer's new tensors are copied as they are into its live ones, and any other use of them."""

    def __init__(self, new: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copied: set[str] = set()
        self.other_use = False
        self._new, self._live = new, live
        self._attributes = {tensor.untyped_storage(): name for name, tensor in new.items() if tensor.numel()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        harmless = func.is_view or (func is torch.ops.aten.copy_.default and _same(args[0], args[1]))
        for tensor in () if harmless else tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and (name := self._attributes.get(tensor.untyped_storage())):
                if (
                    func is torch.ops.aten.copy_.default
                    and _same(args[0], self._live[name])
                    and _same(args[1], self._new[name])
                ):
                    self.copied.add(name)
                else:
                    self.other_use = True
        return func(*args, **(kwargs or {}))


def regions_of(weights: Sequence[tuple[str, Tensor]], starts: Ints) -> list[tuple[str, Region, Tensor]]:
    """A bucket's tensors, each with the region of the checkpoint's tensor that it holds."""
    return [
        (name, Region(tuple(start[: tensor.ndim]), tuple(tensor.shape)), tensor)
        for (name, tensor), start in zip(weights, starts.tolist(), strict=True)
    ]


def _in_place(name: str, layer: Replayed, replayer: Replayer) -> bool:
    """Padding is zeroed in staging memory, so a layer that has some goes through it every time."""
    staging = replayer.only_copied.get(name)
    if staging is not None and any(storage() is not None for storage in staging):  # A kernel reads that memory.
        del replayer.only_copied[name]
    return name in replayer.only_copied and layer.written <= layer.filled


def _own_tensors(layer: Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None}


def _alike(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())


def _same(one: object, other: Tensor) -> bool:
    return isinstance(one, Tensor) and _alike(one, other) and one.data_ptr() == other.data_ptr()
