"""What a rank and its paired worker say during a load.

worker                  rank
                 <-     Open        [table, checks]
Opened           ->                 repeated while the worker needs descriptors of memory
                 <-     Filled      one for each bucket; several may be outstanding
Taken            ->
                 <-     Release
Released         ->

A table that the worker has cached is an empty frame.
"""

from pydantic import Field, NonNegativeInt

from checkpoint_engine.base.wire import Message
from checkpoint_engine.devices.interface import Handle
from checkpoint_engine.transports.mappings import MAX_DESCRIPTORS


class Open(Message):
    table: str
    memories: dict[int, Handle]
    verify: bool


class Opened(Message):
    """The worker has all memory open, unless it is `lacking` some, whose descriptors the rank must send to `inbox`."""

    lacking: list[int] = Field(default=[], max_length=MAX_DESCRIPTORS)
    inbox: str = Field(default="", pattern="^([0-9a-f]{8})?$")


class Filled(Message):
    index: NonNegativeInt


class Taken(Message):
    """When a bucket was loaded, by `time.perf_counter`, which the processes of a host share."""

    start: float
    end: float


class Release(Message):
    pass


class Released(Message):
    pass
