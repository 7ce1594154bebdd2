"""Make a manifest from what every rank has registered."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from torch import Tensor

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.rendezvous import Member
from checkpoint_engine.devices.digests import regions
from checkpoint_engine.devices.host import file_key
from checkpoint_engine.devices.interface import Device, Handle
from checkpoint_engine.errors import DisagreementError, Failure, Fault, SourceError, UsageError, name_ranks
from checkpoint_engine.layout.boxes import Boxes
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.layout.layout import Layout, join
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.checkpoint import Checkpoint, Folder
from checkpoint_engine.store.store import Store


class SegmentRef(wire.Message):
    """A segment, as a rank on the same host can find it."""

    owner: int
    fd: int
    handle: Handle


@dataclass(frozen=True, eq=False)
class Manifest:
    name: str
    version: str
    layout: Layout
    registrations: list[str | None]  # By rank.
    segments: list[SegmentRef]

    @cached_property
    def _first_segment(self) -> list[int]:
        counts = np.bincount([segment.owner for segment in self.segments], minlength=len(self.registrations))
        return list(accumulate(counts.tolist(), initial=0))

    def memory_of(self, checkpoint: Checkpoint | None, rank: int) -> Callable[[int], Tensor]:
        """Finds a rank's own segments by their numbers in the layout."""
        segments, first = checkpoint.segments if checkpoint else [], self._first_segment[rank]
        return lambda number: segments[number - first].memory


class _Registered(wire.Message):
    name: str
    registration: str | None
    gathered: str | None  # The contents at its last gathering on this rank.
    failure: Failure | None
    replicated_digest: str | None
    unread_folders: dict[str, str]  # From fingerprints to digests of the files' sizes and times of change.
    shares: dict[str, tuple[int, int]]
    all_names: list[str]


class _Segments(wire.Message):
    segments: list[SegmentRef]


class Gatherer:
    def __init__(self, cluster: Cluster, store: Store, device: Device) -> None:
        self.manifests: dict[str, Manifest] = {}  # In the order of their gathering.
        self.newest: Manifest | None = None  # Set before any rank returns, and so before its metas can be used.
        self._cluster = cluster
        self._store = store
        self._device = device
        self._layouts: Recent[str, Layout] = Recent()

    def find(self, name: str) -> tuple[Manifest, Checkpoint | None]:
        """A gathered checkpoint, and this rank's part of it."""
        manifest, checkpoint = self.manifests.get(name), self._store.checkpoints.get(name)
        if manifest is None:
            raise UsageError(f"checkpoint {name!r} has not been gathered: call gather_metas on all ranks first")
        if manifest.registrations[self._cluster.rank] != (checkpoint.id if checkpoint else None):
            raise UsageError(f"checkpoint {name!r} was registered after it was gathered: call gather_metas again")
        if not any(manifest.registrations):
            raise UsageError(f"no rank has registered a checkpoint named {name!r}")
        return manifest, checkpoint

    def look_up(self, name: str) -> Manifest | None:
        """None where `find` would raise."""
        try:
            return self.find(name)[0]
        except UsageError:
            return None

    def gather(self, call: Call, name: str, version: str | None = None) -> Manifest:
        checkpoint, rank = self._store.checkpoints.get(name), call.rank
        for file in checkpoint.open_files if checkpoint else ():
            file.check_unchanged()
        ranks = call.exchange(self._registered(name, checkpoint))
        _check_agreement(ranks)
        call.step = "read"
        if checkpoint is not None and checkpoint.folders:
            checkpoint.read_folders(_turns(ranks, call.control.members, rank), call.progress)
        own = [SegmentRef(owner=rank, fd=s.fd, handle=s.handle) for s in checkpoint.segments] if checkpoint else []
        segments = [ref for reply in call.exchange(_Segments(segments=own)) for ref in reply.segments]
        if self._device.pins and (files := {ref.handle.key for ref in segments if ref.handle.users_file}):
            self._pin_files(call, checkpoint, files)

        call.step = "gather"
        holdings = checkpoint.holdings if checkpoint else Holdings()
        layout = self._cluster.combine(
            call,
            holdings.encode(),
            "",
            self._layouts,
            lambda key, blobs: join(key, list(map(Holdings.decode, blobs))),
        )
        registrations = [reply.registration for reply in ranks]
        contents = _contents(registrations)
        known = all(reply.gathered == contents for reply in ranks)
        version = self.manifests[name].version if known else version or contents
        manifest = Manifest(name, version, layout, registrations, segments)
        if len(layout.twins) and not known:
            self._compare_twins(call, manifest, checkpoint)
        self.newest = manifest
        call.barrier()
        # A rank that registered nothing has no reason to unregister, so manifests go when their owners' parts do.
        live = {other for reply in ranks for other in reply.all_names}
        self.manifests = {
            **{n: m for n, m in self.manifests.items() if n in live and n != name},
            name: manifest,
        }
        return manifest

    def _pin_files(self, call: Call, checkpoint: Checkpoint | None, files: set[str]) -> None:
        """Pinning a file touches its time of change, which other ranks and checkpoints that map it rely on. So all
        look before any pins, and look again when all have."""
        sound = [file for file in self._store.sound_files() if file_key(file.fd) in files]
        try:
            call.barrier()
            for mapped in checkpoint.mapped_files if checkpoint else ():
                mapped.pin()
                call.progress()
            call.barrier()
        finally:
            for file in sound:
                file.restamp()

    def _registered(self, name: str, checkpoint: Checkpoint | None) -> _Registered:
        return _Registered(
            name=name,
            registration=checkpoint.id if checkpoint else None,
            gathered=_contents(self.manifests[name].registrations) if name in self.manifests else None,
            failure=self._store.failures.get(name),
            replicated_digest=checkpoint.replicated_digest if checkpoint else None,
            unread_folders={folder.fingerprint: _stamps(folder) for folder in checkpoint.folders} if checkpoint else {},
            shares={key: (s.position, s.holders) for key, s in checkpoint.shares.items()} if checkpoint else {},
            all_names=list(self._store.checkpoints),
        )

    def _compare_twins(self, call: Call, manifest: Manifest, checkpoint: Checkpoint | None) -> None:
        twins = manifest.layout.twins
        own = regions(twins.take(twins.owner == call.rank), manifest.memory_of(checkpoint, call.rank))
        found = gather_digests(self._cluster, call, twins, self._device.digests(own, call.progress))
        differing = 2 * np.flatnonzero(found[::2] != found[1::2])
        if not len(differing):
            return
        row, catalogue = int(differing[0]), manifest.layout.catalogue
        tensor, owners = int(twins.tensor[row]), sorted(set(twins.owner[row : row + 2].tolist()))
        message = f"{catalogue.describe(tensor, twins.start[row], twins.size[row])} is given twice with different bytes"
        message += f", on {name_ranks(owners)}"
        if checkpoint is not None and call.rank in owners:
            message += f" (on rank {call.rank} by {' and '.join(checkpoint.origins(catalogue.names[tensor]))})"
        if others := len(set(twins.tensor[differing].tolist())) - 1:
            message += f"; so are {others} more"
        raise SourceError(message)


