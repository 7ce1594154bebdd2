"""The interface of a transport.

A transport has two ends. A rank keeps a `Transport` for as long as it lives, and gets a `Sender` from it for each load.
A worker keeps an `Inlet` for each rank that it hears from. The two ends exchange messages of their own over the
worker's session. They know nothing of engines, pauses or versions, and `choosing.py` is the only place that names them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from checkpoint_engine.base.process import Process
from checkpoint_engine.base.spans import Span
from checkpoint_engine.base.wire import Ints, M, Message
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs

FETCH_STEP = "fetch"
"""The step in which a worker fetches bytes.

A failure there does not implicate the checkpoint, so other engines may go on.
"""


class Placement(NamedTuple):
    """Where a worker is, as all ranks know it."""

    rank: int  # The rank that has the worker's session.
    paired: bool  # Whether the worker shares that rank's device.
    reaches: tuple[str, ...] = ()  # The transports by which a probe has shown that it can read from all ranks.


class Holders(NamedTuple):
    """Where a checkpoint's bytes are."""

    ranks: Collection[int]
    borrowed: bool  # Some of them are still in a trainer's own tensors, which other processes cannot open.


class Payload(NamedTuple):
    """What the ranks have agreed to deliver."""

    gathered: Gathered
    only: Ints | None  # The numbers of the tensors to deliver, or None for all.
    verify: bool


class EngineLost(Exception):
    """A worker's engine has died or frozen, and the update goes on without it."""


class WorkerSession(Protocol):
    """A worker, as the rank that has its session sees it."""

    process: Process
    host: str
    device_id: str  # Of a remote worker.
    heard: int  # How many messages and pings it has sent.
    share_done: float  # How far it is with work of its own, as its last ping said.
    is_serving: bool  # If not, its engine may be asleep, and will reclaim memory that looks free.
    cached: Collection[str]  # What `Inlet.cached` listed when the worker last called.
    has_stopped: bool  # After a failure: the worker has said that it no longer uses the rank's memory.

    @property
    def has_reply(self) -> bool: ...

    @property
    def is_lost(self) -> bool:
        """Whether the update goes on without this worker's engine."""

    def time_out(self, otherwise: str) -> None:
        """Give up a worker that has made no progress for the call's timeout. Raises unless it is then lost."""

    def send(self, message: Message, *frames: bytes) -> None: ...

    def wait(self, ready: Callable[[], object], otherwise: str) -> None:
        """Wait for something that depends on this worker. `otherwise` is the cause to report on a timeout."""

    def expect(self, expected: type[M], otherwise: str) -> tuple[M, list[bytes]]:
        """The worker's next message and its frames. Raises `EngineLost` if the update goes on without the worker."""

    def begin_writing(self) -> None:
        """Call this before sending anything that lets the worker's loader run."""

    def hand_over(self, inbox: str, fds: list[int]) -> None:
        """Send file descriptors to a paired worker, which waits for them in `RankSession.receive_descriptors`."""


def replies(sessions: Iterable[WorkerSession], expected: type[M], otherwise: str) -> Iterator[tuple[WorkerSession, M]]:
    """The next message of each of these workers, except those whose engines are lost."""
    for session in sessions:
        with suppress(EngineLost):
            yield session, session.expect(expected, otherwise)[0]


class Description(NamedTuple):
    """What an `Inlet` tells its transport about one worker's choice."""

    note: str  # A short text, which all ranks are given.
    frames: list[bytes]  # These stay on the worker's own rank.


class Request(NamedTuple):
    """What one worker has asked for."""

    needs: Needs
    frames: list[bytes]  # From its `Description`.


class Loaded(Message):
    """What one worker's loader was given."""

    buckets: int
    delivered_bytes: int
    seconds: float


@dataclass
class Sent:
    """What one rank's `Sender` has done."""

    loaded: dict[WorkerSession, Loaded] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # The tensors on offer that no worker of this transport took, on any rank.
    network_bytes: int = 0
    ring_bytes: int = 0
    spans: list[Span] = field(default_factory=list)


class Sender(ABC):
    """One rank's side of one load. All ranks call the methods in the order given here, with or without workers.

    The ranks take a round after creating a sender, and another after `prepare`. The constructor may `call.share` what
    `prepare` needs, so that a steady step takes no round for the transport.
    """

    @abstractmethod
    def prepare(self) -> None:
        """Do all that can fail before a weight changes. Returns when this rank's workers are ready to load."""

    def start(self) -> None:  # noqa: B027
        """Start the workers that load without the rank's help. It does not wait, so all transports run together."""

    @abstractmethod
    def finish(self) -> Sent:
        """Returns when this rank's workers have loaded all buckets, and no longer use the rank's memory."""

    def abandon(self, stuck: "list[Future[Any]]") -> None:  # noqa: B027
        """After a failure: free what can be freed. `stuck` has the collectives that could not be ended."""


