"""Fill a rank's arena with its part of another job's checkpoint, and verify every block."""

from collections import deque
from contextlib import ExitStack
from functools import partial

from checkpoint_engine.base import wire
from checkpoint_engine.base.threads import Background
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.batch import Batch, window
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.blocks import CheckpointBlocks
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.messages import Encoding, Fabric
from checkpoint_engine.replication.mooncake import Mooncake, ReadError, go_on_without
from checkpoint_engine.replication.plan import FetchPlan
from checkpoint_engine.store.checkpoint import Checkpoint


class Received(wire.Message):
    """What came to one rank."""

    encoded_bytes: list[int]  # Of the checkpoint, by the `Encoding` in which they came.
    patch_bytes: int
    through_mooncake: bool


class Transfer:
    """Carries out a `FetchPlan`. Creating it gives `part` its arena; `run` asks for each batch and writes it there."""

    def __init__(
        self, source: SourceClient, layout: BlockLayout, plan: FetchPlan, part: Checkpoint, mooncake: Mooncake
    ) -> None:
        self.digests: dict[int, int] = {}  # By offset in the arena.
        self._source = source
        self._layout = layout
        self._plan = plan
        self._part = part
        self._mooncake = mooncake
        self._base: CheckpointBlocks | None = None
        self._fabric: Fabric | None = None  # If Mooncake has been offered to the source.
        self._unreadable = False  # Whether a read through it has failed.
        self._mooncake_required = False
        self._encoded_bytes = [0] * len(Encoding)
        self._patch_bytes = 0
        self._through_mooncake = False
        part.holdings = plan.holdings
        arena = part.allocate(plan.nbytes)
        arena.pin()
        self._memory: Bytes = arena.memory.numpy()

    def use_mooncake(self, fabric: Fabric, required: bool, cleanup: ExitStack) -> None:
        """Offer to read whole blocks through Mooncake. Unless it is `required`, they may come another way."""
        self._mooncake_required = required
        try:
            cleanup.enter_context(self._mooncake.registered([self._memory] if self._plan.nbytes else []))
        except ResourceError as error:
            go_on_without(error, required)
        else:
            self._fabric = fabric

    def run(self, base: CheckpointBlocks | None) -> Received:
        """`base` is this rank's part of the checkpoint that patches apply to, under a lease."""
        self._base = base
        owners = [self._layout.block_owner.item(batch[0]) for batch in self._plan.batches]
        most = window(len(set(owners)))
        waiting = deque((owner, batch.tolist()) for owner, batch in zip(owners, self._plan.batches, strict=True))
        asked: deque[tuple[int, list[int]]] = deque()
        while waiting or asked:
            while waiting and len(asked) < most:
                asked.append(waiting.popleft())
                self._ask(*asked[-1])
            oldest = asked.popleft()
            if not self._take(*oldest):
                waiting.append(oldest)
        return Received(
            encoded_bytes=self._encoded_bytes, patch_bytes=self._patch_bytes, through_mooncake=self._through_mooncake
        )

    def _ask(self, owner: int, batch: list[int]) -> None:
        base, fabric = self._base, None if self._unreadable else self._fabric
        bases = [base.digest(old) if base and old >= 0 else None for old in self._plan.block_base[batch].tolist()]
        self._source.ask(owner, verb="read", fabric=fabric, blocks=batch, bases=bases)

    def _take(self, owner: int, batch: list[int]) -> bool:
        """False if the batch must be asked for again, without Mooncake."""
        answer = Batch(self._source, owner, self._layout, batch)
        offsets, lengths = self._plan.block_offset[batch].tolist(), self._layout.block_bytes[batch].tolist()
        targets = [self._memory[offset : offset + nbytes] for offset, nbytes in zip(offsets, lengths, strict=True)]
        reply, whole = answer.reply, answer.whole(targets)
        if reply.session is not None:
            if len(reply.addresses) != len(whole):
                raise answer.connection.malformed()
            if self._unreadable or not self._read_through_mooncake(owner, reply.session, reply.addresses, whole):
                return False
        elif whole and self._mooncake_required:
            raise ResourceError(
                f"PS_TRANSPORT=mooncake, but {answer.connection.name} does not offer it: set it there too. "
                "Both sides must have RDMA cards of one kind, or neither"
            )
        answer.write(targets, partial(self._old, owner))
        self._patch_bytes += len(answer.patch)
        self.digests.update(zip(offsets, reply.digests, strict=True))
        for encoding, nbytes in zip(reply.forms, lengths, strict=True):
            self._encoded_bytes[encoding] += nbytes
        return True

    def _old(self, owner: int, block: int) -> Bytes:
        old = self._plan.block_base.item(block)
        if self._base is None or old < 0:
            raise self._source.ranks[owner].malformed()
        return self._base.data(old)

    def _read_through_mooncake(self, owner: int, session: str, addresses: list[int], targets: list[Bytes]) -> bool:
        """A read cannot be stopped. One that is given up keeps the arena from other uses until it ends."""
        if self._fabric is None:
            raise ProtocolError("the source offered Mooncake, which it was not asked for")
        with ExitStack() as stack:
            stack.enter_context(self._part.lease())
            stack.enter_context(self._mooncake.registered([self._memory]))
            while_reading = stack.pop_all()

        def read() -> None:
            with while_reading:
                self._mooncake.read(session, addresses, targets)

        try:
            self._source.wait(owner, Background("mooncake", read).future)
        except ReadError as error:
            go_on_without(error, self._mooncake_required)
            self._unreadable = True
            return False
        self._through_mooncake = True
        return True
