"""What a rank and a remote worker say. The rank speaks for all owners, whose progress it learns in rounds.

A probe:

    worker                  rank
                     <-     Owners
    Probed           ->

A load:

                     <-     Open        [pieces, wants, steps, parts, owners, digests]
    Opened           ->
                     <-     Start       all workers are ready
                     <-     Ready       whenever the worker may do more
    Progress         ->                 whenever it has read more, or can do nothing
    Pulled           ->

A frame that the worker has cached is empty.
"""

from pydantic import NonNegativeInt, PositiveInt

from checkpoint_engine.base.wire import Message
from checkpoint_engine.transports.base import Loaded
from checkpoint_engine.transports.pull.window import Export


class Room(Message):
    """How much memory a worker's ring may take."""

    nbytes: NonNegativeInt


class Wants(Message):
    encoded: list[str]  # In hex.

    @classmethod
    def of(cls, wants: list[bytes]) -> "Wants":
        return cls(encoded=[want.hex() for want in wants])

    @property
    def blobs(self) -> list[bytes]:
        return list(map(bytes.fromhex, self.encoded))


class Owners(Message):
    """Each rank's ring. In a probe there are none if some rank could not offer one."""

    rings: list[Export]


class Probed(Message):
    trouble: str  # Empty if the worker has read from all ranks.


class Open(Message):
    schedule: str  # A key for the frames from `pieces` to `parts`, and for the worker's own choice.
    owners: str  # A key for the frame of that name.
    want: NonNegativeInt  # The position of the worker's want in `wants`.
    bucket_bytes: PositiveInt
    verify: bool
    hashes_on_gpu: bool
    may_keep_ring: bool


class Opened(Message):
    ring: Export | None  # The worker's own ring, or None if other workers cannot read it.


class Start(Message):
    """`replicas` has the rings of the workers that pass steps on to each other, and is empty if this one does not."""

    replicas: list[Export | None]
    position: NonNegativeInt  # This worker's index in `replicas` or, if that is empty, among the rank's workers.


class Ready(Message):
    """How many steps others have finished. For a worker with no replicas, `shares_read` and `read` count all steps."""

    packed: int  # By all owners.
    shares_read: int  # By all living replicas: each has read its own share of the step from the owners.
    read: int  # By all living replicas: each has the whole step.
    lost: list[int]  # The positions of the replicas that were lost.


class Progress(Message):
    """A worker's own counts, as in `Ready`. It sends none after the one that has all steps read."""

    shares_read: int
    read: int
    idle_after: int | None  # If the worker is idle until the next `Ready`, the number of `Ready`s that it has had.


class Pulled(Loaded):
    network_bytes: int
