"""Make a manifest from what every rank has registered."""

import logging
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster, Combination
from checkpoint_engine.devices.host import file_key
from checkpoint_engine.devices.interface import Device, SegmentRef
from checkpoint_engine.errors import (
    DisagreementError,
    Failure,
    Fault,
    SourceError,
    name_ranks,
    require_same,
)
from checkpoint_engine.layout.adapters import MergeMark
from checkpoint_engine.layout.boxes import Boxes
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.layout.layout import Layout, join
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.replicas import require_equal_replicas
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.files import Turn

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """All that one rank knows of a name."""

    part: Checkpoint | None = None
    manifest: Manifest | None = None
    failure: Failure | None = None  # Why registering it failed here.
    owners: tuple[int, ...] = ()  # If a collective call made the part: the ranks that got pieces in that call.
    made_for: str = ""  # If a collective call made the part: the id of the manifest that it made.
    published: int = 0  # If `publish` made it: the higher, the newer.


class _Registered(wire.Message):
    name: str
    registration: str | None
    has_pieces: bool
    saved_version: str | None  # "" if this rank adds nothing to the checkpoint.
    owners: tuple[int, ...]
    made_for: str
    gathered: str | None  # A digest of all ranks' registrations at this rank's last gather of the name.
    failure: Failure | None
    replicated_digest: str | None
    unread_folders: dict[str, str]  # From each one's fingerprint to the copy that the sender has opened.
    shares: dict[str, tuple[int, int]]
    mark: MergeMark | None


class _Filled(wire.Message):
    segments: list[SegmentRef]
    borrowed: bool
    all_names: list[str]
    aliases: dict[str, str]
    replica_balance: int


class Gathering:
    """One rank's steps in gathering a name. All are collective.

    Creating it shares what this rank has registered. `join` makes the layout and reads no tensor, so that a caller can
    still back out. `finish` reads what is unread, and makes the manifest.
    """

    def __init__(
        self, cluster: Cluster, device: Device, call: Call, name: str, entry: Entry, layouts: Recent[str, Layout]
    ) -> None:
        self._cluster, self._device, self._name, self._entry, self._layouts = cluster, device, name, entry, layouts
        self._part = entry.part
        if entry.part is not None:
            entry.part.check_files()
        self._registered = call.share(_registered(name, entry))
        self._holdings = self._share_holdings(call)

    def _share_holdings(self, call: Call) -> Combination[Layout]:
        holdings = self._part.holdings if self._part else Holdings()
        return Combination(call, self._cluster.groups, holdings.encode(), "", self._layouts)

    def join(self, call: Call) -> "Gathering":
        """Join the ranks' tables of pieces into `layout`."""
        entry, part, ranks = self._entry, self._part, self._registered.replies
        _check_agreement(ranks)
        self.registrations = [reply.registration for reply in ranks]
        self.owners = tuple(rank for rank, reply in enumerate(ranks) if reply.has_pieces)
        self.mark = MergeMark.joined([reply.mark for reply in ranks if reply.mark])
        self.registered_anywhere: set[str] = set()  # This and the next are known after `finish`.
        self.any_borrowed = False
        self._contents = _contents(self.registrations)
        saved = {reply.saved_version for reply in ranks} - {""}
        self._saved_version = saved.pop() if len(saved) == 1 else None
        self._known = entry.manifest if all(reply.gathered == self._contents for reply in ranks) else None
        if part is not None and part.files.folders:
            part.place_folders(_turns(ranks, call.rank))
        call.step = "gather"
        if any(reply.unread_folders for reply in ranks):  # The ranks' shares of folders have only now been placed.
            self._holdings = self._share_holdings(call)
        self.layout = self._holdings.result(self._join)
        return self

    def _join(self, key: str, blobs: list[bytes]) -> Layout:
        layout = join(key, list(map(Holdings.decode, blobs)))
        copies = layout.twins.nbytes.sum() / max(1, layout.catalogue.total_bytes)
        if self._cluster.rank == 0 and copies > 1.5 and self._part and self._part.from_memory:
            logger.warning(
                "several ranks gave the same tensors for %r, so each copies and hashes them all. If all ranks have "
                "the same model, as with DDP, pass replicated=True: then each takes only a share",
                self._name,
            )
        return layout

    def finish(
        self, call: Call, entries: Mapping[str, Entry], version: str | None = None, label: str | None = None
    ) -> Gathered:
        """Read what is unread, and make the manifest. `entries` are this rank's.

        Without a `version`, a checkpoint that is exactly what a save wrote keeps the saved one, so that later deltas
        name that folder as their base. The version of any other checkpoint follows from the registrations.
        """
        part = self._part
        call.step = "read"
        if part is not None and not part.borrowed:
            part.fill(call.progress)
        own = _Filled(
            segments=[SegmentRef(owner=call.rank, fd=s.fd, handle=s.handle) for s in part.segments] if part else [],
            borrowed=bool(part and part.borrowed),
            all_names=[name for name, entry in entries.items() if entry.part],
            aliases=part.aliases if part else {},
            replica_balance=part.replica_digests.balance if part else 0,
        )
        replies = call.exchange(own)
        balances = [reply.replica_balance for reply in replies]
        require_equal_replicas(call, self._cluster.groups, part.replica_digests if part else None, balances)
        self.any_borrowed = any(reply.borrowed for reply in replies)
        self.registered_anywhere = {name for reply in replies for name in reply.all_names}
        segments = [ref for reply in replies for ref in reply.segments]
        if self._device.pins and (files := {ref.handle.key for ref in segments if ref.handle.users_file}):
            self._pin_files(call, {part, *(entry.part for entry in entries.values())}, files)
        call.step = "gather"
        if self._known:
            version, label = self._known.version, self._known.label
        version = version or self._saved_version or self._contents
        aliases = [reply.aliases for reply in replies]
        manifest = Manifest(
            self._name, version, label or version, self.layout, self.registrations, segments, self.mark, aliases
        )
        gathered = Gathered(manifest, part)
        if len(self.layout.twins) and not self._known:
            self._compare_twins(call, gathered)
        return gathered

    def _pin_files(self, call: Call, parts: set[Checkpoint | None], keys: set[str]) -> None:
        """Pin the mapped files without making them appear modified.

        Pinning changes a file's ctime, by which other ranks and checkpoints detect writes. So all ranks check their
        files before any pins, and record the new times after all have pinned.
        """
        files = [file for part in parts if part for file in part.open_files if file_key(file.fd) in keys]
        sound = [file for file in files if not file.changed]
        try:
            call.barrier()
            for mapped in self._part.files.mapped if self._part else ():
                mapped.pin()
                call.progress()
            call.barrier()
        finally:
            for file in sound:
                file.restamp()

    def _compare_twins(self, call: Call, gathered: Gathered) -> None:
        twins, pairs, catalogue = self.layout.twins, self.layout.twin_pairs, self.layout.catalogue
        own = gathered.own_digests(twins, call.rank, self._device, call.progress)
        found = gather_digests(self._cluster, call, twins, own)[pairs]
        differing = pairs[found[:, 0] != found[:, 1]]
        if not len(differing):
            return
        row = int(differing[0, 0])
        tensor, owners = int(twins.tensor[row]), sorted(set(twins.owner[differing[0]].tolist()))
        message = f"{catalogue.describe(tensor, twins.start[row], twins.size[row])} is given twice with different bytes"
        message += f", on {name_ranks(owners)}"
        if self._part is not None and call.rank in owners:
            message += f" (on rank {call.rank} by {' and '.join(self._part.origins(catalogue.names[tensor]))})"
        if others := len(set(twins.tensor[differing[:, 0]].tolist())) - 1:
            message += f"; so are {others} more"
        raise SourceError(message)


