"""`fetch`: copy another job's checkpoint into this job's store, and gather it."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.devices import nixl
from checkpoint_engine.errors import UsageError, require_same
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import BlockIndex, CheckpointBlocks
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.messages import Encoding
from checkpoint_engine.replication.metas import Location, Metas, read_metas
from checkpoint_engine.replication.plan import FetchPlan, plan_fetch
from checkpoint_engine.replication.report import FetchReport
from checkpoint_engine.replication.sharing import NewAgent
from checkpoint_engine.replication.transfer import Received, Transfer
from checkpoint_engine.sources.options import Options

Origin = Mapping[str, Any] | Location


class _Terms(wire.Message):
    name: str
    metas: Metas | None  # None where a rank leaves the reading to rank 0.
    base: str | None
    base_registered: bool
    base_gathered: str | None  # Its layout and version.


class Fetcher:
    """A joining rank's side of `fetch`. It keeps the source's layouts and its own plans from one fetch to the next."""

    def __init__(self, registry: Registry, index: BlockIndex, new_agent: NewAgent) -> None:
        self._registry = registry
        self._index = index
        self._new_agent = new_agent
        self._layouts: Recent[str, BlockLayout] = Recent()
        self._plans: Recent[tuple[str, str | None], FetchPlan] = Recent()

    def fetch(
        self, call: Call, name: str, origin: Origin, base_name: str | None, make_room: Callable[[], None]
    ) -> FetchReport:
        """Claim the name, fill it and commit it. Collective.

        `make_room` is called once the source has answered.
        """
        stages: dict[str, float] = {}
        part = self._registry.new_part(Options(use_shared_memory_pool=True))
        with self._registry.claim(name, part), ExitStack() as leases:
            with _stage(call, stages, "describe"):
                metas, base = self._agree(call, name, origin, base_name)
                source = leases.enter_context(closing(SourceClient(call, metas)))
                layout = self._layouts.get(metas.layout, lambda: _describe(call, source, metas))
                plan = self._plan(call, layout, base)
                source.hold({layout.block_owner.item(batch[0]) for batch in plan.batches})
            with _stage(call, stages, "allocate"):
                make_room()
                transfer = Transfer(source, layout, plan, part)
                if nixl.is_wanted(call.settings):
                    transfer.use_nixl(self._new_agent, call.settings.transport == "nixl", leases)
            with _stage(call, stages, "transfer"):
                own = transfer.run(self._lease(base, leases))
                leases.close()  # The source need not wait for this job's slower ranks.
                received = call.exchange(own)
            with _stage(call, stages, "gather"):
                part.mark = metas.mark
                manifest = self._registry.gather(call, name, part, metas.version, metas.label)
                if blocks := self._lease(Gathered(manifest, part), leases):
                    blocks.learn(transfer.digests)
            return _report(manifest, received, stages, base_name, base is not None, plan.resharded)

    def _agree(self, call: Call, name: str, origin: Origin, base: str | None) -> tuple[Metas, Gathered | None]:
        """The metas, and the base if all ranks have the same one."""
        metas = None
        if not isinstance(origin, str | os.PathLike):
            metas = Metas.parse(origin)
        elif call.rank == 0:  # Only one rank reads, since a second read may find a later version.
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
            self._registry.gather(call, base)
            return metas, self._registry.find(base)
        return metas, found if len(gathered) == 1 else None

    def _plan(self, call: Call, layout: BlockLayout, base: Gathered | None) -> FetchPlan:
        old = self._index.block_layout(base.manifest.layout) if base else None
        key = layout.key, old.key if old else None
        return self._plans.get(key, lambda: plan_fetch(layout, old, call.rank, len(call.members)))

    def _lease(self, gathered: Gathered | None, cleanup: ExitStack) -> CheckpointBlocks | None:
        if gathered is None or gathered.checkpoint is None:
            return None
        return self._index.lease(cleanup.enter_context(gathered.lease()), cleanup)


@contextmanager
def _stage(call: Call, stages: dict[str, float], stage: str) -> Iterator[None]:
    """Time the block as a stage, which is also the step that a failure names."""
    start, call.step = time.perf_counter(), stage
    yield
    stages[stage] = time.perf_counter() - start


def _describe(call: Call, source: SourceClient, metas: Metas) -> BlockLayout:
    """Ask for the checkpoint's layout. This job's ranks spread their questions over the source's."""
    asked = metas.owners[call.rank * len(metas.owners) // len(call.members)]
    source.hold([asked])
    return source.describe(asked)


def _report(
    manifest: Manifest,
    received: list[Received],
    stages: dict[str, float],
    base: str | None,
    has_base: bool,
    resharded: bool,
) -> FetchReport:
    nbytes = {encoding: sum(of_rank.encoded_bytes[encoding] for of_rank in received) for encoding in Encoding}
    whole, saved = nbytes[Encoding.WHOLE] + nbytes[Encoding.NO_BASE], nbytes[Encoding.SAME] + nbytes[Encoding.PATCHED]
    reasons = {
        f"this job holds no checkpoint {base!r}": base is not None and not has_base,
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
        transport="nixl" if any(of_rank.through_nixl for of_rank in received) else "zmq",
        seconds=sum(stages.values()),
        total_bytes=manifest.layout.catalogue.total_bytes,
        unchanged_bytes=nbytes[Encoding.SAME],
        patched_bytes=nbytes[Encoding.PATCHED],
        whole_bytes=whole,
        network_bytes=whole + sum(of_rank.patch_bytes for of_rank in received),
        fallback=fallback or None,
        stages=stages,
    )
