"""Keeps owners and readers in step during a load.

A reader has a session with one rank only, and reads from all. So the ranks take round after round, in which each says
how many steps it has packed and how many its readers have read. An owner reuses a slot only when all living readers
have read it. A reader that was given up may later read anything, but it is never told to finish its update.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.base.spans import Span
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.devices.lane import Lane, Pending
from checkpoint_engine.errors import Failure, Fault
from checkpoint_engine.transports.base import EngineLost, WorkerSession
from checkpoint_engine.transports.copy_in import CopyIn
from checkpoint_engine.transports.pull.messages import Progress, Ready
from checkpoint_engine.transports.pull.planning import Schedule

ALONE = -1
"""The group of all readers that have no replicas to pass steps on to."""


@dataclass
class PacedReader:
    """One of this rank's readers."""

    session: WorkerSession
    group: int
    position: int  # In its group.
    silence: Deadline
    heard: int = 0
    shares_read: int = 0
    read: int = 0
    idle_after: int | None = 0
    readies: int = 0  # How many `Ready` messages it has been sent.
    ready: Ready | None = None  # The last of those.


class _Counts(wire.Message):
    """How far one rank and its living readers are."""

    packed: int
    groups: dict[int, tuple[int, int]]  # The least `shares_read` and `read` among its readers of each group.
    lost: list[tuple[int, int]]  # Each one's group and position.


class Flow:
    """One transport's load on one rank: it packs steps as slots come free, and tells readers what they may do."""

    def __init__(
        self, call: Call, schedule: Schedule, pack: CopyIn, lane: Lane, readers: Sequence[PacedReader]
    ) -> None:
        self.spans: list[Span] = []
        self.is_done = False  # All ranks learn this in the same round.
        self._call, self._plan, self._pack, self._lane, self._readers = call, schedule.plan, pack, lane, readers
        self._steps, self._in_unison = len(schedule.plan.steps), schedule.finishes_layers_together
        self._read_by_all = self._next_to_pack = 0
        self._packing: deque[tuple[int, Pending]] = deque()
        self._packer_silence = Deadline(call.timeout_s)
        self._shared: Shared[_Counts] | None = None

    def advance(self) -> None:
        """Collect the progress of the packing lane and the readers. Raises if one has made none within the timeout."""
        self._advance_packing()
        for reader in self._living():
            with suppress(EngineLost):
                while reader.read < self._steps and reader.session.has_reply:
                    progress = reader.session.expect(Progress, "it did not read a bucket")[0]
                    reader.shares_read, reader.read = progress.shares_read, progress.read
                    reader.idle_after = progress.idle_after
        for reader in self._readers:
            if reader.heard != reader.session.heard or not self._is_busy(reader):
                reader.heard = reader.session.heard
                reader.silence.renew()
            elif reader.silence.expired:
                reader.session.time_out("it did not read or load a bucket")

    def _advance_packing(self) -> None:
        while self._packing and self._packing[0][1].done():
            step, job = self._packing.popleft()
            self.spans.append(Span("copy_in", step, *job.result()))
            self._packer_silence.renew()
        if not self._packing:
            self._packer_silence.renew()
        elif self._packer_silence.expired:
            cause = timed_out("a copy into the ring did not end", self._call.timeout_s)
            raise Fault(Failure(self._call.rank, "rank", "timeout", self._call.step, cause))
        for step in range(self._next_to_pack, self._steps):
            if self._plan.steps[step].reads:
                if self._plan.steps[step].slot.after > self._read_by_all:
                    return
                job = self._lane.submit(partial(self._pack, step))
                job.add_done_callback(self._call.wake)
                self._packing.append((step, job))
            self._next_to_pack = step + 1

    def _living(self) -> list[PacedReader]:
        return [reader for reader in self._readers if not reader.session.is_lost]

    def _is_busy(self, reader: PacedReader) -> bool:
        return reader.read < self._steps and reader.idle_after != reader.readies and not reader.session.is_lost

    @property
    def is_busy(self) -> bool:
        """Whether this rank will have news without another round."""
        return bool(self._packing) or any(map(self._is_busy, self._readers))

    @property
    def has_news(self) -> bool:
        """Whether this rank has progress to share in a round.

        Progress in packing alone waits while all the rank's readers are busy, which halves the number of rounds.
        """
        if self._shared is None:
            return True
        told, counts = self._shared.message, self._counts()
        unfinished = [reader for reader in self._living() if reader.read < self._steps]
        can_wait = bool(unfinished) and all(map(self._is_busy, unfinished))
        return (told.groups, told.lost) != (counts.groups, counts.lost) or (told != counts and not can_wait)

    def _counts(self) -> _Counts:
        groups: dict[int, tuple[int, int]] = {}
        for reader in self._living():
            shares_read, read = groups.get(reader.group, (self._steps, self._steps))
            groups[reader.group] = min(shares_read, reader.shares_read), min(read, reader.read)
        lost = [(reader.group, reader.position) for reader in self._readers if reader.session.is_lost]
        return _Counts(packed=self._packing[0][0] if self._packing else self._next_to_pack, groups=groups, lost=lost)

    def share_done(self) -> float:
        return self._read_by_all / max(self._steps, 1)

    def share(self) -> None:
        self._shared = self._call.share(self._counts())

    def learn(self) -> None:
        """Act on the round that carried what was last shared."""
        assert self._shared is not None
        ranks, steps = self._shared.replies, self._steps
        packed, groups = min(rank.packed for rank in ranks), dict[int, tuple[int, int]]()
        for group, (shares_read, read) in (item for rank in ranks for item in rank.groups.items()):
            least = groups.get(group, (steps, steps))
            groups[group] = min(least[0], shares_read), min(least[1], read)
        self._read_by_all = min((read for _, read in groups.values()), default=steps)
        self.is_done = packed == self._read_by_all == steps
        self._call.step = f"bucket {min(self._read_by_all + 1, steps)} of {steps}"
        readies = {ALONE: Ready(packed=packed, shares_read=steps, read=steps, lost=[])}
        groups.pop(ALONE, None)
        # An engine's workers may wait for each other at the end of a layer. If all end it in one step, they go on in
        # unison, so that none waits in its loader for one that a frozen replica holds up. If they end it in different
        # steps, unison could deadlock.
        slowest = [min(counts) for counts in zip(*groups.values(), strict=True)]
        for group, counts in groups.items():
            shares_read, read = slowest if self._in_unison else counts
            lost = [position for rank in ranks for of_group, position in rank.lost if of_group == group]
            readies[group] = Ready(packed=packed, shares_read=shares_read, read=read, lost=lost)
        for reader in self._living():
            has_had_last = reader.ready is not None and reader.ready.packed == reader.ready.read == steps
            if not has_had_last and reader.ready != (ready := readies[reader.group]):
                reader.session.send(ready)
                reader.ready, reader.readies = ready, reader.readies + 1


