"""A rank's end of its writer process."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from checkpoint_engine import errors
from checkpoint_engine.base import wire
from checkpoint_engine.devices.host import new_memfd
from checkpoint_engine.errors import PeerDiedError, ResourceError
from checkpoint_engine.saving.writer.job import MAX_FDS, Reply, Verb

_BOOT = """
import sys
sys.path[:] = sys.argv[3:]
from checkpoint_engine.saving.writer.main import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_GRACE_S = 2.0

Wait = Callable[["Writer"], None]
"""Returns when the writer has `news`, or raises."""


class Writer:
    """The kernel kills it when the thread that made it ends."""

    def __init__(self) -> None:
        self.line, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.line.settimeout(_GRACE_S)  # Orders are tiny, so sending one does not wait.
        self._stderr = new_memfd("checkpoint-engine-writer")
        self.started = False
        try:
            with other_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(other_end.fileno()), str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    pass_fds=[other_end.fileno()],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is for the rank, which finishes its saves as it exits.
                )
        except OSError as error:
            self._free()
            raise ResourceError(f"cannot start the writer process: {error}") from error
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def news(self, within_s: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.line, select.POLLIN)
        return bool(poller.poll(within_s * 1000)) or not self.alive

    def order(self, wait: Wait, verb: Verb, blobs: Sequence[bytes] = (), fds: Sequence[int] = ()) -> None:
        """Returns when it has been carried out."""
        with ExitStack() as stack, suppress(ConnectionError):  # Then `finish` tells why.
            files = [stack.enter_context(open(new_memfd("checkpoint-engine-order"), "wb")) for _ in blobs]
            for file, blob in zip(files, blobs, strict=True):
                file.write(blob)
                file.flush()
            left = [*(file.fileno() for file in files), *fds]
            while len(left) > MAX_FDS:
                socket.send_fds(self.line, [b"more"], left[:MAX_FDS])
                del left[:MAX_FDS]
            socket.send_fds(self.line, [verb.encode()], left)
        self.finish(wait)

    def finish(self, wait: Wait) -> None:
        """Wait until it has done what it is doing, which at first is starting."""
        while True:
            wait(self)
            try:
                data = self.line.recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                raise self._death()
            reply = wire.decode(Reply, data)
            if reply.error_type is not None:
                raise getattr(errors, reply.error_type)(reply.error)
            if reply.done:
                self.started = True
                return

    def _death(self) -> Exception:
        code = self._wait()
        how = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exited with {code}"
        )
        said = os.pread(self._stderr, 2000, max(0, os.fstat(self._stderr).st_size - 2000)).decode(errors="replace")
        cause = f"{how}: {said.strip()}".removesuffix(": ")
        if not self.started:
            return ResourceError(f"the writer process failed to start: it {cause}")
        return PeerDiedError(f"the writer process {cause}")

    def _wait(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_GRACE_S)
        return None

    def close(self) -> None:
        self._process.terminate()
        if self._wait() is None:
            self._process.kill()
            self._wait()
        self._free()

    def _free(self) -> None:
        self.line.close()
        os.close(self._stderr)
