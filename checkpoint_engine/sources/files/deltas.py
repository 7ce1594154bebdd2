"""Open the folder of a delta, and apply it to tensors in place."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.errors import ProtocolError, SourceError, UsageError, VerificationError, name_some
from checkpoint_engine.formats import patching
from checkpoint_engine.formats.delta import GROUPS, TABLE, BlockGroup, DeltaBlock, DeltaTable, TensorSpec, digest
from checkpoint_engine.formats.saved import Saved
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import MAX_DIMS, Kind
from checkpoint_engine.layout.regions import BLOCK_BYTES, Bytes, Region, RegionView
from checkpoint_engine.sources.files.folder import find_saved
from checkpoint_engine.sources.files.reading import run_in_parallel
from checkpoint_engine.sources.files.safetensors_file import read_index
from checkpoint_engine.sources.files.stored import OpenFile


def spec_of(kind: Kind) -> TensorSpec:
    return TensorSpec(dtypes.NAMES[kind.dtype], kind.shape)


def kind_of(spec: TensorSpec) -> Kind:
    return Kind.whole(dtypes.CODE_BY_NAME[spec.dtype], spec.shape)


class DeltaFile:
    """The file that one rank wrote of a delta. Opening it reads and checks its table."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        index = read_index(file, delta=True)
        self.version, stored = index.version, {tensor.name: tensor for tensor in index.tensors}
        try:
            self.table = DeltaTable.decompress(file.read(stored[TABLE].offset_bytes, stored[TABLE].nbytes))
            self._groups_at = stored[GROUPS].offset_bytes
        except (KeyError, ProtocolError) as error:
            raise SourceError(f"{file.path}: its table is missing or damaged ({error})") from None
        self.names, specs = list(self.table.tensors), list(self.table.tensors.values())
        if unknown := {spec.dtype for spec in specs} - set(dtypes.CODE_BY_NAME):
            raise SourceError(f"{file.path} has dtype {min(unknown)}, which this release of torch lacks")
        self.itemsizes = [dtypes.ITEMSIZE.item(dtypes.CODE_BY_NAME[spec.dtype]) for spec in specs]
        if sum(group.nbytes for group in self.table.groups) != stored[GROUPS].nbytes or not all(
            all(block.tensor < len(specs) and self._fits(block, specs[block.tensor]) for block in group.blocks)
            and group.nbytes - group.patch_bytes == sum(self.nbytes(b) for b in group.blocks if not b.patched)
            for group in self.table.groups
        ):
            raise SourceError(f"{file.path}: its table does not fit its tensors")

    def _fits(self, block: DeltaBlock, spec: TensorSpec) -> bool:
        return (
            len(block.start) == len(block.size) == len(spec.shape) <= MAX_DIMS
            and Region.whole(spec.shape).contains(block.region)
            and self.nbytes(block) <= 16 * BLOCK_BYTES
            and (block.base_digest is not None or not block.patched)
        )

    def nbytes(self, block: DeltaBlock) -> int:
        return prod(block.size) * int(self.itemsizes[block.tensor])

    def groups(self) -> Iterator[tuple[BlockGroup, int]]:
        """Each group of blocks, with its offset in the file."""
        offset = self._groups_at
        for group in self.table.groups:
            yield group, offset
            offset += group.nbytes

    def tensors_in(self, group: BlockGroup) -> list[str]:
        return list(dict.fromkeys(self.names[block.tensor] for block in group.blocks))

    def read(self, group: BlockGroup, offset_bytes: int) -> Bytes:
        data = np.frombuffer(self.file.read(offset_bytes, group.nbytes), np.uint8)
        if digest(data) != group.digest:
            names = name_some([repr(name) for name in self.tensors_in(group)])
            raise VerificationError(f"{self.file.path} is damaged: the changes to {names} differ from their digest")
        return data


