"""`fetch`: copy another job's checkpoint into this job's store, and gather it."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import ProtocolError, UsageError, VerificationError, require_same
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.blocks import BlockIndex, CheckpointBlocks
from checkpoint_engine.replication.messages import Encoding
from checkpoint_engine.replication.metas import Metas, Place, read_metas
from checkpoint_engine.replication.mooncake import Mooncake
from checkpoint_engine.replication.pieces import Pieces
from checkpoint_engine.replication.report import FetchReport
from checkpoint_engine.replication.share import Share, divide
from checkpoint_engine.replication.source import Source
from checkpoint_engine.replication.transfer import Tally, Transfer
from checkpoint_engine.sources.options import Options
from checkpoint_engine.store.checkpoint import Checkpoint

Origin = Mapping[str, Any] | Place


class _Terms(wire.Message):
    name: str
    metas: Metas | None  # None where a rank leaves the reading to rank 0.
    base: str | None
    base_registered: bool
    base_gathered: str | None  # Its layout and version.


class Fetcher:
    """A rank's side of `fetch`."""

    def __init__(self, registry: Registry, index: BlockIndex, mooncake: Mooncake) -> None:
        self._registry = registry
        self._index = index
        self._mooncake = mooncake
        self._described: Recent[str, Pieces] = Recent()
        self._shares: Recent[tuple[str, str | None], Share] = Recent()

    def fetch(
        self, call: Call, name: str, origin: Origin, base_name: str | None, address: str, make_room: Callable[[], None]
    ) -> FetchReport:
        """Claim the name, fill it and commit it. `make_room` is called once the source has answered."""
        with self._registry.claim(name, Options(use_shared_memory_pool=True)) as part:
            return self._fetch(call, name, part, origin, base_name, address, make_room)

    def _fetch(
        self,
        call: Call,
        name: str,
        checkpoint: Checkpoint,
        origin: Origin,
        base_name: str | None,
        address: str,
        make_room: Callable[[], None],
    ) -> FetchReport:
        marks = [time.perf_counter()]
        call.step = "metas"
        metas, base = self._agree(call, name, origin, base_name)
        with ExitStack() as until:
            source = until.enter_context(closing(Source(call, metas)))
            call.step = "describe"
            pieces = self._describe(call, source, metas)
            old = self._index.pieces(base.layout) if base else None
            key, ranks = (pieces.key, old.key if old else None), len(call.members)
            share = self._shares.get(key, lambda: divide(pieces, old, call.rank, ranks))
            source.hold({pieces.block_owner.item(blocks[0]) for blocks in share.parcels})
            marks.append(time.perf_counter())

            call.step = "allocate"
            make_room()
            checkpoint.holdings = share.holdings
            arena = checkpoint.allocate(share.nbytes)
            arena.pin()
            memory = arena.memory.numpy()
            fabric = self._mooncake.start(call.settings, address)
            if fabric and share.nbytes:
                until.enter_context(self._mooncake.registered([memory]))
            marks.append(time.perf_counter())

            call.step = "transfer"
            transfer = Transfer(source, pieces, share, self._lease(base, until), memory)
            pull = partial(self._pull, source, checkpoint, memory) if fabric else _unasked
            tally = transfer.run(fabric, pull, insist=call.settings.transport == "mooncake")
        tallies = call.exchange(tally)
        marks.append(time.perf_counter())

        manifest = self._registry.gather(call, name, checkpoint, metas.version)
        with ExitStack() as until:
            if stock := self._lease(manifest, until):
                stock.learn(transfer.digests)
        marks.append(time.perf_counter())
        stages = dict(zip(("describe", "allocate", "transfer", "gather"), np.diff(marks).tolist(), strict=True))
        return _report(manifest, tallies, stages, base_name, base is not None, share.resharded)

    def _agree(self, call: Call, name: str, origin: Origin, base: str | None) -> tuple[Metas, Manifest | None]:
        metas = None
        if not isinstance(origin, str | os.PathLike):
            metas = Metas.parse(origin)
        elif call.rank == 0:  # One reading, since the next may be of a later version.
            metas = Metas.parse(read_metas(origin, timeout_s=min(30, call.timeout_s / 2)))
        if not isinstance(base, str | None):
            raise UsageError(f"base must be the name of a checkpoint of this job, not {base!r}")
        found = None if base is None else self._registry.look_up(base)
        manifest, entry = found.manifest if found else None, self._registry.entries.get(base or "")
        replies = call.exchange(
            _Terms(
                name=name,
                metas=metas,
                base=base,
                base_registered=base is not None and entry is not None and entry.part is not None,
                base_gathered=manifest.layout.key + manifest.version if manifest else None,
            )
        )
        metas = replies[0].metas
        assert metas is not None
        require_same("the checkpoint's name", [reply.name for reply in replies])
        require_same("the metas", [(reply.metas or metas).key for reply in replies])
        require_same("base=", [reply.base for reply in replies])
        gathered = {reply.base_gathered for reply in replies}
        if base is not None and gathered == {None} and any(reply.base_registered for reply in replies):
            return metas, self._registry.gather(call, base)
        return metas, manifest if len(gathered) == 1 else None

    def _describe(self, call: Call, source: Source, metas: Metas) -> Pieces:
        owners = [rank for rank, endpoint in enumerate(metas.ranks) if endpoint]
        asked = owners[call.rank * len(owners) // len(call.members)]

        def describe() -> Pieces:
            source.hold([asked])
            source.ask(asked, verb="describe")
            reply, connection = source.reply(asked), source.ranks[asked]
            frames = [bytes(connection.receive()) for _ in range(2) if connection.more]
            if wire.digest(*frames) != reply.checksum:
                raise VerificationError(f"the list of tensors differs from the digest of {connection.name}")
            return Pieces.decode(metas.layout, frames, owners, metas.total_bytes)

        return self._described.get(metas.layout, describe)

    def _lease(self, manifest: Manifest | None, until: ExitStack) -> CheckpointBlocks | None:
        gathered = self._registry.find(manifest.name) if manifest else None
        if gathered is None or gathered.checkpoint is None:
            return None
        return self._index.lease(until.enter_context(gathered.lease()), until)

    def _pull(
        self,
        source: Source,
        checkpoint: Checkpoint,
        memory: Bytes,
        owner: int,
        session: str,
        addresses: list[int],
        targets: list[Bytes],
    ) -> None:
        """A read cannot be stopped. One that is given up keeps the arena from other uses until it ends."""
        with ExitStack() as stack:
            stack.enter_context(checkpoint.lease())
            stack.enter_context(self._mooncake.registered([memory]))
            held = stack.pop_all()

        def read() -> None:
            with held:
                self._mooncake.read(session, addresses, targets)

        source.wait(owner, Background("mooncake", read).future)


def _unasked(*_: object) -> None:
    raise ProtocolError("the source offered Mooncake, which it was not asked for")


def _report(
    manifest: Manifest, tallies: list[Tally], stages: dict[str, float], base: str | None, held: bool, resharded: bool
) -> FetchReport:
    nbytes = {form: sum(tally.form_bytes[form] for tally in tallies) for form in Encoding}
    whole, saved = nbytes[Encoding.WHOLE] + nbytes[Encoding.NO_BASE], nbytes[Encoding.SAME] + nbytes[Encoding.PATCHED]
    reasons = {
        f"this job holds no checkpoint {base!r}": base is not None and not held,
        f"{base!r} is sharded differently": resharded,
        f"the source holds nothing with the digests of {base!r}": nbytes[Encoding.NO_BASE],
    }
    fallback = "; ".join(reason for reason, applies in reasons.items() if applies)
    if base is not None and whole and not saved and not fallback:
        fallback = "every tensor is new, reshaped or densely changed"
    return FetchReport(
        name=manifest.name,
        version=manifest.version,
        route="delta" if saved else "full",
        transport="mooncake" if any(tally.pulled for tally in tallies) else "zmq",
        seconds=sum(stages.values()),
        total_bytes=manifest.layout.catalogue.total_bytes,
        unchanged_bytes=nbytes[Encoding.SAME],
        patched_bytes=nbytes[Encoding.PATCHED],
        whole_bytes=whole,
        network_bytes=whole + sum(tally.patch_bytes for tally in tallies),
        fallback=fallback or None,
        stages=stages,
    )
