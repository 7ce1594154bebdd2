"""Arrays in which every byte tells where it came from, on which the tests carry out plans."""

import numpy as np

from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import Holdings, Kind
from tests.support.tilings import cut, region


def view(memory, span):
    last = span.offset + sum((count - 1) * stride for count, stride in zip(span.shape, span.strides, strict=True))
    assert span.offset >= 0 and last < len(memory)
    return np.lib.stride_tricks.as_strided(memory[span.offset :], span.shape, [8 * s for s in span.strides])


def scatter(rng, forms, ranks):
    """Tensors whose every byte has a number of its own, and each rank's holdings and segment."""
    tensors, count, holdings, segments = {}, 1, [Holdings(segments=1) for _ in range(ranks)], [[] for _ in range(ranks)]
    for index, (shape, dtype) in enumerate(forms):
        code, name = dtypes.CODE_BY_NAME[dtype], f"t{index}"
        nbytes = int(np.prod(shape) * dtypes.ITEMSIZE[code])
        tensors[name] = np.arange(count, count + nbytes).reshape(*shape, dtypes.ITEMSIZE[code])
        count += nbytes
        for box in (box for _ in range(rng.choice([1, 1, 2])) for box in cut(rng, shape, rng.randint(1, 5))):
            rank, data = rng.randrange(ranks), region(tensors[name], *box).ravel().tolist()
            holdings[rank].add(name, holdings[rank].number(Kind(code, shape, *box)), 0, len(segments[rank]))
            segments[rank] += data + [0] * rng.choice([aligned(len(data)) - len(data), 0, 1])
    return tensors, holdings, [np.array(segment, np.int64) for segment in segments]
