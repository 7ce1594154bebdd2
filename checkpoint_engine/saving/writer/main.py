"""The writer process. It does all of a save's I/O, and imports neither torch nor the caller's script."""

import ctypes
import os
import signal
import socket
import sys
import time
from functools import cached_property

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.descriptors import out_of_descriptors, reserve_descriptors
from checkpoint_engine.errors import Failure, ResourceError, UsageError
from checkpoint_engine.saving.messages import MAX_FDS, Reply, SaveSpec
from checkpoint_engine.saving.writer.delta import DeltaWriter
from checkpoint_engine.saving.writer.files import Heartbeat
from checkpoint_engine.saving.writer.mapped import MappedCheckpoint
from checkpoint_engine.saving.writer.shards import ShardWriter
from checkpoint_engine.saving.writer.staging import StagedFolder

_PR_SET_PDEATHSIG = 1


class Save:
    """The state of one save in the writer, from `begin` to `end`. `saving/messages.py` lists the commands."""

    def __init__(self, fds: list[int], heartbeat: Heartbeat) -> None:
        self.spec = wire.decode(SaveSpec, _read(fds[0]))
        self._folder = StagedFolder(self.spec)
        self._heartbeat = heartbeat
        self._checkpoints: list[MappedCheckpoint] = []  # The one to save, then its base.

    def execute(self, verb: str, fds: list[int]) -> None:
        folder = self._folder
        if verb == "layout":
            self._checkpoints.append(MappedCheckpoint(*map(_read, fds)))
        elif verb == "segments":
            self._checkpoints[-1].map_segments(fds)
        elif verb == "prepare":
            writer = self._writer  # It may refuse the checkpoint, so it comes before any change to the folder.
            folder.prepare()
            if isinstance(writer, ShardWriter):
                writer.create_files()
        elif verb == "write":
            if not folder.new.is_dir():
                raise UsageError(
                    f"{self.spec.path} is not the folder that rank 0 is saving to: "
                    "all ranks must name the same one, on a file system that they share"
                )
            self._writer.write()
        elif verb == "commit":
            folder.commit(self._writer.files, self._writer.finish(), _read(fds[0]))
        elif verb == "clear":
            folder.clear()
        elif verb == "end":
            folder.close()

    @cached_property
    def _writer(self) -> ShardWriter | DeltaWriter:
        checkpoint, folder = self._checkpoints[0], self._folder.new
        if self.spec.base is None:
            return ShardWriter(self.spec, checkpoint, folder, self._heartbeat)
        return DeltaWriter(self.spec, checkpoint, self._checkpoints[1], folder, self._heartbeat)


def main(fd: int, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        sys.exit("its parent has exited")
    rank, told_at = socket.socket(fileno=fd), 0.0

    def heartbeat() -> None:
        nonlocal told_at
        if time.monotonic() - told_at > TICK_S:
            told_at = time.monotonic()
            rank.send(Reply(done=False).encode())

    reserve_descriptors(MAX_FDS)
    rank.send(Reply(done=True).encode())
    save = None
    while True:
        data, fds, flags, _ = socket.recv_fds(rank, 64, MAX_FDS)
        if not (verb := data.decode()):
            return
        failure = None
        try:
            if flags & socket.MSG_CTRUNC:
                raise out_of_descriptors("the writer cannot take the checkpoint's segments")
            if verb == "begin":
                save = Save(fds, heartbeat)
            elif save is not None:
                save.execute(verb, fds)
        except Exception as error:
            failure = Failure.caught(_plain(error), save.spec.rank if save else 0, "rank", verb)
        for received in fds:
            os.close(received)
        rank.send(Reply(done=True, failure=failure).encode())
        if verb == "end":
            save = None  # After the reply: unmapping takes a while, and nobody need wait for it.


def _read(fd: int) -> bytes:
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


def _plain(error: Exception) -> Exception:
    """Turn an `OSError` into a `ResourceError` that names the file."""
    if not isinstance(error, OSError):
        return error
    return ResourceError(f"{error.filename}: {error.strerror}" if error.filename else error)
