"""The two kinds of segment: memory that the server fills, and a user's file mapped in place."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Device, Handle
from checkpoint_engine.sources.files.stored import OpenFile


class _Pinnable:
    memory: Tensor

    def __init__(self, device: Device) -> None:
        self._device = device
        self._unpins: list[Callable[[], None]] = []

    def _in_use(self) -> list[slice]:
        return [slice(0, len(self.memory))] if len(self.memory) else []

    def pin(self) -> None:
        if not self._unpins:
            self._unpins += map(self._device.pin, (self.memory[pages] for pages in self._in_use()))

    def unpin(self) -> None:
        while self._unpins:
            self._unpins.pop()()


class Arena(_Pinnable):
    """Holds all that is copied of one checkpoint. A layout always gets the same offsets in it."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._shared = host.SharedMemory(device.numa_node())
        self.fd = self._shared.fd
        self.memory = self._shared.memory

    @property
    def handle(self) -> Handle:
        return self._shared.handle

    def reserve(self, nbytes: int) -> None:
        """Grow to at least `nbytes`. Growing may move `memory`, and unpins it."""
        if nbytes > len(self.memory):
            self.unpin()
            # Growing by at least 1/32 keeps an iterator's many small tensors from remapping each time.
            self._shared.grow(max(nbytes, len(self.memory) + len(self.memory) // 32))
            self.memory = self._shared.memory

    def touch(self) -> None:
        """Fault every page in. It overwrites what the arena held."""
        self.memory.numpy()[:: mmap.PAGESIZE] = 0

    def close(self) -> None:
        self.unpin()
        self.memory = host.NO_BYTES
        self._shared.close()


class MappedFile(_Pinnable):
    """A file in memory, such as under /dev/shm. It is never written, though CUDA pins only writable pages."""

    def __init__(self, device: Device, file: OpenFile, held: list[tuple[int, int]]) -> None:
        """`held` has the offsets and lengths of this rank's tensors. Only their pages are pinned."""
        super().__init__(device)
        self._held = held
        self.file = file
        self.fd = file.fd
        self.handle = Handle(key=host.file_key(file.fd), nbytes=file.nbytes, users_file=True)
        if device.pins:
            with open(file.alias, "r+b") as writable:
                self.memory = host.as_tensor(mmap.mmap(writable.fileno(), file.nbytes))
        else:
            self.memory = host.Mapping(file.fd, self.handle, shared=False).memory

    def _in_use(self) -> list[slice]:
        runs: list[slice] = []
        for offset, nbytes in sorted(self._held):
            low, high = offset & -mmap.PAGESIZE, offset + nbytes
            if runs and low <= runs[-1].stop:
                runs[-1] = slice(runs[-1].start, max(runs[-1].stop, high))
            elif nbytes:
                runs.append(slice(low, high))
        return runs

    @staticmethod
    def possible(device: Device, file: OpenFile) -> bool:
        return in_memory(file.fd) and (not device.pins or os.access(file.alias, os.W_OK))

    def close(self) -> None:
        self.unpin()
        self.memory = host.NO_BYTES
        self.file.close()


Segment = Arena | MappedFile


def in_memory(file: int | Path) -> bool:
    """Whether a file lies on a tmpfs."""
    return file_system(os.stat(file).st_dev) == "tmpfs"


def file_system(device: int) -> str:
    """The type of the file system that is mounted from this device, such as "ext4", or "" if it is not listed."""
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return next((line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == number), "")
