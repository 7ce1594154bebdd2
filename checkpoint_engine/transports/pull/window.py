"""A window is a ring that other processes can read, and into which its own process reads theirs."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, Protocol

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.wire import Ints, Message
from checkpoint_engine.devices.interface import Device, Handle
from checkpoint_engine.devices.nixl import POLL_S, Contact, ReadError
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.pulling import Runs

TRAILER_BYTES = 1 << 16
"""After the ring come the window's stamp, and a place for the stamp of each of up to 8,191 other windows."""

_STAMP_BYTES = 8


class Export(Message):
    """How another process reaches a window."""

    stamp: int  # A random number, which the window holds for as long as it is open.
    nbytes: NonNegativeInt  # With the trailer.
    handle: Handle | None = None  # For CUDA IPC.
    agent: Contact | None = None  # This and `address` are for NIXL.
    address: NonNegativeInt = 0


class Read(Protocol):
    """A prepared copy into a window. It can be started again whenever it is done. It may raise `ReadError`."""

    def start(self) -> None: ...

    def is_done(self) -> bool: ...

    def release(self) -> None: ...


class Window(ABC):
    """A ring that other processes can read. A subclass's constructor takes a `Device` and the ring's size."""

    is_kept: ClassVar[bool]  # Whether the window is kept from one load to the next.
    is_read_by_replicas: ClassVar[bool]

    export: Export

    def __init__(self, device: Device, memory: Tensor) -> None:
        """`memory` has the ring and the trailer."""
        self.ring, self.stamp = memory[:-TRAILER_BYTES], secrets.randbits(62) + 1
        self._device, self._memory, self._stamps = device, memory, memory[-TRAILER_BYTES:].view(torch.int64)
        self._write_stamp(self.stamp)

    def _write_stamp(self, stamp: int) -> None:
        stream = self._device.callers_stream()
        stream.copy(self._stamps[:1], torch.tensor([stamp], device="cpu"))
        stream.finish()

    @abstractmethod
    def _prepare(self, source: Export, sources: Ints, targets: Ints, nbytes: Ints) -> Read:
        """Offsets count from the start of each ring."""

    def prepare(self, source: Export, runs: Runs) -> Read:
        """A read from another window's ring into this one's."""
        if (runs.source < 0).any() or (runs.source + runs.nbytes).max() > source.nbytes - TRAILER_BYTES:
            raise ProtocolError("a part lies outside its owner's ring")
        return self._prepare(source, runs.source, runs.target, runs.nbytes)

    def prepare_stamp(self, source: Export, place: int) -> Read:
        """A read of another window's stamp. `stamps` then has it at `place`."""
        theirs, here = source.nbytes - TRAILER_BYTES, len(self.ring) + _STAMP_BYTES * (1 + place)
        return self._prepare(source, *np.array([[theirs], [here], [_STAMP_BYTES]]))

    def stamps(self, count: int) -> list[int]:
        found, stream = torch.empty(count, dtype=torch.int64, device="cpu"), self._device.callers_stream()
        stream.copy(found, self._stamps[1 : 1 + count])
        stream.finish()
        return found.tolist()

    def reach(self, others: Mapping[int, Export], seconds: float, progress: Callable[[], None]) -> dict[int, str]:
        """Read other windows' stamps, each to the place that is its key. That also makes the connections.

        Returns what was wrong with those that could not be read. Their reads may still land, but only in those places.
        """
        deadline, reads, troubles = Deadline(seconds), dict[int, Read](), dict[int, str]()
        for place, other in others.items():
            try:
                (read := self.prepare_stamp(other, place)).start()
                reads[place] = read
            except ReadError as error:
                troubles[place] = str(error)
            progress()
        for place, read in reads.items():
            try:
                while not read.is_done():
                    if deadline.expired:
                        raise ReadError(timed_out("its ring could not be read", seconds))
                    progress()
                    time.sleep(POLL_S)
                read.release()
            except ReadError as error:
                troubles[place] = str(error)
        stamps = self.stamps(max(others, default=-1) + 1)
        return {
            n: "what was read is not its ring" for n, other in others.items() if stamps[n] != other.stamp
        } | troubles

    @abstractmethod
    def forget(self, kept: Collection[Export] = ()) -> None:
        """Let go of all other windows but the `kept` ones. No read from them may be under way."""

    def withdraw(self) -> bool:
        """Admit no more readers. Returns whether those that came have gone, so that the window may be closed."""
        return True

    @abstractmethod
    def close(self) -> None:
        """End all reads into the window, and then free it."""
