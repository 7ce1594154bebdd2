"""The source's side: a thread that serves this rank's blocks to other jobs, whatever the rank itself is doing."""

import hmac
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.sockets import Router, tcp_endpoint
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.devices.nixl import Contact
from checkpoint_engine.errors import CheckpointEngineError, ProtocolError, ResourceError
from checkpoint_engine.formats import patching
from checkpoint_engine.replication import messages
from checkpoint_engine.replication.block_layout import BATCH_BYTES, BLOCK_BYTES
from checkpoint_engine.replication.blocks import BlockIndex, CheckpointBlocks
from checkpoint_engine.replication.messages import BlockRequest, Encoding, Reply, RequestHead
from checkpoint_engine.replication.sharing import NewAgent, SharedCheckpoints
from checkpoint_engine.sources.files.stored import OpenFile

logger = logging.getLogger(__name__)

_STOP_S = 10.0

Frames = list[bytes | memoryview]


@dataclass
class _Lease:
    """One joiner's hold on one checkpoint."""

    blocks: CheckpointBlocks
    cleanup: ExitStack
    deadline: Deadline
    files: list[OpenFile]  # Mapped, so they can change under the lease.
    has_asked_for_nixl: bool = False
    agent: Contact | None = None


def _check(files: list[OpenFile]) -> None:
    for file in files:
        file.check_unchanged()


