"""One rank's part of one checkpoint."""

import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checkpoint_engine.devices.interface import Device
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
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.store.segments import Arena, MappedFile, Segment, in_memory
from checkpoint_engine.store.snapshot import NamedTensors, Snapshot

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class Folder(NamedTuple):
    """Indexed, and not yet read."""

    fingerprint: str
    tensors: list[Stored]


class Checkpoint:
    """Its memory is freed, or goes back to the pool, when it has been retired and the last lease has ended."""

    def __init__(self, device: Device, pool: Pool, options: Options) -> None:
        self.id = str(uuid.uuid4())
        self.holdings = Holdings()
        self.segments: list[Segment] = []  # The arena, then mapped files.
        self.folders: list[Folder] = []
        self.shares: dict[str, Replicas] = {}  # Which share this rank has read of each folder.
        self.outline: Outline = {}
        self.replicated_digest: str | None = None
        self._device = device
        self._pool = pool
        self._options = options
        self._files: list[OpenFile] = []
        self._origins: list[tuple[range, Path]] = []
        self._lock = threading.Lock()
        self._holders = 1

    def fill(self, paths: list[Path], tensors: NamedTensors, everyone: Replicas, progress: Progress) -> None:
        """Take in everything but the contents of folders. Files are indexed first: they fail most often."""
        indexed = [(path, self._index(path, everyone)) for path in paths]
        snapshot = Snapshot(self.holdings, self._options, everyone)
        if isinstance(tensors, Mapping):
            snapshot.place_all(tensors)
            expected = snapshot.nbytes + sum(aligned(t.nbytes) for _, index in indexed for t in index.tensors)
            arena = self.new_arena(expected)
            try:
                snapshot.copy(arena, progress, wait=False)
            finally:
                snapshot.finish()
        else:
            arena = self.new_arena(None)
            for pair in tensors:
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise UsageError(f"named_tensors must yield (name, tensor) pairs, not {type(pair).__name__}")
                snapshot.place([pair])
                snapshot.copy(arena, progress, wait=True)
                progress(1)
                del pair  # The caller may be counting on that memory for its next tensor.
        self.replicated_digest, self.outline = snapshot.replicated_digest, snapshot.outline
        progress(snapshot.nbytes)

        overridden = {*self.holdings.names, *snapshot.left_to_others} if indexed else set()
        from_files = []
        for path, index in indexed:
            self._add_outline(index.outline)
            listed = [tensor for tensor in index.tensors if tensor.name not in overridden]
            if index.divisible:
                self.folders.append(Folder(f"{folder.fingerprint(path, listed)}-{self._options.dtype}", listed))
            else:
                from_files += listed
        self._load(from_files, progress)
        self._settle()

    def new_arena(self, expected_bytes: int | None) -> Arena:
        arena = self._pool.take(expected_bytes) if self._options.use_shared_memory_pool else Arena(self._device)
        self.segments.append(arena)
        self.holdings.segments = len(self.segments)
        return arena

    def read_folders(self, turns: Mapping[str, Replicas], progress: Progress) -> None:
        """Read this rank's share of each folder. If that fails, nothing has changed."""
        shares = [
            tensor
            for fingerprint, tensors in dict(self.folders).items()
            for tensor in folder.share(tensors, turns[fingerprint].position, turns[fingerprint].holders)
        ]
        self._load(shares, progress)
        self.shares = {fingerprint: turns[fingerprint] for fingerprint, _ in self.folders}
        self.folders = []
        self._settle()

    def _index(self, path: Path, everyone: Replicas) -> Index:
        index = index_path(path, self._open, everyone.position, everyone.holders)
        if self._options.rename is None:
            return index
        names = {name: self._options.final_name(name) for name in dict.fromkeys(t.name for t in index.tensors)}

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

    def _load(self, tensors: list[Stored], progress: Progress) -> None:
        arena, options = self.segments[0], self._options
        assert isinstance(arena, Arena)
        mapped: list[MappedFile] = []
        placed: list[tuple[Stored, torch.dtype, int]] = []
        rows: list[tuple[Stored, torch.dtype, int, int]] = []
        end = arena.used_bytes
        for file, group in groupby(tensors, lambda tensor: tensor.file):
            file.check_unchanged()
            listed = [(tensor, dtypes.cast(dtypes.TORCH[tensor.kind.dtype], options.dtype)) for tensor in group]
            as_stored = all(dtypes.CODE[dtype] == t.kind.dtype and t.fill is None for t, dtype in listed)
            if options.in_place and as_stored and MappedFile.possible(self._device, file):
                segment = len(self.segments) + len(mapped)
                mapped.append(MappedFile(self._device, file, [(t.offset_bytes, t.nbytes) for t, _ in listed]))
                rows += [(tensor, dtype, segment, tensor.offset_bytes) for tensor, dtype in listed]
                continue
            for tensor, dtype in listed:
                placed.append((tensor, dtype, end))
                rows.append((tensor, dtype, 0, end))
                end += aligned(tensor.nbytes // dtypes.TORCH[tensor.kind.dtype].itemsize * dtype.itemsize)
        if placed:
            arena.reserve(end - arena.used_bytes)
            read_all(placed, arena.memory, progress)
            for file in {tensor.file for tensor, _, _ in placed}:
                file.check_unchanged()

        arena.used_bytes = end
        self.segments += mapped
        self.holdings.segments = len(self.segments)
        for file, of_file in groupby(rows, lambda row: row[0].file):
            first = len(self.holdings.names)
            for tensor, dtype, segment, offset in of_file:
                kind = tensor.kind if options.dtype is None else tensor.kind._replace(dtype=dtypes.CODE[dtype])
                self.holdings.add(tensor.name, self.holdings.number(kind), segment, offset)
            self._origins.append((range(first, len(self.holdings.names)), file.path))

    def _settle(self) -> None:
        """Be done with the files that have been read or mapped. A folder's wait until all ranks have opened them."""
        if not self.folders:
            self.segments[0].pin()
        unread = {tensor.file for _, tensors in self.folders for tensor in tensors}
        mapped = {segment.file for segment in self.mapped_files}
        for file in set(self.open_files) - unread:
            if self._options.unlink_files and in_memory(file.fd):
                file.unlink()
            if file not in mapped:
                file.close()

    @property
    def mapped_files(self) -> list[MappedFile]:
        return [segment for segment in self.segments if isinstance(segment, MappedFile)]

    @property
    def open_files(self) -> list[OpenFile]:
        return [file for file in self._files if file.fd >= 0]

    def origins(self, name: str) -> list[str]:
        """Where this rank got a tensor from."""
        rows = [row for row, held in enumerate(self.holdings.names) if held == name]
        return [next((str(path) for span, path in self._origins if row in span), "named_tensors") for row in rows]

    @contextmanager
    def lease(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                raise UsageError("the checkpoint has been unregistered")
            self._holders += 1
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        """Ends a lease or, called once by the store, the registration."""
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        segments, self.segments, self.folders = self.segments, [], []
        for segment in segments:
            if isinstance(segment, Arena):
                self._pool.give_back(segment)
            else:
                segment.close()
        for file in self._files:
            file.close()


def _outlined(restored: Any) -> Any:
    return nesting.outline(restored, "", lambda name, _: name)


def as_paths(files: Files) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) else files or []
    try:
        return list(dict.fromkeys(Path(file).expanduser().absolute() for file in listed))
    except TypeError as error:
        raise UsageError(f"files must be paths: {error}") from None
