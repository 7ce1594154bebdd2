"""`publish`: register, gather and update in one call, keeping the last few versions. And `update`, for any target."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.errors import RemoteError, UsageError, require_same_terms
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.history import History, Missed
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.rollout import Rollout, is_refusal
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.models.source import Source
from checkpoint_engine.publishing.intake import (
    Destination,
    Placed,
    PublishOptions,
    check_thread,
    engines_in,
    open_for,
    place,
)
from checkpoint_engine.publishing.newest import Newest
from checkpoint_engine.publishing.stopwatch import Stopwatch
from checkpoint_engine.registry.background_snapshot import BackgroundSnapshot
from checkpoint_engine.registry.gather import Gathering
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.sources.options import Options
from checkpoint_engine.store.segments import in_memory
from checkpoint_engine.transports.base import Holders, Payload
from checkpoint_engine.update.rank.coordinator import Coordinator, Offer
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.req_func import ReqFuncTarget
from checkpoint_engine.update.rank.resources import Resources
from checkpoint_engine.update.rank.sessions import Sessions
from checkpoint_engine.update.rank.target import NoWorkers, Target
from checkpoint_engine.update.rank.values import BeyondFloat16, require_finite, share_beyond_float16
from checkpoint_engine.update.report import Report

# If a model on the GPU has up to this many bytes of tensors elsewhere, those are moved to the GPU before the pause.
_STRAY_BYTES = 64 << 20
_STOP_S = 0.5


class _Terms(wire.Message):
    terms: dict[str, str]


class _Update(NamedTuple):
    call: Call
    coordinator: Coordinator
    target: Target
    options: UpdateOptions  # As returned by `UpdateOptions.checked`.


class _Cancellation(NamedTuple):
    """A watcher that fails a background publish once its queue is dropped, unless weights are being written."""

    dropped: threading.Event
    coordinator: Coordinator

    def listen(self) -> None:
        if self.dropped.is_set() and not self.coordinator.has_begun_writing:
            raise RemoteError("it was dropped from the queue, since the trainer has failed or was interrupted")

    def tick(self) -> None:
        self.listen()


class Publisher:
    """Gives checkpoints to a `req_func`'s workers or to engines. Its methods are collective."""

    def __init__(self, resources: Resources, registry: Registry, replicator: Replicator) -> None:
        self._resources = resources
        self._cluster = resources.cluster
        self._registry = registry
        self._replicator = replicator
        self._history = History()
        self.newest = Newest(registry, replicator, self._history)
        self._snapshot_lane = Lane(resources.device, "snapshot")

    @contextmanager
    def _updating(
        self,
        verb: str,
        given: Destination,
        options: UpdateOptions,
        fleet: FleetOptions,
        is_adapter: bool = False,
        in_background: bool = False,
    ) -> Iterator[_Update]:
        """The one collective call of an update. If it fails, engines are brought back before their sessions end."""
        resources = self._resources
        target: Target | None = None
        with ExitStack() as until_recovered:
            until_recovered.callback(resources.transports.tend)
            try:
                with self._cluster.call(verb, options.timeout) as call:
                    options = options.checked(self._cluster.world_size)
                    sessions = until_recovered.enter_context(closing(Sessions(call, resources.listener)))
                    coordinator = Coordinator(resources, sessions)
                    self._history.share(call, resources.listener)
                    if isinstance(given, Engine | Sequence):
                        engines = [given] if isinstance(given, Engine) else given
                        target = Rollout(coordinator, self._registry, self._history, engines, fleet, in_background)
                    else:
                        fleet.require_none()
                        target = ReqFuncTarget(resources, coordinator, given, options, paired=not in_background)
                    yield _Update(call, coordinator, target, options)
            except BaseException as error:
                if not (is_adapter or (target and target.engines)) and (in_background or not is_refusal(error)):
                    self.note_missed(given, options)
                if target is not None:
                    target.recover(error)
                raise

    def note_missed(self, given: Destination, options: UpdateOptions) -> None:
        """Record that the engines have missed a version, because its update failed before reaching them. Local."""
        with suppress(UsageError):
            selection = options.checked(self._cluster.world_size).selection
            self._history.miss_later(Missed(engines=tuple(map(repr, engines_in(given))), selection=selection))

    def update(self, name: str, given: Destination, options: UpdateOptions, fleet: FleetOptions) -> Report:
        watch = Stopwatch()
        with self._updating("update", given, options, fleet) as (call, coordinator, target, options):
            coordinator.answer_for(target.workers)
            gathered = self._registry.find(name)
            manifest, offer = gathered.manifest, _offer(gathered, options, fleet)
            check_thread(given, background=False)
            with gathered.lease():
                require_finite(call, name, gathered.checkpoint, options)
            beyond_float16 = share_beyond_float16(call, manifest.layout.catalogue, gathered.checkpoint, options)
            own = {"the checkpoint's name": name, "the checkpoint's version": manifest.version, **options.terms()}
            require_same_terms([reply.terms for reply in call.exchange(_Terms(terms=own))])
            target = target.meet(options, is_adapter=adapter_in(manifest.layout.catalogue.names) is not None)
            self._open(target)
            watch.lap("ready" if target.engines else None)
            target.check(offer)
            watch.lap("dry_run" if target.engines else None)
            return watch.added_to(self._deliver(target, _knowing(offer, beyond_float16), options)())

    def publish(
        self, name: str, source: Source, asked: PublishOptions, given: Destination, options: UpdateOptions
    ) -> Report:
        registry, is_adapter = self._registry, asked.adapter is not None
        with ExitStack() as until_the_end, self._updating("publish", given, options, asked.fleet, is_adapter) as update:
            call, watch = update.call, Stopwatch()
            opened = open_for(call, source, asked, given, background=False)
            pooled = asked.keep > 0 and not any(path.exists() and in_memory(path) for path in opened.paths)
            part = registry.new_part(Options.of({"use_shared_memory_pool": pooled, **asked.registering}))
            until_the_end.enter_context(registry.claim(name, part, may_replace=True))
            placed = place(call, registry, name, part, opened, asked, update.options)
            # Tensors on the host are cheaper to check for NaN during the copy, but by then the oldest checkpoint has
            # been evicted. With `keep` under 2 that would be the last good one, so they are checked first.
            if part.uncopied and (asked.keep < 2 or not part.uncopied.is_on_host):
                require_finite(call, name, part, placed.options)
            return self._give(_met(update, placed), placed, watch.lap("register"), until_the_end)

    def publish_snapshot(
        self, placed: Placed, number: int, given: Destination, watch: Stopwatch, dropped: threading.Event
    ) -> Report:
        """Publish a snapshot that `publish_async` has already copied, and then release the snapshot.

        `number` counts the calls of `publish_async`, so that snapshots of different steps are never joined.
        """
        with ExitStack() as until_the_end:
            until_the_end.callback(placed.part.release)
            fleet, is_adapter = placed.asked.fleet, placed.asked.adapter is not None
            with self._updating("publish", given, placed.options, fleet, is_adapter, in_background=True) as update:
                update.call.watch(cancellation := _Cancellation(dropped, update.coordinator))
                cancellation.listen()
                ranks = update.call.exchange(_Terms(terms={"the call of publish_async": str(number)}))
                require_same_terms([reply.terms for reply in ranks])
                update = _met(update, placed)
                until_the_end.enter_context(self._registry.claim(placed.name, placed.part.retain(), may_replace=True))
                return self._give(update, placed, watch.lap("queued"), until_the_end)

    def _give(self, update: _Update, placed: Placed, watch: Stopwatch, until_the_end: ExitStack) -> Report:
        """Gather, check, copy and deliver a placed checkpoint.

        Old checkpoints are evicted before this one is copied, so that the pool needs only `keep` arenas. Every check
        that needs no tensor's values runs before the eviction.
        """
        (call, _, target, _), registry, headline = update, self._registry, update.call.headline
        name, part, options, keep = placed.name, placed.part, placed.options, placed.asked.keep
        if placed.streams:  # An iterator's layout is unknown until it is consumed, so evict and copy first.
            self._open(target)
            watch.lap("ready" if target.engines else None)
            self._evict(call, placed, target)
            if part.unconsumed:
                part.fill(call.progress)
            watch.lap("register")
        gathering = registry.begin_gather(call, name, part)
        if not placed.streams:
            self._open(target)
            watch.lap("ready" if target.engines else None)
        unread = _unread_offer(gathering.join(call), placed, options)
        watch.lap("gather")
        if placed.in_memory and (formats := target.survey(unread)):
            call.step, call.headline = "quantise", headline
            watch.lap("dry_run")
            require_finite(call, name, part, options)
            part.quantise(formats, partial(self._cluster.groups.all_gather, call), call.progress)
            gathering = registry.begin_gather(call, name, part).join(call)
            options = options.with_only(lambda n: [n, n + formats[n].suffix] if n in formats else [n])
            unread = _unread_offer(gathering, placed, options)
            watch.lap("scales")
        target.check(unread)
        watch.lap("dry_run" if target.engines else None)

        call.headline = headline
        self._evict(call, placed, target)
        snapshot = self._borrow(call, placed, unread.holders, target, until_the_end)
        if not part.borrowed:
            part.fill(call.progress, find_flaws=options.check_finite)
        require_finite(call, name, part, options)
        beyond_float16 = share_beyond_float16(call, gathering.layout.catalogue, part, options)
        watch.lap("register")
        version = placed.asked.fleet.version
        gathered = gathering.finish(call, registry.entries, label=None if version is None else str(version))
        if keep and not gathering.any_borrowed:
            registry.commit(gathering, gathered, published=True)
        watch.lap("gather")

        offer = _offer(gathered, options, placed.asked.fleet, gathering.any_borrowed)
        conclude = self._deliver(target, _knowing(offer, beyond_float16), placed.options)
        if not (keep and gathering.any_borrowed):
            report = conclude()
            if not keep:
                registry.note_unkept(name)
            return watch.added_to(report)
        watch.lap(None)
        call.step, call.headline = "snapshot", f"The workers hold all of {name!r}, but its snapshot failed"
        if snapshot is not None:
            snapshot.wait(call)
            part.end_borrowing()
        registry.commit(gathering, gathered, published=True)
        committed = call.share(wire.Message())
        report, _ = conclude(), committed.replies
        return watch.lap("snapshot").added_to(report)

    def _open(self, target: Target) -> None:
        with self.newest.awaiting_engines() if target.engines else nullcontext():
            target.open()
        self.newest.opened(target.engines)

    def _deliver(self, target: Target, offer: Offer, options: UpdateOptions) -> Callable[[], Report]:
        """`Target.deliver`. Once its last round has succeeded, the offer is the newest version."""
        with self.newest.awaiting_engines() if isinstance(target, ReqFuncTarget) else nullcontext():
            take_last_round = target.deliver(offer)

        def conclude() -> Report:
            report = take_last_round()
            self.newest.delivered(offer, options, target.engines)
            return report

        return conclude

    def _evict(self, call: Call, placed: Placed, target: Target) -> None:
        """Unregister the checkpoints beyond `keep`, except those that living engines serve or new ones start from.

        With `keep` under 2 there is no room for a rollback, so the engines of this very update do not count.
        """
        call.step, asked = "register", placed.asked
        self._history.agree(call)
        self._replicator.forget_loaded()
        replaced = target.engines if asked.keep < 2 and asked.adapter is None else ()
        in_use = self._history.served_by_living_engines(excluded=replaced)
        if asked.keep >= 2 or asked.adapter is not None or (asked.keep and placed.options.selection):
            in_use += self.newest.base
        spared = {self._registry.name_of(name, version) for name, version in {(s.name, s.version) for s in in_use}}
        for newer, name in enumerate(reversed(self._registry.published), 1):
            if newer >= asked.keep and name not in spared:
                self._registry.evict(name, asked.keep, placed.name)

    def _borrow(
        self, call: Call, placed: Placed, holders: Holders, target: Target, until: ExitStack
    ) -> BackgroundSnapshot | None:
        """Deliver from the caller's own tensors, where that is faster than from a copy.

        For a model that is offloaded from the rank's GPU, the copy comes first: the pause then only uploads it. If some
        workers need a snapshot, it is taken now, and the others still get their bytes from the GPU.
        """
        part, asked, device = placed.part, placed.asked, self._resources.device.torch_device
        holders = holders._replace(borrowed=device.type != "cpu" or not asked.keep)
        reads_snapshot = [
            t.reads_snapshot for t in self._resources.transports.choose(target.workers.placements, holders)
        ]
        if (source := part.uncopied) is None or (all if device.type != "cpu" else any)(reads_snapshot):
            return None
        if device.type != "cpu":
            if source.bytes_outside(device) > min(_STRAY_BYTES, source.nbytes // 2):
                # The pool serves even with keep=0, since pinning new memory at every step would take far longer.
                if asked.registering.get("use_shared_memory_pool", True):
                    part.use_pool()
                return None
            source.move_to(device)
        if not (asked.keep or any(reads_snapshot)):
            part.borrow(with_arena=False)
        elif source.bytes_outside(device) < source.nbytes:
            part.borrow(with_arena=True)
            snapshot = until.enter_context(closing(BackgroundSnapshot(part, self._snapshot_lane, call.timeout_s)))
            if any(reads_snapshot):
                snapshot.wait(call)
            return snapshot
        return None

    def close(self) -> None:
        self.newest.close()
        self._snapshot_lane.stop(_STOP_S)


def _met(update: _Update, placed: Placed) -> _Update:
    """Have the ranks exchange their lists of engines, and return the update with the resulting target."""
    target = update.target.meet(placed.options, is_adapter=placed.asked.adapter is not None)
    if isinstance(target, NoWorkers) and not placed.asked.keep:
        raise UsageError("no rank was given an engine, and keep=0 takes no snapshot, so there is nothing to do")
    return update._replace(target=target)


def _offer(gathered: Gathered, options: UpdateOptions, fleet: FleetOptions, borrowed: bool = False) -> Offer:
    """Build the offer of a gathered checkpoint. Raises if the checkpoint lacks a name in `only=`."""
    manifest = gathered.manifest
    payload = Payload(gathered, options.selected(manifest.layout.catalogue), options.verify)
    label = manifest.label if fleet.version is None else str(fleet.version)
    return Offer(
        payload, Holders(manifest.holders, borrowed), label, options.strict, manifest.mark.left_by(options.only)
    )


def _knowing(offer: Offer, beyond_float16: Shared[BeyondFloat16]) -> Offer:
    return offer._replace(beyond_float16=tuple({rank.mask for rank in beyond_float16.replies}))


def _unread_offer(gathering: Gathering, placed: Placed, options: UpdateOptions) -> Offer:
    """An offer of a layout whose bytes have yet to be read."""
    manifest = Manifest(placed.name, "", "", gathering.layout, gathering.registrations, [], gathering.mark, [])
    return _offer(Gathered(manifest, None), options, placed.asked.fleet)
