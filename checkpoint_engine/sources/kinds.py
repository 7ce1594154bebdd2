"""Describe a piece of a torch tensor as a `Kind`, whether the tensor lies in memory or in a file."""

from typing import Any

import torch

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.holdings import MAX_DIMS, Kind


def kind_of(name: str, dtype: torch.dtype, shape: Any, start: Any, size: Any) -> Kind:
    """The kind of the region of `size` at `start` in a tensor of `shape`. Raises if it cannot be delivered."""
    if dtype not in dtypes.CODE:
        raise SourceError(f"tensor {name!r} has dtype {dtype}, which cannot be delivered")
    if len(shape) > MAX_DIMS:
        raise SourceError(f"tensor {name!r} has {len(shape)} dimensions; the limit is {MAX_DIMS}")
    return Kind(dtypes.CODE[dtype], tuple(shape), tuple(start), tuple(size))
