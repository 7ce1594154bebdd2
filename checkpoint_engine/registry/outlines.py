"""Gather the outlines of nested state. Only saving and DCP need them, so a manifest does not carry them."""

import json
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.sources import nesting
from checkpoint_engine.store.checkpoint import Checkpoint


class _OutlineDigest(wire.Message):
    digest: str


class _Outline(wire.Message):
    text: str


def gather_outline(call: Call, part: Checkpoint | None) -> dict[str, Any]:
    """All ranks' nested state and values, with a `TensorName` for each nested tensor.

    Of ranks with equal outlines, only the first sends its own. No process group is used, so any thread's call will do.
    """
    own = json.dumps(part.outline) if part and part.outline else ""
    digests = [reply.digest for reply in call.exchange(_OutlineDigest(digest=own and wire.digest(own)))]
    if not any(digests):
        return {}
    first = digests.index(digests[call.rank]) == call.rank
    return nesting.merge_all(reply.text for reply in call.exchange(_Outline(text=own if first else "")) if reply.text)
