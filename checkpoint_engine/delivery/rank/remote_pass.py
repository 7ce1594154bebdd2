"""What a pass says to remote workers. They fetch the bytes themselves, so it only keeps them in step."""

from dataclasses import dataclass, field

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.remote_workers import RemoteWorkers, Worker
from checkpoint_engine.errors import Failure
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.update import messages
from checkpoint_engine.update.messages import Ack, Fetch, Fetched, Loaded, MirrorRef, Needs, Place, Wanted
from checkpoint_engine.update.report import WorkerReport


class Asked(wire.Message):
    """What one rank's remote workers have said of themselves."""

    needs: list[Needs]
    mirrors: list[MirrorRef]
    untaken: list[int]  # The tensors on offer of which none of them wants anything.


@dataclass
class Tally:
    """What became of remote workers in one update."""

    network_bytes: int = 0
    worth_staging: set[str] = field(default_factory=set)  # Engines.
    lost: dict[str, Failure] = field(default_factory=dict)  # By engine.


@dataclass
class RemotePass:
    """Its methods are called in this order, by every rank of an update that has any remote workers."""

    call: Call
    workers: RemoteWorkers
    manifest: Manifest
    metas: Metas | None  # None in a dry run that does not stage.
    serial: int
    verify: bool
    tally: Tally  # Added to.
    started: bool = False  # Whether a worker may have been written to.
    complete: bool = False
    _loaded: dict[Worker, Loaded] = field(default_factory=dict)

    def ask(self, only: Ints | None) -> Asked | None:
        """None if this rank has no such workers."""
        if not (replies := self.workers.expect(Wanted, "it did not say what it wants")):
            return None
        count = len(self.manifest.layout.catalogue)
        bits = np.bitwise_or.reduce([np.frombuffer(frames[0], np.uint8) for _, _, frames in replies])
        untaken = np.flatnonzero(np.unpackbits(bits, count=count) == 0)
        return Asked(
            needs=list(dict.fromkeys(reply.needs for _, reply, _ in replies)),
            mirrors=[reply.mirror for _, reply, _ in replies if reply.mirror],
            untaken=(untaken if only is None else np.intersect1d(untaken, only)).tolist(),
        )

    def fetch(self, mirrors: list[MirrorRef]) -> None:
        """`mirrors` are those of all ranks' workers."""
        assert self.metas is not None
        call, layout, by_host = self.call, self.manifest.layout, dict[str, list[MirrorRef]]()
        for ref in sorted(mirrors, key=lambda ref: (ref.born, ref.key)):
            by_host.setdefault(ref.holder.host, []).append(ref)
        common = Fetch(
            metas=self.metas,
            ranks=[Place(host=member.host, process=member.process) for member in call.members],
            segments=self.manifest.segments,
            mirrors=[],
            serial=self.serial,
            may_map=call.settings.route != "streamed",
            verify=self.verify,
        )
        for worker in self.workers.served:
            pieces = b"" if f"{layout.key}/pieces" in worker.hello.cached else layout.encoded_pieces
            self.workers.send(worker, common.model_copy(update={"mirrors": by_host[worker.hello.host]}), pieces)
        for worker, fetched, _ in self.workers.expect(Fetched, "it did not fetch the checkpoint"):
            self.tally.network_bytes += fetched.network_bytes
            if not fetched.in_place and (engine := worker.group.callers.engine):
                self.tally.worth_staging.add(engine)

    def start_loading(self) -> None:
        self.started = bool(self.workers.served)
        self.workers.signal(messages.LOAD)

    def await_loading(self) -> None:
        self._loaded = {worker: reply for worker, reply, _ in self.workers.expect(Loaded, "it did not load a bucket")}

    def start_post_hooks(self) -> None:
        self.workers.signal(messages.FINISH)

    def await_post_hooks(self) -> list[WorkerReport]:
        reports = []
        for worker, ack, _ in self.workers.expect(Ack, "its post_hook did not return"):
            loaded, device_id = self._loaded[worker], worker.hello.device_id
            figures = loaded.buckets, loaded.delivered_bytes, loaded.seconds
            engine = worker.group.callers.engine
            reports.append(WorkerReport(self.call.rank, device_id, ack.version or "", self.verify, *figures, engine))
        self.complete = True
        return reports