def gather_digests(cluster: Cluster, call: Call, boxes: Boxes, own: Ints) -> Ints:
    """The digest of each box, from its owner. `own` has this rank's."""
    found = np.empty(len(boxes), np.int64)
    blobs = cluster.groups.all_gather(call, own.tobytes())
    found[np.argsort(boxes.owner, kind="stable")] = np.frombuffer(b"".join(blobs), np.int64)
    return found


def _contents(registrations: list[str | None]) -> str:
    return str(uuid.UUID(wire.digest(repr(registrations))))


def _check_agreement(ranks: list[_Registered]) -> None:
    require_same("the checkpoint's name", [reply.name for reply in ranks])
    for reply in ranks:
        if reply.failure is not None:
            raise Fault(reply.failure)
    if odd := [rank for rank, reply in enumerate(ranks) if reply.replicated_digest != ranks[0].replicated_digest]:
        raise DisagreementError(
            "with replicated=True every rank must register the same tensors (from an iterable, in the same "
            f"order), but {name_ranks(odd)} and rank 0 differ"
        )
    unread = {fingerprint for reply in ranks for fingerprint in reply.unread_folders}
    read = {(fingerprint, *share) for reply in ranks for fingerprint, share in reply.shares.items()}
    for fingerprint in {fingerprint for fingerprint, _, _ in read} - unread:
        counts = {count for other, _, count in read if other == fingerprint}
        if not any(all((fingerprint, position, count) in read for position in range(count)) for count in counts):
            raise DisagreementError("a rank has unregistered its share of a folder; register the folder there again")


def _stamps(folder: Folder) -> str:
    return wire.digest(repr([file.stamp for file in dict.fromkeys(tensor.file for tensor in folder.tensors)]))


def _turns(ranks: list[_Registered], members: list[Member], rank: int) -> dict[str, Replicas]:
    """If ranks of one host opened different files at one path, each reads all, and the bytes are compared."""
    turns = {}
    for fingerprint in ranks[rank].unread_folders:
        readers = [other for other, reply in enumerate(ranks) if fingerprint in reply.unread_folders]
        seen = {(members[other].host, ranks[other].unread_folders[fingerprint]) for other in readers}
        alike = len(seen) == len({host for host, _ in seen})
        turns[fingerprint] = Replicas(readers.index(rank), len(readers)) if alike else Replicas(0, 1)
    return turns


def require_same(what: str, values: Sequence[object]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise DisagreementError(f"ranks disagree on {what}: {values[0]!r} on rank 0, {value!r} on rank {rank}")
