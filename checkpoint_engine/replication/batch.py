"""The reply to a request for a batch of blocks, and how it becomes verified bytes."""

from collections.abc import Callable

import numpy as np

from checkpoint_engine.errors import VerificationError
from checkpoint_engine.formats import patching
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import digest
from checkpoint_engine.replication.connection import Connection
from checkpoint_engine.replication.messages import Encoding, Reply


class Batch:
    """An owner's next reply, which the constructor reads up to the whole blocks. `targets` has each block's place."""

    def __init__(self, owner: Connection, layout: BlockLayout, blocks: list[int], targets: list[Bytes]) -> None:
        self.reply = owner.reply(Reply)
        self._layout, self._blocks, self._targets, self._owner = layout, blocks, targets, owner.name
        if not owner.more or not len(blocks) == len(self.reply.forms) == len(self.reply.digests):
            raise owner.malformed()
        self.patch = owner.receive()
        self.whole = [row for row, encoding in enumerate(self.reply.forms) if encoding >= Encoding.WHOLE]

    def rebuild(self, old: Callable[[int], Bytes]) -> None:
        """Write the blocks that are patched or unchanged. `old` gives a block's base, which may be its target."""
        rows = list(zip(self._blocks, self._targets, self.reply.forms, strict=True))
        if spans := [
            patching.Patched(old(block), target, self._layout.block_itemsize.item(block))
            for block, target, encoding in rows
            if encoding is Encoding.PATCHED
        ]:
            patching.apply(memoryview(self.patch), spans)
        for row, (block, target, encoding) in enumerate(rows):
            if encoding is Encoding.SAME:
                np.copyto(target, old(block))
            if encoding < Encoding.WHOLE:
                self._verify(row)

    def receive(self, sender: Connection | None) -> None:
        """Read the whole blocks from a connection's current message. With no connection they must be there already."""
        for row in self.whole:
            if sender is not None:
                sender.receive_into(self._targets[row].data)
            self._verify(row)

    def _verify(self, row: int) -> None:
        if digest(self._targets[row]) != self.reply.digests[row]:
            name = self._layout.name_of(self._blocks[row])
            raise VerificationError(f"the bytes of {name!r} differ from the digest of {self._owner}")