class BlockServer:
    """Answers `BlockRequest`s at `endpoint`, on a thread of its own, for those who know the job's secret.

    A joiner's first request takes a lease on the checkpoint, which keeps its memory from being reused until the joiner
    releases it or has been silent for `lease_s`. Whole blocks are sent from that memory without a copy.
    """

    def __init__(
        self, index: BlockIndex, new_agent: NewAgent, rank: int, address: str, secret: str, lease_s: float
    ) -> None:
        self._index = index
        self._shared = SharedCheckpoints(new_agent)
        self._rank = rank
        self._secret = secret.encode()
        self._lease_s = lease_s
        self._leases: dict[tuple[str, ...], _Lease] = {}
        # A context of its own, so that the job's control messages never queue behind weights.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._router = Router(self._context, ipv6=":" in address)
        socket = self._router.socket
        socket.set(zmq.MAXMSGSIZE, messages.MAX_REQUEST_BYTES)
        socket.set(zmq.LINGER, 0)
        socket.set(zmq.TCP_KEEPALIVE, 1)
        socket.set(zmq.TCP_MAXRT, int(max(lease_s, 60) * 1000))  # Drops what is queued for a host that has gone.
        try:
            socket.bind(tcp_endpoint(address, "*"))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise ResourceError(f"cannot listen at {address}: {error.strerror}. See PS_SERVE_ADDRESS") from error
        self.endpoint = socket.get_string(zmq.LAST_ENDPOINT)
        self._thread = start_loop("serve-blocks", self._serve)

    def close(self) -> None:
        self._context.term()
        self._thread.join(_STOP_S)

    def _serve(self) -> None:
        try:
            while True:
                waits = [int(lease.deadline.left_s * 1000) + 1 for lease in self._leases.values()]
                if self._router.socket.poll(min(waits, default=None)):
                    self._take_request()
                for key in [key for key, lease in self._leases.items() if lease.deadline.expired]:
                    self._release(key)
        except zmq.ContextTerminated:
            pass
        finally:
            self._router.close()
            for key in list(self._leases):
                self._release(key)

    def _take_request(self) -> None:
        peer, body, *_ = self._router.receive() or (b"", b"")
        try:
            frames = self._answer(body)
        except CheckpointEngineError as error:
            frames = [Reply(refusal=str(error)).encode()]
        except Exception as error:
            logger.exception("cannot serve a joining job")
            frames = [Reply(refusal=repr(error)).encode()]
        if frames:
            self._router.send(peer, frames, copy=False)

    def _answer(self, body: bytes) -> Frames:
        head = wire.decode(RequestHead, body)
        if not hmac.compare_digest(head.secret.encode(), self._secret):
            raise ProtocolError("wrong secret: the metas have been altered, or are those of an earlier job")
        if head.protocol != messages.PROTOCOL:
            raise ProtocolError(f"it speaks protocol version {messages.PROTOCOL}, not {head.protocol}")
        request = wire.decode(BlockRequest, body)
        key = (request.lease, *request.key)
        if request.verb == "release":
            self._release(key)
            return []
        if request.verb == "renew":
            if key in self._leases:
                self._leases[key].deadline.renew()
            return []
        lease = self._leases[key] = self._leases.get(key) or self._new_lease(request)
        try:
            if request.verb == "describe":
                frames = lease.blocks.layout.encoded
                return [Reply(checksum=wire.digest(*frames)).encode(), *frames]
            return self._read(request, lease) if request.verb == "read" else [Reply().encode()]
        finally:
            lease.deadline.renew()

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
            lease.cleanup.close()

    def _read(self, request: BlockRequest, lease: _Lease) -> Frames:
        blocks, numbers, layout = lease.blocks, request.blocks, lease.blocks.layout
        if (
            len(numbers) != len(request.bases)
            or max(numbers, default=0) >= len(layout.block_owner)
            or (layout.block_owner[numbers] != self._rank).any()
            or layout.block_bytes[numbers].sum() > BATCH_BYTES + BLOCK_BYTES
        ):
            raise ProtocolError("the request is for blocks that this rank does not own, or for too many")
        _check(lease.files)
        encodings, patch = self._encode(blocks, numbers, request.bases)
        whole = [
            blocks.data(block) for block, encoding in zip(numbers, encodings, strict=True) if encoding >= Encoding.WHOLE
        ]
        reply: dict[str, Any] = {"digests": [blocks.digest(block) for block in numbers], "forms": encodings}
        _check(lease.files)  # The digests are of what was registered, whatever becomes of the bytes.
        if whole and request.nixl and not lease.has_asked_for_nixl:
            lease.agent, lease.has_asked_for_nixl = lease.cleanup.enter_context(self._shared.sharing(blocks)), True
        if whole and request.nixl and lease.agent:
            addresses = [data.ctypes.data for data in whole]
            return [Reply(**reply, agent=lease.agent, addresses=addresses).encode(), patch]
        return [Reply(**reply).encode(), patch, *(data.data for data in whole)]

    def _encode(
        self, blocks: CheckpointBlocks, numbers: list[int], bases: list[int | None]
    ) -> tuple[list[Encoding], bytes]:
        key = wire.digest(repr((numbers, bases)))
        if key in blocks.patches:
            return blocks.patches[key]
        encodings = [
            Encoding.WHOLE if base is None else Encoding.SAME if base == blocks.digest(block) else Encoding.NO_BASE
            for block, base in zip(numbers, bases, strict=True)
        ]
        spans: dict[int, patching.Patched] = {}
        with ExitStack() as cleanup:
            for gathered in self._index.with_parts():
                lacking = [row for row, encoding in enumerate(encodings) if encoding is Encoding.NO_BASE]
                other = self._index.lease(gathered, cleanup) if lacking else None
                if other is None or other is blocks:
                    continue
                if any(file.changed for file in (gathered.checkpoint.open_files if gathered.checkpoint else [])):
                    continue
                counterparts = blocks.layout.counterparts(other.layout)
                for row in lacking:
                    block, old = numbers[row], counterparts.item(numbers[row])
                    if old >= 0 and other.layout.block_owner[old] == self._rank and other.digest(old) == bases[row]:
                        encodings[row] = Encoding.WHOLE
                        itemsize = blocks.layout.block_itemsize.item(block)
                        spans[row] = patching.Patched(other.data(old), blocks.data(block), itemsize)
            if not spans:
                return encodings, b""
            covered, patch = patching.encode([spans[row] for row in sorted(spans)])
        for row, inside in zip(sorted(spans), covered, strict=True):
            encodings[row] = Encoding.PATCHED if inside else Encoding.WHOLE
        if blocks.patch_bytes + len(patch) <= blocks.nbytes:  # Joiners with many bases could fill any memory.
            blocks.patches[key] = encodings, patch
            blocks.patch_bytes += len(patch)
        return encodings, patch
