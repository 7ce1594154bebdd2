"""What a rank and a remote worker say. The worker moves the bytes itself, so the rank only keeps it in step.

worker                  rank
                 <-     Fetch       [pieces, cuts]
Introduction     ->                 these two only if the workers `meet`
                 <-     Company     the ranks have exchanged all introductions
Fetched          ->                 a prefetch ends here
                 <-     Start       all workers have fetched
Loaded           ->

Pieces that the worker has cached are an empty frame.
"""

from pydantic import Field

from checkpoint_engine.base.process import Process
from checkpoint_engine.base.wire import Message
from checkpoint_engine.devices.interface import SegmentRef
from checkpoint_engine.replication.metas import Metas


class Place(Message):
    """A process and its host: enough to tell whether another process can open its memory."""

    host: str
    process: Process


class MirrorRef(Message):
    """A mirror, as other workers on its host can find it."""

    holder: Place
    fd: int
    key: str
    cells: str  # The key of its layout.
    born: float


class Fetch(Message):
    """Where a remote worker finds the checkpoint."""

    metas: Metas
    ranks: list[Place]
    segments: list[SegmentRef]
    serial: int  # It grows whenever the job delivers another checkpoint.
    may_map: bool
    verify: bool
    meet: bool  # False in a load whose workers have all prefetched.


class Introduction(Message):
    """What other workers must know of one, to share its mirror or to fetch from it."""

    worker: str
    mirror: MirrorRef | None = None  # None if the worker maps all that it wants.
    blocks: str = ""  # Equal for workers that need the same blocks.
    endpoint: str | None = None  # Where it serves those to other hosts.


class Company(Message):
    """The other workers that one worker can share with.

    A peer needs the same blocks on another host, and is listed under that host's id.
    """

    crowd: int = 1  # How many workers fetch now, on all hosts.
    mirrors: list[MirrorRef] = Field(default_factory=list)  # Of the workers on its host, oldest first.
    fetching: dict[str, str] = Field(default_factory=dict)  # The endpoints of the peers that fetch it now.
    holding: dict[str, str] = Field(default_factory=dict)  # Those of the peers that fetched it earlier.


class Fetched(Message):
    network_bytes: int


class Start(Message):
    pass
