"""Place a rank's tensors a second time, with some of them as FP8 weights and their scales.

The tensors to quantise are the caller's own, or a snapshot of them in an arena.
"""

from collections.abc import Iterable, Mapping

import torch

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.sources.memory.forms import Form
from checkpoint_engine.sources.memory.fp8 import AllGather, LocalTensor, quantise
from checkpoint_engine.sources.memory.stacks import runs
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.segments import Arena


def snapshot_views(holdings: Holdings, arena: Arena) -> list[LocalTensor]:
    """Views of the pieces of `holdings`, which must all lie in `arena`.

    Neighbouring pieces of one kind lie at even distances, so each run of them is one stack.
    """
    kinds, memory, views = list(holdings.kinds), Typed(arena.memory), []
    for number, rows in runs(holdings.kind):
        kind, names = kinds[number], holdings.names[rows]
        form = Form(kind, len(names), dtypes.TORCH[kind.dtype], torch.device("cpu"), None)
        views.append(LocalTensor(names, form, form.in_arena(holdings.offset[rows.start]).cut(memory[kind.dtype])))
    return views


def place_as_fp8(
    tensors: Iterable[LocalTensor], formats: Mapping[str, Fp8Format], all_gather: AllGather, progress: Progress
) -> TensorSource:
    """A source of `tensors` with new holdings, in which those named in `formats` are quantised as they are copied.

    Collective: a rank with no tensors must call it too.
    """
    kept, quantised = quantise(tensors, formats, all_gather, progress)
    casts = {name: local.form.delivered_dtype for local in kept if local.is_cast for name in local.names}
    source = TensorSource(Holdings(segments=1), Options(dtype=casts.get if casts else None), Replicas(0, 1))
    source.place([*(local.named(local.piece) for local in kept), *quantised])
    return source
