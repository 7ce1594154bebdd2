"""Checkpoints of which each rank wrote a file: plain ones, verl's, and those of DCP's Hugging Face writer."""

import logging
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import Kind
from checkpoint_engine.layout.tiling import tile
from checkpoint_engine.sources.files import safetensors_file
from checkpoint_engine.sources.files.candidates import OF_VERL
from checkpoint_engine.sources.files.reading import plan_reads, read_all
from checkpoint_engine.sources.files.stored import Index, OpenFile, StoredPiece

OF_DCP_RANK = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_ONE_SAVE_S = 60  # The files of one save are taken to be finished within this time of each other.

logger = logging.getLogger(__name__)


def index_own(paths: list[Path], index_file: Callable[[Path], Index], rank: int, world_size: int | None) -> Index:
    """Index a rank's own `checkpoint_{rank}.pt`.

    If more ranks saved than there are now, the surplus files are divided round-robin, and supply the pieces that a
    rank's own file lacks.
    """
    own = index_file(paths[0].with_name(f"checkpoint_{rank}.pt"))
    kept = {(stored.name, stored.kind): stored for stored in own.tensors}
    numbered = sorted((int(path.stem.rpartition("_")[2]), path) for path in paths)
    if not (spare := [path for number, path in numbered if world_size and rank == number % world_size != number]):
        return own
    present, surplus = (
        [path.stat().st_mtime for _, path in some] for some in (numbered[:world_size], numbered[world_size:])
    )
    if max(surplus) < min(present) - _ONE_SAVE_S:
        logger.warning(
            "%s is left out, since an earlier job with more ranks wrote it", name_some(list(map(str, spare)))
        )
        return own
    for stored in (stored for path in spare for stored in index_file(path).tensors):
        kept.setdefault((stored.name, stored.kind), stored)
    return own._replace(tensors=list(kept.values()))


def index_verl(paths: list[Path], index_file: Callable[[Path], Index]) -> Index:
    """All ranks' files as one checkpoint. A region that several hold is taken from the first."""
    match = OF_VERL.fullmatch(paths[0].name)
    assert match is not None
    due = [paths[0].with_name(f"model_world_size_{match[1]}_rank_{rank}.pt") for rank in range(int(match[1]))]
    if absent := [path.name for path in due if path not in paths]:
        raise SourceError(f"{paths[0].parent} lacks {name_some(absent)}: copy the files of all hosts into one folder")
    files = [index_file(path) for path in due]
    kept: dict[tuple[str, Kind], StoredPiece] = {}
    for file in files:
        for stored in file.tensors:
            first = kept.setdefault((stored.name, stored.kind), stored)
            # A DTensor's placements declare its replicas. Plain tensors have to be compared.
            if first is not stored and not stored.placed and not torch.equal(_bytes(first), _bytes(stored)):
                files_of = f"{first.file.path} and {stored.file.path.name}"
                raise SourceError(f"tensor {stored.name!r} is no DTensor, and differs between {files_of}")
    return Index(list(kept.values()), {key: node for file in reversed(files) for key, node in file.outline.items()})


def _bytes(stored: StoredPiece) -> Tensor:
    tensor = torch.empty(stored.kind.size, dtype=dtypes.TORCH[stored.kind.dtype], device="cpu")
    read_all(plan_reads([stored], stored.region, tensor, stored.file.path))
    return tensor.view(-1).view(torch.uint8)


def full_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors in a folder's `shard-*` files. Those give only offsets, so shapes are inferred."""
    pieces: dict[str, list[StoredPiece]] = {}
    for path in sorted(path for path in folder.iterdir() if OF_DCP_RANK.fullmatch(path.name)):
        with closing(OpenFile(path)) as file:
            for stored in safetensors_file.read_index(file).tensors:
                if stored.placed:
                    pieces.setdefault(stored.name, []).append(stored)
    shapes, sound = {}, set()
    for name, held in pieces.items():
        if len({(stored.kind.dtype, len(stored.kind.shape)) for stored in held}) > 1:
            raise SourceError(f"{folder}: the shards of tensor {name!r} differ in dtype or in number of dimensions")
        shapes[name] = tuple(map(max, zip(*(stored.kind.shape for stored in held), strict=True)))
        held = [stored for stored in held if stored.nbytes]
        if (regions := tuple(stored.region for stored in held)) not in sound:
            for first, second, _ in tile(shapes[name], regions).overlaps if regions else ():
                raise SourceError(
                    f"{held[first].file.path} and {held[second].file.path.name} overlap in tensor {name!r}: "
                    "one is left from an earlier save"
                )
            sound.add(regions)
    return shapes
