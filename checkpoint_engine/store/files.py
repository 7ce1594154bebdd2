"""Files as the source of a rank's part: which of their tensors it holds, and whether each is mapped or read."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.descriptors import reserve_descriptors
from checkpoint_engine.base.narration import metered_bytes
from checkpoint_engine.base.process import host_id
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files import folder
from checkpoint_engine.sources.files.indexing import index_paths
from checkpoint_engine.sources.files.reading import read_all
from checkpoint_engine.sources.files.stored import Index, OpenFile, Read, StoredPiece
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.replicas import ReplicaDigests
from checkpoint_engine.store.segments import MappedFile, file_system, in_memory

logger = logging.getLogger(__name__)

_DESCRIPTORS_TO_MAP = 4  # For each file: one here, one in a peer, one in a worker, and one being sent.
_SHARED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|wekafs|panfs|cifs|smb3|virtiofs|fuse(\.(?!.*(overlay|squash)).*)?")


class Folder(NamedTuple):
    """A folder that has been indexed, but not yet divided among the ranks that named it."""

    fingerprint: str
    tensors: list[StoredPiece]
    files: list[OpenFile]
    path: str
    copy: str  # Equal on ranks that are sure to read the same bytes.


class Turn(NamedTuple):
    """How the ranks that named a folder divide it."""

    position: int  # This rank's position among those ranks.
    copies: list[str]  # The copy that each has opened.


class FileSource:
    """The files of one rank's part of a checkpoint, from opening to closing.

    The steps are `open`, `place`, `place_folders` once ranks have agreed on their shares, `read`, and `close_finished`.
    Placing adds rows to the holdings and reads no tensor. A file in memory is mapped; any other gets room in the arena.
    """

    def __init__(self, device: Device, options: Options, replica_digests: ReplicaDigests) -> None:
        self.mapped: list[MappedFile] = []
        self.folders: list[Folder] = []
        self.shares: dict[str, Replicas] = {}  # Which share of each folder this rank has taken.
        self.saved_version: str | None = None  # Set if the files are one whole save, with no rename or cast.
        self._device = device
        self._options = options
        self._replica_digests = replica_digests
        self._uncompared: list[tuple[str, list[StoredPiece], bool]] = []  # The arguments of `add_stored`.
        self._files: list[OpenFile] = []
        self._indexed: list[tuple[Path, Index, list[OpenFile]]] = []
        self._unread: list[tuple[StoredPiece, torch.dtype, int]] = []  # Each with its dtype and offset in the arena.
        self._unchecked: list[StoredPiece] = []  # Mapped pieces that have not been compared with their digests.
        self._origins: list[tuple[range, Path]] = []

    def __bool__(self) -> bool:
        return bool(self._files)

    def open(self, paths: list[Path], everyone: Replicas) -> None:
        first, unchanged = 0, []
        for path, index in index_paths(paths, self._open, everyone.position, everyone.holders):
            if self._options.unlink_files and any(tensor.chain for tensor in index.tensors):
                raise UsageError("unlink_files cannot be combined with deltas")
            renamed = self._renamed(index)
            self._indexed.append((path, renamed, self._files[first:]))
            first = len(self._files)
            as_saved = index.complete_save and renamed.tensors == index.tensors
            as_saved = as_saved and not (self._options.dtype and any(map(self._cast, index.tensors)))
            unchanged.append(index.version if as_saved else None)
        self.saved_version = unchanged[0] if len(set(unchanged)) == 1 else None

    def _open(self, path: Path) -> OpenFile:
        self._files.append(OpenFile(path))
        return self._files[-1]

    def _renamed(self, index: Index) -> Index:
        if self._options.rename is None:
            return index
        names = {name: self._options.final_name(name) for name in dict.fromkeys(t.name for t in index.tensors)}

        def renamed(name: str) -> nesting.TensorName | None:
            return None if (final := names.get(name)) is None else nesting.TensorName(final)

        return index._replace(
            tensors=[t._replace(name=name) for t in index.tensors if (name := names[t.name]) is not None],
            outline={key: nesting.unrestore(nesting.restore(node, renamed)) for key, node in index.outline.items()},
        )

    def _cast(self, tensor: StoredPiece) -> torch.dtype | None:
        """The dtype that `dtype=` gives a tensor, if that is another one."""
        if self._options.dtype is None:
            return None
        stored = dtypes.TORCH[tensor.kind.dtype]
        return None if (dtype := self._options.final_dtype(tensor.name, stored)) is stored else dtype

    @property
    def outlines(self) -> list[Mapping[str, Any]]:
        """The outlines of the files that are open and not yet placed."""
        return [index.outline for _, index, _ in self._indexed]

    def place(self, holdings: Holdings, end_bytes: int, overridden: Collection[str]) -> int:
        """Place all but the contents of folders, from `end_bytes` on in the arena. Returns the new end."""
        indexed, self._indexed, undivided = self._indexed, [], []
        for path, index, files in indexed:
            listed = [tensor for tensor in index.tensors if tensor.name not in overridden]
            if index.divisible:
                casts = repr([*map(self._cast, listed)]) if self._options.dtype else ""
                fingerprint = wire.digest(folder.fingerprint(path, listed), casts)
                self.folders.append(Folder(fingerprint, listed, files, str(path), _copy_id(index, files)))
            else:
                undivided += listed
        return self._place(undivided, holdings, end_bytes)

    def place_folders(self, holdings: Holdings, end_bytes: int, turns: Mapping[str, Turn]) -> int:
        """Place this rank's share of each folder. Returns the new end of the arena."""
        distinct = {found.fingerprint: found for found in self.folders}
        shares = {key: Replicas(turns[key].position, len(turns[key].copies)) for key in distinct}
        mine = [
            t for key, own in shares.items() for t in folder.share(distinct[key].tensors, [own.position], own.holders)
        ]
        end_bytes = self._place(mine, holdings, end_bytes)
        self._uncompared += [(found.path, *_to_compare(found.tensors, turns[key])) for key, found in distinct.items()]
        self.shares, self.folders = shares, []
        return end_bytes

    def _place(self, tensors: list[StoredPiece], holdings: Holdings, end_bytes: int) -> int:
        """Map each piece or give it room in the arena, and return the arena's new end. A failure changes nothing."""
        by_file = [(file, list(group)) for file, group in groupby(tensors, lambda tensor: tensor.file)]
        mappable = self._mappable(by_file)
        mapped: list[MappedFile] = []
        unread: list[tuple[StoredPiece, torch.dtype, int]] = []
        rows: list[list[tuple[StoredPiece, torch.dtype | None, int, int]]] = []
        for number, (file, listed) in enumerate(by_file):
            file.check_unchanged()
            if number in mappable:
                rows.append([(tensor, None, holdings.segments + len(mapped), tensor.offset_bytes) for tensor in listed])
                mapped.append(MappedFile(self._device, file, [(t.offset_bytes, t.nbytes) for t in listed]))
                continue
            rows.append([])
            for tensor in listed:
                stored, cast = dtypes.TORCH[tensor.kind.dtype], self._cast(tensor)
                unread.append((tensor, cast or stored, end_bytes))
                rows[-1].append((tensor, cast, 0, end_bytes))
                end_bytes += aligned(tensor.nbytes // stored.itemsize * (cast or stored).itemsize)
        self._unread += unread
        self._unchecked += [tensor for number in sorted(mappable) for tensor in by_file[number][1] if tensor.digests]
        self.mapped += mapped
        holdings.segments += len(mapped)
        for (file, _), of_file in zip(by_file, rows, strict=True):
            first = len(holdings.names)
            for tensor, cast, segment, offset in of_file:
                kind = tensor.kind if cast is None else tensor.kind._replace(dtype=dtypes.CODE[cast])
                holdings.add(tensor.name, holdings.number(kind), segment, offset)
            self._origins.append((range(first, len(holdings.names)), file.path))
        return end_bytes

    def _mappable(self, by_file: list[tuple[OpenFile, list[StoredPiece]]]) -> set[int]:
        """The positions of the files that are to be mapped."""
        found = {
            number
            for number, (file, listed) in enumerate(by_file if self._options.in_place else ())
            if MappedFile.possible(self._device, file) and all(t.dense and not self._cast(t) for t in listed)
        }
        if found and not reserve_descriptors(_DESCRIPTORS_TO_MAP * len(found)):
            logger.warning(
                "copying %d files that lie in memory, since mapping them takes more open files than ulimit -Hn allows",
                len(found),
            )
            return set()
        return found

    def read(self, arena: Tensor, progress: Progress) -> None:
        """Read what has been placed in the arena, and check what is mapped. It may be tried again after a failure."""
        while self._uncompared:
            self._replica_digests.add_stored(*self._uncompared[-1], progress)
            self._uncompared.pop()
        if not (self._unread or self._unchecked):
            return
        view, reads = arena.numpy().data, [Read(tensor, tensor.region, None) for tensor in self._unchecked]
        regions: dict[Kind, Region] = {}  # A model has few kinds, however many tensors.
        for tensor, dtype, offset in self._unread:
            region = regions.get(tensor.kind) or regions.setdefault(tensor.kind, tensor.region)
            if tensor.dense and dtypes.CODE[dtype] == tensor.kind.dtype:
                reads.append(Read(tensor, region, view[offset : offset + tensor.nbytes]))
            elif tensor.nbytes:
                target = arena[offset:][: region.numel * dtype.itemsize].view(dtype).view(tensor.kind.size)
                reads.append(Read(tensor, region, target))
        with metered_bytes("reading files", sum(read.stored.nbytes for read in reads), progress) as counted:
            read_all(reads, counted)
        self.check_unchanged()
        self._unread, self._unchecked = [], []

    def close_finished(self) -> None:
        """Close the files that have been read. Mapped files stay open, as do those of folders not yet divided."""
        mapped = {segment.file for segment in self.mapped}
        for file in set(self.open_files).difference(*(found.files for found in self.folders)):
            if self._options.unlink_files and in_memory(file.fd):
                file.unlink()
            if file not in mapped:
                file.close()

    @property
    def open_files(self) -> list[OpenFile]:
        return [file for file in self._files if file.fd >= 0]

    def check_unchanged(self) -> None:
        for file in self.open_files:
            file.check_unchanged()

    def origin(self, row: int) -> Path | None:
        """The file that a row of the holdings came from."""
        return next((path for rows, path in self._origins if row in rows), None)

    def close(self) -> None:
        mapped = self.mapped
        self.mapped, self.folders, self._indexed, self._unread, self._unchecked = [], [], [], [], []
        self._uncompared = []
        for segment in mapped:
            segment.close()
        for file in self._files:
            file.close()


def _copy_id(index: Index, files: list[OpenFile]) -> str:
    """A digest that is equal only for the same files, or for copies of one save, which are checked as they are read.

    Two hosts see the same files only through a network file system. Copies can be given the same mtime, but not the
    same ctime.
    """
    if index.version and all(tensor.digests or tensor.chain or not tensor.nbytes for tensor in index.tensors):
        return index.version
    statuses = [os.fstat(file.fd) for file in files]
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    if all(_SHARED.fullmatch(file_system(device)) for device in {status.st_dev for status in statuses}):
        return wire.digest(repr(stamps))
    return wire.digest(host_id(), repr([(status.st_dev, status.st_ino) for status in statuses]), repr(stamps))


def _to_compare(tensors: list[StoredPiece], turn: Turn) -> tuple[list[StoredPiece], bool]:
    """The pieces that this rank hashes, and whether it has the first copy of their folder.

    A reader of another copy hashes its own share. The readers of the first copy divide all those shares among them.
    """
    position, copies = turn
    if copies[position] != copies[0]:
        return folder.share(tensors, [position], len(copies)), False
    firsts = [reader for reader, copy in enumerate(copies) if copy == copies[0]]
    of_others = folder.share(tensors, [reader for reader, copy in enumerate(copies) if copy != copies[0]], len(copies))
    return of_others and folder.share(of_others, [firsts.index(position)], len(firsts)), True
