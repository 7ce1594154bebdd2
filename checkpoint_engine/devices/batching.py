"""Turn copies within one GPU into few kernel launches.

`torch._foreach_copy_` copies many tensors in one launch, but only if all of them are dense, each pair has the same
strides, and each list has one dtype. One tensor that breaks those rules silently sends the whole list down a path with
a launch for each tensor. So the pairs are sorted here into lists that keep the rules, and copies that go alone.
"""

from collections.abc import Iterable, Iterator
from math import gcd

import torch
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS

Launch = tuple[list[Tensor], list[Tensor]]
"""Targets and their sources: one pair for `copy_`, or several for `_foreach_copy_`."""

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_MOST_RUNS = 16  # A strided copy of up to so many runs joins a list, since their views cost about as much as a launch.


def launches(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Launch]:
    """The same copies. The tensors of a pair have one shape, and all are on one device."""
    lists: dict[tuple[torch.dtype, torch.dtype], Launch] = {}
    for target, source in pairs:
        if not all(
            type(t) in PLAIN_TENSORS and t.numel() and not (t.is_conj() or t.is_neg()) for t in (target, source)
        ):
            yield [target], [source]
            continue
        if target.dtype is source.dtype:
            target, source = _in_words(target, source)
        listable = target.dtype is source.dtype or (target.dtype in _CASTABLE and source.dtype in _CASTABLE)
        if runs := _dense_runs(target, source) if listable else None:
            targets, sources = lists.setdefault((target.dtype, source.dtype), ([], []))
            targets += runs[0]
            sources += runs[1]
        else:
            yield [target], [source]
    yield from lists.values()


def _in_words(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The same bytes as the widest integers that both tensors' alignment allows. Wider elements copy faster."""
    itemsize = target.itemsize
    if target.ndim and target.stride(-1) == 1 == source.stride(-1):
        counts = [target.shape[-1], *target.stride()[:-1], *source.stride()[:-1]]
        counts += [int(side.storage_offset()) for side in (target, source)]
        word = _WORDS[gcd(8, gcd(*counts) * itemsize, target.data_ptr(), source.data_ptr())]
    else:
        word = _WORDS.get(itemsize, target.dtype)
    return target.view(word), source.view(word)


def _dense_runs(target: Tensor, source: Tensor) -> Launch | None:
    """A pair as a few one-dimensional pairs of stride 1, if it is that."""
    if target.is_contiguous() and source.is_contiguous():
        return [_run_of(target)], [_run_of(source)]
    if target.stride(-1) != 1 or source.stride(-1) != 1 or target.numel() > _MOST_RUNS * target.shape[-1]:
        return None
    targets, sources = [target], [source]
    while targets[0].ndim > 1:
        targets, sources = ([row for part in parts for row in part.unbind()] for parts in (targets, sources))
    return targets, sources


def _run_of(dense: Tensor) -> Tensor:
    return dense if dense.stride() == (1,) else dense.as_strided((dense.numel(),), (1,))
