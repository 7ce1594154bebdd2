"""Regions of segments as tensors, and the CPU's digests of their bytes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import Boxes, is_dense
from checkpoint_engine.layout.copies import Strided


def regions(boxes: Boxes, memory: Callable[[int], Tensor]) -> Iterator[Tensor]:
    """The bytes of each box, as a view. `memory` gives each segment's bytes."""
    columns = (boxes.segment, boxes.offset, boxes.nbytes, is_dense(boxes.size, boxes.stride))
    for row, (segment, offset, nbytes, dense) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        if dense:
            yield memory(segment)[offset : offset + nbytes]
        else:
            yield Strided.of_bytes(offset, boxes.size[row].tolist(), boxes.stride[row].tolist()).cut(memory(segment))


def dense_bytes(region: Tensor) -> Tensor:
    """A tensor's bytes in row-major order, on its own device. They are copied only if they do not lie so."""
    if region.itemsize == 1:
        return region.view(torch.uint8).contiguous().view(-1)
    dense = region.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def xxh3_digests(regions: Iterable[Tensor], progress: Callable[[int], None]) -> Ints:
    """xxh3-64 of each region, on the host."""
    found = []
    for region in regions:
        ready = region.dtype is torch.uint8 and region.is_cpu and region.is_contiguous()
        found.append(xxhash.xxh3_64_intdigest((region if ready else dense_bytes(region).cpu()).numpy().data))
        progress(region.nbytes)
    return np.array(found, np.uint64).view(np.int64)
