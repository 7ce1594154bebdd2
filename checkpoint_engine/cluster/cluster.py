"""This rank's membership of its job."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

import zmq

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.narration import follow
from checkpoint_engine.base.process import Process, host_id
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.sockets import tcp_endpoint
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.control import Control
from checkpoint_engine.cluster.groups import Groups
from checkpoint_engine.cluster.links import Hub, Link, LoneLink, SocketLink
from checkpoint_engine.cluster.messages import Status, Verdict, Withdrawal
from checkpoint_engine.cluster.rendezvous import Master, Member, host_rendezvous, join_rendezvous
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import Failure, Fault, explain

T = TypeVar("T")

_BLOCK = 1 << 20  # Call numbers for each sequence.


class _Content(wire.Message):
    digest: str
    salt: str
    cached: list[str]


class Combination(Generic[T]):
    """Something that is made from a blob of every rank, such as a layout, and that ranks may have cached.

    Creating it shares the blob's digest. The blobs themselves move only if some rank has not made it before.
    """

    def __init__(self, call: Call, groups: Groups, blob: bytes, salt: str, cache: Recent[str, T]) -> None:
        """The key in `cache` is a digest of this rank's `salt` and all ranks' blobs."""
        self._call, self._groups, self._blob, self._salt, self._cache = call, groups, blob, salt, cache
        self._shared = call.share(_Content(digest=wire.digest(blob), salt=salt, cached=list(cache.held)))

    def result(self, make: Callable[[str, list[bytes]], T]) -> T:
        """Collective. The cached value, or else `make(key, blobs)`."""
        replies = self._shared.replies
        of_blobs = wire.digest(*(reply.digest for reply in replies))
        keys = {salt: wire.digest(salt, of_blobs) for salt in {reply.salt for reply in replies}}
        all_have_it, key = all(keys[reply.salt] in reply.cached for reply in replies), keys[self._salt]
        blobs = [] if all_have_it else self._groups.all_gather(self._call, self._blob)
        return self._cache.get(key, lambda: make(key, blobs))


class Cluster:
    """One rank's connection to the other ranks of its job, over which it makes collective calls.

    Calls are paired by their order alone: a rank's nth `sequence`, or call outside one, meets the others' nth. So a
    rank that comes after the others have given up fails that call at once, as they did, and meets them in the next.
    Only a death ends the cluster. One thread at a time may use it.
    """

    may_use_nccl = True
    default_timeout: Timeout = None  # For calls that are given none. If it is None too, the setting applies.

    def __init__(self, device: Device, rank: int, world_size: int, master: Master, timeout_s: float) -> None:
        """Join the job's rendezvous, and return when all ranks have joined."""
        self.rank = rank
        self.world_size = world_size
        self._calls = 0
        self._in_sequence = self._sequence_began = False
        self._lacking: Verdict | None = None  # The last verdict, if it found a rank dead or absent.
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
            self.groups = Groups(device, self.members, rank, self.may_use_nccl)
            self._cleanup.callback(self.groups.close)
            with self.call("ParameterServer", timeout_s) as call:
                call.barrier()
        except BaseException:
            self.close()
            raise

    @property
    def broken(self) -> bool:
        """Whether a rank is known to have died. Safe to ask from any thread."""
        verdict = self._lacking
        return bool((verdict and verdict.fatal) or self._control.dead_neighbours())

    def skip_missed_calls(self) -> bool:
        """Skip the calls that the other ranks have abandoned without this rank. Returns whether there were any.

        Only for a caller that will not make them late, as when requests drive it and one was lost. Its next call then
        meets the others' next, so it must check that the two are the same.
        """
        self._control.listen()
        given_up = [*self._control.verdicts, *(call for call, abort in self._control.aborts.items() if abort.stalled)]
        if (last := max(given_up, default=0)) <= self._block_end:
            return False
        self._calls = last
        return True

    def _meet(self, me: Member, master: Master, timeout_s: float) -> tuple[list[Member], Link]:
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
            roster = host_rendezvous(me, master, timeout_s, open_hub)
        else:
            roster = join_rendezvous(me, master, timeout_s)
            endpoint = tcp_endpoint(roster.members[me.rank].master_address, roster.hub_port)
        return roster.members, SocketLink(self.context, endpoint, roster.secret, me.rank)

    @contextmanager
    def sequence(self) -> Iterator[None]:
        """Group the collective calls of one public method.

        If the block raises, no rank waits for the remaining calls.
        """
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

    def _require_all_ranks(self, headline: str) -> None:
        """Fail at once if a rank has died, or if one was absent earlier in this sequence and would be awaited again."""
        if (verdict := self._lacking) is None:
            return
        self._control.listen()
        ruling = self._control.verdicts.get(verdict.call, verdict)  # It differs if rank 0 was only slow to answer.
        if not ruling.fatal and not (ruling.absent and ruling.call // _BLOCK == self._calls // _BLOCK):
            self._lacking = None
            return
        self._control.link.send(Status(call=self._calls, step="begin", failure=ruling.failures[0], worker=None))
        if ruling.fatal:
            headline += ": this server has lost a rank, so create a new one"
        raise explain(headline, ruling.failures, {})

    @contextmanager
    def call(self, verb: str, timeout: Timeout, headline: str = "") -> Iterator[Call]:
        """Run one collective call.

        If the block raises on any rank, it raises on all. The block must end with a round, such as `call.barrier()`.
        """
        headline = headline or f"{verb} failed"
        # Each sequence has its own block of numbers, so that ranks which leave one at different calls stay in step.
        self._calls = self._calls + 1 if self._sequence_began else self._block_end + 1
        self._sequence_began = self._in_sequence
        self._require_all_ranks(headline)
        call = Call(self._control, self._calls, verb, headline)
        follow(call)
        try:
            call.settings = Settings.read()  # Bad values, too, must fail the call on every rank.
            call.timeout_s = call.settings.seconds(self.default_timeout if timeout is None else timeout)
            yield call
        except BaseException as error:
            try:
                verdict = call.fail(error, call.workers.worker_state() if call.workers else None)
            finally:
                stuck = self.groups.abandon()
            if verdict.fatal or verdict.absent:
                self._lacking = verdict
            if call.workers is not None:
                verdict = call.workers.failed(verdict, stuck)
            if not isinstance(error, Exception):
                raise
            cause = error.__cause__ if isinstance(error, Fault) else error if error.args else None
            raise explain(call.headline, verdict.failures, verdict.workers) from cause

    def close(self) -> None:
        self._cleanup.close()
