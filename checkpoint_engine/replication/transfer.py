"""Fill a rank's arena with its share of another job's checkpoint, and verify every block."""

from collections import deque
from collections.abc import Callable

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.errors import ResourceError, VerificationError
from checkpoint_engine.formats import patching
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.blocks import CheckpointBlocks, digest
from checkpoint_engine.replication.messages import Encoding, Fabric
from checkpoint_engine.replication.pieces import Pieces
from checkpoint_engine.replication.share import Share
from checkpoint_engine.replication.source import Source

_WINDOW = 3  # Requests in flight to each source rank,
_MOST_IN_FLIGHT = 16  # and to all together.

Pull = Callable[[int, str, list[int], list[Bytes]], None]
"""Reads from a source rank through Mooncake, given its session and addresses."""


class Tally(wire.Message):
    form_bytes: list[int]  # Of the checkpoint, by the form in which they came.
    patch_bytes: int
    pulled: bool


class Transfer:
    def __init__(
        self, source: Source, pieces: Pieces, share: Share, base: CheckpointBlocks | None, memory: Bytes
    ) -> None:
        self.digests: dict[int, int] = {}  # By offset in the arena.
        self._source = source
        self._pieces = pieces
        self._share = share
        self._base = base
        self._memory = memory
        self._form_bytes = [0] * len(Encoding)
        self._patch_bytes = 0
        self._pulled = False

    def run(self, fabric: Fabric | None, pull: Pull, insist: bool) -> Tally:
        """With `insist`, it is an error if whole blocks do not come through Mooncake."""
        owners = [self._pieces.block_owner.item(blocks[0]) for blocks in self._share.parcels]
        window = min(_WINDOW * len(set(owners)), _MOST_IN_FLIGHT)
        asked: deque[tuple[int, list[int]]] = deque()
        for owner, blocks in zip(owners, self._share.parcels, strict=True):
            olds = self._share.block_base[blocks].tolist()
            bases = [self._base.digest(old) if self._base and old >= 0 else None for old in olds]
            asked.append((owner, blocks.tolist()))
            self._source.ask(owner, verb="read", fabric=fabric, blocks=asked[-1][1], bases=bases)
            if len(asked) >= window:
                self._take(*asked.popleft(), pull, insist)
        while asked:
            self._take(*asked.popleft(), pull, insist)
        return Tally(form_bytes=self._form_bytes, patch_bytes=self._patch_bytes, pulled=self._pulled)

    def _take(self, owner: int, blocks: list[int], pull: Pull, insist: bool) -> None:
        reply, connection = self._source.reply(owner), self._source.ranks[owner]
        offsets, lengths = self._share.block_offset[blocks].tolist(), self._pieces.block_bytes[blocks].tolist()
        targets = [self._memory[offset : offset + nbytes] for offset, nbytes in zip(offsets, lengths, strict=True)]
        if not connection.more or not len(blocks) == len(reply.forms) == len(reply.digests):
            raise connection.malformed()
        patch = connection.receive()
        whole = [target for target, form in zip(targets, reply.forms, strict=True) if form >= Encoding.WHOLE]
        if reply.session is not None:
            if len(reply.addresses) != len(whole):
                raise connection.malformed()
            pull(owner, reply.session, reply.addresses, whole)
            self._pulled = True
        elif whole and insist:
            raise ResourceError(
                f"PS_TRANSPORT=mooncake, but {connection.name} does not offer it: set it there too. "
                "Both sides must have RDMA cards, or neither"
            )

        patched = [row for row, form in enumerate(reply.forms) if form is Encoding.PATCHED]
        if patched:
            itemsize = self._pieces.block_itemsize
            spans = [
                patching.Patched(self._old(owner, blocks[r]), targets[r], itemsize.item(blocks[r])) for r in patched
            ]
            patching.apply(memoryview(patch), spans)
            self._patch_bytes += len(patch)
        for block, offset, target, form, due in zip(blocks, offsets, targets, reply.forms, reply.digests, strict=True):
            if form is Encoding.SAME:
                np.copyto(target, self._old(owner, block))
            elif form >= Encoding.WHOLE and reply.session is None:
                connection.receive_into(target.data)
            if digest(target) != due:
                name = self._pieces.regions[self._pieces.block_piece[block]][0]
                raise VerificationError(f"the bytes of {name!r} differ from the digest of {connection.name}")
            self.digests[offset] = due
            self._form_bytes[form] += len(target)

    def _old(self, owner: int, block: int) -> Bytes:
        old = self._share.block_base.item(block)
        if self._base is None or old < 0:
            raise self._source.ranks[owner].malformed()
        return self._base.data(old)
