"""The control channel's messages. Ranks number their collective calls, and the rounds within each, alike."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from checkpoint_engine.base.wire import Message
from checkpoint_engine.errors import Failure, WorkerState


class Offer(Message):
    """A rank's message in a round. A decisive offer closes the round without waiting for the other ranks."""

    type: Literal["offer"] = "offer"
    call: int
    round: int
    topic: str
    body: str
    decisive: bool = False


class Beat(Message):
    """A heartbeat, which a rank sends at every tick while it is in a call."""

    type: Literal["beat"] = "beat"
    call: int
    progressed: bool
    dead: list[int]  # Ranks whose processes it has seen end.


class Status(Message):
    """A rank has given up a call, because of `failure` or because it was told to."""

    type: Literal["status"] = "status"
    call: int
    step: str
    failure: Failure | None
    worker: WorkerState | None


class Withdrawal(Message):
    """A rank has left a sequence of calls by an exception, and will make none of the rest, up to `call`."""

    type: Literal["withdrawal"] = "withdrawal"
    call: int
    failure: Failure


class Result(Message):
    """A closed round: each rank's body, or None if a decisive offer came first."""

    type: Literal["result"] = "result"
    call: int
    round: int
    bodies: list[str | None]


class Pulse(Message):
    """The referee's heartbeat. `progress` grows whenever any rank makes progress."""

    type: Literal["pulse"] = "pulse"
    progress: int


class Abort(Message):
    """Give up the call and send a `Status`."""

    type: Literal["abort"] = "abort"
    call: int
    stalled: bool


class Verdict(Message):
    """Why a call failed, and what became of the workers. It is the same for all ranks."""

    type: Literal["verdict"] = "verdict"
    call: int
    failures: tuple[Failure, ...]
    workers: dict[int, WorkerState]
    fatal: bool  # A rank has died, so no later call can work.
    absent: tuple[int, ...] = ()  # Ranks that were waited for in vain. They may yet come back.


ToReferee = Offer | Beat | Status | Withdrawal
ToRank = Result | Pulse | Abort | Verdict
TO_REFEREE: TypeAdapter[ToReferee] = TypeAdapter(Annotated[ToReferee, Field(discriminator="type")])
TO_RANK: TypeAdapter[ToRank] = TypeAdapter(Annotated[ToRank, Field(discriminator="type")])
