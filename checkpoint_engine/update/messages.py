"""What a rank and its worker say. Each message is a JSON frame, and perhaps frames of arrays after it.

    worker                          rank
    Hello                    ->                 both prove that they know the secret
                             <-     Welcome
                             <-     Contents    [catalogue, selected tensors]
    Wanted [want, fragments] ->                 a dry run goes from here to Done
                             <-     Open        [table, checks]
    Need                     ->                 only for memory that it has not mapped yet
    Ack                      ->
                             <-     Bucket      several may be outstanding
    Ack                      ->
                             <-     Release
    Ack                      ->
                             <-     Finish      run the post-hook
    Ack                      ->
                             <-     Done

A remote worker gets the bytes itself, so between Wanted and Finish it goes another way:

    Wanted [tensors taken]   ->                 a dry run ends here
                             <-     Fetch       [pieces]
    Fetched                  ->                 a dry run that stages ends here
                             <-     Load        all workers have fetched
    Loaded                   ->

At any time the rank may send Ping or Abort, the worker Failed, and a remote worker Ping. A frame that the worker has
cached is empty.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter

from checkpoint_engine.base.process import Process
from checkpoint_engine.base.wire import Message
from checkpoint_engine.devices.interface import Handle, SegmentRef
from checkpoint_engine.errors import Failure, WorkerState
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.replication.metas import Metas

MAX_DESCRIPTORS = 200  # In one datagram; Linux takes 253.
FETCH_STEP = "fetch"  # A failure at this step says nothing against the checkpoint.


class Credentials(Message):
    """What every release can read of a Hello or a Welcome."""

    protocol: int
    nonce: str
    proof: str


class Hello(Credentials):
    type: Literal["hello"] = "hello"
    process: Process
    cached: list[str]
    ticket: str = ""  # Its name. These three are a remote worker's.
    host: str = ""
    device_id: str = ""


class Needs(Message):
    """What a worker says of itself, once it has seen the catalogue."""

    holds_layers: bool = False  # Its loader keeps a layer's tensors until it has them all.
    is_engine: bool = False  # It serves a model, so an update of which no worker takes anything is a mistake.
    takes_any: bool = True
    missing: tuple[str, ...] = ()  # Its parameters that get nothing, and keep the weights that they have.
    tied: tuple[tuple[str, str], ...] = ()  # Pairs of tensors that go to the same memory, and so must be equal.
    fp8: tuple[Fp8Tensors, ...] = ()  # The answer to a survey.


class Place(Message):
    """A process and its host: enough to tell whether another process can open its memory."""

    host: str
    process: Process


class MirrorRef(Message):
    """A mirror, as other workers on its host can find it."""

    holder: Place
    fd: int
    key: str
    born: float


class Wanted(Message):
    type: Literal["wanted"] = "wanted"
    needs: Needs
    mirror: MirrorRef | None = None


class Fetched(Message):
    type: Literal["fetched"] = "fetched"
    network_bytes: int
    in_place: bool  # It loads straight from the ranks' memory, so that staging would gain nothing.


class Loaded(Message):
    type: Literal["loaded"] = "loaded"
    buckets: int
    delivered_bytes: int
    seconds: float


class Need(Message):
    """Send the descriptors of these memories to the worker's inbox."""

    type: Literal["need"] = "need"
    memories: list[int] = Field(max_length=MAX_DESCRIPTORS)
    inbox: str = Field(pattern="^[0-9a-f]{8}$")


class Ack(Message):
    type: Literal["ack"] = "ack"
    start: float = 0  # When a bucket was loaded, by `time.perf_counter`, which the processes of a host share.
    end: float = 0
    hooked: bool = False  # After opening: whether the worker has a post-hook.
    version: str | None = None  # After the post-hook: what the worker now holds.


class Failed(Message):
    """The worker has stopped, and has closed the ring."""

    type: Literal["failed"] = "failed"
    failure: Failure


class Welcome(Credentials):
    type: Literal["welcome"] = "welcome"
    rank: int
    device_id: str
    process: Process
    has_contents: bool = True  # False if the rank only wants to know where a remote worker is.


class Contents(Message):
    type: Literal["contents"] = "contents"
    version: str
    catalogue: str
    partial: bool
    dry_run: bool  # The worker is only asked what it wants.
    survey: bool = False  # In a dry run: it is asked only which tensors it needs quantised.
    stage: bool = False  # In a dry run: a remote worker goes on to fetch, while its engine serves.
    rollback: bool  # The worker is to refuse unless this overwrites all that its failed updates wrote.


class Open(Message):
    type: Literal["open"] = "open"
    table: str
    memories: dict[int, Handle]
    verify: bool


class Fetch(Message):
    """Where a remote worker finds the checkpoint."""

    type: Literal["fetch"] = "fetch"
    metas: Metas
    ranks: list[Place]
    segments: list[SegmentRef]
    mirrors: list[MirrorRef]  # Of the workers on its host, oldest first.
    serial: int  # Grows whenever the job delivers another checkpoint.
    may_map: bool
    verify: bool


class Bucket(Message):
    type: Literal["bucket"] = "bucket"
    index: NonNegativeInt


class Signal(Message):
    type: Literal["ping", "load", "release", "finish", "done", "refused"]


class Abort(Message):
    type: Literal["abort"] = "abort"
    failures: tuple[Failure, ...] = Field(min_length=1)
    workers: dict[int, WorkerState]


FromWorker = Wanted | Need | Ack | Failed
FromRemote = Wanted | Fetched | Loaded | Ack | Failed | Signal
FromRank = Contents | Open | Fetch | Bucket | Signal | Abort
FROM_WORKER: TypeAdapter[FromWorker] = TypeAdapter(Annotated[FromWorker, Field(discriminator="type")])
FROM_REMOTE: TypeAdapter[FromRemote] = TypeAdapter(Annotated[FromRemote, Field(discriminator="type")])
FROM_RANK: TypeAdapter[FromRank] = TypeAdapter(Annotated[FromRank, Field(discriminator="type")])
PING, RELEASE, FINISH = Signal(type="ping"), Signal(type="release"), Signal(type="finish")
LOAD, DONE, REFUSED = Signal(type="load"), Signal(type="done"), Signal(type="refused")