class Pacer:
    """Takes the rounds for all flows of a load.

    It is a watcher of the call, so flows go on while the rank serves its paired worker. That worker may be waiting for
    a remote one, in a collective of their engine's.
    """

    def __init__(self) -> None:
        self._flows: list[Flow] = []
        self._rounds = 0
        self._in_round = self._has_ticked = False

    def add(self, call: Call, flow: Flow) -> None:
        """All flows of a load must be added before the rank waits for anything."""
        if not self._flows:
            self._call, self._in_round = call, False
            call.watch(self)
        self._flows.append(flow)

    def tick(self) -> None:
        self._has_ticked = True
        self._call.wake()

    def listen(self) -> None:
        while self._flows:
            for flow in self._flows:
                flow.advance()
            if not self._in_round:
                # A round closes only when all ranks have entered it. A rank that is about to have news waits for that,
                # but only until the next tick: a busy reader may be waiting for one that needs this very round.
                has_news = any(flow.has_news for flow in self._flows)
                if not (has_news or self._has_ticked) and any(flow.is_busy for flow in self._flows):
                    return
                for flow in self._flows:
                    flow.share()
                self._call.begin_round()
                self._in_round, self._has_ticked = True, False
            if not self._call.end_round():
                return
            self._in_round, self._rounds = False, self._rounds + 1
            for flow in self._flows:
                flow.learn()
            if all(flow.is_done for flow in self._flows):
                self.clear()
            elif not any(flow.is_busy for flow in self._flows):
                self._call.wake()  # The next round begins after the call has looked for failures.
                return

    def finish(self) -> None:
        """Wait until all flows are done. A rank that has frozen shows by a round that never closes."""
        while self._flows:
            self._call.wait(lambda seen=self._rounds: self._rounds != seen)  # type: ignore[misc]
            self._call.progress()

    def clear(self) -> None:
        if self._flows:
            self._flows = []
            self._call.unwatch(self)
