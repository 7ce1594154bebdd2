"""A reader's part in one load: read each step into its own ring as soon as it may, and then load it.

Replicas divide a step. Each reads its share from the owners, and then the other shares from the other replicas, so the
owners send every byte once. The owners keep the step until all have it, so a share can still be read from them if its
replica has gone. No replica loads a step before all have read it, since a loader may write to its inputs.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from checkpoint_engine.devices.nixl import POLL_S, ReadError
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.layout.pulling import Runs
from checkpoint_engine.transports.base import RankSession
from checkpoint_engine.transports.pull.messages import Progress, Ready, Start
from checkpoint_engine.transports.pull.window import Export, Read, Window

_CONNECT_S = 5.0


class Sources:
    """The reads of one schedule into one window. They are prepared when first needed, and kept for later loads."""

    def __init__(self, window: Window, runs: Sequence[Runs], owners: Sequence[Export], start: Start) -> None:
        self.window, self.runs, self.owners, self.start = window, runs, owners, start
        self.members = max(1, len(start.replicas))
        self.member = start.position if start.replicas else 0
        self._from_owners: dict[tuple[int, int], list[tuple[int, Read]]] = {}
        self._from_replicas: dict[tuple[int, int], Read | None] = {}
        self._stamps: dict[int, Read] = {}

    def unreachable_replicas(self, seconds: float, progress: Callable[[], None]) -> set[int]:
        """Connect to the other replicas now, and return those that cannot be reached.

        Connecting needs both sides to be running, and a read of weights that had to connect first could not be
        abandoned.
        """
        if not self.start.replicas:
            return set()
        first, rings = len(self.owners), enumerate(self.start.replicas)
        others = {first + member: ring for member, ring in rings if ring and member != self.member}
        return {place - first for place in self.window.reach(others, seconds, progress)}

    def from_owners(self, step: int, member: int) -> list[tuple[int, Read]]:
        """The reads of one replica's share, each with its owner."""
        if (step, member) not in self._from_owners:
            by_owner = self.runs[step].share(member, self.members).by_owner(self.start.position)
            self._from_owners[step, member] = [(n, self.window.prepare(self.owners[n], runs)) for n, runs in by_owner]
        return self._from_owners[step, member]

    def from_replica(self, step: int, member: int) -> Read | None:
        """The read of a replica's share from its ring, which is laid out like this one. None if the share is empty."""
        if (step, member) not in self._from_replicas:
            runs = self.runs[step].share(member, self.members)
            read = (
                self.window.prepare(self._ring(member), runs._replace(source=runs.target)) if len(runs.owner) else None
            )
            self._from_replicas[step, member] = read
        return self._from_replicas[step, member]

    def stamp_of(self, member: int) -> Read:
        if member not in self._stamps:
            self._stamps[member] = self.window.prepare_stamp(self._ring(member), len(self.owners) + member)
        return self._stamps[member]

    def _ring(self, member: int) -> Export:
        if (ring := self.start.replicas[member]) is None:
            raise ReadError("the replica has no ring")
        return ring

    def release(self) -> None:
        of_owners = (read for reads in self._from_owners.values() for _, read in reads)
        for read in (*of_owners, *filter(None, self._from_replicas.values()), *self._stamps.values()):
            read.release()


@dataclass
class _Step:
    """The reads of one step that are under way."""

    number: int
    of_owners: list[tuple[int, Read]] = field(default_factory=list)
    of_replicas: dict[int, Read] = field(default_factory=dict)
    unconfirmed: list[int] = field(default_factory=list)  # Replicas whose shares have come, but not yet their stamps.
    of_stamps: dict[int, Read] = field(default_factory=dict)


