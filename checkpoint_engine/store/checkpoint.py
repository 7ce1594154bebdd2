"""One rank's part of one checkpoint."""

import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.sources import folder, nesting
from checkpoint_engine.sources.formats import index_path
from checkpoint_engine.sources.nesting import Outline
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.reading import Progress, read_all
from checkpoint_engine.sources.safetensors_file import Index, OpenFile, Stored
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.sources.tensors import NamedTensors, TensorSource
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.store.segments import Arena, MappedFile, Segment, in_memory
from checkpoint_engine.store.snapshot import copy_tensors

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class Folder(NamedTuple):
    """Indexed, and not yet read."""

    fingerprint: str
    tensors: list[Stored]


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
        self.mapped_files: list[MappedFile] = []
        self.folders: list[Folder] = []
        self.shares: dict[str, Replicas] = {}  # Which share of each folder this rank has taken.
        self.outline: Outline = {}
        self.replicated_digest: str | None = None
        self.from_memory = False  # Whether any piece came from a caller's tensor.
        self.borrowed: TensorSource | None = None  # While pieces are to be read from there, not from the arena.
        self._device = device
        self._pool = pool
        self._arena: Arena | None = None
        self._end_bytes = 0  # Of what has been placed in the arena.
        self._source: TensorSource | None = None  # These four are what is left to do.
        self._iterator: Iterator[Any] | None = None
        self._indexed: list[tuple[Path, Index]] = []
        self._unread: list[tuple[Stored, torch.dtype, int]] = []
        self._settled = False
        self._files: list[OpenFile] = []
        self._origins: list[tuple[range, Path]] = []
        self._lock = threading.Lock()
        self._holders = 1

    @property
    def segments(self) -> list[Segment]:
        """The arena, then mapped files."""
        return [self._arena, *self.mapped_files] if self._arena else []

    @property
    def uncopied(self) -> TensorSource | None:
        """The caller's tensors, if they are all that is left to copy."""
        alone = self._source and self._source.tensors and not (self._iterator or self._files)
        return self._source if alone else None

    @property
    def unconsumed(self) -> bool:
        """Whether `fill` has yet to take an iterator's tensors. Until then, the holdings are not complete."""
        return self._iterator is not None

    def place(self, paths: list[Path], tensors: NamedTensors, everyone: Replicas) -> None:
        """Take in everything but the contents of folders. Of an iterator, only the first tensor."""
        self._indexed = [(path, self._index(path, everyone)) for path in paths]  # First: files fail most often.
        source = self._source = TensorSource(self.holdings, self.options, everyone)
        if isinstance(tensors, Mapping):
            source.place_all(tensors)
        elif isinstance(tensors, list | tuple):
            source.place(map(_pair, tensors))
        else:
            self._iterator = iter(tensors)
            source.place(map(_pair, islice(self._iterator, 1)))
            return
        self._place_files(source)

    def _place_files(self, source: TensorSource) -> None:
        """After all tensors, which override the same names in files."""
        self.replicated_digest, self.outline = source.replicated_digest, source.outline
        self._end_bytes, self.from_memory = source.nbytes, bool(self.holdings.names)
        indexed, self._indexed = self._indexed, []
        overridden = {*self.holdings.names, *source.left_to_others} if indexed else set()
        from_files = []
        for path, index in indexed:
            self._add_outline(index.outline)
            listed = [tensor for tensor in index.tensors if tensor.name not in overridden]
            if index.divisible:
                self.folders.append(Folder(f"{folder.fingerprint(path, listed)}-{self.options.dtype}", listed))
            else:
                from_files += listed
        self._place_stored(from_files)

    def place_folders(self, turns: Mapping[str, Replicas]) -> None:
        """Take this rank's share of each folder."""
        self._place_stored(
            [
                tensor
                for fingerprint, tensors in dict(self.folders).items()
                for tensor in folder.share(tensors, turns[fingerprint].position, turns[fingerprint].holders)
            ]
        )
        self.shares = {fingerprint: turns[fingerprint] for fingerprint, _ in self.folders}
        self.folders, self._settled = [], False

    def allocate(self, nbytes: int) -> Arena:
        """The arena, with `nbytes` in use. For those who set the holdings and write the bytes themselves."""
        self._end_bytes = nbytes
        return self._reserve()

    def _reserve(self) -> Arena:
        if self._arena is None:
            expected = self._end_bytes + sum(aligned(t.nbytes) for _, tensors in self.folders for t in tensors)
            pooled = self.options.use_shared_memory_pool
            self._arena = self._pool.take(None if self._iterator else expected) if pooled else Arena(self._device)
        self._arena.take(self._end_bytes - self._arena.used_bytes)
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
            self._source = None
        arena = self._reserve()
        if self._unread:
            read_all(self._unread, arena.memory, progress)
            for file in {tensor.file for tensor, _, _ in self._unread}:
                file.check_unchanged()
            self._unread = []
        self._settle(arena)

    def _consume(self, source: TensorSource, iterator: Iterator[Any], progress: Progress) -> None:
        """Each tensor is copied and let go before the next is asked for: the caller may count on its memory."""
        stream, placed = self._device.callers_stream(), True
        while placed:
            self._end_bytes = source.nbytes
            copy_tensors(source, self._reserve().memory, stream, progress)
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
        self.borrowed.borrow()

    def copy_borrowed(self, stream: Stream, progress: Progress) -> None:
        assert self.borrowed is not None and self._arena is not None
        copy_tensors(self.borrowed, self._arena.memory, stream, progress)
        self.borrowed.require_unchanged()

    def end_borrowing(self) -> None:
        """After `copy_borrowed`."""
        self.borrowed, self._settled = None, True

    def _index(self, path: Path, everyone: Replicas) -> Index:
        index = index_path(path, self._open, everyone.position, everyone.holders)
        if self.options.rename is None:
            return index
        names = {name: self.options.final_name(name) for name in dict.fromkeys(t.name for t in index.tensors)}

        def renamed(name: str) -> nesting.TensorName | None:
            return None if (final := names.get(name)) is None else nesting.TensorName(final)

        return index._replace(
            tensors=[t._replace(name=name) for t in index.tensors if (name := names[t.name]) is not None],
            outline={key: _outlined(nesting.restore(node, renamed)) for key, node in index.outline.items()},
        )

    def _add_outline(self, outline: Mapping[str, Any]) -> None:
        """Values that are here already stay."""
        for key, node in outline.items():
            self.outline[key] = _outlined(nesting.merge(nesting.restore(self.outline.get(key)), nesting.restore(node)))

    def _open(self, path: Path) -> OpenFile:
        self._files.append(OpenFile(path))
        return self._files[-1]

    def _place_stored(self, tensors: list[Stored]) -> None:
        """Map the files that can be, and give the other tensors offsets. If that fails, nothing has changed."""
        options, end = self.options, self._end_bytes
        mapped: list[MappedFile] = []
        placed: list[tuple[Stored, torch.dtype, int]] = []
        rows: list[tuple[Stored, torch.dtype, int, int]] = []
        for file, group in groupby(tensors, lambda tensor: tensor.file):
            file.check_unchanged()
            listed = [(tensor, dtypes.cast(dtypes.TORCH[tensor.kind.dtype], options.dtype)) for tensor in group]
            as_stored = all(dtypes.CODE[dtype] == t.kind.dtype and t.fill is None for t, dtype in listed)
            if options.in_place and as_stored and MappedFile.possible(self._device, file):
                segment = self.holdings.segments + len(mapped)
                mapped.append(MappedFile(self._device, file, [(t.offset_bytes, t.nbytes) for t, _ in listed]))
                rows += [(tensor, dtype, segment, tensor.offset_bytes) for tensor, dtype in listed]
                continue
            for tensor, dtype in listed:
                placed.append((tensor, dtype, end))
                rows.append((tensor, dtype, 0, end))
                end += aligned(tensor.nbytes // dtypes.TORCH[tensor.kind.dtype].itemsize * dtype.itemsize)
        self._end_bytes = end
        self._unread += placed
        self.mapped_files += mapped
        self.holdings.segments += len(mapped)
        for file, of_file in groupby(rows, lambda row: row[0].file):
            first = len(self.holdings.names)
            for tensor, dtype, segment, offset in of_file:
                kind = tensor.kind if options.dtype is None else tensor.kind._replace(dtype=dtypes.CODE[dtype])
                self.holdings.add(tensor.name, self.holdings.number(kind), segment, offset)
            self._origins.append((range(first, len(self.holdings.names)), file.path))

    def _settle(self, arena: Arena) -> None:
        """Be done with the files that have been read or mapped. A folder's wait until all ranks have opened them."""
        if not self.folders:
            arena.pin()
        unread = {tensor.file for _, tensors in self.folders for tensor in tensors}
        mapped = {segment.file for segment in self.mapped_files}
        for file in set(self.open_files) - unread:
            if self.options.unlink_files and in_memory(file.fd):
                file.unlink()
            if file not in mapped:
                file.close()
        self._settled = True

    @property
    def open_files(self) -> list[OpenFile]:
        return [file for file in self._files if file.fd >= 0]

    def check_files(self) -> None:
        for file in self.open_files:
            file.check_unchanged()

    def origins(self, name: str) -> list[str]:
        """Where this rank got a tensor from."""
        rows = [row for row, held in enumerate(self.holdings.names) if held == name]
        return [next((str(path) for span, path in self._origins if row in span), "named_tensors") for row in rows]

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
        arena, mapped = self._arena, self.mapped_files
        self._arena = self._source = self._iterator = self.borrowed = None
        self.mapped_files, self.folders, self._indexed, self._unread = [], [], [], []
        if arena is not None:
            self._pool.give_back(arena)
        for segment in mapped:
            segment.close()
        for file in self._files:
            file.close()


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UsageError(f"named_tensors must yield (name, tensor) pairs, not {type(item).__name__}")
    return item[0], item[1]


def _outlined(restored: Any) -> Any:
    return nesting.outline(restored, "", lambda name, _: name)


def as_paths(files: Files) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) else files or []
    try:
        return list(dict.fromkeys(Path(file).expanduser().absolute() for file in listed))
    except TypeError as error:
        raise UsageError(f"files must be paths: {error}") from None
