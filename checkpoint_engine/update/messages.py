"""What a rank and a worker say in a session.

A session begins when both have proved that they know the address's secret:

    worker                  rank
    Hello            ->
                     <-     Welcome

Each time that the engine calls its worker, the worker sends `Called`, which names the operation:

    open        nothing more. The session stays open, and a thread of the worker's answers between calls.
    visit       as open, but the session does not become the worker's writer. Only Probe and Close may follow.
    survey      <- Contents [catalogue, selected tensors]    Wanted ->
    check       <- Contents [catalogue, selected tensors]    Wanted [the transport's frames] ->
    load        as check; then the transport's own messages; then    <- Finish    Finished ->
    restore     as load. It is the only operation that is allowed after a failure.
    update      as load, in a session of its own, which ends with    <- Commit

Between calls, the rank may send:

    Probe       followed by the transport's own messages
    Prefetch    followed by the transport's own messages
    Confirm     Ack -> if the session is still the worker's writer
    Commit
    Close

At any time either may send Ping, and the worker Failed or Left. The rank may send Abort, which the worker answers with
Stopped. Hello and Welcome are one JSON frame. Any other message is its class's name, its JSON and perhaps frames of
arrays. A frame that the worker has cached is empty.
"""

from typing import Any, NamedTuple

from pydantic import Field

from checkpoint_engine.base import wire
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.wire import M, Message
from checkpoint_engine.errors import Failure, WorkerState
from checkpoint_engine.transports.needs import Needs
from checkpoint_engine.update.address import Operation
from checkpoint_engine.update.record import Change, Holding


class Letter(NamedTuple):
    """A message that has arrived. Whoever expects it knows its class, which may be a transport's."""

    kind: bytes
    body: bytes
    frames: list[bytes]

    @staticmethod
    def frames_of(message: Message, *frames: bytes) -> list[bytes]:
        return [type(message).__name__.encode(), message.encode(), *frames]

    def is_a(self, expected: type[Message]) -> bool:
        return self.kind == expected.__name__.encode()

    def read(self, expected: type[M]) -> M:
        return wire.decode(expected, self.body)

    def __str__(self) -> str:
        return repr(self.kind[:40].decode(errors="replace"))


class Credentials(Message):
    """The fields of a Hello or a Welcome that every release can read. A reply with an empty proof is a refusal."""

    protocol: int
    ticket: str
    nonce: str
    proof: str


class Hello(Credentials):
    engine: int
    process: Process
    host: str
    device_id: str  # Of a remote worker. A paired one is on its rank's device.


class Welcome(Credentials):
    rank: int
    device_id: str
    process: Process


class Called(Message):
    operation: Operation
    holding: Holding
    cached: list[str]  # Keys of the catalogues and tables that the worker has.
    fitting: list[str]  # Keys of the layouts that it has loaded from this rank, with no parameter left out.
    probed: dict[str, bool]  # The transports that it has tried with this rank's job, and whether each worked.
    was_serving: bool  # The engine was serving until it was paused by a trainer that this session has replaced.


class Contents(Message):
    version: str  # What the worker's caller is told that it holds.
    catalogue: str
    partial: bool
    verify: bool
    transport: str


class Wanted(Message):
    needs: Needs
    note: str = ""
    has_post_hook: bool = False


class Finish(Message):
    """All workers have loaded all buckets, so the post-hook may run."""


class Finished(Message):
    proved_bytes: int


class Probe(Message):
    """Try whether this transport can read from all ranks."""

    transport: str


class Prefetch(Message):
    """Fetch what the worker chose when it was last shown this layout."""

    catalogue: str
    transport: str


class HttpStep(Message):
    route: str  # Such as "POST /resume".
    body: Any = None


class ResumePlan(Message):
    """How a worker lets its own engine serve again, if the trainer that paused it is gone and the weights are whole."""

    probe: HttpStep
    expected: dict[str, Any]  # The probe's answer has these items only if the URL leads to the worker's own engine.
    # Whether the probe also shows that all workers hold whole weights. If not, none resumes once a load has begun.
    covers_all_workers: bool
    resumes: bool  # Otherwise the steps only set the version.
    steps: list[HttpStep]


class Confirm(Message):
    resume_plan: ResumePlan | None = None


class Commit(Message):
    change: Change | None
    label: str | None
    resume_plan: ResumePlan | None = None  # This plan sets the new version, and replaces the one from the pause.


class Close(Message):
    """The session has ended as it should, and the worker must not resume the engine itself."""


class Ack(Message):
    pass


class Ping(Message):
    share_done: float = 0  # From a worker: how far it is with a fetch or a load of its own, from 0 to 1.


class Failed(Message):
    """The worker has raised an error, and no longer uses the rank's memory. It waits for the Abort."""

    failure: Failure


class Left(Message):
    """The worker has ended the session by itself."""

    reason: str


class Abort(Message):
    failures: tuple[Failure, ...] = Field(min_length=1)
    workers: dict[int, WorkerState] = Field(default_factory=dict)
    final: bool = True  # Otherwise the session stays open, for a rollback.


class Stopped(Message):
    has_written: bool  # Whether the worker's loader or post-hook has run in this session.
