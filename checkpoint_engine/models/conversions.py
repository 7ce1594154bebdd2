"""From a module's tensors to those of its checkpoint: transformers' rules, Megatron's export, or a user's function.

The function is traced once, on tensors with no values. The trace is then applied to each rank's shards at every step.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.models.tracing.cuts import pieces_of
from checkpoint_engine.models.tracing.direct import DirectAccess
from checkpoint_engine.models.tracing.geometry import UNWRITTEN, Geometry
from checkpoint_engine.models.tracing.origins import Origin
from checkpoint_engine.models.tracing.outside import Guard
from checkpoint_engine.models.tracing.tape import Replay
from checkpoint_engine.models.tracing.tracer import CannotFollow, NeedsValues, StandIn, Tracer
from checkpoint_engine.models.weight import Weight, gather
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.sources.shards import Shards

logger = logging.getLogger(__name__)

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]]
"""From a state dict of whole tensors to the checkpoint's tensors."""


class Stored(NamedTuple):
    """A tensor of the checkpoint, or a `Stack` of several, and how it is made.

    With no `origin`, `replay` or `constant`, it is its single source unchanged, perhaps under another name.
    """

    names: tuple[str, ...]
    sources: tuple[str, ...]  # The module's tensors that it is made from.
    dtype: torch.dtype
    origin: Origin | None = None
    replay: Replay | None = None
    constant: Tensor | None = None  # A tensor that the function returns but did not make from its inputs.

    @property
    def communicates(self) -> bool:
        """Whether making it runs the function's own collectives."""
        return self.replay is not None and any(call.is_collective for call in self.replay.calls)


