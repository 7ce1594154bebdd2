"""Register a checkpoint from a delta's folder and its base. A rank gets the pieces that it holds of the base."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path

import numpy as np
import zstandard
from xxhash import xxh3_64_hexdigest

from checkpoint_engine.base import wire
from checkpoint_engine.errors import ProtocolError, SourceError, UsageError, VerificationError
from checkpoint_engine.formats import patching
from checkpoint_engine.formats.saved import Saved
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned, describe
from checkpoint_engine.layout.holdings import MAX_DIMS, Kind
from checkpoint_engine.layout.regions import BLOCK_BYTES, Part, common, whole
from checkpoint_engine.layout.tiling import Region
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.saving.writer.delta_file import Block, Parcel, Table, TensorSpec, digest
from checkpoint_engine.sources.folder import find_saved, read_outline
from checkpoint_engine.sources.reading import Progress
from checkpoint_engine.sources.safetensors_file import OpenFile, read_index
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.checkpoint import Checkpoint


class DeltaFile:
    def __init__(self, file: OpenFile) -> None:
        self.file = file
        stored = {tensor.name: tensor for tensor in read_index(file, delta=True).tensors}
        try:
            text = zstandard.ZstdDecompressor().decompressobj().decompress(file.read(*stored["table"][3:5]))
            self.table, self._parcels_at = wire.decode(Table, text), stored["parcels"].offset_bytes
        except (KeyError, zstandard.ZstdError, ProtocolError) as error:
            raise SourceError(f"{file.path}: its table is missing or damaged ({error})") from None
        self.names, forms = list(self.table.tensors), list(self.table.tensors.values())
        if unknown := {form.dtype for form in forms} - set(dtypes.CODE_BY_NAME):
            raise SourceError(f"{file.path} has dtype {min(unknown)}, which this release of torch lacks")
        self._itemsizes = [_itemsize(form) for form in forms]
        if sum(parcel.nbytes for parcel in self.table.parcels) != stored["parcels"].nbytes or not all(
            all(block.tensor < len(forms) and self._fits(block, forms[block.tensor]) for block in parcel.blocks)
            and parcel.nbytes - parcel.patch_bytes == sum(self.nbytes(b) for b in parcel.blocks if not b.patched)
            for parcel in self.table.parcels
        ):
            raise SourceError(f"{file.path}: its table does not fit its tensors")

    def _fits(self, block: Block, form: TensorSpec) -> bool:
        region = Region(block.start, block.size)
        return (
            len(block.start) == len(block.size) == len(form.shape) <= MAX_DIMS
            and common(region, whole(form.shape)) == region
            and self.nbytes(block) <= 16 * BLOCK_BYTES
            and (block.base_digest is not None or not block.patched)
        )

    def nbytes(self, block: Block) -> int:
        return prod(block.size) * self._itemsizes[block.tensor]

    def parcels(self) -> Iterator[tuple[Parcel, int]]:
        """Each with its offset."""
        offset = self._parcels_at
        for parcel in self.table.parcels:
            yield parcel, offset
            offset += parcel.nbytes

    def read(self, parcel: Parcel, offset_bytes: int) -> memoryview:
        data = self.file.read(offset_bytes, parcel.nbytes)
        if xxh3_64_hexdigest(data) != parcel.digest:
            raise VerificationError(
                f"{self.file.path} is damaged: the bytes at {offset_bytes:,} differ from their digest"
            )
        return memoryview(data)


def open_delta(folder: Path, saved: Saved, until: ExitStack) -> tuple[list[DeltaFile], dict[str, TensorSpec]]:
    """Its files, and all the tensors of the checkpoint that it makes."""
    files = [DeltaFile(until.enter_context(closing(OpenFile(folder / name)))) for name in saved.files]
    forms = {name: form for file in files for name, form in file.table.tensors.items()}
    lacking = {name: prod(form.shape) for name, form in forms.items()}
    for file in files:
        for block in (block for parcel in file.table.parcels for block in parcel.blocks):
            lacking[file.names[block.tensor]] -= prod(block.size)
    odd = [name for file in files for name, form in file.table.tensors.items() if form != forms[name] or lacking[name]]
    if odd:
        raise SourceError(f"{folder}: its files do not add up to tensor {odd[0]!r}")
    return files, forms


def apply_delta(
    gathered: Gathered, everyone: Replicas, checkpoint: Checkpoint, folder: Path, progress: Progress
) -> None:
    if not folder.exists():
        raise SourceError(f"{folder}: No such file or directory")
    saved = find_saved(folder)
    if saved is None or saved.base is None:
        raise UsageError(f"base= was given, but {folder} is not the folder of a delta")
    manifest, held = gathered
    with ExitStack() as until:
        files, forms = open_delta(folder, saved, until)
        until.enter_context(gathered.lease())
        base = _base_pieces(manifest, held, everyone.position, forms)
        new = _allocate(checkpoint, everyone, forms, base)

        def wrong_base(what: str) -> Exception:
            return VerificationError(f"{manifest.name!r} is not the base of {folder}, version {saved.base}: {what}")

        for file in files:
            for parcel, offset in file.parcels():
                _apply(file, parcel, offset, base, new, wrong_base)
                progress(1)
    checkpoint.outline = read_outline(folder, saved)
    checkpoint.shares = {wire.digest(*saved.files): everyone}  # Gathering fails unless every rank has its share.


_Base = dict[str, list[tuple[Region, Part | None]]]
"""The pieces of each tensor that has kept its dtype and shape. Those of other ranks have no part."""


def _base_pieces(manifest: Manifest, held: Checkpoint | None, rank: int, forms: dict[str, TensorSpec]) -> _Base:
    catalogue, pieces, memory = manifest.layout.catalogue, manifest.layout.pieces, manifest.memory_of(held, rank)
    base: _Base = {}
    for tensor, owner, segment, offset, start, size, stride in zip(
        *(column.tolist() for column in vars(pieces).values()), strict=True
    ):
        name, shape = catalogue.names[tensor], catalogue.shapes[tensor]
        if forms.get(name) == (dtypes.NAMES[catalogue.dtype[tensor]], shape):
            region = Region(tuple(start[: len(shape)]), tuple(size[: len(shape)]))
            part = Part.of(region, memory(segment).numpy(), offset, stride) if owner == rank else None
            base.setdefault(name, []).append((region, part))
    return base


def _allocate(
    checkpoint: Checkpoint, everyone: Replicas, forms: dict[str, TensorSpec], base: _Base
) -> dict[str, list[Part]]:
    holdings, placed, end = checkpoint.holdings, [], 0
    for number, (name, form) in enumerate(forms.items()):
        regions = [region for region, part in base.get(name, []) if part is not None]
        if name not in base and number % everyone.holders == everyone.position:
            regions = [whole(form.shape)]
        for region in regions:
            kind = Kind(dtypes.CODE_BY_NAME[form.dtype], form.shape, *region)
            holdings.add(name, holdings.number(kind), 0, end)
            placed.append((name, region, end, kind.nbytes))
            end += aligned(kind.nbytes)
    arena = checkpoint.allocate(end)
    memory, new = arena.memory.numpy(), dict[str, list[Part]]()
    for name, region, offset, nbytes in placed:
        if nbytes:
            new.setdefault(name, []).append(Part.of(region, memory[offset : offset + nbytes]))
    return new


def _apply(
    file: DeltaFile,
    parcel: Parcel,
    offset_bytes: int,
    base: _Base,
    new: dict[str, list[Part]],
    wrong_base: Callable[[str], Exception],
) -> None:
    rows = []
    for block in parcel.blocks:
        name, region = file.names[block.tensor], Region(block.start, block.size)
        homes = [part for piece, part in base.get(name, []) if common(piece, region) == region]
        if block.base_digest is not None and name not in base:
            raise wrong_base(f"it has no tensor {name!r} of that dtype and shape")
        if block.patched and not homes:
            raise UsageError(
                f"{file.file.path} changes region {describe(*region)} of tensor {name!r}, which is in several pieces "
                "in the base. Register the base from its saved folder, or sharded as it was when the delta was saved"
            )
        old = homes[0].dense(region) if homes and homes[0] and block.base_digest is not None else None
        if old is not None and digest(old) != block.base_digest:
            raise wrong_base(f"tensor {name!r} has another digest")
        targets = [(part, shared) for part in new.get(name, []) if (shared := common(part.region, region))]
        rows.append((block, old, targets))
    if not any(targets for _, _, targets in rows):
        return

    data = file.read(parcel, offset_bytes)
    spans, results, rest = [], [], data[parcel.patch_bytes :]
    for block, old, _ in rows:
        nbytes = file.nbytes(block)
        if block.patched:  # Another rank's block is patched too, and thrown away.
            results.append(np.empty(nbytes, np.uint8))
            spans.append(patching.Patched(results[-1] if old is None else old, results[-1], nbytes // prod(block.size)))
        else:
            results.append(np.frombuffer(rest[:nbytes], np.uint8))
            rest = rest[nbytes:]
    try:
        if spans:
            patching.apply(data[: parcel.patch_bytes], spans)
    except ProtocolError as error:
        raise SourceError(f"{file.file.path}: {error}") from None
    for (block, _, targets), result in zip(rows, results, strict=True):
        if targets and digest(result) != block.digest:
            raise VerificationError(f"{file.file.path}: tensor {file.names[block.tensor]!r} differs from its digest")
        for part, shared in targets:
            part.within(shared)[...] = Part.of(Region(block.start, block.size), result).within(shared)


def _itemsize(form: TensorSpec) -> int:
    return int(dtypes.ITEMSIZE[dtypes.CODE_BY_NAME[form.dtype]])
