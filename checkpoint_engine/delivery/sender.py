"""The pipeline of one rank: copy in, carry over the network, offer to the worker."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.groups import Group, on_network
from checkpoint_engine.delivery.channel import Channel
from checkpoint_engine.delivery.messages import Ack, Bucket
from checkpoint_engine.devices.digests import view
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.lane import Lane
from checkpoint_engine.layout.plan import Plan, Step, Transfer


class Network(NamedTuple):
    lane: Lane
    everyone: Group | None = None
    targets: Group | None = None


@dataclass
class Busy:
    """Seconds that each stage worked. They overlap, so they add up to more than the whole."""

    copy_in: float = 0
    network: float = 0
    load: float = 0


@dataclass
class Sender:
    """Copying and carrying each have a lane. This thread starts their jobs and talks to the worker."""

    call: Call
    plan: Plan
    channel: Channel | None
    segment: Callable[[int], Tensor]
    ring: Tensor
    copier: Lane
    network: Network
    busy: Busy = field(default_factory=Busy)
    offered_any: bool = False
    _filling: "deque[Future[None] | None]" = field(default_factory=deque)
    _filled: int = 0
    _loading: deque[int] = field(default_factory=deque)  # Steps that the worker has yet to acknowledge.

    def run(self) -> None:
        for step in self.plan.steps:
            self._wait_for_steps(step.slot.after)
            self._filling.append(self._fill(step))
        self._wait_for_steps(len(self.plan.steps))

    def _fill(self, step: Step) -> "Future[None] | None":
        filled = self.copier.submit(partial(self._copy_in, step)) if step.reads else None
        if step.sends or step.receives or step.broadcasts or step.assemblies:
            filled = self.network.lane.submit(partial(self._carry, step, filled))
        if filled is not None:
            filled.add_done_callback(self.call.control.wake)
        return filled

    def _copy_in(self, step: Step, stream: Stream) -> None:
        start = time.perf_counter()
        for segment, source, target in step.reads:
            stream.copy(view(self.ring, target), view(self.segment(segment), source))
        stream.finish()
        self.busy.copy_in += time.perf_counter() - start

    def _carry(self, step: Step, copied: "Future[None] | None", stream: Stream) -> None:
        if copied is not None:
            copied.result()
        start = time.perf_counter()
        with on_network(self.call):
            if self.network.everyone and (step.sends or step.receives):
                self.network.everyone.exchange(self._parts(step.sends), self._parts(step.receives))
            if self.network.targets:
                self.network.targets.broadcast(self._parts(step.broadcasts))
        for _, source, target in step.assemblies:
            stream.copy(view(self.ring, target), view(self.ring, source))
        stream.finish()
        self.busy.network += time.perf_counter() - start

    def _parts(self, transfers: list[Transfer]) -> list[tuple[Tensor, int]]:
        return [(self.ring[offset : offset + nbytes], peer) for peer, offset, nbytes in transfers]

    def _wait_for_steps(self, count: int) -> None:
        """Until the first `count` steps need their slots no longer."""
        self._advance()
        while (oldest := self._loading[0] if self._loading else self._filled) < count:
            self.call.step = f"bucket {oldest + 1} of {len(self.plan.steps)}"
            self.call.wait(self._can_advance, ("worker", "it did not load a bucket") if self._loading else None)
            self._advance()
            self.call.progress()

    def _next_is_filled(self) -> bool:
        return bool(self._filling) and (self._filling[0] is None or self._filling[0].done())

    def _acknowledged(self) -> bool:
        return bool(self.channel and self.channel.worker and self.channel.worker.replies and self._loading)

    def _can_advance(self) -> bool:
        return self._next_is_filled() or self._acknowledged()

    def _advance(self) -> None:
        while self._next_is_filled():
            if (filled := self._filling.popleft()) is not None:
                filled.result()
            if self.channel and (bucket := self.plan.steps[self._filled].bucket) is not None:
                self.offered_any = True
                self.channel.send(Bucket(index=bucket))
                self._loading.append(self._filled)
            self._filled += 1
        while self.channel and self._acknowledged():
            self.busy.load += self.channel.expect(Ack, "it did not load a bucket")[0].seconds
            self._loading.popleft()