class Delta(NamedTuple):
    """The folder of a delta, and what its index says. It holds no file open."""

    folder: Path
    saved: Saved

    @staticmethod
    def at(path: Path) -> "Delta | None":
        saved = find_saved(path)
        return Delta(path, saved) if saved and saved.base is not None else None

    @contextmanager
    def open(self) -> Iterator[tuple[list[DeltaFile], dict[str, TensorSpec]]]:
        """Open the delta's files. Yields them, and the specs of all tensors of the resulting checkpoint."""
        with ExitStack() as stack:
            files = [DeltaFile(stack.enter_context(closing(OpenFile(self.folder / name)))) for name in self.saved.files]
            specs = {name: spec for file in files for name, spec in file.table.tensors.items()}
            lacking = {name: prod(spec.shape) for name, spec in specs.items()}
            for file in files:
                if file.version != self.saved.version:
                    raise VerificationError(f"{file.file.path} is damaged or has been replaced: its version differs")
                for name, block in file.table.blocks():
                    lacking[name] -= prod(block.size)
            for name, spec in (pair for file in files for pair in file.table.tensors.items()):
                if spec != specs[name] or lacking[name]:
                    raise SourceError(f"{self.folder}: its files do not add up to tensor {name!r}")
            yield files, specs

    def tables(self) -> list[DeltaTable]:
        with self.open() as (files, _):
            return [file.table for file in files]

    def tensors(self) -> dict[str, TensorSpec]:
        with self.open() as (_, specs):
            return specs


class PatchTarget(NamedTuple):
    """A tensor that deltas are applied to: the pieces of it that are here, and those that other ranks hold."""

    spec: TensorSpec
    here: list[RegionView]
    elsewhere: list[Region]


def apply_deltas(
    deltas: Sequence[Delta], targets: Mapping[str, PatchTarget], in_base: Collection[str], base: str, progress: Progress
) -> None:
    """Apply one delta after another. Only one is open at a time, and only a few blocks of it are in memory.

    Args:
        targets: The tensors that are wanted, with the dtypes and shapes that the last delta gives them.
        in_base: Those of them that the base has with that dtype and shape. Their pieces hold the base's bytes.
        base: What errors call the base.
    """
    for delta in deltas:
        with delta.open() as (files, specs):
            present = {name: target for name, target in targets.items() if specs.get(name) == target.spec}
            wrong_base = f"{base} is not the base of {delta.folder}, version {delta.saved.base}"
            apply = partial(_apply_group, present, in_base, wrong_base)
            run_in_parallel((partial(apply, file, *group) for file in files for group in file.groups()), progress)
        in_base, base = present, str(delta.folder)


def _apply_group(
    targets: Mapping[str, PatchTarget],
    in_base: Collection[str],
    wrong_base: str,
    file: DeltaFile,
    group: BlockGroup,
    offset_bytes: int,
) -> int:
    found = []
    for block in group.blocks:
        name, region = file.names[block.tensor], block.region
        old, overlaps = None, []
        if target := targets.get(name):
            overlaps = [(view, shared) for view in target.here if (shared := view.region.intersection(region))]
            if block.base_digest is not None:
                if name not in in_base:
                    raise VerificationError(f"{wrong_base}: it has no tensor {name!r} of that dtype and shape")
                old = next((view.dense(region) for view, shared in overlaps if shared == region), None)
                if old is not None and digest(old) != block.base_digest:
                    raise VerificationError(f"{wrong_base}: tensor {name!r} has another digest")
            if block.patched and old is None and not any(other.contains(region) for other in target.elsewhere):
                raise UsageError(
                    f"{file.file.path} changes region {region} of tensor {name!r}, which is in several pieces in the "
                    "base. Name the base's saved folder in files= instead, or shard it as when the delta was saved"
                )
        found.append((block, old, overlaps))
    if not any(overlaps for _, _, overlaps in found):
        return 1

    data = file.read(group, offset_bytes)
    spans, results, rest = [], [], data[group.patch_bytes :]
    for block, old, _ in found:
        nbytes = file.nbytes(block)
        if block.patched:  # A block that is not wanted here is patched too, and thrown away.
            results.append(np.empty(nbytes, np.uint8) if old is None else old)
            spans.append(patching.Patched(results[-1], results[-1], file.itemsizes[block.tensor]))
        else:
            results.append(rest[:nbytes])
            rest = rest[nbytes:]
    try:
        if spans:
            patching.apply(data[: group.patch_bytes].data, spans)
    except ProtocolError as error:
        raise SourceError(f"{file.file.path}: {error}") from None
    for (block, _, overlaps), result in zip(found, results, strict=True):
        if overlaps and digest(result) != block.digest:
            raise VerificationError(f"{file.file.path}: tensor {file.names[block.tensor]!r} differs from its digest")
        for view, shared in overlaps:
            if not np.may_share_memory(view.data, result):
                view.within(shared)[...] = RegionView.of(block.region, result).within(shared)
    return sum(map(len, results))
