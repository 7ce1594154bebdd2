"""CUDA: memory, IPC handles and pinning through CuPy; streams through torch.

The ring is a raw `cudaMalloc`, shared by its bare 64-byte handle. The price is that the ring cannot use memory that
torch has cached. Torch's own sharing of CUDA tensors has worse faults:

- Its handles are versioned, so torch 2.11 rejects one from 2.13.
- With expandable segments it needs system calls that unprivileged containers refuse, and with the `cudaMallocAsync`
  allocator it does not work.
- A worker that is killed never releases the memory.
- A handle exposes the neighbouring tensors of the allocator's block, and travels as a pickle.
"""

import logging
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import numa
from checkpoint_engine.devices.cuda_stream import CudaStream, pin_borders
from checkpoint_engine.devices.interface import Backend, Buffer, Device, Handle, Stream
from checkpoint_engine.devices.multilinear import multilinear_digests
from checkpoint_engine.devices.nccl import Nccl, channels_for
from checkpoint_engine.errors import ProtocolError, ResourceError, UsageError

logger = logging.getLogger(__name__)

PIN_CHUNK_BYTES = 1 << 30  # Some drivers refuse 512 GiB in one call, and other CUDA calls can wait while one lasts.
_IPC_GRANULE_BYTES = 2 << 20  # A handle exposes whole granules, so a ring must not share one.
_LAZY_PEER_ACCESS = 1
_REGISTER_PORTABLE = 1
_NON_BLOCKING = 1  # Such a stream does not wait for the default one, which is the trainer's.

_allocated_here: dict[str, Tensor] = {}  # A process cannot open its own handle.
# Private streams are reused and never destroyed, since torch's allocator keeps cached memory under each stream.
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def gpu_id(index: int) -> str:
    return "GPU-" + str(torch.cuda.get_device_properties(index).uuid).removeprefix("GPU-")


def find_gpu(wanted_id: str, index: int | None) -> int:
    """This process's index of a GPU. A given `index` is checked, since CUDA may accept a wrong one."""
    visible = [gpu_id(number) for number in range(torch.cuda.device_count())]
    if wanted_id not in visible:
        raise UsageError(f"the rank at this address uses {wanted_id}, but this worker sees only {visible}")
    if index is not None and index != visible.index(wanted_id):
        raise UsageError(f"the rank at this address uses {wanted_id}, which is not this worker's device {index}")
    return visible.index(wanted_id)


def require_nvidia() -> None:
    """A ROCm build of torch presents AMD's GPUs as CUDA devices."""
    if torch.version.hip:
        raise ResourceError(
            f"ROCm is not supported: this torch is built for ROCm {torch.version.hip}, and checkpoint-engine can use "
            'only NVIDIA GPUs. Pass device="cpu" to deliver through host memory'
        )


def cupy_package() -> str:
    return f"cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"


class CudaDevice(Device):
    """One NVIDIA GPU, by its index in this process."""

    backend_name = "nccl"
    keeps_ring = False  # The engine wants that memory back.
    pins = True

    def __init__(self, index: int) -> None:
        require_nvidia()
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
        self._pinning_fails = False
        self.torch_device = torch.device("cuda", index)

    @contextmanager
    def _runtime(self, doing: str, device: torch.device | None = None) -> Iterator[Any]:
        runtime, device = self._cupy.cuda.runtime, device or self.torch_device
        with torch.cuda.device(device):
            try:
                runtime.setDevice(device.index)
                yield runtime
            except runtime.CUDARuntimeError as error:
                raise ResourceError(f"cannot {doing} on {device}: {error}") from error

    def device_id(self, rank: int) -> str:
        return gpu_id(self._index)

    def numa_node(self) -> int | None:
        try:
            return numa.node_of_pci_device(self._cupy.cuda.runtime.deviceGetPCIBusId(self._index))
        except self._cupy.cuda.runtime.CUDARuntimeError:
            return None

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
        pinned: list[Tensor] = []
        try:
            with self._runtime(f"pin {len(memory):,} bytes") as runtime:
                for chunk in memory.split(PIN_CHUNK_BYTES):
                    runtime.hostRegister(chunk.data_ptr(), len(chunk), _REGISTER_PORTABLE)
                    pin_borders.add(chunk.data_ptr(), chunk.data_ptr() + len(chunk))
                    pinned.append(chunk)
            self._pinning_fails = False
        except ResourceError as error:
            if not self._pinning_fails:  # One file may have thousands of ranges.
                logger.warning("%s. Updates are still correct, but copies to the GPU are several times slower.", error)
            self._pinning_fails = True
        return partial(self._unpin, pinned)

    def _unpin(self, chunks: list[Tensor]) -> None:
        while chunks:
            chunk = chunks.pop()
            try:
                with self._runtime("unpin memory") as runtime:
                    runtime.hostUnregister(chunk.data_ptr())
            except RuntimeError as error:  # After a fault on the GPU every call fails. The rest must still be freed.
                logger.warning("%s", error)
            pin_borders.remove(chunk.data_ptr(), chunk.data_ptr() + len(chunk))

    def digests(self, regions: Iterable[Tensor], progress: Callable[[int], None]) -> Ints:
        with torch.cuda.device(self._index):
            stream = self.callers_stream()
            try:
                return multilinear_digests(regions, progress, self.torch_device, stream)
            except BaseException:
                stream.finish()  # Queued copies read the regions, which the caller may now free.
                raise

    def new_stream(self) -> Stream:
        """`torch.cuda.Stream()` deals from a pool that the trainer shares, so the stream is made through CuPy."""
        idle = _idle_streams[self._index]
        try:
            private = idle.pop()
        except IndexError:
            with self._runtime("create a stream") as runtime:
                private = torch.cuda.ExternalStream(runtime.streamCreateWithFlags(_NON_BLOCKING), self.torch_device)
        stream = CudaStream(private, self._runtime)
        weakref.finalize(stream, idle.append, private)
        return stream

    def callers_stream(self) -> Stream:
        return CudaStream(torch.cuda.current_stream(self._index), self._runtime, is_current=True)

    def new_backend(self, ranks_on_a_host: int = 1, is_subset: bool = False) -> Backend:
        return Nccl(self.torch_device, channels_for(ranks_on_a_host, is_subset))


class _GpuBuffer:
    def __init__(self, handle: Handle, memory: Tensor, close: Callable[[], None]) -> None:
        self.handle = handle
        self.memory = memory
        self.close = close