class Transport(ABC):
    """A rank's end of a transport. Methods that take a `call` are collective."""

    name: ClassVar[str]
    route: ClassVar[str]  # What `Report.route` calls it.
    reads_snapshot: bool  # Whether the checkpoint must have been copied into the ranks' host memory.
    prefetches: ClassVar[bool] = False  # Whether both ends have a method `prefetch`.

    def introduce(self, call: Call) -> None:  # noqa: B027
        """At the start of an update: `call.share` what `serves` must know about the other ranks."""

    @property
    def reported_name(self) -> str:
        """What a worker's row in a report calls it."""
        return self.name

    def is_worth_probing(self, host: str, device_id: str, in_background: bool) -> bool:
        """Whether to probe a remote worker on this host and device, to learn if this transport reaches it.

        The answer must be the same on all ranks.
        """
        return False

    def probe(self, call: Call, sessions: list[WorkerSession]) -> list[WorkerSession]:
        """Have these workers of this rank try to read from all ranks. Returns those that could."""
        raise NotImplementedError

    @abstractmethod
    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        """The workers that this transport can deliver to. The answer must be the same on all ranks."""

    def offering(self, call: Call, payload: Payload) -> AbstractContextManager[object]:
        """Within the block, workers may read the checkpoint. The ranks take a round in it before any worker does."""
        return nullcontext()

    def remember(self, layout_key: str, notes: Mapping[str, list[str]]) -> None:  # noqa: B027
        """Receive the `Description.note` of all ranks' workers, by engine, after they have been shown a layout."""

    def prefetch(self, call: Call, payload: Payload, sessions: list[WorkerSession]) -> int:
        """Move bytes towards this rank's workers while their engines serve. Returns how many crossed the network."""
        raise NotImplementedError

    @abstractmethod
    def sender(
        self, call: Call, payload: Payload, workers: list[Placement], requests: Mapping[WorkerSession, Request]
    ) -> Sender:
        """Begin a load.

        Args:
            workers: All ranks' workers that this transport serves.
            requests: This rank's sessions with those, and what each has asked for.
        """

    def tend(self) -> None:  # noqa: B027
        """Called as each update ends, after any recovery, to free what a failure has left."""

    def close(self) -> None:  # noqa: B027
        """Free everything that the transport has cached or allocated."""


class RankSession(Protocol):
    """A rank, as its worker sees it. The methods raise if the update has failed elsewhere."""

    step: str  # What a failure will name.
    timeout_s: float

    @property
    def has_message(self) -> bool:
        """Whether `expect` would return at once."""

    def send(self, message: Message, *frames: bytes) -> None: ...

    def expect(self, expected: type[M]) -> tuple[M, list[bytes]]: ...

    def progress(self) -> None:
        """Call this often during long work. It keeps the rank from timing out."""

    def receive_descriptors(self, count: int, ask: Callable[[str], Message]) -> list[int]:
        """Send `ask(inbox)`, and wait for the descriptors that the rank then hands over to that inbox."""


class Order(NamedTuple):
    """What a worker has chosen of the checkpoint on offer."""

    layout_key: str
    catalogue: Catalogue
    only: Ints | None
    choice: Choice


class Inlet(ABC):
    """A worker's end of a transport, with all that it keeps of one rank. Its constructor takes the worker's `Device`.

    One thread at a time uses it.
    """

    @property
    @abstractmethod
    def cached(self) -> list[str]:
        """Keys of the tables that the rank need not send again."""

    @abstractmethod
    def describe(self, order: Order) -> Description: ...

    def probe(self, rank: RankSession) -> bool:
        """The other end of `Transport.probe`. It runs on a thread of its own, while the engine serves."""
        raise NotImplementedError

    def prefetch(self, rank: RankSession, order: Order) -> None:
        """The other end of `Transport.prefetch`. It runs on a thread of its own, while the engine serves."""
        raise NotImplementedError

    @abstractmethod
    def load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        """The other end of a `Sender`. It calls `run` with each bucket, whose memory is reused once that returns."""

    def after_failure(self) -> None:  # noqa: B027
        """Let go of memory that the rank will not offer again."""

    def tend(self) -> None:  # noqa: B027
        """Called soon after each update, and then about once a second, to free what is no longer needed."""

    @abstractmethod
    def close(self) -> None: ...
