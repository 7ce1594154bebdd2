"""What a rank and a remote worker say. The worker moves the bytes itself, so the rank only keeps it in step.

worker                  rank
                 <-     Fetch       [pieces]
Fetched          ->                 a prefetch ends here
                 <-     Start       all workers have fetched
Loaded           ->

Pieces that the worker has cached are an empty frame.
"""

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
    born: float


class Fetch(Message):
    """Where a remote worker finds the checkpoint."""

    metas: Metas
    ranks: list[Place]
    segments: list[SegmentRef]
    mirrors: list[MirrorRef]  # Of the workers on its host, oldest first.
    serial: int  # It grows whenever the job delivers another checkpoint.
    may_map: bool
    verify: bool


class Fetched(Message):
    network_bytes: int


class Start(Message):
    pass
