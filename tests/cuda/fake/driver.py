"""One process's state in the driver: its devices, streams, memory and registrations."""

import os
import threading
from collections import deque
from dataclasses import dataclass

import torch

from tests.cuda.fake.machine import UUIDS


@dataclass(eq=False)
class Block:
    """GPU memory, allocated here or opened. It stays mapped when it ends, so that a late use can be reported."""

    index: int
    name: str = ""
    memory: torch.Tensor | None = None
    opens: int = 0
    ended: bool = False


class Stream:
    """Runs nothing until someone waits for it."""

    def __init__(self, driver, index):
        self.index = index
        self.queue = deque()  # Of (work, the host address that it uses or None).
        self._lock = threading.RLock()
        driver.contexts.add(index)
        driver.streams.append(self)

    def synchronize(self):
        with self._lock:
            while self.queue:
                try:
                    self.queue[0][0]()
                finally:
                    self.queue.popleft()


class _Thread(threading.local):
    def __init__(self):
        self.index = 0
        self.streams = {}


class Driver:
    def __init__(self, machine):
        self.machine = machine
        order = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
        self.uuids = [UUIDS[int(number)] for number in order.split(",") if number]
        self.thread = _Thread()
        self.contexts = set()  # Each costs hundreds of megabytes on its GPU.
        self.streams = []
        self.allocated = {}  # By address, as are the next two.
        self.opened = {}
        self.registered = {}  # To (bytes, the tag of the mapping).
        self.cached_bytes = 0  # Held by torch's allocator, and unused.
        self.groups = []
        self._default_streams = [None] * len(self.uuids)
        self._lock = threading.Lock()

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        index = self.thread.index if index is None else index
        if not 0 <= index < len(self.uuids):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def set_device(self, device):
        self.thread.index = self.index_of(device)
        self.contexts.add(self.thread.index)

    def current_stream(self, device=None):
        index = self.index_of(device)
        with self._lock:
            self._default_streams[index] = self._default_streams[index] or Stream(self, index)
        return self.thread.streams.get(index, self._default_streams[index])

    def synchronize(self, device=None):
        index = self.index_of(device)
        self.contexts.add(index)
        for stream in list(self.streams):
            if stream.index == index:
                stream.synchronize()

    def in_flight(self, address, nbytes):
        uses = [used for stream in list(self.streams) for _, used in list(stream.queue) if used is not None]
        return any(address <= used < address + nbytes for used in uses)

    def is_pinned(self, address, nbytes):
        """Raises for a range that is so only in part."""
        for base, (length, tag) in list(self.registered.items()):
            if address < base + length and base < address + nbytes:
                self.require_mapped(base, tag)
                if address < base or address + nbytes > base + length:
                    raise RuntimeError("CUDA error: invalid argument")
                return True
        return False

    def require_mapped(self, address, tag):
        if mapping_at(address)[1] != tag:
            self.machine.violate("registered memory was unmapped without being unregistered")

    def left_open(self):
        kinds = {"allocation": self.allocated, "opened handle": self.opened, "registration": self.registered}
        live = {**kinds, "NCCL communicator": [group for group in self.groups if not group.aborted.is_set()]}
        return [kind for kind, held in live.items() for _ in held]


def mapping_at(address):
    """The permissions of the mapping, what is mapped (device and inode), and its path."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, rest = line.partition(" ")
            low, high = span.split("-")
            if address < int(high, 16):
                if address < int(low, 16):
                    break
                permissions, _, device, inode, *path = rest.split(maxsplit=4)
                return permissions, f"{device} {inode}", "".join(path).strip()
    return "", None, ""