class Conversion:
    """A traced conversion. The constructor is not collective, and keeps the function only if it must run every step.

    Attributes:
        stored: The checkpoint's tensors, in the order of their sources, so those with the same sources are adjacent.
        gathered_by: For each of the module's tensors, the process groups in which the function all-gathers it.
    """

    def __init__(self, convert: Convert | None, tensors: Mapping[str, Any], tied: Mapping[str, str] = {}) -> None:
        """Of `tensors`, only the sizes and dtypes are read. Without `convert`, they stay as they are.

        `tied` maps a name to another name of the same parameter.
        """
        self._forms = {name: (tuple(tensor.size()), tensor.dtype) for name, tensor in tensors.items()}
        self._tied = {name: other for name, other in tied.items() if name in tensors and other in tensors}
        self._guard = Guard()
        self._logged: set[str] = set()
        self.gathered_by: dict[str, set[Any]] = {}
        self._reads_values: Convert | None = None
        self.stored = [Stored((name,), (name,), dtype) for name, (_, dtype) in self._forms.items()]
        if convert is not None:
            try:
                self.stored = self._trace(convert, None)
            except NeedsValues:
                self.stored, self._reads_values = [], convert

    @property
    def gathers(self) -> bool:
        """Whether `pairs` makes collective calls, if the module is sharded."""
        return self._reads_values is not None or any(stored.replay for stored in self.stored)

    @property
    def is_reusable(self) -> bool:
        """Whether a later step may reuse the trace.

        It must have read no weight's values, and any other tensor that it read must be unchanged.
        """
        return self._reads_values is None and self._guard.holds

    def _trace(self, convert: Convert, evaluate: Callable[[Replay], Tensor] | None) -> list[Stored]:
        tracer = Tracer(max((len(shape) for shape, _ in self._forms.values()), default=0), evaluate)
        given = {name: tracer.stand_in(name, *form) for name, form in self._forms.items()}
        given |= {name: tracer.tied_to(given[other]) for name, other in self._tied.items()}
        position = {name: number for number, name in enumerate(given)}
        try:
            with torch.inference_mode(False), torch.no_grad(), tracer, DirectAccess(tracer):
                results = convert({**given})
                if not isinstance(results, Iterable):
                    raise SourceError(f"convert must return names and tensors, not {type(results).__name__}")
                # A generator may write to a tensor again once it has yielded it, so each is looked at as it comes.
                pairs = results.items() if isinstance(results, Mapping) else results
                found = [_stored(tracer, name, result, position) for name, result in pairs]
        except CannotFollow as cause:
            raise SourceError(f"the conversion cannot be traced: {cause}") from None
        self._guard = tracer.outside.guard()
        self.gathered_by = tracer.gathered_by
        found = [stored for stored in found if stored.sources or stored.origin is None]  # The rest is other ranks'.
        # The function's own collectives stay in its order, which is the same on all ranks. Their sources may not be.
        found.sort(key=lambda stored: [] if stored.communicates else [position[name] for name in stored.sources])
        return _stacked(found, {name: shape for name, (shape, _) in self._forms.items()})

    def pairs(
        self, value: Callable[[str], Any], weight: Callable[[str], Weight], some: Iterable[Stored] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """This rank's part of each tensor, if it has one. `value` and `weight` give the module's, by name.

        `some` selects entries of `stored`. It is ignored if the function reads values, and so must be traced again.
        """
        if self._reads_values is not None:

            def evaluate(replay: Replay) -> Tensor:
                weights = {name: weight(name) for name in replay.sources}
                return replay.run(self._gathered(weights, "the conversion looks at the values", replay.sources))

            self.stored = some = self._trace(self._reads_values, evaluate)
        for sources, group in groupby(self.stored if some is None else some, lambda stored: stored.sources):
            weights, wholes = None, None
            for names, _, dtype, origin, replay, constant in group:
                if origin is None and replay is None:
                    yield names[0], value(sources[0]) if constant is None else constant
                    continue
                weights = weights or {name: weight(name) for name in sources}
                if replay is not None:
                    wholes = self._gathered(weights, "the conversion cannot be applied to shards", names, wholes)
                    like = max(weights.values(), key=lambda weight: len(weight.groups), default=None)
                    result = replay.run(wholes)
                    yield names[0], like.share_of(result).value if like else result
                elif origin is not None and (part := _part(origin, weights, dtype)) is not None:
                    yield names[0], part if len(names) == 1 else Stack(names, part)

    def _gathered(
        self, weights: dict[str, Weight], why: str, names: Iterable[str], known: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Gather whole weights, collectively. The first rank that holds them logs a warning once for each name."""
        is_first = not any(w.replicas and w.replicas.position for w in weights.values())
        is_first &= not any(group.rank() for w in weights.values() for group in w.groups)
        new = [name for name in names if name not in self._logged]
        self._logged.update(new)
        if new and is_first and not all(w.is_whole for w in weights.values()):
            logger.warning("gathering %s, since %s", name_some(new), why)
        return known or dict(zip(weights, gather(list(weights.values())), strict=True))


def _stored(tracer: Tracer, name: str, result: Any, position: Mapping[str, int]) -> Stored:
    if not isinstance(result, Tensor):
        raise SourceError(f"convert gave a {type(result).__name__} for {name!r}, not a tensor")
    if not isinstance(result, StandIn):
        return Stored((name,), (), result.dtype, constant=tracer.kept(result))
    if result.node.source is not None and not result.node.writes:
        return Stored((name,), (result.node.source,), result.dtype)
    if (origin := tracer.origin(result)) is not None and UNWRITTEN not in origin.geometry.slots:
        sources = {source for slot in origin.geometry.slots if (source := origin.slots[slot].source) is not None}
        return Stored((name,), tuple(sorted(sources, key=position.__getitem__)), result.dtype, origin)
    replay = tracer.replay(result)
    return Stored((name,), tuple(sorted(replay.sources, key=position.__getitem__)), result.dtype, replay=replay)


def _stacked(found: list[Stored], source_shapes: Mapping[str, tuple[int, ...]]) -> list[Stored]:
    """Make a stack of the tensors that are the same cut of successive entries of one source, as experts are."""
    stacks: list[tuple[int, list[Stored]]] = []  # The source's dimension that each runs along, and its entries.
    awaited: dict[object, list[Stored]] = {}  # By what the next entry would be.
    for stored in found:
        dim, members = 0, [stored]
        if stored.origin is not None and len((geometry := stored.origin.geometry).slots) == 1:
            slot, lengths = stored.origin.slots[geometry.slots[0]], enumerate(source_shapes[stored.sources[0]])
            dim = next((dim for dim, length in lengths if length > 1 and geometry.terms[1 + dim].size == 1), -1)
            if dim >= 0:
                kind = repr(slot), geometry.pattern  # As text, since 1 and 1.0 are equal and give other dtypes.
                members = awaited.pop((kind, geometry.corner), [])
                members.append(stored)
                corner = tuple(low + (axis == dim) for axis, low in enumerate(geometry.corner))
                awaited[kind, corner] = members
        if len(members) == 1:
            stacks.append((dim, members))
    stack_geometry = cache(Geometry.stacked)

    def stack_of(first: Stored, names: tuple[str, ...], dim: int) -> Stored:
        assert first.origin is not None
        geometry = stack_geometry(first.origin.geometry, dim, len(names))
        return first._replace(names=names, origin=first.origin._replace(geometry=geometry))

    return [
        members[0] if len(members) == 1 else stack_of(members[0], tuple(member.names[0] for member in members), dim)
        for dim, members in stacks
    ]


def _part(origin: Origin, weights: Mapping[str, Weight], dtype: torch.dtype) -> Tensor | Shards | None:
    """This rank's share of a traced tensor, if any. It is a plain tensor if none of its sources is sharded."""
    is_whole = all(w.is_whole for w in weights.values()) and all(origin.slots[n].source for n in origin.geometry.slots)
    if not (pieces := pieces_of(origin, weights, dtype, in_one=is_whole)):
        return None
    replicas = {weight.replicas for weight in weights.values()}
    return pieces[0].tensor if is_whole else Shards(pieces, replicas.pop() if len(replicas) == 1 else None)
