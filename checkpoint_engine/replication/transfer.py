"""Fill a rank's arena with its part of another job's checkpoint, and verify every block."""

from collections import deque
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.narration import metered
from checkpoint_engine.devices import nixl
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.batch import Batch
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import CheckpointBlocks
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.messages import Encoding, Reply
from checkpoint_engine.replication.plan import FetchPlan
from checkpoint_engine.replication.sharing import NewAgent
from checkpoint_engine.store.checkpoint import Checkpoint

_WINDOW = 3  # Requests in flight to each source rank,
_MOST_IN_FLIGHT = 16  # and to all together.


class Received(wire.Message):
    """What came to one rank."""

    encoded_bytes: list[int]  # Of the checkpoint, by the `Encoding` in which they came.
    patch_bytes: int
    through_nixl: bool


class Transfer:
    """Carries out a `FetchPlan`. Creating it gives `part` its arena; `run` asks for each batch and writes it there."""

    def __init__(self, source: SourceClient, layout: BlockLayout, plan: FetchPlan, part: Checkpoint) -> None:
        self.digests: dict[int, int] = {}  # By offset in the arena.
        self._source = source
        self._layout = layout
        self._plan = plan
        self._base: CheckpointBlocks | None = None
        self._agent: nixl.Agent | None = None  # If NIXL has been offered to the source.
        self._unreadable = False  # Whether a read through it has failed.
        self._nixl_required = False
        self._encoded_bytes = [0] * len(Encoding)
        self._patch_bytes = 0
        self._through_nixl = False
        part.holdings = plan.holdings
        arena = part.allocate(plan.nbytes)
        arena.pin()
        self._arena, self._memory = arena.memory, arena.memory.numpy()

    def use_nixl(self, new_agent: NewAgent, required: bool, cleanup: ExitStack) -> None:
        """Offer to read whole blocks through NIXL. Unless it is `required`, they may come another way.

        `cleanup` ends any read that was given up, so it must be closed before the arena is put to another use.
        """
        self._nixl_required = required
        try:
            if self._plan.nbytes:
                self._agent = cleanup.enter_context(closing(new_agent([self._arena])))
        except ResourceError as error:
            nixl.go_on_without(error, required)

    def run(self, base: CheckpointBlocks | None) -> Received:
        """`base` is this rank's part of the checkpoint that patches apply to, under a lease."""
        self._base = base
        owners = [self._layout.block_owner.item(batch[0]) for batch in self._plan.batches]
        most = min(_WINDOW * len(set(owners)), _MOST_IN_FLIGHT)
        waiting = deque((owner, batch.tolist()) for owner, batch in zip(owners, self._plan.batches, strict=True))
        asked: deque[tuple[int, list[int]]] = deque()
        with metered("fetching the checkpoint", lambda: 1 - (len(waiting) + len(asked)) / max(len(owners), 1)):
            while waiting or asked:
                while waiting and len(asked) < most:
                    asked.append(waiting.popleft())
                    self._ask(*asked[-1])
                oldest = asked.popleft()
                if not self._take(*oldest):
                    waiting.append(oldest)
        return Received(
            encoded_bytes=self._encoded_bytes, patch_bytes=self._patch_bytes, through_nixl=self._through_nixl
        )

    def _ask(self, owner: int, batch: list[int]) -> None:
        base, can_read = self._base, self._agent is not None and not self._unreadable
        olds = self._plan.block_base[batch].tolist()
        bases = [base.digest(base.layout.extent(old)) if base and old >= 0 else None for old in olds]
        self._source.ask(owner, verb="read", nixl=can_read, blocks=self._layout.extents(batch), bases=bases)

    def _take(self, owner: int, batch: list[int]) -> bool:
        """False if the batch must be asked for again, without NIXL."""
        connection = self._source.ranks[owner]
        offsets, lengths = self._plan.block_offset[batch].tolist(), self._layout.block_bytes[batch].tolist()
        targets = [self._memory[offset : offset + nbytes] for offset, nbytes in zip(offsets, lengths, strict=True)]
        answer = Batch(connection, self._layout, batch, targets)
        reply, whole = answer.reply, [targets[row] for row in answer.whole]
        if reply.addresses:
            if len(reply.addresses) != len(whole):
                raise connection.malformed()
            if not self._read_through_nixl(owner, reply, whole):
                return False
        elif whole and self._nixl_required:
            raise ResourceError(f"PS_TRANSPORT=nixl, but {connection.name} does not offer it: set it there too")
        answer.rebuild(partial(self._old, owner))
        answer.receive(None if reply.addresses else connection)
        self._patch_bytes += len(answer.patch)
        self.digests.update(zip(offsets, reply.digests, strict=True))
        for encoding, nbytes in zip(reply.forms, lengths, strict=True):
            self._encoded_bytes[encoding] += nbytes
        return True

    def _old(self, owner: int, block: int) -> Bytes:
        old = self._plan.block_base.item(block)
        if self._base is None or old < 0:
            raise self._source.ranks[owner].malformed()
        return self._base.data(self._base.layout.extent(old))

    def _read_through_nixl(self, owner: int, reply: Reply, targets: list[Bytes]) -> bool:
        if self._agent is None or reply.agent is None:
            raise ProtocolError("the source offered NIXL, which it was not asked for")
        if self._unreadable:
            return False
        places, lengths = np.array([(target.ctypes.data, len(target)) for target in targets]).T
        try:
            read = self._agent.prepare(reply.agent, np.array(reply.addresses), places, lengths)
            read.start()
            self._source.wait(owner, read.is_done, nixl.POLL_S)
        except nixl.ReadError as error:
            self._unreadable = True
            self._agent.close()  # What is left of the read must not land on blocks that have come another way.
            nixl.go_on_without(nixl.ReadError(f"{self._source.ranks[owner].name}: {error}"), self._nixl_required)
            return False
        read.release()
        self._through_nixl = True
        return True
