"""Divide what workers want into the steps of an update. All ranks come to the same answer."""

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, append
from checkpoint_engine.layout.demand import Demand

_MAX_BUCKET_TENSORS = 2048


def divide(demand: Demand, bucket_bytes: int, by_layer: bool, paced: bool) -> Ints:
    """The step of each item. The items of a bundle share a step, and fit any rank's slot together.

    Args:
        by_layer: Finish each layer before the next, since a loader may hold an unfinished one back.
        paced: Advance through all owners' bytes at the same pace, so that they all copy at once: within each layer,
            or else through the whole model. Otherwise the order is the catalogue's.
    """
    catalogue, fragments = demand.layout.catalogue, demand.fragments
    room = np.bincount(demand.item, aligned(fragments.nbytes), len(demand.items.tensor)).astype(np.int64)
    room += np.where(demand.fragment_counts > 1, aligned(demand.item_bytes), 0)
    tensors, tensor_of_item = np.unique(demand.items.tensor, return_inverse=True)
    tensor_cost = np.maximum(np.bincount(tensor_of_item, room), max(1, bucket_bytes // _MAX_BUCKET_TENSORS))
    _, first, bundle = np.unique(catalogue.bundle[tensors], return_index=True, return_inverse=True)
    cost, leaders = np.bincount(bundle, tensor_cost).astype(np.int64), tensors[first]

    layer = catalogue.layer[leaders] if by_layer else np.zeros_like(leaders)
    progress = np.zeros(len(leaders))
    if paced and len(fragments):
        owner = fragments.owner[np.minimum(np.searchsorted(fragments.tensor, leaders), len(fragments) - 1)]
        queues, queue = np.unique(layer * (owner.max() + 1) + owner, return_inverse=True)
        totals = np.zeros(len(queues), np.int64)
        progress = append(totals, queue, cost) / totals[queue]
    order = np.lexsort((progress, layer))

    ends = np.cumsum(cost[order])
    step = np.empty(len(leaders), np.int64)
    done = steps = 0
    while done < len(leaders):
        used = ends[done - 1] if done else 0
        upto = max(done + 1, int(np.searchsorted(ends, used + bucket_bytes, "right")))
        step[order[done:upto]] = steps
        done, steps = upto, steps + 1
    return step[bundle[tensor_of_item]]


def layers_are_shared(demand: Demand) -> bool:
    """Whether all owners can stay busy while layers go one by one. Not if the caller gave ranks whole layers."""
    fragments = demand.fragments
    if not len(fragments):
        return True
    layer, owner = demand.layout.catalogue.layer[fragments.tensor], fragments.owner
    layers, owners = int(layer.max()) + 1, int(owner.max()) + 1
    held = np.bincount(layer * owners + owner, fragments.nbytes, layers * owners).reshape(layers, owners)[1:]
    held = held[held.any(1)][:, held.any(0)]
    if held.shape[1] < 2:
        return True
    # The stages of a pipeline may each be several ranks, so owners must also reach from the first layers to the last.
    reach = len(held) - (held > 0).argmax(0) - (held[::-1] > 0).argmax(0)
    return bool(held.max(1).sum() < 0.9 * held.sum() and reach.mean() >= 0.7 * len(held))
