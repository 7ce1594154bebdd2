"""What a rank and its writer process tell each other.

A command is a verb and file descriptors; long data goes in memfds. The writer sends a `Reply` when it has started, and
after each command. One save is

    begin     a `SaveSpec`
    layout    the checkpoint's catalogue and pieces      ┐ then both again
    segments  this rank's segments, a batch at a time    ┘ for a delta's base
    prepare   rank 0: check and lock the folder, and make the empty files
    write     write this rank's pieces, and sync them
    commit    rank 0, given the outline: write the headers, and rename the index into place
    end       unlock the folder, and unmap the segments

After a failure, a new writer is told `begin` and `clear`, which removes what the save left.
"""

import os
from pathlib import Path
from typing import Literal

from checkpoint_engine.base import wire
from checkpoint_engine.errors import Failure

MAX_FDS = 200  # In one command.
MAX_REPLY_BYTES = 1 << 18

Verb = Literal["begin", "layout", "segments", "prepare", "write", "commit", "clear", "end"]


class SaveSpec(wire.Message):
    """What the ranks have agreed to save, and where, as one rank's writer needs it."""

    folder: str  # As `os.fsencode` has it, in hex: a path need not be valid Unicode.
    extra_files: list[str]  # Likewise.
    token: str  # Tells this save from all others.
    rank: int
    world_size: int
    version: str
    base: str | None  # For a delta, the version of its base.
    shard_bytes: int

    @property
    def path(self) -> Path:
        return decode_path(self.folder)

    @property
    def tag(self) -> str:
        """A string that is in each file's name, so that a save never overwrites a file of the previous save."""
        return f"{''.join(filter(str.isalnum, self.version))[:8]}-{self.token}"


def encode_path(path: Path) -> str:
    return os.fsencode(path).hex()


def decode_path(text: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(text)))


class Reply(wire.Message):
    done: bool  # False for a heartbeat, which only shows that the writer is making progress.
    failure: Failure | None = None


class CatalogueHeader(wire.Message):
    names: list[str]
    dtypes: list[str]  # By code.


class PiecesHeader(wire.Message):
    first_segment: int  # The layout's number for this rank's first segment.
