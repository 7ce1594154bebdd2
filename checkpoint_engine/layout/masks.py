"""A set of a checkpoint's tensors as text: a bit for each tensor's number, compressed, in hex. The empty set is "".

Every worker of a large model names tens of thousands of tensors, so a list of names would be too long.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from checkpoint_engine.base.wire import Ints


def mask_of(tensors: Iterable[int]) -> str:
    numbers = np.fromiter(tensors, np.int64)
    return zlib.compress(np.packbits(np.bincount(numbers) > 0).tobytes()).hex() if len(numbers) else ""


def tensors_in(masks: Iterable[str]) -> Ints:
    """The numbers of the tensors that are in any of these masks, in order."""
    bits = (zlib.decompress(bytes.fromhex(mask)) for mask in set(masks) if mask)
    found = (np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8))) for packed in bits)
    return np.unique(np.concatenate([np.empty(0, np.int64), *found]))
