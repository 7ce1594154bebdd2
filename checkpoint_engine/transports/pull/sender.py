"""One load on one rank: agree on the steps, offer a window, have the workers reach all owners, and pack."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.narration import metered
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.cluster.groups import Groups
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.sources.memory.forms import Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram, delivered_regions
from checkpoint_engine.transports.base import Loaded, Payload, Request, Sender, Sent, WorkerSession, replies
from checkpoint_engine.transports.checks import labelled
from checkpoint_engine.transports.copy_in import CopyIn, from_segments, from_tensors, read_program
from checkpoint_engine.transports.pull.messages import Open, Opened, Owners, Pulled, Room, Start
from checkpoint_engine.transports.pull.pacing import ALONE, Flow, PacedReader, Pacer
from checkpoint_engine.transports.pull.planning import Agreement, Kind, Planner, Reader
from checkpoint_engine.transports.pull.window import Export, Window
from checkpoint_engine.transports.pull.windows import Windows

_STOP_S = 0.5


class Packer:
    """What a rank keeps of one transport from load to load."""

    def __init__(self, groups: Groups, windows: Windows, pacer: Pacer) -> None:
        self.groups, self.windows, self.pacer = groups, windows, pacer
        self.lane = Lane(windows.device, "pack")
        self.planner = Planner(groups, on_gpu=windows.device.torch_device.type != "cpu")
        self.read_programs: Recent[tuple[Plan, Forms], ReadProgram] = Recent()
        self.owners: Recent[str, bytes] = Recent()  # Encoded `Owners`, by a digest of a schedule and their stamps.

    def close(self) -> None:
        self.windows.retire(self.lane.stop(_STOP_S))
        self.windows.close()
        self.planner.clear()
        self.read_programs.clear()


class _Kept(wire.Message):
    stamp: int | None  # Of the window that the rank has kept.
    owners: list[str]  # The keys of `Packer.owners`.


class _Rings(wire.Message):
    rings: list[Export | None]  # Of each of the rank's readers. None for one that is lost.


class _Member(NamedTuple):
    rank: int
    number: int  # Among that rank's readers.


class PullSender(Sender):
    _agreement: Agreement  # This and the next are set by `prepare`.
    _pack: CopyIn
    _flow: Flow  # Set by `start`.

    def __init__(
        self, packer: Packer, call: Call, payload: Payload, requests: Mapping[WorkerSession, Request], borrows: bool
    ) -> None:
        """With `borrows`, pack from the trainer's own tensors if they are still held. Otherwise use the snapshot."""
        self._packer, self._call, self._payload, self._sessions = packer, call, payload, list(requests)
        self._source = payload.gathered.borrowed if borrows else None
        self._rings: Shared[_Rings] | None = None
        readers, windows = [_reader(session, request) for session, request in requests.items()], packer.windows
        layout, room_bytes = payload.gathered.manifest.layout, windows.room_bytes(call.settings)
        self._agree = packer.planner.propose(call, layout, payload.only, readers, room_bytes)
        self._kept = call.share(
            _Kept(stamp=windows.current.stamp if windows.current else None, owners=[*packer.owners.held])
        )

    def prepare(self) -> None:
        call, layout = self._call, self._payload.gathered.manifest.layout
        agreement = self._agreement = self._agree()
        schedule = agreement.schedule
        window = self._packer.windows.acquire(schedule.plan.ring_bytes)
        self._pack = self._packing(schedule.plan, window)
        owners_key, owners = self._owners(window)
        digests = self._digests() if self._payload.verify else b""
        for session, kind in zip(self._sessions, agreement.kinds[call.rank], strict=True):
            key = wire.digest(type(window).__name__, schedule.key, *kind)  # Each kind of window has its own inlet.
            opening = Open(
                schedule=key,
                owners=owners_key,
                want=agreement.wants.index(kind.want),
                bucket_bytes=schedule.bucket_bytes,
                verify=self._payload.verify,
                may_keep_ring=session.is_serving,
                hashes_on_gpu=agreement.all_on_gpu,
            )
            frames = [b""] * 4 if key in session.cached else [layout.encoded_pieces, *schedule.frames]
            session.send(opening, *frames, b"" if owners_key in session.cached else owners, digests)
        opened = dict(replies(self._sessions, Opened, "it did not reach the owners' rings"))
        if agreement.relaying_pays and window.is_read_by_replicas:
            self._rings = call.share(_Rings(rings=[opened[s].ring if s in opened else None for s in self._sessions]))

    def _packing(self, plan: Plan, window: Window) -> CopyIn:
        if (source := self._source) is None:
            manifest, part = self._payload.gathered
            own = manifest.memory_of(part, self._call.rank)
            return from_segments(plan, {number: own(number) for number in plan.segments}, window.ring)
        key = plan, source.forms
        return from_tensors(self._packer.read_programs.get(key, lambda: read_program(*key)), source, window.ring)

    def _owners(self, window: Window) -> tuple[str, bytes]:
        """All ranks' windows, encoded, and a key for them. This takes a round unless all have kept theirs."""
        kept, schedule, known = self._kept.replies, self._agreement.schedule.key, self._packer.owners
        key = wire.digest(schedule, repr([rank.stamp for rank in kept]))
        if all(key in rank.owners for rank in kept):
            return key, known.held[key]
        rings = self._call.exchange(window.export)
        key = wire.digest(schedule, repr([ring.stamp for ring in rings]))
        return key, known.get(key, Owners(rings=rings).encode)

    def _digests(self) -> bytes:
        """Every owner's digests of the fragments that readers want. A GPU's digests differ from the CPU's."""
        call, device, (manifest, part) = self._call, self._packer.windows.device, self._payload.gathered
        fragments = self._agreement.demand.fragments
        if self._source is None:
            own = regions(fragments, manifest.memory_of(part, call.rank))
        else:
            own = delivered_regions(self._source, fragments, device.callers_stream())
        digests = (device if self._agreement.all_on_gpu else CpuDevice()).digests(own, call.progress)
        return b"".join(self._packer.groups.all_gather(call, labelled(fragments, digests)))

    def start(self) -> None:
        call, readers, groups = self._call, [], self._replica_groups()
        places = {member: (group, n) for group, members in enumerate(groups) for n, member in enumerate(members)}
        rings = [rank.rings for rank in self._rings.replies] if self._rings else []
        for number, session in enumerate(self._sessions):
            group, position = places.get(_Member(call.rank, number), (ALONE, number))
            replicas = [] if group == ALONE else [rings[member.rank][member.number] for member in groups[group]]
            readers.append(PacedReader(session, group, position, Deadline(call.timeout_s)))
            if not session.is_lost:
                session.begin_writing()
                session.send(Start(replicas=replicas, position=position))
        self._flow = Flow(call, self._agreement.schedule, self._pack, self._packer.lane, readers)
        self._packer.pacer.add(call, self._flow)

    def _replica_groups(self) -> list[list[_Member]]:
        """The readers that pass steps on to each other. It is the same on all ranks."""
        alike: dict[Kind, list[_Member]] = {}
        for rank, kinds in enumerate(self._agreement.kinds if self._rings else ()):
            for number, kind in enumerate(kinds):
                alike.setdefault(kind, []).append(_Member(rank, number))
        return [members for members in alike.values() if len(members) > 1]

    def finish(self) -> Sent:
        with metered("loading the weights", self._flow.share_done):
            self._packer.pacer.finish()
        if self._source is not None:
            self._source.guard.require_unchanged()
        self._packer.windows.release()
        pulled = dict(replies(self._sessions, Pulled, "it did not load a bucket"))
        loaded: dict[WorkerSession, Loaded] = {**pulled}
        network_bytes, ring_bytes = (
            sum(p.network_bytes for p in pulled.values()),
            self._agreement.schedule.plan.ring_bytes,
        )
        return Sent(loaded, self._agreement.demand.ignored, network_bytes, ring_bytes, self._flow.spans)

    def abandon(self, stuck: "list[Future[Any]]") -> None:
        packer = self._packer
        packer.pacer.clear()
        if still_packing := packer.lane.stop(self._call.timeout_s):
            packer.windows.retire(still_packing)
        packer.windows.release()
        packer.windows.sweep(patiently=True)


def _reader(session: WorkerSession, request: Request) -> Reader:
    if len(request.frames) != 3:
        raise ProtocolError("malformed want")
    want, in_fragments, room = request.frames
    on_gpu = not session.device_id.startswith("CPU-")
    return Reader(want, in_fragments, request.needs.holds_layers, wire.decode(Room, room).nbytes, on_gpu)
