"""A base and its deltas as one source: put them in order, and rebuild tensors from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.formats.delta import TensorSpec, applies_after, digest
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.regions import Region, RegionView
from checkpoint_engine.sources.files.deltas import Delta, PatchTarget, apply_deltas, kind_of, spec_of
from checkpoint_engine.sources.files.folder import find_saved, read_outline, without_base
from checkpoint_engine.sources.files.reading import copy, dense_memory, plan_reads, read_all
from checkpoint_engine.sources.files.stored import Index, OpenFile, Read, StoredPiece

_BUFFER_BYTES = 64 << 20
_MOST_PASSES = 8  # Each pass opens every delta again, so a large checkpoint gets larger buffers.
_SAMPLES = 8


def order_deltas(deltas: Sequence[Delta], base: str, version: str | None, fits: Callable[[Delta], bool]) -> list[Delta]:
    """The deltas in the order in which they apply to a base of `version`. Raises at a gap or a fork.

    A delta whose base's version matches nothing here goes where its digests match: its base may have been registered
    from a copy of the tensors, which gets a new version. `fits` tells that for the base, and `base` names it.
    """
    left = list({(delta.saved.base, delta.saved.version): delta for delta in deltas}.values())
    known = {version, *(delta.saved.version for delta in left if delta.saved.version != delta.saved.base)}
    ordered: list[Delta] = []
    while left:
        following = [delta for delta in left if delta.saved.base == version]
        following = [delta for delta in following if delta.saved.version == version][:1] or following
        unmatched = [delta for delta in left if delta.saved.base not in known]
        if not following and ordered:
            tables = ordered[-1].tables()
            following = [delta for delta in unmatched if applies_after(delta.tables(), tables)]
        elif not following:
            following = list(filter(fits, unmatched))
        last = str(ordered[-1].folder) if ordered else base
        if len(following) > 1:
            folders = name_some([str(delta.folder) for delta in following])
            raise SourceError(f"the chain of deltas forks after {last}, which {folders} all apply to: name only one")
        if not following:
            stray = (unmatched or left)[0]
            raise SourceError(
                f"the chain of deltas has a gap after {last}, version {version}: {stray.folder} is a delta from "
                f"version {stray.saved.base}, which none of these folders leads to"
            )
        left.remove(following[0])
        ordered.append(following[0])
        version = following[0].saved.version
    return ordered


def index_chain(
    others: list[Path], deltas: list[Delta], index: Callable[[Path], Index], open_file: Callable[[Path], OpenFile]
) -> tuple[Path, Index]:
    """The last delta's folder, and the checkpoint that it makes.

    Of the `others`, one is the base. The rest must be whole saves from along the chain; reading starts at the latest.
    """
    made = {delta.saved.version for delta in deltas if delta.saved.version != delta.saved.base}
    versions = {path: saved.version if (saved := find_saved(path)) else None for path in others}
    if not others:
        first = next((delta for delta in deltas if delta.saved.base not in made), deltas[0])
        raise without_base(*first)
    roots = [path for path in others if versions[path] not in made]
    if len({versions[path] or path for path in roots}) > 1:
        raise SourceError(f"deltas take one base, but no delta leads to {name_some(list(map(str, roots)))}")
    wholes = {version: path for path, version in versions.items()}
    if roots:
        chain = DeltaChain(roots[0], index(roots[0]))
        chain.deltas = order_deltas(deltas, str(roots[0]), chain.base.version, chain.fits)
    else:  # The deltas before the first whole save have no base here, and need none.
        first = next((delta for delta in deltas if delta.saved.base not in made), deltas[0])
        ordered = order_deltas(deltas, f"the base of {first.folder}", first.saved.base, lambda delta: False)
        chain = DeltaChain(first.folder, Index([]), ordered)
    for position, delta in reversed(list(enumerate(chain.deltas))):
        if (path := wholes.get(delta.saved.version)) is not None and path not in roots:
            chain = DeltaChain(path, index(path), chain.deltas[position + 1 :])
            break
    if not chain.deltas:
        return chain.path, chain.base
    (folder, saved), tensors = chain.deltas[-1], []
    file = open_file(folder / saved.files[0])  # Stands for the folder, when ranks compare what they have opened.
    for name, spec in chain.deltas[-1].tensors().items():
        kind = kind_of(spec)
        tensors.append(StoredPiece(name, kind, file, 0, kind.nbytes, chain=(chain, name)))
    return folder, Index(tensors, read_outline(folder, saved), saved.version, divisible=True, complete_save=True)


class DeltaChain:
    """A checkpoint on disk, and the deltas that follow it, in order.

    A tensor is rebuilt by reading the base's, and patching it with each delta in turn. That is done in the target's own
    memory if the target takes the whole tensor as it is stored, and otherwise in a buffer.
    """

    def __init__(self, path: Path, base: Index, deltas: Sequence[Delta] = ()) -> None:
        self.path, self.base, self.deltas = path, base, deltas
        self._pieces: dict[tuple[str, TensorSpec], list[StoredPiece]] = {}
        for stored in base.tensors:
            self._pieces.setdefault((stored.name, spec_of(stored.kind)), []).append(stored)

    def fits(self, delta: Delta) -> bool:
        """Whether a few blocks of the base have the digests that a delta expects. Applying it checks them all."""
        with delta.open() as (files, specs):
            blocks = [pair for file in files for pair in file.table.blocks() if pair[1].base_digest is not None]
        for name, block in blocks[:: -(-len(blocks) // _SAMPLES) or 1]:
            if (pieces := self._pieces.get((name, specs[name]))) is None:
                return False
            tensor = _buffer(pieces[0], block.size)
            read_all(plan_reads(pieces, block.region, tensor, self.path), verify=False)
            if digest(_view(tensor, block.region).dense(block.region)) != block.base_digest:
                return False
        return bool(blocks)

    def rebuild(self, reads: Mapping[str, list[Read]], progress: Progress, verify: bool) -> None:
        in_place = {name: found for name, listed in reads.items() if (found := _in_place(listed)) is not None}
        for names in _passes({name: listed[0].stored.nbytes for name, listed in reads.items() if name not in in_place}):
            buffers = {name: _buffer(reads[name][0].stored, reads[name][0].stored.kind.shape) for name in names}
            self._rebuild(in_place | buffers, progress, verify)
            with torch.inference_mode():  # Inference mode may write to any tensor, even one that requires grad.
                for name in names:
                    for _, region, target in reads[name]:
                        if isinstance(target, Tensor):
                            copy(target, buffers[name][region.slices])
                            progress(target.nbytes)
            in_place, buffers = {}, {}

    def _rebuild(self, tensors: dict[str, Tensor], progress: Progress, verify: bool) -> None:
        targets, in_base, reads = {}, set(), []
        for name, tensor in tensors.items():
            spec, whole = TensorSpec(dtypes.NAMES[dtypes.CODE[tensor.dtype]], tuple(tensor.shape)), _whole(tensor)
            targets[name] = PatchTarget(spec, [_view(tensor, whole)], [])
            if pieces := self._pieces.get((name, spec)):
                reads += plan_reads(pieces, whole, tensor, self.path)
                in_base.add(name)
        read_all(reads, progress, verify)
        apply_deltas(self.deltas, targets, in_base, str(self.path), progress)


def _passes(nbytes: dict[str, int]) -> Iterator[list[str]]:
    """Divide the tensors into passes, each of which is buffered at once. There is at least one pass."""
    most, names, total = max(_BUFFER_BYTES, sum(nbytes.values()) // _MOST_PASSES), list[str](), 0
    for name, size in nbytes.items():
        if names and total + size > most:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def _in_place(reads: list[Read]) -> Tensor | None:
    stored, region, target = reads[0]
    whole = len(reads) == 1 and region == stored.region
    return target if whole and isinstance(target, Tensor) and dense_memory(target, stored) else None


def _buffer(stored: StoredPiece, size: tuple[int, ...]) -> Tensor:
    return torch.empty(size, dtype=dtypes.TORCH[stored.kind.dtype], device="cpu")


def _whole(tensor: Tensor) -> Region:
    return Region.whole(tensor.shape)


def _view(tensor: Tensor, region: Region) -> RegionView:
    return RegionView.of(region, dense_bytes(tensor).numpy())
