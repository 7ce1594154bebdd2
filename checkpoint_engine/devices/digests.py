"""xxh3-64 of the bytes of regions, in row-major order."""

from collections.abc import Callable
from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from checkpoint_engine.layout.boxes import Boxes, is_dense
from checkpoint_engine.layout.copies import Span, span
from checkpoint_engine.wire import Ints


def view(memory: Tensor, where: Span) -> Tensor:
    return memory.as_strided(where.shape, where.strides, memory.storage_offset() + where.offset_bytes)


def digests(boxes: Boxes, memory: Callable[[int], Tensor], progress: Callable[[int], None]) -> Ints:
    """`memory` gives each segment's bytes."""

    @cache
    def on_host(segment: int) -> NDArray[np.uint8] | None:
        return memory(segment).numpy() if memory(segment).is_cpu else None

    found = []
    columns = (boxes.segment, boxes.offset, boxes.nbytes, is_dense(boxes.size, boxes.stride))
    for row, (segment, offset, nbytes, dense) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        if dense and (array := on_host(segment)) is not None:
            data = array[offset : offset + nbytes]
        else:
            where = span(offset, boxes.size[row].tolist(), boxes.stride[row].tolist())
            data = view(memory(segment), where).contiguous().cpu().numpy()
        found.append(xxhash.xxh3_64_intdigest(data.data))
        progress(nbytes)
    return np.array(found, np.uint64).view(np.int64)