def _registered(name: str, entry: Entry) -> _Registered:
    part = entry.part
    return _Registered(
        name=name,
        registration=part.id if part else None,
        has_pieces=bool(part and (part.holdings.names or part.files.folders)),
        saved_version=part.saved_version if part and (part.files or part.holdings.names or part.outline) else "",
        owners=entry.owners,
        made_for=entry.made_for,
        gathered=_contents(entry.manifest.registrations) if entry.manifest else None,
        failure=entry.failure,
        mark=part.mark if part else None,
        replicated_digest=part.replicated_digest if part else None,
        unread_folders={folder.fingerprint: folder.copy for folder in part.files.folders} if part else {},
        shares={key: (share.position, share.holders) for key, share in part.files.shares.items()} if part else {},
    )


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
    # A rank that is interrupted as a collective call ends drops its part, while the others return with theirs.
    owners = {owner for listed in {reply.owners for reply in ranks} for owner in listed}
    if lacking := sorted(owner for owner in owners if ranks[owner].registration is None):
        raise DisagreementError(
            f"the part of {ranks[0].name!r} on {name_ranks(lacking)} is gone: the call that made it was interrupted "
            "there, or it was unregistered there. Unregister it on all ranks, and make it again"
        )
    if len({reply.made_for for reply in ranks} - {""}) > 1:
        raise DisagreementError(
            f"ranks hold different versions of {ranks[0].name!r}, since a call that replaced it was interrupted on "
            "some of them. Publish it again"
        )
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


def _turns(ranks: list[_Registered], rank: int) -> dict[str, Turn]:
    turns = {}
    for fingerprint in ranks[rank].unread_folders:
        readers = [other for other, reply in enumerate(ranks) if fingerprint in reply.unread_folders]
        turns[fingerprint] = Turn(readers.index(rank), [ranks[other].unread_folders[fingerprint] for other in readers])
    return turns
