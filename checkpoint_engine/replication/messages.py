"""What a joining rank asks of a source rank. Each request but `renew` and `release` gets one reply, in order."""

from enum import IntEnum
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from checkpoint_engine.base import wire
from checkpoint_engine.devices.nixl import Contact

PROTOCOL = 2
MAX_REQUEST_BYTES = 1 << 20


class RequestHead(wire.Message):
    """What every release can read of a request."""

    protocol: int = PROTOCOL
    secret: str = Field(repr=False)


class Extent(NamedTuple):
    """A block's place among the row-major bytes of one of the source's pieces: some runs at even distances."""

    piece: int
    offset: int
    run_bytes: int
    runs: int
    pitch_bytes: int  # From the start of one run to that of the next.

    @property
    def nbytes(self) -> int:
        return self.run_bytes * self.runs


class BlockRequest(RequestHead):
    """A request to a source rank. `release` ends the lease that it names, and other verbs take or renew it."""

    verb: Literal["hold", "describe", "read", "renew", "release"]
    key: tuple[str, str, str]  # Name, version and layout.
    lease: str | None  # None holds the checkpoint only while this request is worked on.
    nixl: bool = False  # Whether the joiner can read whole blocks through NIXL.
    blocks: list[Extent] = Field(default_factory=list)
    bases: list[int | None] = Field(default_factory=list)  # The digest of what the joiner holds of each block.
    patch_share: float = 1  # The largest patch that is welcome, as a share of the blocks that it covers.
    whole: bool = True  # False if the joiner gets whole blocks from a peer.


class Encoding(IntEnum):
    """How a block travels."""

    SAME = 0
    PATCHED = 1
    WHOLE = 2
    NO_BASE = 3  # Whole, because the source does not hold the joiner's base.


class ReplyHead(wire.Message):
    """What every release can read of a reply."""

    refusal: str | None = None


class Reply(ReplyHead):
    """The first frame of a reply.

    For `describe`, two frames follow. For `read`, the patch follows, and then each whole block that was asked for,
    unless there are `addresses`.
    """

    checksum: str = ""  # Of the frames of a description.
    digests: list[int] = Field(default_factory=list)
    forms: list[Encoding] = Field(default_factory=list)  # Each block's encoding. The protocol fixes the name.
    agent: Contact | None = None  # The NIXL agent that has the whole blocks, at `addresses`.
    addresses: list[NonNegativeInt] = Field(default_factory=list)
