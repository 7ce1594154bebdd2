"""The memory of other processes that a remote worker has open: the ranks' segments, and mirrors."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from checkpoint_engine.base.process import Process
from checkpoint_engine.devices import host
from checkpoint_engine.devices.interface import Device, Handle, SegmentRef
from checkpoint_engine.transports.zmq.pins import Pins


def holds(process: Process, fd: int, key: str) -> bool:
    """Whether another process can be seen to have this memory open."""
    with suppress(OSError):
        return process.visible and host.file_key(f"/proc/{process.pid}/fd/{fd}") == key
    return False


def open_at(process: Process, fd: int, key: str, flags: int) -> int | None:
    """A descriptor for another process's memory, or None if that is out of reach or gone."""
    with suppress(OSError):
        # Look first: the number may by now be that of a device or a pipe, which opening would disturb.
        if holds(process, fd, key):
            if host.file_key(opened := os.open(f"/proc/{process.pid}/fd/{fd}", flags)) == key:
                return opened
            os.close(opened)  # The number was reused in between.
    return None


class OpenSegment(NamedTuple):
    """Memory that other processes made, as this one has it open."""

    fd: int
    handle: Handle
    memory: Tensor
    pins: Pins | None  # None on the CPU, and for a user's file.
    may_be_needed: Callable[[], bool]  # Whether a later update can have a use for it.

    def close(self) -> None:
        if self.pins is not None:
            self.pins.release()
        os.close(self.fd)


class OpenSegments:
    """The segments that a worker has open. They stay open, with their pins, from one update to the next."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._open: dict[Handle, OpenSegment] = {}

    def of_rank(self, owner: Process, ref: SegmentRef) -> OpenSegment | None:
        """None if the segment is out of reach."""
        if ref.handle in self._open:
            return self._open[ref.handle]
        # CUDA pins only writable pages, and would copy those of a private mapping. Nothing here writes to them.
        is_arena = not ref.handle.users_file
        pins = self._device.pins and is_arena
        if (fd := open_at(owner, ref.fd, ref.handle.key, os.O_RDWR if pins else os.O_RDONLY)) is None:
            return None
        try:
            memory = host.Mapping(fd, ref.handle, shared=pins).memory
            return self.keep(fd, ref.handle, memory, lambda: is_arena and holds(owner, ref.fd, ref.handle.key))
        finally:
            os.close(fd)

    def keep(self, fd: int, handle: Handle, memory: Tensor, may_be_needed: Callable[[], bool]) -> OpenSegment:
        """The segment of this handle. If it is new, it gets a descriptor of its own."""
        if handle not in self._open:
            pins = Pins(self._device, memory) if self._device.pins and not handle.users_file else None
            self._open[handle] = OpenSegment(os.dup(fd), handle, memory, pins, may_be_needed)
        return self._open[handle]

    def sweep(self) -> None:
        """Close the segments that their owners have freed or grown, or their pinned pages would stay in memory."""
        latest = {handle.key: handle for handle in self._open}
        for handle, segment in list(self._open.items()):
            if latest[handle.key] != handle or not segment.may_be_needed():
                self._open.pop(handle).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
