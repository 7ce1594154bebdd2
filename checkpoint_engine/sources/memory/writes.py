"""Notice writes to a trainer's tensors while they are being published.

No one sign shows all writes. Torch's version counters show those of ordinary operations. A fused optimiser's kernel may
leave them alone, but every `torch.optim.Optimizer` calls torch's hooks. Samples of the values show a step of any other
kind, such as one through `.data` or in a CUDA graph, since a step changes all over the model.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress, count
from operator import attrgetter, itemgetter, ne, not_

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError
from checkpoint_engine.sources.memory.subclasses import inner_tensors, is_wrapper

_SAMPLED_TENSORS = 24
_SAMPLED_ELEMENTS = 2048  # A step with a small learning rate changes only a few in a hundred of bfloat16's.

_version = attrgetter("_version")
_requires_grad = attrgetter("requires_grad")
_clock = count()
_last_steps: dict[int, tuple[weakref.ref[Optimizer], int]] = {}  # By each optimiser's id, with the time on `_clock`.


def _note_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _last_steps[id(optimizer)] = weakref.ref(optimizer), next(_clock)


@cache
def _hook_optimizers() -> None:
    """The hooks are never removed: torch raises if they change while a step on another thread is calling them."""
    register_optimizer_step_pre_hook(_note_step)
    register_optimizer_step_post_hook(_note_step)


class WriteGuard:
    """Watches for an optimiser's step from its creation on, and for other writes to a tensor once that is watched."""

    def __init__(self) -> None:
        _hook_optimizers()
        self._since = next(_clock)
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._passed: list[tuple[str, int]] = []  # The name and the address of each tensor that is not held.
        self._passed_storages: list[tuple[str, torch.Size, weakref.ref[torch.UntypedStorage]]] = []
        self._samples: list[_Samples] = []

    def watch(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        counted = list(map(not_, map(Tensor.is_inference, tensors)))  # An inference tensor has no version counter.
        self._names += compress(names, counted)
        self._tensors += compress(tensors, counted)
        self._versions += map(_version, compress(tensors, counted))

    def watch_for_steps(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        """Notice only an optimiser's step, and hold no tensor, as an iterator needs."""
        self._passed += _addresses(names, tensors)
        plain = ((name, t) for name, t in zip(names, tensors, strict=True) if type(t) in PLAIN_TENSORS)
        self._passed_storages += ((name, t.shape, weakref.ref(t.untyped_storage())) for name, t in plain)

    def sample(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        """Remember some values of a few of these tensors, and of a few of those that require gradients."""
        rows = range(len(tensors))
        trained = list(compress(rows, map(_requires_grad, tensors)))
        by_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
        for row in dict.fromkeys(row for some in (rows, trained) for row in _spread(some)):
            if type(tensor := tensors[row]) in PLAIN_TENSORS and tensor.numel():
                by_device.setdefault(tensor.device, []).append((names[row], tensor.detach()))
        self._samples = list(map(_Samples, by_device.values()))
        await_writes(by_device)  # The samples are compared on another stream.

    def require_unchanged(self) -> None:
        for name in self._written():
            raise SourceError(
                f"tensor {name!r} was written to while publish was reading it, so workers could get a mix of two "
                "steps. Let publish return before the optimiser's next step, or use publish_async"
            )

    def _written(self) -> Iterable[str]:
        yield from compress(self._names, map(ne, map(_version, self._tensors), self._versions))
        for reference, time in _last_steps.copy().values():
            if time > self._since and (optimizer := reference()) is not None:
                yield from self._stepped_by(optimizer)
        for samples in self._samples:
            yield from samples.changed()

    def _stepped_by(self, optimizer: Optimizer) -> Iterable[str]:
        """The watched tensors that are this optimiser's parameters, or lie in their memory."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        yield from compress(self._names, map(set(map(id, parameters)).__contains__, map(id, self._tensors)))
        # An iterator's tensor whose memory has gone was a copy, such as a cast, so it is matched by its shape.
        shapes = {parameter.shape for parameter in parameters}
        yield from (name for name, shape, storage in self._passed_storages if storage() is None and shape in shapes)
        inner = (
            t for parameter in parameters for t in (inner_tensors(parameter) if is_wrapper(parameter) else [parameter])
        )
        storages = (t.untyped_storage() for t in inner if type(t) in PLAIN_TENSORS and t.layout is torch.strided)
        spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        starts, ends = np.sort(np.array(spans, np.int64).reshape(-1, 2), 0).T
        watched = [*_addresses(self._names, self._tensors), *self._passed]
        addresses = np.fromiter(map(itemgetter(1), watched), np.int64)
        inside = np.searchsorted(starts, addresses, "right") > np.searchsorted(ends, addresses, "right")
        yield from map(itemgetter(0), compress(watched, inside))


def _addresses(names: Sequence[str], tensors: Sequence[Tensor]) -> Iterable[tuple[str, int]]:
    plain = list(map(PLAIN_TENSORS.__contains__, map(type, tensors)))
    return zip(compress(names, plain), map(Tensor.data_ptr, compress(tensors, plain)), strict=True)


def _spread(rows: Sequence[int]) -> Iterable[int]:
    """Some of the rows at even distances, with the first and the last."""
    return (rows[at] for at in np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_TENSORS)).astype(int).tolist())


class _Samples:
    """The first elements of a few tensors of one device. They are kept there, and compared there."""

    def __init__(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._tensors = tensors
        self._before = torch.cat([_first_bytes(tensor) for _, tensor in tensors])

    def changed(self) -> Iterable[str]:
        """A tensor whose memory has been freed counts as unchanged, since reading it fails by itself."""
        lengths = [_run_of(tensor)[0] * tensor.itemsize for _, tensor in self._tensors]
        before = self._before.split(lengths)
        now = [
            _first_bytes(tensor) if tensor.untyped_storage().nbytes() else old
            for (_, tensor), old in zip(self._tensors, before, strict=True)
        ]
        if not (torch.cat(now) != self._before).sum():
            return []
        return (name for (name, _), old, new in zip(self._tensors, before, now, strict=True) if (old != new).sum())


def _run_of(tensor: Tensor) -> tuple[int, int]:
    """The length and the stride of a tensor's sample."""
    length, stride = (tensor.numel(), 1) if tensor.is_contiguous() else (tensor.shape[-1], tensor.stride(-1))
    return min(length, _SAMPLED_ELEMENTS), stride


def _first_bytes(tensor: Tensor) -> Tensor:
    length, stride = _run_of(tensor)
    return dense_bytes(tensor.as_strided((length,), (stride,)))


def await_writes(devices: Iterable[torch.device]) -> None:
    """Wait for all work that is queued on the GPUs among these devices: an optimiser's step may be, on any stream."""
    for gpu in {device for device in devices if device.type == "cuda"}:
        torch.cuda.synchronize(gpu)
