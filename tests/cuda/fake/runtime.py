"""`cupy.cuda.runtime`, and the three classes that wrap a pointer as an array."""

import mmap
import os
import secrets
from collections import namedtuple
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from checkpoint_engine.store.segments import in_memory
from tests.cuda.fake.driver import Block, mapping_at
from tests.cuda.fake.machine import GPU_BYTES

GRANULE_BYTES = 2 << 20
_ERRORS = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    201: "cudaErrorDeviceUninitialized",
    400: "cudaErrorInvalidResourceHandle",
    712: "cudaErrorHostMemoryAlreadyRegistered",
    713: "cudaErrorHostMemoryNotRegistered",
    801: "cudaErrorNotSupported",
}
_READ_ONLY = 8

UnownedMemory = namedtuple("UnownedMemory", "ptr size owner device_id")
MemoryPointer = namedtuple("MemoryPointer", "mem offset")
Array = namedtuple("Array", "shape dtype memptr")


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def free_bytes(driver, index):
    used = sum(len(block.memory) for block in list(driver.allocated.values()) if block.index == index)
    return GPU_BYTES - used - driver.cached_bytes


def _map(path):
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


class Runtime:
    CUDARuntimeError = CUDARuntimeError

    def __init__(self, driver):
        self._driver = driver
        self._machine = driver.machine

    def _context(self):
        self._driver.contexts.add(self._driver.thread.index)
        return self._driver.thread.index

    def _find(self, blocks, pointer):
        if pointer not in blocks:
            raise CUDARuntimeError(1)
        if blocks[pointer].index != self._context():
            self._machine.violate("memory was handled while another device was current")
        return blocks[pointer]

    def setDevice(self, index):
        self._driver.set_device(index)

    def deviceGetAttribute(self, attribute, index):
        return {113: 0}[attribute]  # Read-only memory cannot be registered.

    def malloc(self, nbytes):
        index = self._context()
        if nbytes > free_bytes(self._driver, index):
            raise CUDARuntimeError(2)
        name = f"{self._driver.uuids[index][:8]}-{secrets.token_hex(8)}"
        with open(self._machine.allocation(name), "wb") as file:
            file.truncate(nbytes)
        memory = _map(self._machine.allocation(name))
        self._driver.allocated[memory.data_ptr()] = Block(index, name, memory)
        return memory.data_ptr()

    def free(self, pointer):
        block = self._find(self._driver.allocated, pointer)
        self._driver.synchronize()
        if self._machine.importers(block.name):
            self._machine.violate("memory was freed while another process had it open")
        block.ended = True
        self._machine.allocation(block.name).unlink()
        del self._driver.allocated[pointer]

    def ipcGetMemHandle(self, pointer):
        block = self._find(self._driver.allocated, pointer)
        if len(block.memory) % GRANULE_BYTES:
            self._machine.violate("a handle exposes a granule that its allocation does not fill")
        return block.name.encode().rjust(64, b"\0")

    def ipcOpenMemHandle(self, handle, flags=1):
        driver, index = self._driver, self._context()
        if type(handle) is not bytes or len(handle) != 64:
            self._machine.violate("a handle is 64 bytes")
        if flags != 1:
            raise CUDARuntimeError(1)
        name = handle.lstrip(b"\0").decode("latin-1")
        if any(block.name == name for block in driver.allocated.values()):
            raise CUDARuntimeError(201)
        if not self._machine.allocation(name).exists():
            raise CUDARuntimeError(400)
        if name[:8] != driver.uuids[index][:8]:
            self._machine.violate("a handle was opened on another GPU than its own")
        block = next((block for block in driver.opened.values() if block.name == name), None)
        if block is None:
            self._machine.opened(name)
            block = Block(index, name, _map(self._machine.allocation(name)))
            driver.opened[block.memory.data_ptr()] = block
        block.opens += 1
        return block.memory.data_ptr()

    def ipcCloseMemHandle(self, pointer):
        block = self._find(self._driver.opened, pointer)
        block.opens -= 1
        if not block.opens:
            block.ended = True
            del self._driver.opened[pointer]
            self._machine.closed(block.name)
            if any(stream.queue for stream in self._driver.streams):
                self._machine.violate("a handle was closed with work in flight")

    def hostRegister(self, pointer, nbytes, flags):
        self._context()
        permissions, tag, path = mapping_at(pointer)
        if flags & _READ_ONLY:
            raise CUDARuntimeError(801)
        if not nbytes or "w" not in permissions or mapping_at(pointer + nbytes - 1)[1] != tag:
            raise CUDARuntimeError(1)
        for base, (length, _) in list(self._driver.registered.items()):
            if pointer < base + length and base < pointer + nbytes:
                raise CUDARuntimeError(712)
        if "s" in permissions and os.path.isfile(path):
            if not in_memory(Path(path)):
                raise CUDARuntimeError(1)  # Linux will not pin pages whose writes it has to track.
            status = os.stat(path)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**7))  # Pinning counts as a write.
        self._driver.registered[pointer] = (nbytes, tag)

    def hostUnregister(self, pointer):
        self._context()
        if pointer not in self._driver.registered:
            raise CUDARuntimeError(713)
        nbytes, tag = self._driver.registered.pop(pointer)
        self._driver.require_mapped(pointer, tag)
        if self._driver.in_flight(pointer, nbytes):
            self._machine.violate("memory was unregistered with a copy in flight")


def as_cupy(driver):
    cupy = ModuleType("cupy")
    cupy.ndarray = Array
    cupy.cuda = SimpleNamespace(runtime=Runtime(driver), UnownedMemory=UnownedMemory, MemoryPointer=MemoryPointer)
    return cupy
