"""Load a traced checkpoint by plain copies, with none of the engine's loaders in between."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoint_engine.engines.tracing.trace import ReplayedLayer, Trace
from checkpoint_engine.errors import ProtocolError, name_some
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.transports.buckets import Bucket, Weights
from checkpoint_engine.transports.read_back import Write

Process = Callable[[str, Mapping[str, Tensor]], None]
"""Repacks the named layer's new tensors, given in the checkpoint's form, into what the kernels use, as at start-up."""

COPIES_OF_A_LAYER = 3  # The memory that staging and repacking a layer take, by vLLM's own estimate.

# vLLM's parameters have a `__torch_function__`, which makes it several times slower to read their attributes.
_plain_attributes = torch._C.DisableTorchFunctionSubclass


class Replayer:
    """The state of replays that outlives an update: the staging memory, and which layers need none.

    A layer is first loaded into staging memory and processed by the engine. If that did nothing but copy each tensor
    into its parameter, and kept none of them, later updates copy straight into the parameters.
    """

    def __init__(self, device: torch.device, always_staged: Iterable[str] = ()) -> None:
        self.examined = set(always_staged)  # The layers whose processing need not be watched again.
        # The layers whose processing only copied, each with the staging memory that it was watched on.
        self.only_copied: dict[str, list[weakref.ref[UntypedStorage]]] = {}
        self._device = device
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)  # Idle staging memory on the host, by size.

    def staging(self, like: Tensor) -> Tensor:
        """Staging memory for a tensor.

        On the CPU it is reused once unreferenced: page faults cost more than the copy.
        """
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

    def __init__(
        self,
        trace: Trace,
        replayer: Replayer,
        layers: Mapping[str, Module],
        process: Process | None,
        staged: Set[str] | None = None,
    ) -> None:
        """`staged` are the layers that need processing, if the caller knows them. Others are loaded in place."""
        self._trace, self._replayer, self._process = trace, replayer, process
        self._names = list(trace.replayed)
        # Taken before the engine moves any layer to the meta device.
        self._live = {name: own_tensors(layers[name]) for name in trace.replayed}
        with _plain_attributes():
            needs_staging = (lambda name: not self._in_place(name)) if staged is None else staged.__contains__
            self.staged = set(filter(needs_staging, trace.replayed)) if process else set()
        self._left = set(trace.replayed)
        self._open: dict[str, dict[str, Tensor]] = {}
        self._targets: dict[int, Tensor] = {}  # The tensors of the layers being loaded, by the program's numbers.
        self._waiting: dict[str, Tensor] = {}

    def _in_place(self, name: str) -> bool:
        """Whether a layer can skip staging. One with padding never can, since padding is zeroed in staging memory."""
        layer, only_copied = self._trace.replayed[name], self._replayer.only_copied
        # The engine kept the staging memory, so a kernel may read it.
        if any(storage() is not None for storage in only_copied.get(name, ())):
            del only_copied[name]
        return name in only_copied and layer.written <= layer.filled and _same_forms(self._live[name], layer)

    @property
    def unfinished(self) -> list[str]:
        return [*sorted(self._left), *self._waiting]

    def require_finished(self) -> None:
        if self.unfinished:
            raise ProtocolError(f"regions of {name_some(self.unfinished)} were asked for, and never came")

    def takes_any(self, bucket: Bucket) -> bool:
        step = self._trace.program.step(bucket)
        return bool(step.copies or step.handed.names)

    def load(self, bucket: Bucket) -> None:
        """Run the bucket's copies: those of all layers that are loaded in place together, then each staged layer's.

        Staged layers go in the model's order, and one at a time, so that few hold staging memory at once.
        """
        program, step = self._trace.program, self._trace.program.step(bucket)
        in_place = [group for group in step.copies if self._names[group] not in self.staged]
        for groups in [in_place, *([group] for group in step.copies if self._names[group] in self.staged)]:
            for name in (self._names[group] for group in groups if self._names[group] not in self._open):
                self._begin(name)
            bucket.copy(program.pairs(bucket, [copy for group in groups for copy in step.copies[group]], self._targets))
            if bucket.read_back:
                writes = (write for group in groups for write in self._writes_to_live(bucket, group))
                bucket.read_back.expect(writes, may_differ=groups is not in_place)
            for group in (group for group in groups if group in step.finished):
                self._end(self._names[group])

    def _writes_to_live(self, bucket: Bucket, group: int) -> Iterator[tuple[str, Write]]:
        """Where a layer's copies of this bucket would end in its live tensors, if those have the checkpoint's form."""
        name, program = self._names[group], self._trace.program
        traced, live = self._trace.replayed[name], self._live[name]
        if name not in self.staged or _same_forms(live, traced):
            places = {number: live[attribute].data for attribute, number in traced.targets.items()}
            yield from ((name, write) for write in program.writes(bucket, program.step(bucket).copies[group], places))

    def for_loader(self, bucket: Bucket) -> Weights:
        """The bucket's tensors that the loader can have now. One that it combines with others waits for them."""
        handed, earlier = self._trace.program.step(bucket).handed, self._waiting
        offered = map(self._trace.for_loader.__getitem__, bucket.views.table.tensor[handed.rows].tolist())
        present = dict(earlier)
        for whole, start, (_, tensor) in zip(
            offered, bucket.starts(handed).tolist(), bucket.weights(handed), strict=True
        ):
            # Any other region of such a tensor is one that another of the worker's models has asked for.
            wanted = self._trace.slices.get(whole.name) or Region.whole(whole.shape)
            if wanted == (tuple(start[: tensor.ndim]), tensor.shape):
                present[whole.name] = tensor
        groups = {id(group): group for name in present if (group := self._trace.partners.get(name))}
        early = {name for group in groups.values() if not group <= present.keys() for name in group}
        self._waiting = {
            name: earlier[name] if name in earlier else t.clone() for name, t in present.items() if name in early
        }
        return [(name, tensor) for name, tensor in present.items() if name not in early]

    def _begin(self, name: str) -> None:
        traced, live = self._trace.replayed[name], self._live[name]
        tensors = self._open[name] = {}
        for attribute, stand_in in traced.tensors.items():
            if name not in self.staged or not stand_in.is_meta:
                tensors[attribute] = live[attribute].data if attribute in live else stand_in
                continue
            staged = tensors[attribute] = self._replayer.staging(stand_in)
            if attribute not in traced.written and alike(live.get(attribute), stand_in):
                staged.copy_(live[attribute])
            elif attribute not in traced.filled:
                staged.zero_()
        for attribute, view in traced.zeroed:
            view.cut(tensors[attribute]).zero_()
        self._targets |= {number: tensors[attribute] for attribute, number in traced.targets.items()}

    def _end(self, name: str) -> None:
        tensors, traced, live = self._open.pop(name), self._trace.replayed[name], self._live[name]
        self._left.remove(name)
        for number in traced.targets.values():
            del self._targets[number]
        if self._process is None or name not in self.staged:
            return
        staged = {attribute: tensors[attribute] for attribute, like in traced.tensors.items() if like.is_meta}
        if name in self._replayer.examined or not _same_forms(live, traced):
            self._process(name, staged)
            return
        with _OnlyCopies(tensors, live) as watch:
            self._process(name, staged)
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


def parameter_forms(layers: Mapping[str, Module]) -> str:
    """A key for all that a trace assumes of a model's parameters, which an engine may replace or repack."""
    held = ((path, name, tensor) for path, layer in layers.items() for name, tensor in layer._parameters.items())
    with _plain_attributes():
        return repr([(path, name, t.dtype, *t.shape, t.stride()) for path, name, t in held if t is not None])


def own_tensors(layer: Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None}


def _same_forms(live: Mapping[str, Tensor], traced: ReplayedLayer) -> bool:
    return all(alike(live.get(attribute), like) for attribute, like in traced.tensors.items())


def alike(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())


def with_data(like: Tensor, data: Tensor) -> Any:
    """A tensor of the same class and attributes as `like`."""
    made = Tensor._make_subclass(type(like), data)
    vars(made).update(vars(like))
    return made


def on_meta(like: Tensor) -> Any:
    """A tensor of the same form, class and attributes, with no memory."""
    return with_data(like, torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"))


def _same(one: object, other: Tensor) -> bool:
    return isinstance(one, Tensor) and alike(one, other) and one.data_ptr() == other.data_ptr()
