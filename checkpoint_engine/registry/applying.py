"""Make a part from a gathered checkpoint and deltas on disk. A rank gets the pieces that it holds of the base."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.formats.delta import TensorSpec, applies_after
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.regions import Region, RegionView
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.sources.files.chain import order_deltas
from checkpoint_engine.sources.files.deltas import Delta, PatchTarget, apply_deltas, kind_of
from checkpoint_engine.sources.files.folder import read_outline
from checkpoint_engine.sources.files.reading import run_in_parallel
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.checkpoint import Checkpoint


def apply_to_base(
    base: Gathered, folders: list[Path], part: Checkpoint, everyone: Replicas, progress: Progress
) -> None:
    """Copy this rank's pieces of the base into `part`, and patch them there."""
    given, label = list(map(_delta_at, folders)), repr(base.manifest.name)

    @cache
    def earliest() -> Delta | None:
        """The first delta of the chain.

        Only applying it can show that it fits, since each rank has only a part of the base.
        """
        made = {delta.saved.version for delta in given if delta.saved.version != delta.saved.base}
        unmatched = [delta for delta in given if delta.saved.base not in made]
        for delta in unmatched:
            if not any(applies_after(delta.tables(), other.tables()) for other in given if other is not delta):
                return delta
        return next(iter(unmatched), None)

    deltas = order_deltas(given, label, base.manifest.version, lambda delta: delta == earliest())
    specs = deltas[-1].tensors()
    with base.lease():
        old = _base_tensors(base, everyone.position, specs)
        new = _allocate(part, everyone, specs, old)
        pairs = (pair for name in old for pair in zip(new[name].here, old[name].here, strict=True))
        run_in_parallel((partial(_copy, *pair) for pair in pairs), progress)
    apply_deltas(deltas, new, old.keys(), label, progress)
    folder, saved = deltas[-1]
    part.outline, part.saved_version = read_outline(folder, saved), saved.version
    part.files.shares = {wire.digest(*saved.files): everyone}  # Gathering fails unless every rank has its share.


def _delta_at(folder: Path) -> Delta:
    if not folder.exists():
        raise SourceError(f"{folder}: No such file or directory")
    if (delta := Delta.at(folder)) is None:
        raise UsageError(f"base= was given, but {folder} is not the folder of a delta")
    return delta


def _base_tensors(base: Gathered, rank: int, specs: dict[str, TensorSpec]) -> dict[str, PatchTarget]:
    """The base's tensors whose dtype and shape are the same in `specs`."""
    manifest, part = base
    catalogue, pieces, memory = manifest.layout.catalogue, manifest.layout.pieces, manifest.memory_of(part, rank)
    tensors: dict[str, PatchTarget] = {}
    for tensor, owner, segment, offset, start, size, stride in zip(
        *(column.tolist() for column in vars(pieces).values()), strict=True
    ):
        name, shape = catalogue.names[tensor], catalogue.shapes[tensor]
        if specs.get(name) == (dtypes.NAMES[catalogue.dtype[tensor]], shape):
            region = Region(tuple(start[: len(shape)]), tuple(size[: len(shape)]))
            target = tensors.setdefault(name, PatchTarget(specs[name], [], []))
            if owner == rank:
                target.here.append(RegionView.of(region, memory(segment).numpy(), offset, stride))
            else:
                target.elsewhere.append(region)
    return tensors


def _allocate(
    part: Checkpoint, everyone: Replicas, specs: dict[str, TensorSpec], base: dict[str, PatchTarget]
) -> dict[str, PatchTarget]:
    """Allocate this rank's pieces of the new checkpoint. Tensors that the base lacks go to ranks round-robin."""
    holdings, targets, placed, end = part.holdings, {}, [], 0
    for number, (name, spec) in enumerate(specs.items()):
        if name in base:
            here, elsewhere = [view.region for view in base[name].here], base[name].elsewhere
        else:
            whole = [Region.whole(spec.shape)]
            here, elsewhere = (whole, []) if number % everyone.holders == everyone.position else ([], whole)
        targets[name] = PatchTarget(spec, [], elsewhere)
        for region in here:
            kind = kind_of(spec)._replace(start=region.start, size=region.size)
            holdings.add(name, holdings.number(kind), 0, end)
            placed.append((name, region, end, kind.nbytes))
            end += aligned(kind.nbytes)
    memory = part.allocate(end).memory.numpy()
    for name, region, offset, nbytes in placed:
        if nbytes:
            targets[name].here.append(RegionView.of(region, memory[offset : offset + nbytes]))
    return targets


def _copy(target: RegionView, source: RegionView) -> int:
    np.copyto(target.data, source.data)
    return target.data.nbytes
