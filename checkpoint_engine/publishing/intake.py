"""The start of every `publish`: open the source, check that the ranks' arguments agree, and lay out the tensors."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import UsageError, require_same_terms
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.models.source import Opened, Source, open_source
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.sources.memory.writes import WriteGuard, await_writes
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.req_func import ReqFunc

Destination = ReqFunc | Engine | Sequence[Engine]
"""What a caller passes as the target."""


class PublishOptions(NamedTuple):
    """The arguments that `publish` has and `update` has not."""

    keep: int
    adapter: str | None
    registering: Mapping[str, Any]
    fleet: FleetOptions


class _Opened(wire.Message):
    terms: dict[str, str]
    is_iterator: bool  # Whether the sender's source is an iterator.
    in_memory: bool  # The sender's source is a module, or all its tensors at once.
    stored_names: dict[str, list[str]]
    gathers_among: int


class Placed(NamedTuple):
    """A source whose tensors every rank has laid out in its part of the checkpoint. They may not be copied yet."""

    name: str
    part: Checkpoint
    asked: PublishOptions
    options: UpdateOptions  # With `only` in the checkpoint's names.
    streams: bool  # Some rank's source is an iterator.
    in_memory: bool  # Some rank's source is a module, or all its tensors at once.


def open_for(call: Call, source: Source, asked: PublishOptions, target: Destination, background: bool) -> Opened:
    """Check the arguments, and open the source as this target needs it. Local."""
    call.step, for_engines = "register", isinstance(target, Engine | Sequence)
    if not isinstance(asked.keep, Real) or not (asked.keep == 0 or asked.keep >= 1):
        raise UsageError(f"keep must be a number of checkpoints, 0 or more, not {asked.keep!r}")
    if not for_engines:
        asked.fleet.require_none()
    asked.fleet.require_valid()
    check_thread(target, background)
    renamed = asked.registering.get("rename") is not None
    return open_source(source, for_engines, renamed, asked.adapter, len(call.members))


def check_thread(target: Destination, background: bool) -> None:
    """Raises if an engine cannot be updated from here. It must be called on the user's thread."""
    for engine in engines_in(target):
        engine.check_thread(background)


def engines_in(target: Destination) -> list[Engine]:
    """The engines among what a caller has passed as the target, even if that is no valid target."""
    return [item for item in (target if isinstance(target, Sequence) else [target]) if isinstance(item, Engine)]


def place(
    call: Call,
    registry: Registry,
    name: str,
    part: Checkpoint,
    opened: Opened,
    asked: PublishOptions,
    options: UpdateOptions,
) -> Placed:
    """Lay out the source's tensors in this rank's part. Collective.

    The ranks compare their arguments first, so that none enters one of the trainer's collectives unless all will.
    """
    own = _Opened(
        terms={"the checkpoint's name": name, "keep=0": str(asked.keep == 0), **options.terms()},
        is_iterator=opened.is_iterator,
        in_memory=opened.tensors is not dict and not opened.is_iterator,
        stored_names=opened.stored_names(options.only) if options.only else {},
        gathers_among=opened.gathers_among,
    )
    ranks = call.exchange(own)
    require_same_terms([rank.terms for rank in ranks])
    if (giving := sum(rank.gathers_among > 0 for rank in ranks)) < (needed := max(r.gathers_among for r in ranks)):
        raise UsageError(f"the model is sharded over {needed} ranks, which must all pass it alike, but {giving} do")
    stored = {name: names for rank in ranks for name, names in rank.stored_names.items()}
    options = options.with_only(lambda name: stored.get(name, [name]))

    part.buffers, guard = opened.buffers, WriteGuard()
    guard.watch(list(opened.read_early), list(opened.read_early.values()))
    await_writes(tensor.device for tensor in opened.read_early.values())
    registry.place(part, list(opened.paths), opened.tensors(), call.progress)
    part.watch(guard)
    return Placed(name, part, asked, options, any(r.is_iterator for r in ranks), any(r.in_memory for r in ranks))
