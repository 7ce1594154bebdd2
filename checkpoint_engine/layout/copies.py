"""Turn boxes into as few copies as possible."""

from typing import Any, NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, is_dense

RING = -1
"""Stands where a segment's number would, for bytes that lie in the ring."""


class ByteView(NamedTuple):
    """A strided view of bytes."""

    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Copy(NamedTuple):
    """From a segment or the ring, into the ring."""

    segment: int
    source: ByteView
    target: ByteView


class Side(NamedTuple):
    offset: Ints
    stride: Ints


def byte_view(offset_bytes: int, size: list[int], stride: list[int]) -> ByteView:
    return ByteView(offset_bytes, (*size, stride[-1]), (*stride, 1))


def copies(
    steps: int, step: Ints, segment: Ints, size: Ints, source: Side, target: Side, may_pad: Any
) -> list[list[Copy]]:
    """The copies of each step. Neighbours merge; across the padding after a box only where `may_pad` is set."""
    result: list[list[Copy]] = [[] for _ in range(steps)]
    nbytes = size.prod(1) * source.stride[:, -1]
    dense = is_dense(size, source.stride) & is_dense(size, target.stride)
    advance = np.diff(target.offset)
    follows = np.zeros(len(step), bool)
    follows[1:] = (
        dense[1:]
        & dense[:-1]
        & (np.diff(step) == 0)
        & (np.diff(segment) == 0)
        & (np.diff(source.offset) == advance)
        & (advance == np.where(may_pad, aligned(nbytes), nbytes)[:-1])
    )
    firsts = np.flatnonzero(~follows)
    lasts = np.append(firsts[1:], len(step))[: len(firsts)] - 1
    lengths = target.offset[lasts] + nbytes[lasts] - target.offset[firsts]
    columns = (firsts, lengths, step[firsts], segment[firsts], source.offset[firsts], target.offset[firsts])
    for row, length, number, origin, read, write in zip(*(c.tolist() for c in columns), strict=True):
        if dense[row]:
            copy = Copy(origin, ByteView(read, (length,), (1,)), ByteView(write, (length,), (1,)))
        else:
            box = size[row].tolist()
            copy = Copy(
                origin,
                byte_view(read, box, source.stride[row].tolist()),
                byte_view(write, box, target.stride[row].tolist()),
            )
        result[number].append(copy)
    return result
