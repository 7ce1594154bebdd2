"""A set of a checkpoint's tensors as text: in hex, a bit for each tensor's number.

Every worker of a large model names tens of thousands of tensors, so a list of names would be too long.
"""

from collections.abc import Iterable

import numpy as np

from checkpoint_engine.base.wire import Ints


def mask_of(tensors: Iterable[int]) -> str:
    numbers = np.fromiter(tensors, np.int64)
    return np.packbits(np.bincount(numbers) > 0).tobytes().hex()


def tensors_in(masks: Iterable[str]) -> Ints:
    """The numbers of the tensors that are in any of these masks, in order."""
    found = (np.flatnonzero(np.unpackbits(np.frombuffer(bytes.fromhex(mask), np.uint8))) for mask in set(masks))
    return np.unique(np.concatenate([np.empty(0, np.int64), *found]))
