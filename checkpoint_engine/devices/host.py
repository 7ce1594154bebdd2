"""Host memory that other processes can map."""

import ctypes
import fcntl
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from checkpoint_engine.devices import numa
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.errors import ProtocolError, ResourceError

NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")

# Builds of Python for old systems, such as conda's, lack these names whatever the system has.
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK, _MAP_NORESERVE = 1, 2, 1033, 2, 0x4000


def as_tensor(mapping: mmap.mmap | memoryview) -> Tensor:
    """A tensor of bytes that keeps the mapping alive. Mappings are never closed by hand, so no view can dangle."""
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8)


def new_memfd(name: str) -> int:
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))) < 0:
        raise ResourceError(f"cannot create shared memory: {os.strerror(ctypes.get_errno())}")
    return fd


def file_key(file: int | str) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


def available_bytes() -> int:
    """What can be allocated without waking the out-of-memory killer, of the host or of this container."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    available = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))
    cgroup = Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError, KeyError):  # No cgroup v2, or no limit.
        left = int((cgroup / "memory.max").read_text()) - int((cgroup / "memory.current").read_text())
        stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        available = min(available, left + int(stat["inactive_file"]) + int(stat["active_file"]))
    return available


def require_available(nbytes: int) -> None:
    if nbytes and nbytes > (available := available_bytes()):
        raise ResourceError(f"out of host memory: {nbytes:,} more bytes are needed, {available:,} are available")


def in_huge_pages(nbytes: int) -> Tensor:
    """Private memory, in huge pages where the system has them: a card or another process reads those faster."""
    require_available(nbytes)
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return as_tensor(mapping)


class SharedMemory:
    """A memfd, which cannot outlive its users. It only grows, since shrinking would give its mappers a bus error."""

    def __init__(self, numa_node: int | None = None) -> None:
        """Pages are taken from `numa_node` for as long as that node has free memory."""
        self._numa_node = numa_node
        self.fd = new_memfd("checkpoint-engine")
        fcntl.fcntl(self.fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.memory = NO_BYTES
        self.handle = Handle(key=file_key(self.fd), nbytes=0)
        self._mapping: mmap.mmap | None = None

    def grow(self, nbytes: int) -> None:
        """Grow to at least `nbytes`. `memory` may move to another address, but keeps its contents."""
        nbytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        more = nbytes - len(self.memory)
        if more <= 0:
            return
        require_available(more)
        try:
            if self._mapping is None or nbytes > len(self._mapping):
                # Addresses and holes cost nothing, so leave room to grow without mapping again.
                os.ftruncate(self.fd, 2 * nbytes)
                self._mapping = mmap.mmap(self.fd, 2 * nbytes)
                if self._numa_node is not None:
                    numa.prefer(self._numa_node, as_tensor(self._mapping).data_ptr(), len(self._mapping))
            os.posix_fallocate(self.fd, len(self.memory), more)
        except OSError as error:
            raise ResourceError(f"cannot allocate {more:,} more bytes of host memory: {error}") from error
        self.memory = as_tensor(self._mapping)[:nbytes]
        self.handle = Handle(key=self.handle.key, nbytes=nbytes)

    def close(self) -> None:
        """Punches a hole, so that mappings in other processes hold no memory and read as zeros."""
        if self._mapping is not None:
            with suppress(OSError):  # Not every sandbox can; then the last unmapping frees it.
                self._mapping.madvise(mmap.MADV_REMOVE)
        self._mapping, self.memory = None, NO_BYTES
        os.close(self.fd)


class Mapping:
    """Another process's host memory. Unless `shared`, writes stay in this process."""

    def __init__(self, fd: int, handle: Handle, shared: bool) -> None:
        if file_key(fd) != handle.key or os.fstat(fd).st_size < handle.nbytes or not handle.nbytes:
            raise ProtocolError("a segment is not the memory that it was said to be")
        private = mmap.MAP_PRIVATE | _MAP_NORESERVE
        self._mapping = mmap.mmap(fd, handle.nbytes, flags=mmap.MAP_SHARED if shared else private)
        self._shared = shared
        self._loans: list[weakref.ref[memoryview]] = []
        self.memory = as_tensor(self._mapping)  # For reading only. Writers use `lend`.
        self._address = self.memory.data_ptr()

    def lend(self) -> Tensor:
        """The memory, for a caller that may write to it. The loan lasts as long as any view of the returned tensor."""
        self.forget_writes()
        loan = memoryview(self._mapping)
        self._loans.append(weakref.ref(loan))
        return as_tensor(loan)

    def forget_writes(self) -> None:
        """Drop the pages that were written here. They are private copies, which would hide the owner's later bytes."""
        loans, self._loans = self._loans, [loan for loan in self._loans if loan() is not None]
        if loans and not self._shared and self._written():
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _written(self) -> bool:
        entries = np.empty(1 << 14, np.uint64)
        pages = -(-len(self._mapping) // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
                pagemap.seek(self._address // mmap.PAGESIZE * 8)
                while pages:
                    count = pagemap.readinto(entries[:pages].data) // 8
                    flags = entries[:count] >> np.uint64(61)  # Present, swapped, backed by the file.
                    if not count or ((flags == 0b100) | (flags == 0b010)).any():
                        return True
                    pages -= count
        except OSError:
            return True
        return False
