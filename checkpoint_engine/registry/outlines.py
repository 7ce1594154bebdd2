"""Gather the outlines of nested state. Only saving and DCP need them, so a manifest does not carry them."""

import json
from typing import Any

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.sources import nesting
from checkpoint_engine.store.checkpoint import Checkpoint


def gather_outline(cluster: Cluster, call: Call, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """All ranks' nested state and values, with a `TensorName` for each nested tensor."""
    own = json.dumps(checkpoint.outline).encode() if checkpoint and checkpoint.outline else b""
    return nesting.merge_all(filter(None, dict.fromkeys(cluster.groups.all_gather(call, own))))
