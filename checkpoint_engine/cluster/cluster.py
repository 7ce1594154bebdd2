"""This rank's membership of its job."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.sockets import tcp_endpoint
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.control import Control
from checkpoint_engine.cluster.groups import Groups
from checkpoint_engine.cluster.links import Hub, Link, LoneLink, SocketLink
from checkpoint_engine.cluster.messages import Status, Verdict, Withdrawal
from checkpoint_engine.cluster.rendezvous import Member, host_meeting, join_meeting
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import Failure, Fault, WorkerState, explain

T = TypeVar("T")

_BLOCK = 1 << 20


class WorkerSide(Protocol):
    """The part of a call that has workers to answer for."""

    def worker_state(self) -> WorkerState | None: ...

    def failed(self, call: Call, verdict: Verdict, stuck: "list[Future[Any]]") -> Verdict:
        """Tell this rank's worker. Returns the verdict with a state for every worker."""


class _Content(wire.Message):
    digest: str
    cached: list[str]


class Cluster:
    def __init__(self, device: Device, rank: int, world_size: int, master: tuple[str, int], timeout_s: float) -> None:
        """Returns when all ranks have met."""
        self.rank = rank
        self.world_size = world_size
        self._calls = 0
        self._in_sequence = self._sequence_began = False
        self._fatal: Verdict | None = None
        self._cleanup = ExitStack()
        me = Member(
            rank=rank,
            world_size=world_size,
            device_id=device.device_id(rank),
            host=host_id(),
            process=Process.current(),
        )
        try:
            self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
            self._cleanup.callback(self.context.destroy)
            self.members, link = self._meet(me, master, timeout_s)
            self._control = Control(link, self.members, rank)
            self._cleanup.callback(self._control.close)
            self.groups = Groups(device, self.members, rank)
            self._cleanup.callback(self.groups.close)
            with self.call("ParameterServer", timeout_s) as call:
                call.barrier()
        except BaseException:
            self.close()
            raise

    @property
    def broken(self) -> bool:
        """Whether a rank is known to be lost. Safe to ask from any thread."""
        return self._fatal is not None or bool(self._control.dead_neighbours())

    def _meet(self, me: Member, master: tuple[str, int], timeout_s: float) -> tuple[list[Member], Link]:
        if me.world_size == 1:
            return [me], LoneLink()
        endpoint = ""

        def open_hub(host: str) -> tuple[int, str]:
            nonlocal endpoint
            hub = Hub(self.context, host, me.world_size)
            self._cleanup.callback(hub.close)
            endpoint = hub.local_endpoint
            return hub.port, hub.secret

        if me.rank == 0:
            roster = host_meeting(me, *master, timeout_s, open_hub)
        else:
            roster = join_meeting(me, *master, timeout_s)
            endpoint = tcp_endpoint(roster.members[me.rank].master_address, roster.hub_port)
        return roster.members, SocketLink(self.context, endpoint, roster.secret, me.rank)

    @contextmanager
    def sequence(self) -> Iterator[None]:
        """Around a public method, which may make several calls. If it raises, no rank waits for the rest of them."""
        if self._in_sequence:
            yield
            return
        self._in_sequence = True
        try:
            yield
        except BaseException as error:
            if self._sequence_began:
                failure = next(iter(getattr(error, "failures", ())), Failure.caught(error, self.rank, "rank", "end"))
                self._control.link.send(Withdrawal(call=self._block_end, failure=failure))
            raise
        finally:
            self._in_sequence = self._sequence_began = False

    @property
    def _block_end(self) -> int:
        return self._calls | (_BLOCK - 1)

    def _require_unbroken(self, headline: str) -> None:
        if self._fatal is None:
            return
        self._control.listen()
        ruling = self._control.verdicts.get(self._fatal.call)
        if ruling is not None and not ruling.fatal:  # Rank 0 was only slow to answer.
            self._fatal = None
            return
        failures = self._fatal.failures
        self._control.link.send(Status(call=self._calls, step="begin", failure=failures[0], worker=None))
        raise explain(f"{headline}: this server has lost a rank, so create a new one", failures, {})

    @contextmanager
    def call(
        self, verb: str, timeout: Timeout, headline: str = "", workers: WorkerSide | None = None
    ) -> Iterator[Call]:
        """If the block raises on any rank, it raises on all. It must end with a round."""
        headline = headline or f"{verb} failed"
        # Each sequence has its own block of numbers, so that ranks which leave one at different calls stay in step.
        self._calls = self._calls + 1 if self._sequence_began else self._block_end + 1
        self._sequence_began = self._in_sequence
        self._require_unbroken(headline)
        call = Call(self._control, self._calls, verb)
        try:
            call.settings = Settings.read()  # Bad values, too, must fail the call on every rank.
            call.timeout_s = call.settings.seconds(timeout)
            yield call
        except BaseException as error:
            try:
                verdict = call.fail(error, workers.worker_state() if workers else None)
            finally:
                stuck = self.groups.abandon()
            if verdict.fatal:
                self._fatal = verdict
            if workers is not None:
                verdict = workers.failed(call, verdict, stuck)
            if not isinstance(error, Exception):
                raise
            cause = error.__cause__ if isinstance(error, Fault) else error if error.args else None
            raise explain(headline, verdict.failures, verdict.workers) from cause

    def combine(
        self, call: Call, blob: bytes, salt: str, cache: Recent[str, T], make: Callable[[str, list[bytes]], T]
    ) -> T:
        """What `make` gives for a key and all ranks' blobs. They move only if some rank lacks that in its cache."""
        replies = call.exchange(_Content(digest=wire.digest(blob), cached=list(cache.held)))
        key = wire.digest(salt, *(reply.digest for reply in replies))
        blobs = [] if all(key in reply.cached for reply in replies) else self.groups.all_gather(call, blob)
        return cache.get(key, lambda: make(key, blobs))

    def close(self) -> None:
        self._cleanup.close()
