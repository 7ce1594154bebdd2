"""Divide what workers want into the steps of an update. All ranks come to the same answer."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, append
from checkpoint_engine.layout.demand import Demand, Totals
from checkpoint_engine.layout.ring import SPACING_SHARE

_MAX_BUCKET_TENSORS = 2048
_FEWEST_MERGED_STEPS = 16  # Fewer would leave the stages of the pipeline little to overlap.


def divide(totals: Totals, bucket_bytes: int, by_layer: bool, paced: bool) -> Ints:
    """The step of each of the wanted tensors. Those of a bundle share a step, and fit any rank's slot together.

    Args:
        by_layer: Finish each layer before the next, since a loader may hold an unfinished one back.
        paced: Advance through all owners' bytes at the same pace, so that they all copy at once: within each layer,
            or else through the whole model. Otherwise the order is the catalogue's.
    """
    catalogue, pieces, tensors = totals.layout.catalogue, totals.layout.pieces, totals.tensors
    tensor_cost = np.maximum(totals.room, max(1, bucket_bytes // _MAX_BUCKET_TENSORS))
    _, first, bundle = np.unique(catalogue.bundle[tensors], return_index=True, return_inverse=True)
    cost, leaders = np.bincount(bundle, tensor_cost).astype(np.int64), tensors[first]

    layer = catalogue.layer[leaders] if by_layer else np.zeros_like(leaders)
    progress = np.zeros(len(leaders))
    if paced and len(pieces) and len(tensors):
        owner = pieces.owner[np.minimum(np.searchsorted(pieces.tensor, leaders), len(pieces) - 1)]
        queues, queue = np.unique(layer * (owner.max() + 1) + owner, return_inverse=True)
        lengths = np.zeros(len(queues), np.int64)
        progress = append(lengths, queue, cost) / lengths[queue]
    order = np.lexsort((progress, layer))

    ends = np.cumsum(cost[order])
    step = np.empty(len(leaders), np.int64)
    done = steps = 0
    while done < len(leaders):
        used = ends[done - 1] if done else 0
        upto = max(done + 1, int(np.searchsorted(ends, used + bucket_bytes, "right")))
        step[order[done:upto]] = steps
        done, steps = upto, steps + 1
    return step[bundle]


def streamed_steps(totals: Totals, bucket_bytes: int, holds_layers: bool) -> Ints:
    """`divide`, for the streamed route. `holds_layers`: some worker keeps a layer's tensors until it has them all."""
    return divide(totals, bucket_bytes, holds_layers or _layers_are_shared(totals), paced=True)


class Merging(NamedTuple):
    """How many steps in a row fit a rank's slot together. All ranks use the least of their counts."""

    steps: int  # How many steps of `streamed_steps` fit. Several do when workers take slices.
    layers: int  # How many whole layers fit, or 0 if steps should not be made of whole layers.
    takes_every_tensor: bool = True  # The rank has no worker, or its worker wants part of each tensor that any wants.

    @classmethod
    def agreed(cls, of_ranks: "Sequence[Merging]") -> "Merging":
        steps, layers, takes_every_tensor = zip(*of_ranks, strict=True)
        return cls(min(steps), min(layers), all(takes_every_tensor))

    @property
    def finishes_layers_together(self) -> bool:
        """Whether all workers get the last tensor of a layer in the same step. Valid on the result of `agreed`."""
        return self.layers > 0 or self.takes_every_tensor


