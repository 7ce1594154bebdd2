"""The rank's end for remote workers. It serves the checkpoint as it does to other jobs, and tells workers where."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.transports.base import (
    Holders,
    Loaded,
    Payload,
    Placement,
    Request,
    Sender,
    Sent,
    Transport,
    WorkerSession,
    replies,
)
from checkpoint_engine.transports.zmq.messages import Fetch, Fetched, MirrorRef, Place, Start

_REMEMBERED_ENGINES = 1024


class _Serial(wire.Message):
    number: int


class _Untaken(wire.Message):
    tensors: list[int] | None  # Those on offer that none of the sender's workers wants. None if it has no worker.


class ZmqTransport(Transport):
    """It serves any worker that can reach the ranks over TCP."""

    name = "zmq"
    route = "remote"
    reads_snapshot = True
    prefetches = True

    _metas: Metas  # This and the next are set by `offering`.
    _serials: Shared[_Serial]

    def __init__(self, replicator: Replicator) -> None:
        self._replicator = replicator
        self._mirrors: Recent[str, Recent[str, list[MirrorRef]]] = Recent()  # By layout, and then by engine.
        self._serial = 0  # It grows whenever another checkpoint is offered than the last.
        self._offered: list[str | None] = []  # The registrations of the last.

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        return list(workers)

    @contextmanager
    def offering(self, call: Call, payload: Payload) -> Iterator[None]:
        if (registrations := payload.gathered.manifest.registrations) != self._offered:
            self._offered, self._serial = registrations, self._serial + 1
        self._serials = call.share(_Serial(number=self._serial))
        with self._replicator.serving(call, payload.gathered) as self._metas:
            yield

    def remember(self, layout_key: str, notes: Mapping[str, list[str]]) -> None:
        by_engine = self._mirrors.get(layout_key, lambda: Recent(_REMEMBERED_ENGINES))
        for engine, of_workers in notes.items():
            by_engine.get(engine, list)[:] = [wire.decode(MirrorRef, note) for note in of_workers]

    def prefetch(self, call: Call, payload: Payload, sessions: list[WorkerSession]) -> int:
        manifest, by_host = payload.gathered.manifest, dict[str, list[MirrorRef]]()
        layout, mirrors = manifest.layout, self._mirrors.get(manifest.layout.key, lambda: Recent(_REMEMBERED_ENGINES))
        for ref in sorted((ref for refs in mirrors.held.values() for ref in refs), key=lambda ref: (ref.born, ref.key)):
            by_host.setdefault(ref.holder.host, []).append(ref)
        fetch = Fetch(
            metas=self._metas,
            ranks=[Place(host=member.host, process=member.process) for member in call.members],
            segments=manifest.segments,
            mirrors=[],
            serial=self._serials.replies[0].number,
            may_map=call.settings.route != "streamed",
            verify=payload.verify,
        )
        for session in sessions:
            pieces = b"" if f"{layout.key}/pieces" in session.cached else layout.encoded_pieces
            session.send(fetch.model_copy(update={"mirrors": by_host.get(session.host, [])}), pieces)
        return sum(reply.network_bytes for _, reply in replies(sessions, Fetched, "it did not fetch the checkpoint"))

    def sender(
        self, call: Call, payload: Payload, workers: list[Placement], requests: Mapping[WorkerSession, Request]
    ) -> Sender:
        return _ZmqSender(self, call, payload, requests)


class _ZmqSender(Sender):
    """A load begins with a fetch. After a prefetch, that finds every block current."""

    def __init__(
        self, transport: ZmqTransport, call: Call, payload: Payload, requests: Mapping[WorkerSession, Request]
    ) -> None:
        self._transport, self._call, self._payload, self._sessions = transport, call, payload, list(requests)
        self._network_bytes, untaken = 0, None
        if requests:
            taken = np.bitwise_or.reduce([np.frombuffer(request.frames[0], np.uint8) for request in requests.values()])
            numbers = np.flatnonzero(np.unpackbits(taken, count=len(payload.gathered.manifest.layout.catalogue)) == 0)
            untaken = (numbers if payload.only is None else np.intersect1d(numbers, payload.only)).tolist()
        self._untaken = call.share(_Untaken(tensors=untaken))

    def prepare(self) -> None:
        self._network_bytes = self._transport.prefetch(self._call, self._payload, self._sessions)

    def start(self) -> None:
        for session in self._sessions:
            session.begin_writing()
            session.send(Start())

    def finish(self) -> Sent:
        self._call.step = "load"
        loaded = dict(replies(self._sessions, Loaded, "it did not load a bucket"))
        untaken = [set(reply.tensors) for reply in self._untaken.replies if reply.tensors is not None]
        names = self._payload.gathered.manifest.layout.catalogue.names
        ignored = tuple(names[tensor] for tensor in sorted(set.intersection(*untaken))) if untaken else ()
        return Sent(loaded, ignored, self._network_bytes)
