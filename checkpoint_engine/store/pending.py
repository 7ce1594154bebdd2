"""The caller's tensors, from when a checkpoint places them until it no longer reads them.

The transitions between the states of `PendingTensors`:

    IDLE       place(a mapping, list or tuple)  PLACED
    IDLE       place(an iterator)               STREAMING
    STREAMING  consume()                        PLACED
    PLACED     copy()                           IDLE
    PLACED     borrow()                         BORROWED
    BORROWED   copy_borrowed()                  BORROWED
    any        replace()                        PLACED
    any        drop()                           IDLE
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from itertools import islice
from typing import Any

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.narration import metered_bytes
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.screening import HostScreen
from checkpoint_engine.errors import UsageError
from checkpoint_engine.sources.memory.tensors import NamedTensors, TensorSource
from checkpoint_engine.sources.memory.writes import WriteGuard
from checkpoint_engine.store.replicas import ReplicaDigests
from checkpoint_engine.store.segments import Arena
from checkpoint_engine.store.snapshot import copy_latest, copy_tensors


class PendingState(Enum):
    IDLE = auto()
    """No tensor is left to read."""
    STREAMING = auto()
    """An iterator may have more tensors, so the layout is not known yet."""
    PLACED = auto()
    """Every tensor has its offset in the arena, and waits to be copied or borrowed."""
    BORROWED = auto()
    """Updates read the tensors in the caller's own memory, not in the arena."""


class PendingTensors:
    """The work that a checkpoint has left to do on tensors in memory."""

    def __init__(self, replica_digests: ReplicaDigests) -> None:
        self._replica_digests = replica_digests
        self.state = PendingState.IDLE
        self._source: TensorSource | None = None
        self._iterator: Iterator[Any] = iter(())

    def source_if(self, state: PendingState) -> TensorSource | None:
        """The pending tensors if they are in `state`, and otherwise None."""
        return self._source if self.state is state else None

    def _require(self, state: PendingState) -> TensorSource:
        assert self.state is state and self._source is not None, f"the tensors are {self.state}, not {state}"
        return self._source

    def place(self, source: TensorSource, tensors: NamedTensors, progress: Progress) -> dict[str, str]:
        """Give `tensors` their offsets through `source`, and return their aliases.

        Only the first tensor of an iterator is taken. It has no aliases, since it may reuse its memory.
        """
        self.replace(source)
        if isinstance(tensors, Mapping):
            source.place_all(tensors)
        elif isinstance(tensors, list | tuple):
            source.place(map(_pair, tensors))
        else:
            self.state, self._iterator = PendingState.STREAMING, iter(tensors)
            source.place(map(_pair, islice(self._iterator, 1)))
        source.await_writes()
        aliases = {} if self.state is PendingState.STREAMING else source.given.aliases()
        self._hash_replicated(source, progress)
        return aliases

    def _hash_replicated(self, source: TensorSource, progress: Progress) -> None:
        self._replica_digests.add_tensors(source.to_compare, progress)
        source.forget_given()

    def watch(self, guard: WriteGuard) -> None:
        """Fail the copy if the tensors are written to before it ends."""
        if source := self.source_if(PendingState.STREAMING):
            source.guard = guard
        elif source := self.source_if(PendingState.PLACED):
            source.watch(guard)

    def replace(self, source: TensorSource) -> None:
        """Make the tensors that `source` has placed the pending ones."""
        self.state, self._source = PendingState.PLACED, source

    def consume(self, allocate: Callable[[int], Arena], stream: Stream, progress: Progress) -> TensorSource:
        """Copy the iterator's tensors into the arena that `allocate(nbytes)` grows. Returns their source.

        Each tensor is copied and dropped before the next is asked for, since the iterator may reuse its memory.
        """
        source, copied_bytes, placed = self._require(PendingState.STREAMING), 0, True
        while placed:
            source.guard.watch_for_steps(*source.inputs())
            copy_latest(source, copied_bytes, allocate(source.nbytes).memory, stream, progress)
            copied_bytes = source.nbytes
            source.drop_tensors()
            progress(1)
            pairs = list(islice(self._iterator, 1))
            source.place(map(_pair, pairs))
            self._hash_replicated(source, progress)
            placed = bool(pairs)
            del pairs
        self.state, self._iterator = PendingState.PLACED, iter(())
        return source

    def copy(self, arena: Arena, stream: Stream, progress: Progress, screen: HostScreen | None) -> None:
        """Copy the placed tensors into `arena`, and drop them. `screen` is as for `copy_tensors`."""
        source = self._require(PendingState.PLACED)
        if source.tensors and source.tensors[0].is_cuda:
            arena.pin()
        _snapshot(source, arena, stream, progress, screen)
        self.drop()

    def borrow(self) -> None:
        """Let other threads and streams read the placed tensors where they are."""
        source = self._require(PendingState.PLACED)
        self.state = PendingState.BORROWED
        source.await_writes()

    def copy_borrowed(self, arena: Arena, stream: Stream, progress: Progress) -> None:
        """Copy the borrowed tensors into `arena`. They stay borrowed, since an update may still be reading them."""
        _snapshot(self._require(PendingState.BORROWED), arena, stream, progress)

    def drop(self) -> None:
        """Keep no reference to the caller's tensors."""
        self.state, self._source, self._iterator = PendingState.IDLE, None, iter(())


def _snapshot(
    source: TensorSource, arena: Arena, stream: Stream, progress: Progress, screen: HostScreen | None = None
) -> None:
    with metered_bytes("copying the tensors", source.nbytes, progress) as counted:
        copy_tensors(source, arena.memory, stream, counted, screen)
    source.guard.require_unchanged()


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UsageError(f"tensors must come as (name, tensor) pairs, not as a {type(item).__name__} with no name")
    return item[0], item[1]
