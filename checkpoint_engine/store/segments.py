"""The two kinds of segment: memory that the server fills, and a user's file mapped in place."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Device, Handle
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.sources.safetensors_file import OpenFile


class _Pinnable:
    memory: Tensor

    def __init__(self, device: Device) -> None:
        self._device = device
        self._unpin: Callable[[], None] | None = None

    def pin(self) -> None:
        if self._unpin is None and len(self.memory):
            self._unpin = self._device.pin(self.memory)

    def unpin(self) -> None:
        unpin, self._unpin = self._unpin, None
        if unpin is not None:
            unpin()


class Arena(_Pinnable):
    """Holds all that is copied of one checkpoint. A layout always gets the same offsets in it."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._shared = host.SharedMemory()
        self.fd = self._shared.fd
        self.memory = self._shared.memory
        self.used_bytes = 0

    @property
    def handle(self) -> Handle:
        return self._shared.handle

    def reserve(self, more_bytes: int) -> None:
        """`memory` may move, and is then no longer pinned."""
        needed = self.used_bytes + more_bytes
        if needed > len(self.memory):
            self.unpin()
            # Small steps would be slow, and large ones wasteful.
            self._shared.grow(max(needed, len(self.memory) + len(self.memory) // 32))
            self.memory = self._shared.memory

    def take(self, nbytes: int) -> int:
        self.reserve(aligned(nbytes))
        offset, self.used_bytes = self.used_bytes, self.used_bytes + aligned(nbytes)
        return offset

    def close(self) -> None:
        self.unpin()
        self.memory = host.NO_BYTES
        self._shared.close()


class MappedFile(_Pinnable):
    """A file in memory, such as under /dev/shm. It is never written, though CUDA pins only writable pages."""

    def __init__(self, device: Device, file: OpenFile) -> None:
        super().__init__(device)
        self.file = file
        self.fd = file.fd
        self.handle = Handle(key=host.file_key(file.fd), nbytes=file.nbytes, users_file=True)
        if device.pins:
            with open(f"/proc/self/fd/{file.fd}", "r+b") as writable:
                self.memory = host.as_tensor(mmap.mmap(writable.fileno(), file.nbytes))
        else:
            self.memory = host.Mapping(file.fd, self.handle, shared=False).memory

    @staticmethod
    def possible(device: Device, file: OpenFile) -> bool:
        return in_memory(file.fd) and (not device.pins or os.access(f"/proc/self/fd/{file.fd}", os.W_OK))

    def close(self) -> None:
        self.unpin()
        self.memory = host.NO_BYTES
        self.file.close()


Segment = Arena | MappedFile


def in_memory(file: int | Path) -> bool:
    """Whether a file lies on a tmpfs."""
    device = os.stat(file).st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return any(line.split()[2] == number and b" - tmpfs " in line for line in mounts)
