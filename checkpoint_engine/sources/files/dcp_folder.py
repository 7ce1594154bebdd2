"""Index a folder of torch.distributed.checkpoint (DCP). DCP's own reader reads the chunks."""

import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from checkpoint_engine.errors import SourceError
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.stored import Index, OpenFile, StoredPiece
from checkpoint_engine.sources.files.torch_file import Chunks, index_state
from checkpoint_engine.sources.kinds import kind_of

_HARMLESS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "collections": {"OrderedDict"},
}


class _Ignored:
    """Takes the place of whatever else a pickle names, such as a custom planner's data."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _HARMLESS.get(module, ()) else _Ignored


def index_folder(folder: Path, open_file: Callable[[Path], OpenFile]) -> Index:
    file = open_file(folder / ".metadata")
    try:
        metadata = _Unpickler(io.BytesIO(file.read(0, file.nbytes))).load()
        if not isinstance(metadata, Metadata):
            raise TypeError("it holds something else")
        chunks = _ChunkReader(folder, metadata, open_file)
        flat = {name: chunks.value(name, entry, file) for name, entry in metadata.state_dict_metadata.items()}
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        index = index_state(unflatten_state_dict(flat, {name: paths.get(name, (name,)) for name in flat}), file)
    except SourceError as error:
        raise SourceError(str(error) if str(folder) in str(error) else f"{folder}: {error}") from error.__cause__
    except Exception as error:
        raise SourceError(f"{file.path}: not the metadata of a DCP checkpoint: {error!r}") from error
    # In this order, a rank's share spans few files.
    index.tensors.sort(key=lambda stored: (stored.file.path.name, stored.offset_bytes))
    version = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
    return index._replace(version=version if isinstance(version, str) else None)


class _ChunkReader:
    """The open files of a DCP checkpoint, and DCP's own reader pointed at them."""

    def __init__(self, folder: Path, metadata: Metadata, open_file: Callable[[Path], OpenFile]) -> None:
        self._reader = FileSystemReader(folder)
        self._files: dict[MetadataIndex, OpenFile] = {}
        opened: dict[str, OpenFile] = {}
        extensions: set[str] = set()
        for index, place in metadata.storage_data.items():
            if (name := place.relative_path) not in opened:
                if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                    raise SourceError(f"the entry {name!r} of {index.fqn!r} leaves the folder")
                opened[name] = open_file(folder / name)
            file = self._files[index] = opened[name]
            if place.offset + place.length > file.nbytes:
                raise SourceError(f"{file.path}: truncated: {index.fqn!r} lies beyond its {file.nbytes:,} bytes")
            extensions.update(vars(place).get("transform_descriptors") or ())
            self._reader.storage_data[index] = replace(place, relative_path=file.alias)
        for extension in extensions:
            try:
                self._reader.transforms.extension_registry.from_descriptor_list([extension])
            except (AttributeError, ValueError):  # Torch 2.6 has no registry of extensions.
                raise SourceError(f"it was written with the extension {extension!r}, which is unknown") from None

    def value(self, name: str, entry: object, metadata_file: OpenFile) -> Any:
        if not isinstance(entry, TensorStorageMetadata):
            return _plain(self._read(MetadataIndex(name), None, ()))
        dtype, shape, stored = entry.properties.dtype, entry.size, []
        for chunk in entry.chunks:
            if all(chunk.sizes):
                kind, index = (
                    kind_of(name, dtype, shape, chunk.offsets, chunk.sizes),
                    MetadataIndex(name, chunk.offsets),
                )
                place = self._reader.storage_data[index].offset
                stored.append(
                    StoredPiece(name, kind, self._files[index], place, kind.nbytes, partial(self._read, index))
                )
        nothing = [0] * len(shape) if all(shape) else shape  # An empty piece declares the tensor, so that a gap shows.
        return Chunks(
            stored or [StoredPiece(name, kind_of(name, dtype, shape, [0] * len(shape), nothing), metadata_file, 0, 0)]
        )

    def _read(self, index: MetadataIndex, target: Tensor | None, start: tuple[int, ...]) -> bytes:
        item_type, size = (LoadItemType.BYTE_IO, ()) if target is None else (LoadItemType.TENSOR, target.shape)
        item = ReadItem(item_type, index, torch.Size([0] * len(size)), index, torch.Size(start), torch.Size(size))
        planner: Any = _Planner(target)
        try:
            self._reader.read_data(LoadPlan([item]), planner).wait()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise SourceError(f"{self._files[index].path}: cannot read {index.fqn!r} ({cause})") from error
        return bytes(planner.data)


class _Planner:
    """The part of DCP's `LoadPlanner` interface that its reader calls for one item."""

    def __init__(self, target: Tensor | None) -> None:
        self.target, self.data = target, b""

    def resolve_tensor(self, item: ReadItem) -> Tensor | None:
        return self.target

    def commit_tensor(self, item: ReadItem, tensor: Tensor) -> None:
        pass

    def load_bytes(self, item: ReadItem, value: io.BytesIO) -> None:
        self.data = value.getvalue()


def _plain(data: bytes) -> Any:
    """The pickled value, or the `Pickled` bytes if restoring them would run code or JSON cannot hold the value."""
    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        nesting.outline(value, "", lambda name, _: name)
    except (pickle.UnpicklingError, SourceError):
        return nesting.Pickled(data)
    return value
