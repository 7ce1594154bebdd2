"""Before an update: whether the tensors that workers tie are equal in the checkpoint. Their owners compare digests."""

from collections.abc import Iterable

import numpy as np

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.registry.gather import gather_digests
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.update.rank.resources import Resources


def require_equal(call: Call, resources: Resources, gathered: Gathered, tied: Iterable[tuple[str, str]]) -> None:
    """Collective, unless there is nothing to compare. Each pair has one dtype and shape."""
    pieces, catalogue = gathered.manifest.layout.pieces, gathered.manifest.layout.catalogue
    for names in sorted(set(tied)):
        rows = [np.flatnonzero(pieces.tensor == tensor) for tensor in catalogue.find(names)]
        first, second = (grid.ravel() for grid in np.meshgrid(*rows))
        # Each piece of one tensor, cut to each piece of the other; and then the reverse.
        others = np.concatenate([second, first])
        boxes = pieces.take(np.concatenate([first, second])).clip(pieces.start[others], pieces.size[others])
        boxes = boxes.take(boxes.nbytes > 0)
        own = gathered.own_digests(boxes, call.rank, resources.device, call.progress)
        digests = gather_digests(resources.cluster, call, boxes, own).reshape(2, -1)
        if (digests[0] != digests[1]).any():
            raise MismatchError(
                f"{names[0]!r} and {names[1]!r} are tied in a worker, but differ in the checkpoint: untie them, "
                "or send only one"
            )
