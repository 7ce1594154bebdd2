"""The source's side: it serves this rank's blocks to other jobs and to remote workers, whatever the rank is doing."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.devices.nixl import Contact
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.replication.blocks import BlockIndex, CheckpointBlocks
from checkpoint_engine.replication.encoder import Encoder
from checkpoint_engine.replication.listener import Frames, Listener, Work
from checkpoint_engine.replication.messages import BlockRequest, Encoding, Reply
from checkpoint_engine.replication.sharing import NewAgent, SharedCheckpoints
from checkpoint_engine.sources.files.stored import OpenFile

_LEAST_PATIENCE_S = 60.0


@dataclass
class _Lease:
    """One client's hold on one checkpoint."""

    blocks: CheckpointBlocks
    cleanup: ExitStack
    deadline: Deadline
    files: list[OpenFile]  # Mapped, so they can change under the lease.
    users: int = 0  # The table of leases, and each read in progress. A digest must never be taken of reused memory.
    has_asked_for_nixl: bool = False
    agent: Contact | None = None


def _check(files: list[OpenFile]) -> None:
    for file in files:
        file.check_unchanged()


class BlockServer:
    """Answers `BlockRequest`s at `endpoint`, on threads of its own, for those who know the job's secret.

    A joiner's first request takes a lease on the checkpoint, which keeps its memory from being reused until the joiner
    releases it or has been silent for `lease_s`. Whole blocks are sent from that memory, and only columns are packed.
    """

    def __init__(
        self, index: BlockIndex, new_agent: NewAgent, rank: int, address: str, secret: str, lease_s: float
    ) -> None:
        self._index = index
        self._encoder = Encoder(index, rank)
        self._shared = SharedCheckpoints(new_agent)
        self._lease_s = lease_s
        self._leases: dict[tuple[str, ...], _Lease] = {}  # Only the listener's reading thread changes this.
        self._next_expiry = Deadline(0)  # No lease expires before it, since all last equally long.
        self._lock = threading.Lock()  # For the leases' users and agents.
        self._listener = Listener(address, secret, self._take, max(lease_s, _LEAST_PATIENCE_S), self._expire)
        self.endpoint = self._listener.endpoint

    def close(self) -> None:
        self._listener.close()
        for key in list(self._leases):
            self._release(key)

    def _expire(self) -> float | None:
        """Returns the time until the next lease can expire. It is called between any two requests."""
        if self._next_expiry.expired:
            for key in [key for key, lease in self._leases.items() if lease.deadline.expired]:
                self._release(key)
            self._next_expiry = Deadline(min((lease.deadline.left_s for lease in self._leases.values()), default=0))
        return self._next_expiry.left_s if self._leases else None

    def _take(self, body: bytes) -> Work | None:
        request = wire.decode(BlockRequest, body)
        key = (request.lease or "", *request.key)
        if request.verb == "release":
            self._release(key)
            return None
        if lease := self._leases.get(key):
            lease.deadline.renew()
        if request.verb == "renew":
            return None
        if lease is None:
            lease = self._new_lease(request)
            if request.lease:
                self._leases[key], lease.users = lease, 1
        with self._lock:
            lease.users += 1
        return partial(self._answer, request, lease)

    def _new_lease(self, request: BlockRequest) -> _Lease:
        with ExitStack() as cleanup:
            for gathered in self._index.with_parts():
                key = gathered.manifest.name, gathered.manifest.version, gathered.manifest.layout.key
                if key == request.key and (blocks := self._index.lease(gathered, cleanup)):
                    _check(files := gathered.checkpoint.open_files if gathered.checkpoint else [])
                    return _Lease(blocks, cleanup.pop_all(), Deadline(self._lease_s), files)
        name, version, _ = request.key
        raise ProtocolError(f"the metas are stale: it no longer holds version {version} of checkpoint {name!r}")

    def _release(self, key: tuple[str, ...]) -> None:
        if lease := self._leases.pop(key, None):
            self._leave(lease)

    def _leave(self, lease: _Lease) -> None:
        with self._lock:
            lease.users -= 1
            if not lease.users:
                lease.cleanup.close()

    def _answer(self, request: BlockRequest, lease: _Lease) -> Frames:
        try:
            if request.verb == "describe":
                frames = lease.blocks.layout.encoded
                return [Reply(checksum=wire.digest(*frames)).encode(), *frames]
            return self._read(request, lease) if request.verb == "read" else [Reply().encode()]
        finally:
            lease.deadline.renew()
            self._leave(lease)

    def _read(self, request: BlockRequest, lease: _Lease) -> Frames:
        blocks, extents = lease.blocks, request.blocks
        if len(extents) != len(request.bases) or not blocks.can_serve(extents):
            raise ProtocolError("the request is for blocks that this rank does not own, or for too many")
        _check(lease.files)
        digests, encodings, patch = self._encoder.encode(blocks, extents, request.bases, request.patch_share)
        _check(lease.files)  # The digests are of what was registered, whatever becomes of the bytes.
        rows = zip(extents, encodings, strict=True) if request.whole else ()
        whole = [blocks.view(extent) for extent, encoding in rows if encoding >= Encoding.WHOLE]
        reply: dict[str, Any] = {"digests": digests, "forms": encodings}
        if whole and request.nixl and all(data.ndim == 1 for data in whole) and (agent := self._agent(lease)):
            return [Reply(**reply, agent=agent, addresses=[data.ctypes.data for data in whole]).encode(), patch]
        return [Reply(**reply).encode(), patch, *whole]

    def _agent(self, lease: _Lease) -> Contact | None:
        with self._lock:
            if not lease.has_asked_for_nixl:
                lease.agent = lease.cleanup.enter_context(self._shared.sharing(lease.blocks))
                lease.has_asked_for_nixl = True
            return lease.agent
