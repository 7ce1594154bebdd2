"""Copies on a CUDA stream.

Torch's `copy_` is right within and between GPUs. Between the host and a GPU it sends all that is not contiguous
through pageable memory, and fails where pinned memory was registered in several calls. So those copies are cut up here.
"""

import bisect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.devices.batching import launches
from checkpoint_engine.devices.interface import PLAIN_TENSORS, Stream, copyable
from checkpoint_engine.devices.tensors import flat_range

STAGING_BYTES = 64 << 20
_MAX_PITCH = (1 << 31) - 1
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2

Runtime = Callable[[str, torch.device], AbstractContextManager[Any]]
"""Given what is being done and on which GPU, CuPy's runtime with that GPU current."""


class Borders:
    """The addresses at which registrations of pinned memory begin or end. No one copy may cross any."""

    def __init__(self) -> None:
        self._sorted: list[int] = []
        self._lock = threading.RLock()  # A finaliser may unpin on a thread that holds it.

    def add(self, *addresses: int) -> None:
        with self._lock:
            for address in addresses:
                bisect.insort(self._sorted, address)

    def remove(self, *addresses: int) -> None:
        with self._lock:
            for address in addresses:
                del self._sorted[bisect.bisect_left(self._sorted, address)]

    def within(self, start: int, nbytes: int) -> int | None:
        """The distance from `start` to the median border inside the range, or None if there is no border in it."""
        with self._lock:
            low, high = bisect.bisect_right(self._sorted, start), bisect.bisect_left(self._sorted, start + nbytes)
            return self._sorted[(low + high) // 2] - start if low < high else None


pin_borders = Borders()  # There is one for the process, since pinning is process-wide.


class CudaStream(Stream):
    """A CUDA stream, and copies on it between any of the host, its GPU and other GPUs."""

    def __init__(self, stream: torch.cuda.Stream, runtime: Runtime, is_current: bool = False) -> None:
        self._stream = stream
        self._device = stream.device
        self._runtime = runtime
        self._is_current = is_current  # Asking torch would cost as much as a small copy does.

    @contextmanager
    def _current(self) -> Iterator[None]:
        # A new thread starts on device 0, and going back there would create a context on it.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            self._is_current = True
            try:
                yield
            finally:
                self._is_current = False

    def current(self) -> AbstractContextManager[object]:
        return nullcontext() if self._is_current else self._current()

    def finish(self) -> None:
        self._stream.synchronize()

    def mark(self) -> Callable[[], bool]:
        with torch.cuda.device(self._device):
            event = self._stream.record_event()
        return lambda: bool(event.query())

    def copy(self, target: Tensor, source: Tensor) -> None:
        if not self._is_current:
            with torch.cuda.device(self._device), self._current():
                return self.copy(target, source)
        target, source = copyable(target, source.detach() if source.requires_grad else source)
        elsewhere = self._device not in (target.device, source.device)
        if elsewhere:  # It does not run on this stream, so it is kept in order by waiting.
            self.finish()
        if target.is_cuda == source.is_cuda:
            target.copy_(source, non_blocking=True)
        elif target.is_cuda:
            self._upload(target, source)
        else:
            self._download(target, source)
        if elsewhere:
            for device in {tensor.device for tensor in (target, source) if tensor.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        return None

    def copy_all(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        if not self._is_current:
            with torch.cuda.device(self._device), self._current():
                return self.copy_all(pairs)
        within_gpu = []
        for target, source in pairs:
            if target.device == self._device == source.device:
                within_gpu.append((target, source.detach() if source.requires_grad else source))
            else:
                self.copy(target, source)
        for targets, sources in launches(within_gpu):
            if len(targets) > 1:
                torch._foreach_copy_(targets, sources, non_blocking=True)
            else:
                Tensor.copy_(*copyable(targets[0], sources[0]), non_blocking=True)
        return None

    def _upload(self, target: Tensor, source: Tensor) -> None:
        if source.dtype is not target.dtype or not _has_rows(source):
            self.finish()  # The host reads it now, and an earlier copy may be writing it.
            source = _staging(target.dtype, source).copy_(source)
        if _has_rows(target):
            self._move(target, source)
        else:
            for into, part in _staged_parts(target, source):
                self._move(staged := _staging(into.dtype, into), part)
                into.copy_(staged)

    def _download(self, target: Tensor, source: Tensor) -> None:
        if not _has_rows(target):
            self._download(staged := _staging(target.dtype, target), source)
            torch.cuda.current_stream(source.device).synchronize()
            target.copy_(staged)
        elif source.dtype is target.dtype and _has_rows(source):
            self._move(target, source)
        else:
            for into, part in _staged_parts(target, source):
                self._move(into, _staging(into.dtype, part).copy_(part))

    def _move(self, target: Tensor, source: Tensor) -> None:
        """Copy between the host and a GPU. The tensors must have one dtype, and both pass `_has_rows`."""
        host, gpu = (source, target) if target.is_cuda else (target, source)
        if host.is_contiguous() and gpu.is_contiguous() and pin_borders.within(host.data_ptr(), host.nbytes) is None:
            target.copy_(source, non_blocking=True)
            return
        for on_host, on_gpu in rectangles(host, gpu, pin_borders):
            into, part = (on_gpu, on_host) if target.is_cuda else (on_host, on_gpu)
            if into.ndim == 1:
                into.copy_(part, non_blocking=True)
                continue
            (height, width), kind = into.shape, _HOST_TO_DEVICE if target.is_cuda else _DEVICE_TO_HOST
            sides = (into.data_ptr(), into.stride(0), part.data_ptr(), part.stride(0))
            with self._runtime("copy a strided region", gpu.device) as runtime:
                runtime.memcpy2DAsync(*sides, width, height, kind, torch.cuda.current_stream().cuda_stream)


def _has_rows(tensor: Tensor) -> bool:
    """Whether a tensor is plain and contiguous along its last dimension, so that a GPU's copy engine can move it."""
    if type(tensor) not in PLAIN_TENSORS or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() or (tensor.stride(-1) == 1 and 0 not in tensor.stride())


def _staging(dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=dtype, device=like.device)


def _staged_parts(target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of both, each small enough to go through temporary memory on the GPU."""
    count, step = target.numel(), STAGING_BYTES // target.itemsize
    for low in range(0, count, step):
        high = min(low + step, count)
        yield from zip(flat_range(target, low, high), flat_range(source, low, high), strict=True)


def rectangles(host: Tensor, gpu: Tensor, borders: Borders) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of the bytes of two tensors, each pair of which CUDA can copy in one call.

    A pair is one run of bytes, or rows of such runs at a steady pitch, and crosses no border on the host.
    """
    host, gpu = _merge_dimensions(host.unsqueeze(-1).view(torch.uint8), gpu.unsqueeze(-1).view(torch.uint8))
    span = 1 + sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
    if (border := borders.within(host.data_ptr(), span)) is not None:
        axis = max((axis for axis in range(host.ndim) if host.shape[axis] > 1), key=host.stride)
        cut = min(max(1, border // host.stride(axis)), host.shape[axis] - 1)
        parts = zip(host.tensor_split([cut], axis), gpu.tensor_split([cut], axis), strict=True)
    elif host.ndim == 1 or (
        host.ndim == 2 and all(host.shape[1] <= tensor.stride(0) <= _MAX_PITCH for tensor in (host, gpu))
    ):
        yield host, gpu
        return
    else:
        axis = min(range(host.ndim - 1), key=host.size)
        parts = zip(host.unbind(axis), gpu.unbind(axis), strict=True)
    for part in parts:
        yield from rectangles(*part, borders)


def _merge_dimensions(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The same bytes in the fewest dimensions that suit both tensors. The last has stride 1."""
    shape, strides = [1], [(1, 1)]
    for size, *outer in reversed(list(zip(first.shape, first.stride(), second.stride(), strict=True))):
        if outer == [stride * shape[0] for stride in strides[0]]:
            shape[0] *= size
        elif size > 1:
            shape, strides = [size, *shape], [(outer[0], outer[1]), *strides]
    of_first, of_second = zip(*strides, strict=True)
    return first.as_strided(shape, of_first), second.as_strided(shape, of_second)
