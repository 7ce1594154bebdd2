"""The writer process. It does all of a save's I/O, and imports neither torch nor the caller's script."""

import ctypes
import os
import signal
import socket
import sys
import time
import traceback

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.errors import CheckpointEngineError, RemoteError, ResourceError, UsageError
from checkpoint_engine.saving.writer.delta_file import Delta
from checkpoint_engine.saving.writer.job import MAX_FDS, Job, Progress, Reply, Tensors
from checkpoint_engine.saving.writer.staging import Staging
from checkpoint_engine.saving.writer.whole import Whole

_PR_SET_PDEATHSIG = 1


class _Save:
    def __init__(self, fds: list[int], progress: Progress) -> None:
        self._job = wire.decode(Job, _read(fds[0]))
        self._staging = Staging(self._job)
        self._progress = progress
        self._held: list[Tensors] = []  # The checkpoint, then its base.
        self._contents: Whole | Delta | None = None

    def obey(self, verb: str, fds: list[int]) -> None:
        staging = self._staging
        if verb == "hold":
            self._held.append(Tensors(_read(fds[0]), _read(fds[1]), fds[2:]))
        elif verb == "prepare":
            self.contents.check()
            staging.prepare()
            self.contents.prepare()
        elif verb == "write":
            if not staging.new.is_dir():
                raise UsageError(
                    f"{self._job.path} is not the folder that rank 0 is saving to: "
                    "all ranks must name the same one, on a file system that they share"
                )
            self.contents.write()
        elif verb == "commit":
            staging.commit(self.contents.files, self.contents.finish(), _read(fds[0]))
        elif verb == "clear":
            staging.clear()

    @property
    def contents(self) -> Whole | Delta:
        if self._contents is None:
            job, held, folder = self._job, self._held, self._staging.new
            if job.base is None:
                self._contents = Whole(job, held[0], folder, self._progress)
            else:
                self._contents = Delta(job, held[0], held[1], folder, self._progress)
        return self._contents

    def close(self) -> None:
        self._staging.close()


def main(fd: int, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        sys.exit("its parent has exited")
    line, told_at = socket.socket(fileno=fd), 0.0

    def progress() -> None:
        nonlocal told_at
        if time.monotonic() - told_at > TICK_S:
            told_at = time.monotonic()
            line.send(Reply(done=False).encode())

    line.send(Reply(done=True).encode())
    save = None
    while order := _receive(line):
        verb, fds = order
        reply = Reply(done=True)
        try:
            if verb == "begin":
                save = _Save(fds, progress)
            elif verb == "end" and save is not None:
                save.close()
                line.send(reply.encode())
                save = None  # Unmapping takes a while, and nobody need wait for it.
                continue
            elif save is not None:
                save.obey(verb, fds)
        except Exception as error:
            reply = _report(error)
        for received in fds:
            os.close(received)
        line.send(reply.encode())


def _receive(line: socket.socket) -> tuple[str, list[int]] | None:
    fds: list[int] = []
    while True:
        verb, more, flags, _ = socket.recv_fds(line, 64, MAX_FDS)
        if flags & socket.MSG_CTRUNC:
            sys.exit("it may not open as many files as the checkpoint has segments")
        fds += more
        if verb != b"more":
            return (verb.decode(), fds) if verb else None


def _read(fd: int) -> bytes:
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


def _report(error: Exception) -> Reply:
    if isinstance(error, OSError):
        error = ResourceError(f"{error.filename}: {error.strerror}" if error.filename else error)
    elif not isinstance(error, CheckpointEngineError):
        error = RemoteError(f"the writer raised:\n{traceback.format_exc()}")
    return Reply(done=True, error_type=type(error).__name__, error=str(error)[-8000:].encode(errors="replace").decode())
