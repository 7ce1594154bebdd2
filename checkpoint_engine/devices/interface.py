"""What the pipeline needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import ClassVar, Protocol

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.distributed import Store

from checkpoint_engine.base.wire import Ints, Message

NEVER = timedelta(days=365)
"""The timeout given to torch. Deadlines are kept outside it, where they cannot end the process."""
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Handle(Message):
    """Names memory to another process."""

    key: str  # Of host memory: device and inode. Of GPU memory: the IPC handle, in hex.
    nbytes: NonNegativeInt
    on_gpu: bool = False
    users_file: bool = False


class SegmentRef(Message):
    """A segment, as a process on the same host can find it."""

    owner: int
    fd: int
    handle: Handle


class Buffer(Protocol):
    """Memory that other processes can open."""

    @property
    def handle(self) -> Handle: ...

    @property
    def memory(self) -> Tensor: ...

    def close(self) -> None: ...


class Stream(ABC):
    """A queue of work that runs in order. None of it is guaranteed to have run until `finish` returns."""

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """A context in which collectives are issued on this stream."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """`target.copy_(source)`, for tensors of one shape and any dtypes, strides and devices.

        Both must stay allocated, and the source unchanged, until `finish` returns. A cast between the host and a GPU
        is done where the source lies, so that it gives the same bits whichever of the two holds the target.
        """

    def copy_all(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`copy` for each target and source, in any order and as few launches as the device allows."""
        for target, source in pairs:
            self.copy(target, source)

    @abstractmethod
    def finish(self) -> None: ...

    def mark(self) -> Callable[[], bool]:
        """A function that tells whether all that has been queued so far is done."""
        self.finish()
        return lambda: True


class Backend(ABC):
    """Collectives on bytes, ordered on the current stream. Peers are numbered within the group."""

    @abstractmethod
    def connect(self, store: Store, rank: int, size: int, address: str, timeout: timedelta) -> None: ...

    @abstractmethod
    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        """Broadcast each tensor from the root that it is paired with."""

    @abstractmethod
    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """From any thread: end pending calls and free the group. Buffers in flight hold garbage."""


def copyable(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The same tensors; as bytes if they are of one 8-bit float dtype, since some of those have no copy kernel."""
    dtype = source.dtype
    if dtype.itemsize == 1 and dtype.is_floating_point and dtype is target.dtype and type(source) in PLAIN_TENSORS:
        return target.view(torch.uint8), source.view(torch.uint8)
    return target, source


class Device(ABC):
    """The CPU or one GPU: its memory, streams and collectives."""

    backend_name: ClassVar[str]
    keeps_ring: ClassVar[bool]
    pins: ClassVar[bool]
    torch_device: torch.device

    @abstractmethod
    def device_id(self, rank: int) -> str: ...

    def numa_node(self) -> int | None:
        """The node whose host memory is nearest, if one is."""
        return None

    @abstractmethod
    def free_bytes(self, wanted_bytes: int) -> int:
        """How much could be allocated. If that is less than wanted, caches are emptied first."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    def open(self, handle: Handle) -> Buffer:
        """Open GPU memory that a rank allocated."""
        raise NotImplementedError

    @abstractmethod
    def pin(self, memory: Tensor) -> Callable[[], None]:
        """Make copies from host memory fast. Returns a function that unpins it, to be called before unmapping.

        Copies between that memory and a GPU must then go through `Stream.copy`.
        """

    @abstractmethod
    def digests(self, regions: Iterable[Tensor], progress: Callable[[int], None]) -> Ints:
        """A 64-bit digest of each tensor's bytes in row-major order, wherever it lies.

        Digests are comparable between devices of one type. `progress` is told the bytes done.
        """

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def callers_stream(self) -> Stream:
        """The stream that this thread's own torch calls run on."""

    @abstractmethod
    def new_backend(self, ranks_on_a_host: int = 1, is_subset: bool = False) -> Backend:
        """A backend for one group. The arguments bound its memory, and must be the same on all its members.

        Args:
            ranks_on_a_host: The most ranks that the job has on one host.
            is_subset: The group is one of several that serve `ranks=`, and only broadcasts.
        """
