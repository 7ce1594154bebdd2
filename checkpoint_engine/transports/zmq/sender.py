"""The rank's end for remote workers. It serves the checkpoint as it does to other jobs, and tells workers where."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.narration import metered
from checkpoint_engine.base.wire import M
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
from checkpoint_engine.transports.zmq.cuts import Cuts
from checkpoint_engine.transports.zmq.directory import Directory
from checkpoint_engine.transports.zmq.messages import Fetch, Fetched, Introduction, Place, Start


class _Serial(wire.Message):
    number: int


class _Introductions(wire.Message):
    workers: list[Introduction]


class _Requested(wire.Message):
    """What one rank's workers have asked for in a load."""

    untaken: list[int] | None  # The tensors on offer that none of them wants. None if the rank has no worker.
    prefetched: set[int]  # The serials that they have fetched already.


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
        self._cuts: Recent[str, Cuts] = Recent()  # By layout: those of all workers so far.
        self._directory = Directory()
        self._serial = 0  # It grows whenever the checkpoint on offer differs from the previous one.
        self._offered: list[str | None] = []  # The registrations of the checkpoint that was last offered.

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
        cuts = self._cuts.get(layout_key, Cuts)
        for note in {note for of_workers in notes.values() for note in of_workers}:
            cuts |= Cuts.decode(bytes.fromhex(note))
        self._cuts.put(layout_key, cuts)

    @property
    def serial(self) -> int:
        """The serial number of the checkpoint on offer. It is rank 0's, so all ranks agree."""
        return self._serials.replies[0].number

    def prefetch(self, call: Call, payload: Payload, sessions: list[WorkerSession], meet: bool = True) -> int:
        """With `meet`, workers are introduced to each other, which costs a round.

        All ranks must pass the same value.
        """
        manifest = payload.gathered.manifest
        layout, cuts = manifest.layout, self._cuts.get(manifest.layout.key, Cuts)
        fetch = Fetch(
            metas=self._metas,
            ranks=[Place(host=member.host, process=member.process) for member in call.members],
            segments=manifest.segments,
            serial=self.serial,
            may_map=call.settings.route != "streamed",
            verify=payload.verify,
            meet=meet,
        )
        for session in sessions:
            session.send(
                fetch, b"" if f"{layout.key}/pieces" in session.cached else layout.encoded_pieces, cuts.encoded
            )
        if meet:
            own = dict(replies(sessions, Introduction, "it did not begin to fetch the checkpoint"))
            of_ranks = call.exchange(_Introductions(workers=list(own.values())))
            present = [worker for of_rank in of_ranks for worker in of_rank.workers]
            meeting, sessions = self._directory.meet(layout.key, self.serial, present), list(own)
            for session, worker in own.items():
                session.send(meeting.company_of(worker))
        fetched = _metered_replies("sending the weights", sessions, Fetched, "it did not fetch the checkpoint")
        return sum(reply.network_bytes for reply in fetched.values())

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
        prefetched = {int.from_bytes(request.frames[1], "little") for request in requests.values()}
        self._requested = call.share(_Requested(untaken=untaken, prefetched=prefetched))

    def prepare(self) -> None:
        meet = any(reply.prefetched - {self._transport.serial} for reply in self._requested.replies)
        self._network_bytes = self._transport.prefetch(self._call, self._payload, self._sessions, meet)

    def start(self) -> None:
        for session in self._sessions:
            session.begin_writing()
            session.send(Start())

    def finish(self) -> Sent:
        self._call.step = "load"
        loaded = _metered_replies("loading the weights", self._sessions, Loaded, "it did not load a bucket")
        untaken = [set(reply.untaken) for reply in self._requested.replies if reply.untaken is not None]
        names = self._payload.gathered.manifest.layout.catalogue.names
        ignored = tuple(names[tensor] for tensor in sorted(set.intersection(*untaken))) if untaken else ()
        return Sent(loaded, ignored, self._network_bytes)


def _metered_replies(
    what: str, sessions: list[WorkerSession], expected: type[M], otherwise: str
) -> dict[WorkerSession, M]:
    """Wait for workers that each work by themselves, and show how far they are on average."""
    found: dict[WorkerSession, M] = {}
    for session in sessions:
        session.share_done = 0

    def share_done() -> float:
        return sum(1 if s in found or s.has_reply else s.share_done for s in sessions) / max(len(sessions), 1)

    with metered(what, share_done):
        found.update(replies(sessions, expected, otherwise))
    return found
