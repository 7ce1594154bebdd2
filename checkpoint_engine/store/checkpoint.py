"""One rank's part of one checkpoint."""

import os
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.adapters import Marked, MergeMark
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.stored import OpenFile
from checkpoint_engine.sources.memory.fp8 import AllGather, LocalTensor
from checkpoint_engine.sources.memory.tensors import NamedTensors, TensorSource
from checkpoint_engine.sources.memory.writes import WriteGuard
from checkpoint_engine.sources.nesting import Outline
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.files import FileSource, Turn
from checkpoint_engine.store.flaws import Flaws, SegmentScreens, flaws_of_tensors
from checkpoint_engine.store.pending import PendingState, PendingTensors
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.store.quantising import place_as_fp8, snapshot_views
from checkpoint_engine.store.replicas import ReplicaDigests
from checkpoint_engine.store.segments import Arena, Segment

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class Checkpoint:
    """The pieces that one rank holds of one checkpoint, and the memory and files that they lie in.

    `place` and `place_folders` decide where each piece goes, and read tensors only to compare replicas. Then `fill`
    copies them there, or `borrow` leaves them in the caller's tensors. `PendingTensors` tracks those tensors meanwhile,
    and `FileSource` the files. The memory is freed, or goes back to the pool, when its creator, the registry and every
    lease have released the checkpoint.

    Attributes:
        saved_version: The version of a save, if the pieces are a share of what that save wrote, and nothing else.
        replicated_digest: With `replicated=True`, a digest of the tensors' names and sizes, for ranks to compare.
        from_memory: Whether any piece came from a caller's tensor.
        mark: If the source was a PEFT model, what it reported about adapters merged into its weights.
        aliases: For each name that was given the same memory as an earlier one, that name.
        buffers: If the source is a module, the last parts of its buffers' names. Their infinities are constants.
    """

    def __init__(self, device: Device, pool: Pool, options: Options) -> None:
        self.id = str(uuid.uuid4())
        self.options = options
        self.holdings = Holdings(segments=1)
        self.replica_digests = ReplicaDigests(device)
        self.files = FileSource(device, options, self.replica_digests)
        self.outline: Outline = {}
        self.saved_version: str | None = None
        self.replicated_digest: str | None = None
        self.from_memory = False
        self.mark: MergeMark | None = None
        self._marked: Marked | None = None  # A source that has its mark once it has been read to its end.
        self.aliases: dict[str, str] = {}
        self.buffers: Collection[str] = ()
        self._flaws: Flaws | None = None
        self._device = device
        self._pool = pool
        self._pending = PendingTensors(self.replica_digests)
        self._arena: Arena | None = None
        self._unquantised: Arena | None = None  # The earlier arena, while its snapshot is quantised into `_arena`.
        self._end_bytes = 0
        self._filled = False  # Whether every placed piece can be read from `segments`.
        self._lock = threading.Lock()
        self._holders = 1

    @property
    def segments(self) -> list[Segment]:
        """The arena, then the mapped files."""
        return [self._arena, *self.files.mapped] if self._arena else []

    @property
    def nbytes(self) -> int:
        """The room that the placed pieces take in the arena."""
        return self._end_bytes

    @property
    def unconsumed(self) -> bool:
        """Whether `fill` has yet to take an iterator's tensors. Until then, the holdings are not complete."""
        return self._pending.state is PendingState.STREAMING

    @property
    def uncopied(self) -> TensorSource | None:
        """The caller's tensors, if they are all that is left to copy."""
        source = self._pending.source_if(PendingState.PLACED)
        return source if source and source.tensors and not self.files else None

    @property
    def borrowed(self) -> TensorSource | None:
        """The caller's tensors, while updates must read the pieces from those instead of the arena."""
        return self._pending.source_if(PendingState.BORROWED)

    def place(self, paths: list[Path], tensors: NamedTensors, everyone: Replicas, progress: Progress) -> None:
        """Give an offset to every piece except those in folders, and those after an iterator's first tensor."""
        self.files.open(paths, everyone)  # Files are the likeliest to fail, so they are opened before any other work.
        if paths:
            self.holdings.config = ModelConfig.beside(paths[0], whole=self.options.rename is None)
        source = TensorSource(self.holdings, self.options, everyone)
        self._marked = tensors if isinstance(tensors, Marked) else None
        self.aliases = self._pending.place(source, tensors, progress)
        if not self.unconsumed:
            self._place_files(source)

    def watch(self, guard: WriteGuard) -> None:
        """The caller's tensors must not change until they have been copied."""
        self._pending.watch(guard)

    def _place_files(self, source: TensorSource) -> None:
        """Files are placed after all tensors, because a tensor overrides one of the same name in a file."""
        self.replicated_digest, self.outline = source.replicated_digest, source.outline
        self._end_bytes, self.from_memory = source.nbytes, bool(self.holdings.names)
        if self._marked is not None:
            self.mark, self.holdings.config, self._marked = self._marked.mark, self._marked.config, None
        if not self.files:
            return
        overridden = {*self.holdings.names, *source.left_to_others}
        self.saved_version = None if overridden or self.outline else self.files.saved_version
        for key, node in (item for outline in self.files.outlines for item in outline.items()):
            merged = nesting.merge(nesting.restore(self.outline.get(key)), nesting.restore(node))
            self.outline[key] = nesting.unrestore(merged)
        self._end_bytes = self.files.place(self.holdings, self._end_bytes, overridden)

    def place_folders(self, turns: Mapping[str, Turn]) -> None:
        """Place this rank's share of each folder."""
        self._end_bytes = self.files.place_folders(self.holdings, self._end_bytes, turns)
        self._filled, self._flaws = False, None

    def quantise(self, formats: Mapping[str, Fp8Format], all_gather: AllGather, progress: Progress) -> None:
        """Place the caller's tensors again, those named in `formats` as FP8 with scales. Collective.

        A part that has files or no tensors only takes part in the exchange, and stays as it is. Flaws that were found
        before still count: finite weights have finite scales and FP8 values.
        """
        if (source := self.uncopied) is not None:
            quantised = place_as_fp8(LocalTensor.all_of(source), formats, all_gather, progress)
            quantised.guard = source.guard
        elif self._filled and self.from_memory and self._arena and not self.files:
            snapshot = snapshot_views(self.holdings, self._arena)
            self._unquantised, self._arena, self._filled = self._arena, None, False
            quantised = place_as_fp8(snapshot, formats, all_gather, progress)
        else:
            place_as_fp8([], formats, all_gather, progress)
            return
        quantised.holdings.config = self.holdings.config
        self.holdings, self._end_bytes = quantised.holdings, quantised.nbytes
        self._pending.replace(quantised)

    def _give_back_unquantised(self) -> None:
        arena, self._unquantised = self._unquantised, None
        if arena is not None:
            self._pool.give_back(arena)

    def use_pool(self) -> None:
        """Take the arena from the pool, whatever the options were."""
        self.options = replace(self.options, use_shared_memory_pool=True)

    def allocate(self, nbytes: int) -> Arena:
        """The arena, grown to `nbytes` in use. The caller sets the holdings and writes the bytes itself."""
        self._end_bytes = nbytes
        return self._reserve()

    def _reserve(self) -> Arena:
        if self._arena is None:
            expected = self._end_bytes + sum(aligned(t.nbytes) for folder in self.files.folders for t in folder.tensors)
            pooled = self.options.use_shared_memory_pool
            self._arena = self._pool.take(None if self.unconsumed else expected) if pooled else Arena(self._device)
        self._arena.reserve(aligned(self._end_bytes))
        return self._arena

    def fill(self, progress: Progress, find_flaws: bool = False) -> None:
        """Copy the placed tensors and read the placed files into the arena. A failed read may be tried again.

        With `find_flaws`, tensors are looked at now, where that is cheapest: on their GPU, or else as they are copied.
        """
        if self._filled:
            return
        if find_flaws and self.uncopied and not self.uncopied.is_on_host:
            self.flaws(progress)
        if self._pending.state is PendingState.STREAMING:
            self._place_files(self._pending.consume(self.allocate, self._device.callers_stream(), progress))
        arena = self._reserve()
        if self._pending.state is PendingState.PLACED:
            unseen = find_flaws and self.uncopied and self._flaws is None
            screens = SegmentScreens(self.holdings, [arena.memory]) if unseen else None
            self._pending.copy(arena, self._device.callers_stream(), progress, screens.screens[0] if screens else None)
            if screens:
                self._flaws = screens.flaws(self.buffers, progress)
            self._give_back_unquantised()
        self.files.read(arena.memory, progress)
        if not self.files.folders:
            arena.pin()
        self.files.close_finished()
        self._filled = True

    def flaws(self, progress: Progress) -> Flaws:
        """What is wrong with the pieces' values. They are looked at once, in the caller's tensors or the segments."""
        if self._flaws is None and (source := self.uncopied or self.borrowed):
            self._flaws = flaws_of_tensors(source, self.buffers, self._device.callers_stream(), progress)
        elif self._flaws is None:
            self.fill(progress)
            screens = SegmentScreens(self.holdings, [segment.memory for segment in self.segments])
            self._flaws = screens.flaws(self.buffers, progress)
        return self._flaws

    def borrow(self, with_arena: bool) -> None:
        """Leave the `uncopied` tensors where they are. `with_arena` makes room for `copy_borrowed`."""
        if with_arena:
            self._reserve().pin()
        else:
            self._arena = Arena(self._device)  # It stays empty, but the layout still counts it as segment 0.
        self._pending.borrow()

    def copy_borrowed(self, stream: Stream, progress: Progress) -> None:
        """Take the snapshot of the borrowed tensors. An update may read them on another thread meanwhile."""
        assert self._arena is not None
        self._pending.copy_borrowed(self._arena, stream, progress)

    def end_borrowing(self) -> None:
        """Read from the arena from now on. `copy_borrowed` must have finished."""
        self._pending.drop()
        self._filled = True

    @property
    def open_files(self) -> list[OpenFile]:
        return self.files.open_files

    def check_files(self) -> None:
        self.files.check_unchanged()

    def origins(self, name: str) -> list[str]:
        """The files that this rank got a tensor from, with "named_tensors" for one that came from memory."""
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
        arena, self._arena = self._arena, None
        self._pending.drop()
        if arena is not None:
            self._pool.give_back(arena)
        self._give_back_unquantised()
        self.files.close()


def as_paths(files: Files) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) else files or []
    try:
        return list(dict.fromkeys(Path(file).expanduser().absolute() for file in listed))
    except TypeError as error:
        raise UsageError(f"files must be paths ({error}): pass tensors as named_tensors=") from None