class Reading:
    """A reader's loop, on one thread. Reads by RDMA or between GPUs continue while that thread loads a step.

    A step of which the worker wants nothing counts as read at once, so nobody waits for the worker there.
    """

    def __init__(self, rank: RankSession, plan: Plan, sources: Sources) -> None:
        # The replicas that are unreachable or have failed. Their shares are read from the owners.
        self.gone = sources.unreachable_replicas(min(_CONNECT_S, rank.timeout_s / 4), rank.progress)
        self._rank, self._plan, self._sources, self._steps = rank, plan, sources, len(plan.steps)
        self._ready, self._readies = rank.expect(Ready)[0], 1
        self._own_shares: deque[_Step] = deque()
        self._other_shares: deque[_Step] = deque()
        self._next_own = self._next_other = self._loaded = 0
        self._told: Progress | None = None

    def run(self, load: Callable[[int], None], after_reading: Callable[[], None]) -> None:
        """`after_reading` is called before the owners learn that this worker has read all."""
        if not self._steps:
            after_reading()
        while self._loaded < self._steps or not self._has_had_last_ready or not self._has_told_all:
            while self._rank.has_message and not self._has_had_last_ready:  # Looking also notices a failure.
                self._take_ready()
            has_begun = self._begin_own_share() | self._begin_other_shares()
            self._collect()
            can_load = self._loaded < self._read and (self._loaded < self._ready.read or self._is_empty(self._loaded))
            is_reading = bool(self._own_shares or self._other_shares)
            # What has just been collected may let more begin, so only a turn that changes nothing can be idle.
            is_idle = not (has_begun or can_load or is_reading or self._has_news)
            if self._read == self._steps and not self._has_told_all:
                after_reading()
            self._tell(is_idle)
            if has_begun:
                continue
            if can_load:
                load(self._loaded)
                self._loaded += 1
            elif is_reading:
                time.sleep(POLL_S)
            elif is_idle and not self._has_had_last_ready:
                self._take_ready()

    def _take_ready(self) -> None:
        self._ready, self._readies = self._rank.expect(Ready)[0], self._readies + 1
        self.gone.update(self._ready.lost)

    @property
    def _shares_read(self) -> int:
        return self._own_shares[0].number if self._own_shares else self._next_own

    @property
    def _read(self) -> int:
        return self._other_shares[0].number if self._other_shares else self._next_other

    @property
    def _has_news(self) -> bool:
        return self._told is None or (self._told.shares_read, self._told.read) != (self._shares_read, self._read)

    @property
    def _has_had_last_ready(self) -> bool:
        return self._ready.packed == self._ready.read == self._steps

    @property
    def _has_told_all(self) -> bool:
        return (self._told.read if self._told else 0) == self._steps

    def _is_empty(self, step: int) -> bool:
        return not len(self._sources.runs[step].owner)

    def _tell(self, is_idle: bool) -> None:
        idle_after = self._readies if is_idle else None
        if not self._has_told_all and (self._has_news or is_idle):
            self._told = Progress(shares_read=self._shares_read, read=self._read, idle_after=idle_after)
            self._rank.send(self._told)

    def _begin_own_share(self) -> bool:
        if (number := self._next_own) == self._steps:
            return False
        if not self._is_empty(number):
            if number >= self._ready.packed or self._plan.steps[number].slot.after > self._loaded:
                return False
            self._own_shares.append(step := _Step(number))
            self._ask_owners(step, [self._sources.member])
        self._next_own += 1
        self._collect()
        return True

    def _begin_other_shares(self) -> bool:
        sources, first = self._sources, self._next_other
        while (number := self._next_other) < self._shares_read:
            if sources.members > 1 and not self._is_empty(number):
                if number >= self._ready.shares_read:
                    break
                self._other_shares.append(step := _Step(number))
                for turn in range(1, sources.members):
                    self._ask_replica(step, (sources.member + turn) % sources.members)
            self._next_other += 1
        return self._next_other > first

    def _ask_owners(self, step: _Step, members: Iterable[int]) -> None:
        for member in members:
            for owner, read in self._sources.from_owners(step.number, member):
                _of_owner(owner, read.start)
                step.of_owners.append((owner, read))

    def _ask_replica(self, step: _Step, member: int) -> None:
        try:
            if member in self.gone:
                raise ReadError("the replica has gone")
            if read := self._sources.from_replica(step.number, member):
                read.start()
                step.of_replicas[member] = read
        except ReadError:
            self._do_without(step, member)

    def _do_without(self, step: _Step, member: int) -> None:
        self.gone.add(member)
        self._ask_owners(step, [member])

    def _collect(self) -> None:
        for under_way in self._own_shares, self._other_shares:
            while under_way and self._is_complete(under_way[0]):
                under_way.popleft()

    def _is_complete(self, step: _Step) -> bool:
        sources = self._sources
        step.unconfirmed += self._ended(step, step.of_replicas)
        if step.unconfirmed and not step.of_replicas:
            # A replica that fails wipes its stamp before its ring can change, so the stamp is read after the share.
            for member in step.unconfirmed:
                try:
                    (read := sources.stamp_of(member)).start()
                    step.of_stamps[member] = read
                except ReadError:
                    self._do_without(step, member)
            step.unconfirmed = []
        if arrived := self._ended(step, step.of_stamps):
            stamps = sources.window.stamps(len(sources.owners) + sources.members)[len(sources.owners) :]
            for member in arrived:
                if (ring := sources.start.replicas[member]) is None or stamps[member] != ring.stamp:
                    self._do_without(step, member)
        while step.of_owners and _of_owner(step.of_owners[-1][0], step.of_owners[-1][1].is_done):
            step.of_owners.pop()
        return not (step.of_owners or step.of_replicas or step.of_stamps)

    def _ended(self, step: _Step, reads: dict[int, Read]) -> list[int]:
        """Take the finished reads out of `reads`. Returns the replicas of those that have succeeded."""
        succeeded = []
        for member, read in list(reads.items()):
            try:
                if read.is_done():
                    del reads[member]
                    succeeded.append(member)
            except ReadError:
                del reads[member]
                self._do_without(step, member)
        return succeeded


def _of_owner(owner: int, method: Callable[[], bool | None]) -> bool | None:
    try:
        return method()
    except ReadError as error:
        raise ReadError(f"rank {owner}: {error}") from None
