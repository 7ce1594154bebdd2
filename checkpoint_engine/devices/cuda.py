"""CUDA: memory, IPC handles and pinning through CuPy; streams and NCCL through torch.

The ring is a raw `cudaMalloc`, shared by its bare 64-byte handle. Torch's own sharing would tie both sides to
one torch release, fail with expandable segments, leak when a worker is killed, and need pickle.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.digests import xxh3_digests
from checkpoint_engine.devices.interface import (
    NEVER,
    Backend,
    Buffer,
    Device,
    Handle,
    Stream,
    copyable,
    post_broadcasts,
)
from checkpoint_engine.errors import ProtocolError, ResourceError, UsageError

logger = logging.getLogger(__name__)

_IPC_GRANULE_BYTES = 2 << 20  # A handle exposes whole granules, so a ring must not share one.
_LAZY_PEER_ACCESS = 1
_REGISTER_PORTABLE = 1
_LEAVE_NCCL_S = 0.2

# Torch reads these as it builds a group. With them `wait` raises an NCCL error, and the group has no watchdog.
# Even one told to handle no errors signals them to the monitor of the trainer's group, which ends the process.
_GROUP_ENVIRONMENT = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

_allocated_here: dict[str, Tensor] = {}  # A process cannot open its own handle.
_environment_lock = threading.Lock()


def gpu_id(index: int) -> str:
    return "GPU-" + str(torch.cuda.get_device_properties(index).uuid).removeprefix("GPU-")


def find_gpu(wanted_id: str, index: int | None) -> int:
    """This process's index of a GPU. A wrong one need not fail in CUDA, so a given index is checked."""
    visible = [gpu_id(number) for number in range(torch.cuda.device_count())]
    if wanted_id not in visible:
        raise UsageError(f"the rank at this address uses {wanted_id}, but this worker sees only {visible}")
    if index is not None and index != visible.index(wanted_id):
        raise UsageError(f"the rank at this address uses {wanted_id}, which is not this worker's device {index}")
    return visible.index(wanted_id)


def cupy_package() -> str:
    return f"cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"


