"""The pipeline of one rank: copy in, carry over the network, assemble, offer to the worker."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from checkpoint_engine.base.narration import metered
from checkpoint_engine.base.spans import Span
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.groups import Group, on_network
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.lane import Lane, Pending
from checkpoint_engine.layout.copies import RING, views
from checkpoint_engine.layout.plan import Plan, Step
from checkpoint_engine.layout.transfers import Traffic, Transfer
from checkpoint_engine.transports.base import WorkerSession
from checkpoint_engine.transports.copy_in import CopyIn
from checkpoint_engine.transports.ring.messages import Filled, Taken


class Network(NamedTuple):
    """The groups that carry each kind of traffic. A rank that has none of a kind may lack its group."""

    lane: Lane
    between_hosts: Group | None = None  # The group of all ranks.
    within_host: Group | None = None
    targets: Group | None = None


@dataclass
class Pipeline:
    """Copying in, carrying and assembling each have a lane. This thread starts their jobs and talks to the worker."""

    call: Call
    plan: Plan
    worker: WorkerSession | None  # A rank with no worker on its device only sends its pieces.
    copy_in: CopyIn
    ring: Tensor
    copier: Lane
    network: Network
    assembler: Lane
    in_lockstep: bool  # No transfer may run while the worker loads.
    spans: list[Span] = field(default_factory=list)
    _filling: deque[dict[str, Pending]] = field(default_factory=deque)
    _filled: int = 0
    _loading: deque[int] = field(default_factory=deque)  # Steps that the worker has yet to acknowledge.

    def run(self) -> None:
        with metered("loading the weights", self._share_done):
            for number, step in enumerate(self.plan.steps):
                self._wait_for_steps(step.slot.after)
                self._filling.append(self._fill(number, step))
            self._wait_for_steps(len(self.plan.steps))

    def _share_done(self) -> float:
        return (self._filled - len(self._loading)) / max(len(self.plan.steps), 1)

    def _fill(self, number: int, step: Step) -> dict[str, Pending]:
        """The jobs of a step, by stage. Each starts after the one before it."""
        jobs: dict[str, Pending] = {}

        def submit(stage: str, lane: Lane, work: Callable[[Stream], None]) -> None:
            jobs[stage] = lane.submit(work, after=next(reversed(jobs.values()), None))

        if step.reads:
            submit("copy_in", self.copier, partial(self.copy_in, number))
        if self.in_lockstep:
            self._wait_for_steps(number)
        if step.traffic:
            submit("network", self.network.lane, partial(self._carry, step.traffic))
        if step.assemblies:
            submit("assembly", self.assembler, partial(self._assemble, step))
        for last in list(jobs.values())[-1:]:
            last.add_done_callback(self.call.wake)
        return jobs

    def _carry(self, traffic: Traffic, stream: Stream) -> None:
        _, between_hosts, within_host, targets = self.network
        with on_network(self.call):
            for group, exchange in (between_hosts, traffic.between_hosts), (within_host, traffic.within_host):
                if group and exchange:
                    group.exchange(self._parts(exchange.sends), self._parts(exchange.receives))
            if targets:
                targets.broadcast(self._parts(traffic.broadcasts))

    def _assemble(self, step: Step, stream: Stream) -> None:
        stream.copy_all(views(step.assemblies, {RING: self.ring}, {RING: self.ring}))

    def _parts(self, transfers: list[Transfer]) -> list[tuple[Tensor, int]]:
        return [(self.ring[offset : offset + nbytes], peer) for peer, offset, nbytes in transfers]

    def _wait_for_steps(self, count: int) -> None:
        """Wait until the first `count` steps no longer need their slots."""
        self._advance()
        while (oldest := self._loading[0] if self._loading else self._filled) < count:
            self.call.step = f"bucket {oldest + 1} of {len(self.plan.steps)}"
            if self.worker and self._loading:
                self.worker.wait(self._can_advance, "it did not load a bucket")
            else:
                self.call.wait(self._can_advance)
            self._advance()
            self.call.progress()

    def _next_is_filled(self) -> bool:
        return bool(self._filling) and all(job.done() for job in self._filling[0].values())

    def _acknowledged(self) -> bool:
        return bool(self.worker and self.worker.has_reply and self._loading)

    def _can_advance(self) -> bool:
        return self._next_is_filled() or self._acknowledged()

    def _advance(self) -> None:
        while self._next_is_filled():
            self.spans += [Span(stage, self._filled, *job.result()) for stage, job in self._filling.popleft().items()]
            if self.worker and (bucket := self.plan.steps[self._filled].bucket) is not None:
                self.worker.begin_writing()
                self.worker.send(Filled(index=bucket))
                self._loading.append(self._filled)
            self._filled += 1
        while self.worker and self._acknowledged():
            ack = self.worker.expect(Taken, "it did not load a bucket")[0]
            self.spans.append(Span("load", self._loading.popleft(), ack.start, ack.end))
