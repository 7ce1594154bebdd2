"""From the tensors of a transformers 5 model to those of its checkpoint files, by the rules of `save_pretrained`.

Its own function runs once for each model, on the meta device. What that shows is then applied to each rank's shards.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.models import rules
from checkpoint_engine.models.views import Block, ViewTracer
from checkpoint_engine.models.weight import Weight, gather
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.sources.shards import Shards


class Stored(NamedTuple):
    """A tensor of the checkpoint files, or a `Stack` of several, and the module's tensors that it is made from."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    sources: tuple[str, ...]
    blocks: list[Block] | None = None  # None if it has to be computed from whole tensors.
    unchanged: bool = False  # It is its one source, but perhaps for the name.


def trace(model: Module, tensors: Mapping[str, Any]) -> list[Stored]:
    """All that the files hold, in the order of the module's tensors. Those of the same sources are neighbours."""
    as_they_are = [Stored((name,), tuple(tensor.size()), (name,), unchanged=True) for name, tensor in tensors.items()]
    if not rules.apply_to(model):
        return as_they_are
    tracer, position = ViewTracer(), {name: number for number, name in enumerate(tensors)}
    given = {name: tracer.stand_in(name, tensor.size(), tensor.dtype) for name, tensor in tensors.items()}
    names = {id(tensor): name for name, tensor in given.items()}
    try:
        with torch.no_grad(), tracer:
            results = rules.reverted(model, dict(given))
    except Exception as error:
        # Some quantisers' rules have no reverse. An engine cannot tell the module's layout from the files' by its name.
        if getattr(model, "hf_quantizer", None) is not None and not rules.rearranged(model, tensors, in_place=True):
            return as_they_are
        raise SourceError(
            f"transformers cannot turn this {type(model).__name__}'s tensors into those of its checkpoint ({error!r}): "
            "pass a folder, or tensors that you have named and laid out as the engine's own files are"
        ) from error
    found = []
    for name, result in results.items():
        sources, blocks = tracer.origin(result)
        ordered = tuple(sorted(sources, key=position.__getitem__))
        unchanged = id(result) in names and (blocks is not None or not result.numel())
        found.append(Stored((name,), tuple(result.shape), ordered, blocks, unchanged))
    found.sort(key=lambda stored: [position[source] for source in stored.sources])
    return _stacked(found, {name: tensor.shape for name, tensor in given.items()})


def _stacked(files: list[Stored], source_shapes: Mapping[str, Sequence[int]]) -> list[Stored]:
    """Make a stack of the tensors that are the same cut of successive entries of one source, as experts are."""
    stacks: list[tuple[int, list[Stored]]] = []  # The source's dimension that each runs along, and its entries.
    awaited: dict[object, list[Stored]] = {}  # By what the next entry would be.
    for stored in files:
        dim, members = 0, [stored]
        if stored.blocks is not None and len(stored.blocks) == 1 and not stored.unchanged:
            (block,) = stored.blocks
            lengths = enumerate(source_shapes[block.source])
            dim = next((dim for dim, length in lengths if length > 1 and dim not in block.axes), -1)
            if dim >= 0:
                members = awaited.pop((stored.shape, block), [])
                members.append(stored)
                start = tuple(low + (axis == dim) for axis, low in enumerate(block.region.start))
                awaited[stored.shape, block._replace(region=block.region._replace(start=start))] = members
        if len(members) == 1:
            stacks.append((dim, members))
    return [members[0] if len(members) == 1 else _stack_of(members, dim) for dim, members in stacks]


def _stack_of(members: list[Stored], dim: int) -> Stored:
    first, count = members[0], len(members)
    assert first.blocks is not None
    (block,) = first.blocks
    region = block.region._replace(size=(*block.region.size[:dim], count, *block.region.size[dim + 1 :]))
    stacked = Block(block.source, region, (dim, *block.axes), (0, *block.start))
    return Stored(tuple(member.names[0] for member in members), (count, *first.shape), first.sources, [stacked])


def converted(
    model: Module, files: list[Stored], value: Callable[[str], Any], weight: Callable[[str], Weight]
) -> Iterator[tuple[str, Any]]:
    """This rank's part of each tensor of `files`, if it has one. `value` and `weight` give the module's, by name."""
    for sources, group in groupby(files, lambda stored: stored.sources):
        listed = list(group)
        if len(listed) == 1 and listed[0].unchanged:
            yield listed[0].names[0], value(sources[0])
            continue
        weights = {name: weight(name) for name in sources}
        sharded = not all(held.is_whole for held in weights.values())
        if all(stored.blocks is not None and (sharded or len(stored.blocks) == 1) for stored in listed):
            yield from _as_views(listed, weights)
        else:
            yield from _gathered(model, listed, weights)


def _as_views(listed: list[Stored], weights: Mapping[str, Weight]) -> Iterator[tuple[str, Any]]:
    """Of whole tensors, each result must be one block."""
    whole, replicas = all(w.is_whole for w in weights.values()), {weight.replicas for weight in weights.values()}
    common = replicas.pop() if len(replicas) == 1 else None
    for names, shape, _, blocks, _ in listed:
        cuts = (block.cut_from(piece, shape) for block in blocks or () for piece in weights[block.source].pieces)
        if pieces := [piece for piece in cuts if piece is not None]:
            value = pieces[0].tensor if whole else Shards(pieces, common)
            yield names[0], value if len(names) == 1 else Stack(names, value)


def _gathered(model: Module, listed: list[Stored], weights: Mapping[str, Weight]) -> Iterator[tuple[str, Any]]:
    """A rule that no view expresses runs on whole tensors, and each rank keeps a share of its results."""
    results = {}
    if rules.apply_to(model) and weights:
        wholes = zip(weights, gather(list(weights.values())), strict=True)
        with torch.no_grad():
            results = rules.reverted(model, {name: whole.clone() for name, whole in wholes})
    names = [name for stored in listed for name in stored.names]
    if absent := [repr(name) for name in names if name not in results]:
        raise SourceError(f"transformers makes {name_some(absent)} only from all tensors at once: pass a saved folder")
    like = max(weights.values(), key=lambda weight: len(weight.groups))
    for name in names:
        yield name, like.share_of(results.pop(name)).value