def merging(
    demand: Demand, bucket_bytes: int, holds_layers: bool, lone_slot_bytes: int = 0, other_rooms: Sequence[Ints] = ()
) -> Merging:
    """Count the steps and layers that fit this rank's slot. Whole layers give workers that take slices equal shares.

    Args:
        holds_layers: Some worker keeps a layer's tensors until it has them all.
        lone_slot_bytes: A layer of up to this size is kept in one step, even if it is larger than a bucket.
        other_rooms: For each further ring that the steps must fit, what each wanted tensor takes of a slot there.
    """
    rooms = [_room(demand), *other_rooms]
    totals, slot_bytes = demand.totals, int(bucket_bytes / (1 + SPACING_SHARE))
    step, layer = streamed_steps(totals, bucket_bytes, holds_layers), _layer_steps(totals)
    steps, layers = int(step.max(initial=-1)) + 1, int(layer.max(initial=-1)) + 1
    merged = max(1, _steps_that_fit(rooms, step, slot_bytes, steps // _FEWEST_MERGED_STEPS))
    whole = 0
    if holds_layers and steps:
        whole = _steps_that_fit(rooms, layer, slot_bytes, layers // min(steps, _FEWEST_MERGED_STEPS))
        if lone_slot_bytes:
            whole = whole or _steps_that_fit(rooms, layer, lone_slot_bytes, 1)
        elif whole and layers / whole > 2 * steps / merged:  # Whole layers would make over twice as many steps.
            whole = 0
    taken = len(np.unique(demand.items.tensor[demand.wanted]))
    takes_all = demand.rank not in demand.targets or taken == len(totals.tensors)
    return Merging(merged, whole, takes_all and all(room.all() for room in other_rooms))


def merged_steps(totals: Totals, bucket_bytes: int, holds_layers: bool, agreed: Merging) -> Ints:
    """The step of each of the wanted tensors on the streamed route."""
    if agreed.layers:
        return _layer_steps(totals) // agreed.layers
    return streamed_steps(totals, bucket_bytes, holds_layers) // agreed.steps


def _layer_steps(totals: Totals) -> Ints:
    """A step for each layer, however large it is. Tensors outside all layers have a step for each bundle."""
    catalogue = totals.layout.catalogue
    layer, bundle = catalogue.layer[totals.tensors], catalogue.bundle[totals.tensors]
    step: Ints = np.unique(np.where(layer > 0, len(catalogue) + layer, bundle), return_inverse=True)[1]
    return step


def _room(demand: Demand) -> Ints:
    """The bytes that each wanted tensor occupies in this rank's slot."""
    tensor, count = np.searchsorted(demand.totals.tensors, demand.items.tensor), len(demand.totals.tensors)
    assembled = demand.wanted & (demand.fragment_counts > 1) & ~demand.in_fragments
    room = np.bincount(tensor[demand.item], aligned(demand.fragments.nbytes), count)
    return (room + np.bincount(tensor, aligned(demand.item_bytes) * assembled, count)).astype(np.int64)


def _steps_that_fit(rooms: Sequence[Ints], tensor_step: Ints, slot_bytes: int, most: int) -> int:
    """How many steps in a row, up to `most`, always fit a slot of each ring together. 0 if one alone does not."""
    steps = int(tensor_step.max(initial=-1)) + 1
    ends = np.array([np.append(0, np.bincount(tensor_step, room, steps)) for room in rooms]).cumsum(1)
    counts = range(1, min(most, steps) + 1)
    return bisect_right(counts, slot_bytes, key=lambda count: (ends[:, count:] - ends[:, :-count]).max())


def _layers_are_shared(totals: Totals) -> bool:
    """Whether all owners can stay busy while layers go one by one. Not if the caller gave ranks whole layers."""
    pieces = totals.layout.pieces.take(np.isin(totals.layout.pieces.tensor, totals.tensors))
    if not len(pieces):
        return True
    layer, owner = totals.layout.catalogue.layer[pieces.tensor], pieces.owner
    layers, owners = int(layer.max()) + 1, int(owner.max()) + 1
    held = np.bincount(layer * owners + owner, pieces.nbytes, layers * owners).reshape(layers, owners)[1:]
    held = held[held.any(1)][:, held.any(0)]
    if held.shape[1] < 2:
        return True
    # The stages of a pipeline may each be several ranks, so owners must also reach from the first layers to the last.
    reach = len(held) - (held > 0).argmax(0) - (held[::-1] > 0).argmax(0)
    return bool(held.max(1).sum() < 0.9 * held.sum() and reach.mean() >= 0.7 * len(held))
