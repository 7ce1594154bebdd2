"""The reply to a request for a batch of blocks, and how it becomes verified bytes."""

from collections.abc import Callable

import numpy as np

from checkpoint_engine.errors import VerificationError
from checkpoint_engine.formats import patching
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import digest
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.messages import Encoding

_WINDOW = 3  # Requests in flight to each source rank,
_MOST_IN_FLIGHT = 16  # and to all together.


def window(owners: int) -> int:
    """How many batches to ask for ahead, from so many ranks."""
    return min(_WINDOW * owners, _MOST_IN_FLIGHT)


class Batch:
    """Creating it reads a rank's next reply, as far as the whole blocks."""

    def __init__(self, source: SourceClient, owner: int, layout: BlockLayout, blocks: list[int]) -> None:
        self.reply, self.connection = source.reply(owner), source.ranks[owner]
        self._layout, self._blocks = layout, blocks
        if not self.connection.more or not len(blocks) == len(self.reply.forms) == len(self.reply.digests):
            raise self.connection.malformed()
        self.patch = self.connection.receive()

    def whole(self, targets: list[Bytes]) -> list[Bytes]:
        """Those of the blocks' targets whose bytes come whole."""
        return [target for target, form in zip(targets, self.reply.forms, strict=True) if form >= Encoding.WHOLE]

    def write(self, targets: list[Bytes], old: Callable[[int], Bytes]) -> None:
        """`old` gives a block's base, which may be its target. Blocks that NIXL reads must be there already."""
        layout, reply = self._layout, self.reply
        rows = list(zip(self._blocks, targets, reply.forms, reply.digests, strict=True))
        if spans := [
            patching.Patched(old(block), target, layout.block_itemsize.item(block))
            for block, target, encoding, _ in rows
            if encoding is Encoding.PATCHED
        ]:
            patching.apply(memoryview(self.patch), spans)
        for block, target, encoding, due in rows:
            if encoding is Encoding.SAME:
                np.copyto(target, old(block))
            elif encoding >= Encoding.WHOLE and not reply.addresses:
                self.connection.receive_into(target.data)
            if digest(target) != due:
                name = layout.regions[layout.block_piece[block]][0]
                raise VerificationError(f"the bytes of {name!r} differ from the digest of {self.connection.name}")
