"""One rank's part of one checkpoint."""

import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.stored import OpenFile
from checkpoint_engine.sources.memory.forms import Form
from checkpoint_engine.sources.memory.fp8 import AllGather, Held, quantise
from checkpoint_engine.sources.memory.stacks import runs
from checkpoint_engine.sources.memory.tensors import NamedTensors, TensorSource
from checkpoint_engine.sources.nesting import Outline
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.files import FileSource
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.store.segments import Arena, Segment
from checkpoint_engine.store.snapshot import copy_latest, copy_tensors

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class Checkpoint:
    """The pieces that one rank holds of one checkpoint, and the memory and files that they lie in.

    `place` and `place_folders` decide where each piece goes, and read no tensor. Then `fill` copies them there, or
    `borrow` leaves them in the caller's tensors. The memory is freed, or goes back to the pool, when its creator, the
    registry and every lease have released it.
    """

    def __init__(self, device: Device, pool: Pool, options: Options) -> None:
        self.id = str(uuid.uuid4())
        self.options = options
        self.holdings = Holdings(segments=1)
        self.files = FileSource(device, options)
        self.outline: Outline = {}
        self.saved_version: str | None = None  # If it is a share of what one save wrote, and nothing else.
        self.replicated_digest: str | None = None
        self.from_memory = False  # Whether any piece came from a caller's tensor.
        self.borrowed: TensorSource | None = None  # While pieces are to be read from there, not from the arena.
        self._device = device
        self._pool = pool
        self._arena: Arena | None = None
        self._spent: Arena | None = None  # A snapshot that is being quantised into `_arena`.
        self._end_bytes = 0  # Of what has been placed in the arena.
        self._source: TensorSource | None = None  # These two are what is left to do.
        self._iterator: Iterator[Any] | None = None
        self._settled = False
        self._lock = threading.Lock()
        self._holders = 1

    @property
    def segments(self) -> list[Segment]:
        """The arena, then mapped files."""
        return [self._arena, *self.files.mapped] if self._arena else []

    @property
    def nbytes(self) -> int:
        """Of its arena."""
        return self._end_bytes

    @property
    def uncopied(self) -> TensorSource | None:
        """The caller's tensors, if they are all that is left to copy."""
        alone = self._source and self._source.tensors and not (self._iterator or self.files)
        return self._source if alone else None

    @property
    def unconsumed(self) -> bool:
        """Whether `fill` has yet to take an iterator's tensors. Until then, the holdings are not complete."""
        return self._iterator is not None

    def place(self, paths: list[Path], tensors: NamedTensors, everyone: Replicas) -> None:
        """Take in everything but the contents of folders. Of an iterator, only the first tensor."""
        self.files.open(paths, everyone)  # First: files fail most often.
        source = self._source = TensorSource(self.holdings, self.options, everyone)
        if isinstance(tensors, Mapping):
            source.place_all(tensors)
        elif isinstance(tensors, list | tuple):
            source.place(map(_pair, tensors))
        else:
            self._iterator = iter(tensors)
            source.place(map(_pair, islice(self._iterator, 1)))
        source.await_writes()
        if self._iterator is None:
            self._place_files(source)

    def _place_files(self, source: TensorSource) -> None:
        """After all tensors, which override the same names in files."""
        self.replicated_digest, self.outline = source.replicated_digest, source.outline
        self._end_bytes, self.from_memory = source.nbytes, bool(self.holdings.names)
        if not self.files:
            return
        overridden = {*self.holdings.names, *source.left_to_others}
        self.saved_version = None if overridden or self.outline else self.files.saved_version
        for key, node in (item for outline in self.files.outlines for item in outline.items()):
            merged = nesting.merge(nesting.restore(self.outline.get(key)), nesting.restore(node))
            self.outline[key] = nesting.unrestore(merged)
        self._end_bytes = self.files.place(self.holdings, self._end_bytes, overridden)

    def quantise(self, formats: Mapping[str, Fp8Format], all_gather: AllGather, progress: Progress) -> None:
        """Place the caller's tensors anew, those of `formats` as FP8 with scales. Collective, even with none."""
        source, snapshot = self.uncopied, [] if self.uncopied else self._take_back_snapshot()
        kept, quantised = quantise(Held.all_of(source) if source else snapshot, formats, all_gather, progress)
        if source or snapshot:
            casts = {name: held.form.delivered_dtype for held in kept if held.is_cast for name in held.names}
            self.holdings = Holdings(segments=1)
            self._source = TensorSource(self.holdings, Options(dtype=casts.get if casts else None), Replicas(0, 1))
            self._source.place([*(held.named(held.piece) for held in kept), *quantised])
            self._source.guard, self._end_bytes = (source or self._source).guard, self._source.nbytes

    def _take_back_snapshot(self) -> list[Held]:
        """If the arena holds a copy of the caller's tensors and nothing else: that copy, as the source of another.

        Neighbouring pieces of one kind lie at even distances, so they are one stack.
        """
        if not (self._settled and self.from_memory and self._arena) or self.files or self.files.mapped:
            return []
        holdings, kinds, arena, found = self.holdings, list(self.holdings.kinds), Typed(self._arena.memory), []
        for number, rows in runs(holdings.kind):
            kind, names = kinds[number], holdings.names[rows]
            form = Form(kind, len(names), dtypes.TORCH[kind.dtype], torch.device("cpu"), None)
            found.append(Held(names, form, form.in_arena(holdings.offset[rows.start]).cut(arena[kind.dtype])))
        self._spent, self._arena, self._settled = self._arena, None, False
        return found

    def _give_back_spent(self) -> None:
        spent, self._spent = self._spent, None
        if spent is not None:
            self._pool.give_back(spent)

    def place_folders(self, turns: Mapping[str, Replicas]) -> None:
        """Take this rank's share of each folder."""
        self._end_bytes = self.files.place_folders(self.holdings, self._end_bytes, turns)
        self._settled = False

    def allocate(self, nbytes: int) -> Arena:
        """The arena, with `nbytes` in use. For those who set the holdings and write the bytes themselves."""
        self._end_bytes = nbytes
        return self._reserve()

    def _reserve(self) -> Arena:
        if self._arena is None:
            expected = self._end_bytes + sum(aligned(t.nbytes) for folder in self.files.folders for t in folder.tensors)
            pooled = self.options.use_shared_memory_pool
            self._arena = self._pool.take(None if self._iterator else expected) if pooled else Arena(self._device)
        self._arena.reserve(aligned(self._end_bytes))
        return self._arena

    def fill(self, progress: Progress) -> None:
        """Copy and read all that has been placed and is not there yet. Reading may be tried again after a failure."""
        if self._settled:
            return
        if (source := self._source) is not None:
            if self._iterator is not None:
                self._consume(source, self._iterator, progress)
            arena = self._reserve()
            if source.tensors and source.tensors[0].is_cuda:
                arena.pin()
            copy_tensors(source, arena.memory, self._device.callers_stream(), progress)
            source.guard.require_unchanged()
            self._source = None
            self._give_back_spent()
        arena = self._reserve()
        self.files.read(arena.memory, progress)
        if not self.files.folders:
            arena.pin()
        self.files.close_finished()
        self._settled = True

    def _consume(self, source: TensorSource, iterator: Iterator[Any], progress: Progress) -> None:
        """Each tensor is copied and let go before the next is asked for: the caller may count on its memory."""
        stream, placed = self._device.callers_stream(), True
        while placed:
            copied_bytes, self._end_bytes = self._end_bytes, source.nbytes
            copy_latest(source, copied_bytes, self._reserve().memory, stream, progress)
            source.let_go()
            progress(1)
            pairs = list(islice(iterator, 1))
            source.place(map(_pair, pairs))
            placed = bool(pairs)
            del pairs
        self._iterator = None
        self._place_files(source)

    def borrow(self, with_arena: bool) -> None:
        """Leave the `uncopied` tensors where they are. `with_arena` makes room for `copy_borrowed`."""
        self.borrowed, self._source = self._source, None
        assert self.borrowed is not None
        if with_arena:
            self._reserve().pin()
        else:
            self._arena = Arena(self._device)  # Empty. The layout numbers it all the same.
        self.borrowed.await_writes()

    def use_pool(self) -> None:
        """Take the arena from the pool, whatever the options were."""
        self.options = replace(self.options, use_shared_memory_pool=True)

    def copy_borrowed(self, stream: Stream, progress: Progress) -> None:
        assert self.borrowed is not None and self._arena is not None
        copy_tensors(self.borrowed, self._arena.memory, stream, progress)
        self.borrowed.guard.require_unchanged()

    def end_borrowing(self) -> None:
        """After `copy_borrowed`."""
        self.borrowed, self._settled = None, True

    @property
    def open_files(self) -> list[OpenFile]:
        return self.files.open_files

    def check_files(self) -> None:
        self.files.check_unchanged()

    def origins(self, name: str) -> list[str]:
        """Where this rank got a tensor from."""
        rows = [row for row, held in enumerate(self.holdings.names) if held == name]
        return [str(self.files.origin(row) or "named_tensors") for row in rows]

    def retain(self) -> "Checkpoint":
        """Keep the memory until one more `release`."""
        with self._lock:
            if not self._holders:
                raise UsageError("the checkpoint has been unregistered")
            self._holders += 1
        return self

    @contextmanager
    def lease(self) -> Iterator[None]:
        self.retain()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        arena = self._arena
        self._arena = self._source = self._iterator = self.borrowed = None
        if arena is not None:
            self._pool.give_back(arena)
        self._give_back_spent()
        self.files.close()


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UsageError(f"named_tensors must yield (name, tensor) pairs, not {type(item).__name__}")
    return item[0], item[1]


def as_paths(files: Files) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) else files or []
    try:
        return list(dict.fromkeys(Path(file).expanduser().absolute() for file in listed))
    except TypeError as error:
        raise UsageError(f"files must be paths: {error}") from None
