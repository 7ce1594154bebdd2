"""Refuse a checkpoint that has NaN, infinities or values too large for float16, before any weight changes."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.errors import MismatchError, SourceError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.masks import mask_of, tensors_in
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.transports.needs import Needs
from checkpoint_engine.update.rank.options import UpdateOptions


class ValueNeeds(wire.Message):
    """What some workers' `Needs` ask of a checkpoint's values."""

    float16: tuple[str, ...] = ()
    tied: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, needs: Needs) -> "ValueNeeds":
        return cls(float16=(needs.float16,) if needs.float16 else (), tied=needs.tied)

    @classmethod
    def joined(cls, several: Iterable["ValueNeeds"]) -> "ValueNeeds":
        distinct = set(several)
        masks, pairs = {mask for n in distinct for mask in n.float16}, {pair for n in distinct for pair in n.tied}
        return cls(float16=tuple(sorted(masks)), tied=tuple(sorted(pairs)))


class BeyondFloat16(wire.Message):
    mask: str  # Of the tensors of which the sender holds a value that is too large for float16.


def require_finite(call: Call, name: str, part: Checkpoint | None, options: UpdateOptions) -> None:
    """Raises if this rank holds a NaN or an infinity of a tensor that is to be delivered.

    The check is local, so the ranks must synchronise after it before any engine is paused.
    """
    if part is None or not options.check_finite:
        return
    step, call.step = call.step, "check values"
    flawed = part.flaws(call.progress).not_finite
    if flawed and options.only is not None:
        flawed = {tensor: flawed[tensor] for tensor in options.only if tensor in flawed}
    if flawed:
        found = name_some([f"{tensor!r} has {flaw}" for tensor, flaw in flawed.items()])
        cast = ", or a value is too large for the dtype that dtype= casts it to" if part.options.dtype else ""
        raise SourceError(
            f"{name!r} has values that are not finite, and would ruin an engine's answers: {found}. Training may have "
            f"diverged{cast}. Go back to sound weights, drop tensors that no engine needs with rename= or "
            "model_tensors(exclude=), or pass check_finite=False if these values are meant"
        )
    call.step = step


def share_beyond_float16(
    call: Call, catalogue: Catalogue, part: Checkpoint | None, options: UpdateOptions
) -> Shared[BeyondFloat16]:
    """Tell all ranks, with the next round, which tensors a cast to float16 would ruin."""
    names = part.flaws(call.progress).beyond_float16 if part and options.check_finite else set()
    if names and options.only is not None:
        names = names.intersection(options.only)
    return call.share(BeyondFloat16(mask=mask_of(catalogue.find(names))))


def require_fit_float16(name: str, catalogue: Catalogue, beyond: Iterable[str], needs: ValueNeeds) -> None:
    """Raises if a tensor in the masks `beyond` is among those that a worker casts to float16."""
    if len(tensors := tensors_in(beyond)) and (cast := np.isin(tensors, tensors_in(needs.float16))).any():
        names = name_some([repr(catalogue.names[tensor]) for tensor in compress(tensors.tolist(), cast)])
        raise MismatchError(
            f"{name!r} has values above 65504 in {names}, which the engine holds in float16, where they would become "
            "infinite. Start the engine in bfloat16 or float32, or pass check_finite=False if that is meant"
        )