class CudaDevice(Device):
    backend_name = "nccl"
    keeps_ring = False  # The engine wants that memory back.
    pins = True

    def __init__(self, index: int) -> None:
        if not 0 <= index < torch.cuda.device_count():
            raise ResourceError(f"there is no cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
        try:
            import cupy
        except ImportError as error:
            raise ResourceError(
                f"checkpoint-engine needs CuPy to use a GPU ({error}). Run: pip install {cupy_package()}"
            ) from error
        self._cupy = cupy
        self._index = index
        self.torch_device = torch.device("cuda", index)

    @contextmanager
    def _runtime(self, doing: str) -> Iterator[Any]:
        runtime = self._cupy.cuda.runtime
        with torch.cuda.device(self._index):
            try:
                runtime.setDevice(self._index)
                yield runtime
            except runtime.CUDARuntimeError as error:
                raise ResourceError(f"cannot {doing} on {self.torch_device}: {error}") from error

    def device_id(self, rank: int) -> str:
        return gpu_id(self._index)

    def free_bytes(self, wanted_bytes: int) -> int:
        if torch.cuda.mem_get_info(self._index)[0] < wanted_bytes:
            torch.cuda.empty_cache()  # A raw allocation cannot use what torch has cached.
        return torch.cuda.mem_get_info(self._index)[0]

    def allocate(self, nbytes: int) -> Buffer:
        nbytes = -(-nbytes // _IPC_GRANULE_BYTES) * _IPC_GRANULE_BYTES
        with self._runtime(f"allocate and export {nbytes:,} bytes") as runtime:
            pointer = runtime.malloc(nbytes)
            try:
                handle = Handle(key=runtime.ipcGetMemHandle(pointer).hex(), nbytes=nbytes, on_gpu=True)
                memory = _allocated_here[handle.key] = self._wrap(pointer, nbytes)
            except BaseException:
                runtime.free(pointer)
                raise
        return _GpuBuffer(handle, memory, partial(self._free, handle, pointer))

    def _free(self, handle: Handle, pointer: int) -> None:
        del _allocated_here[handle.key]
        with self._runtime("free the ring") as runtime:
            runtime.free(pointer)

    def open(self, handle: Handle) -> Buffer:
        if (own := _allocated_here.get(handle.key)) is not None:
            return _GpuBuffer(handle, own, partial(torch.cuda.synchronize, self._index))
        if not re.fullmatch("[0-9a-f]{128}", handle.key):
            raise ProtocolError("malformed CUDA IPC handle")
        with self._runtime("open the ring (containers must share their IPC and PID namespaces)") as runtime:
            pointer = runtime.ipcOpenMemHandle(bytes.fromhex(handle.key), _LAZY_PEER_ACCESS)
            try:
                memory = self._wrap(pointer, handle.nbytes)
            except BaseException:
                runtime.ipcCloseMemHandle(pointer)
                raise
        return _GpuBuffer(handle, memory, partial(self._close, pointer))

    def _close(self, pointer: int) -> None:
        torch.cuda.synchronize(self._index)  # A loader that failed may have left reads queued.
        with self._runtime("close the ring") as runtime:
            runtime.ipcCloseMemHandle(pointer)

    def _wrap(self, pointer: int, nbytes: int) -> Tensor:
        cupy = self._cupy
        unowned = cupy.cuda.UnownedMemory(pointer, nbytes, None, self._index)
        array = cupy.ndarray((nbytes,), dtype="uint8", memptr=cupy.cuda.MemoryPointer(unowned, 0))
        with torch.inference_mode(False):
            memory = torch.from_dlpack(array)
        if memory.data_ptr() != pointer:
            raise ResourceError("torch copied the ring instead of sharing it")
        return memory

    def pin(self, memory: Tensor) -> Callable[[], None]:
        try:
            with self._runtime(f"pin {len(memory):,} bytes") as runtime:
                runtime.hostRegister(memory.data_ptr(), len(memory), _REGISTER_PORTABLE)
        except ResourceError as error:
            logger.warning("%s. Updates stay right, but copy to the GPU several times slower.", error)
            return lambda: None

        def unpin() -> None:
            try:
                with self._runtime("unpin memory") as runtime:
                    runtime.hostUnregister(memory.data_ptr())
            except RuntimeError as error:  # After a fault on the GPU every call fails. The rest must still be freed.
                logger.warning("%s", error)

        return unpin

    def digests(self, regions: Iterable[Tensor], progress: Callable[[int], None]) -> Ints:
        return xxh3_digests(regions, progress)

    def new_stream(self) -> Stream:
        return _CudaStream(torch.cuda.Stream(self._index), self._index)

    def callers_stream(self) -> Stream:
        return _CudaStream(torch.cuda.current_stream(self._index), self._index)

    def new_backend(self) -> Backend:
        return _Nccl(self.torch_device)


class _GpuBuffer:
    def __init__(self, handle: Handle, memory: Tensor, close: Callable[[], None]) -> None:
        self.handle = handle
        self.memory = memory
        self.close = close


class _CudaStream(Stream):
    def __init__(self, stream: torch.cuda.Stream, index: int) -> None:
        self._stream = stream
        self._index = index

    @contextmanager
    def _current(self) -> Iterator[None]:
        # A new thread starts on device 0, and going back there would create a context on it.
        torch.cuda.set_device(self._index)
        with torch.cuda.stream(self._stream):
            yield

    def current(self) -> AbstractContextManager[object]:
        return self._current()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target, source = copyable(target, source)
        # Torch would conjugate or negate on the host without waiting for the bytes to arrive.
        ours = self._stream.device
        later = ours in (target.device, source.device) and not (source.is_conj() or source.is_neg())
        target.copy_(source, non_blocking=later)

    def finish(self) -> None:
        self._stream.synchronize()


@contextmanager
def _group_environment() -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ.get(name) for name in _GROUP_ENVIRONMENT}
        os.environ.update(_GROUP_ENVIRONMENT)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


class _Nccl(Backend):
    _group: Any = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._aborted = False
        self._in_nccl = threading.Lock()

    def connect(self, store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> None:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = NEVER
        # A non-blocking communicator can be aborted while it links up with a peer. Before 2.10, though, torch
        # polls one without a lock, so that an abort would free it under the poller.
        options.config.blocking = 0 if torch.__version__ >= "2.10" else 1  # Torch compares these as versions.
        with _group_environment():
            self._group = nccl(store, rank, size, options)
        self._group.eager_connect_single_device(self._device)
        if self._aborted:
            self._group.abort()  # The first abort may have found no communicator yet.
        # NCCL links up and takes its memory at first use. If that fails, it must be before any weight changes.
        self.broadcast([(torch.empty(1, dtype=torch.uint8, device=self._device), 0)])

    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        with self._posting() as group:
            works = post_broadcasts(group, parts)
        for work in works:
            work.wait()

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        with self._posting() as group:
            group._start_coalescing()  # Posted singly, two ranks' sends would each wait for the other's receive.
            for data, peer in sends:
                group.send([data], peer, 0)
            for data, peer in receives:
                group.recv([data], peer, 0)
            work = group._end_coalescing()
        work.wait()

    @contextmanager
    def _posting(self) -> Iterator[Any]:
        with self._in_nccl:
            if self._aborted:
                raise dist.DistBackendError("the NCCL group has been aborted")
            yield self._group

    def abort(self) -> None:
        self._aborted = True
        # NCCL wants no other thread inside it. One that stays there is waiting for a peer, and only this ends it.
        if self._in_nccl.acquire(timeout=_LEAVE_NCCL_S):
            self._in_nccl.release()
        if self._group is not None:
            self._group.abort()
