"""Divide tensors among ranks that could each hold any of them, evenly within each layer and in total.

Then an update can go layer by layer with all owners copying at once.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout import names as naming
from checkpoint_engine.layout.boxes import group_starts


def deal_runs(names: Sequence[str], nbytes: Sequence[int], holders: int) -> Ints:
    """The holder of each tensor in a list. A layer is cut into runs of neighbours, which are fastest to read."""
    layer = naming.layers(names)
    order = np.argsort(layer, kind="stable")
    holder, burdens = np.zeros(len(names), np.int64), np.zeros(holders, np.int64)
    for rows in np.split(order, group_starts(layer[order]))[1:]:
        sizes = np.array([nbytes[row] for row in rows], np.int64)
        run = ((np.cumsum(sizes) - (sizes + 1) // 2) / (sizes.sum() + 1) * holders).astype(np.int64)
        run_bytes = np.bincount(run, sizes, holders).astype(np.int64)
        taker = np.arange(holders)
        if burdens.any():
            taker[np.argsort(-run_bytes, kind="stable")] = np.argsort(burdens, kind="stable")
        burdens[taker] += run_bytes
        holder[rows] = taker[run]
    return holder


class Dealer:
    """Chooses holders one tensor at a time, in any order of names. Ranks that see one sequence choose alike."""

    def __init__(self, holders: int) -> None:
        self._totals = np.zeros(holders, np.int64)
        self._in_layer: defaultdict[object, Ints] = defaultdict(lambda: np.zeros(holders, np.int64))

    def deal(self, name: str, weight: int) -> int:
        in_layer = self._in_layer[naming.layer_of(name)]
        holder = int((self._totals + in_layer).argmin())
        self._totals[holder] += weight + 1
        in_layer[holder] += (weight + 1) * len(in_layer)
        return holder
