"""Before an update: whether the tensors that workers tie are equal in the checkpoint. Their owners compare digests."""

from collections.abc import Iterable

import numpy as np
import torch

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import Boxes, row_hashes
from checkpoint_engine.registry.manifest import Gathered, Manifest

Pair = tuple[str, str]


class _Sums(wire.Message):
    sums: list[tuple[int, int]]  # For each pair, the sum of the sender's digests of each tensor.


def require_equal(call: Call, device: Device, gathered: Gathered, tied: Iterable[Pair]) -> None:
    """Raise unless each tied pair is equal. Collective, but free if the trainer ties each pair too.

    Tensors of two dtypes are compared in the coarser one, and those of two shapes where both have elements, since
    loaders cast tensors and cut off their padding.
    """
    manifest = gathered.manifest
    if not (pairs := [pair for pair in sorted(tied) if not _is_same_memory(manifest, pair)]):
        return
    sums = [(_sum(call, device, gathered, pair), _sum(call, device, gathered, pair[::-1])) for pair in pairs]
    ranks = call.exchange(_Sums(sums=sums))
    for number, pair in enumerate(pairs):
        first, second = manifest.layout.catalogue.ndim[manifest.layout.catalogue.find(pair)]
        if first != second or sum(rank.sums[number][0] - rank.sums[number][1] for rank in ranks) % (1 << 64):
            raise MismatchError(
                f"{pair[0]!r} and {pair[1]!r} are tied in the engine, but differ in {manifest.name!r}: the trainer "
                "does not tie them, as happens by accident after to_empty() or load_state_dict(assign=True). Tie them "
                "again, as with model.tie_weights(), or untie them in the engine: start it with "
                "tie_word_embeddings=false"
            )


def _pieces(manifest: Manifest, name: str) -> Boxes:
    layout = manifest.layout
    tensor = layout.catalogue.index[name]
    return layout.pieces.take(slice(*np.searchsorted(layout.pieces.tensor, [tensor, tensor + 1])))


def _is_same_memory(manifest: Manifest, pair: Pair) -> bool:
    """Whether every rank that holds any of the two tensors was given the same memory under both names."""
    (first, second), owners = pair, {owner for name in pair for owner in _pieces(manifest, name).owner.tolist()}
    return all(own.get(first, first) == own.get(second, second) for own in map(manifest.aliases.__getitem__, owners))


def _sum(call: Call, device: Device, gathered: Gathered, pair: Pair) -> int:
    """Sum the digests of this rank's pieces of the first tensor, each clipped to each piece of the second."""
    catalogue = gathered.manifest.layout.catalogue
    own, others = (_pieces(gathered.manifest, name) for name in pair)
    mine, theirs = (grid.ravel() for grid in np.meshgrid(np.flatnonzero(own.owner == call.rank), range(len(others))))
    boxes = own.take(mine).clip(others.start[theirs.astype(np.int64)], others.size[theirs.astype(np.int64)])
    boxes = boxes.take(boxes.nbytes > 0)
    dtype, other_dtype = (dtypes.TORCH[code] for code in catalogue.dtype[catalogue.find(pair)].tolist())
    regions = gathered.own_regions(boxes, call.rank, device)
    if dtype is not other_dtype:
        common = _common_dtype(dtype, other_dtype)
        regions = (dense_bytes(region).clone().view(dtype).to(common) for region in regions)
    return int(row_hashes(*boxes.start.T, device.digests(regions, call.progress)).sum())


def _common_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    if dtypes.is_wide(first) and dtypes.is_wide(second):
        return max(first, second, key=lambda dtype: torch.finfo(dtype).eps)
    return torch.complex128 if first.is_complex or second.is_complex else torch.float64
