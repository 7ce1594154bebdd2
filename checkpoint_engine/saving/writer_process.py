"""A rank's end of its writer process."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from checkpoint_engine.base import wire
from checkpoint_engine.devices.host import new_memfd
from checkpoint_engine.errors import PeerDiedError, RemoteError, ResourceError
from checkpoint_engine.saving.messages import MAX_REPLY_BYTES, Reply, Verb

_BOOT = """
import sys
sys.path[:] = sys.argv[3:]
from checkpoint_engine.saving.writer.main import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_GRACE_S = 2.0
# Schedulers send these to every process of a job. It is for the rank to decide whether to finish its saves first.
_WARNING_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM),
)

Wait = Callable[["WriterProcess"], None]
"""Returns when the writer `has_replied`, or raises."""


class WriterProcess:
    """Starts the process that writes a rank's files, and sends it commands.

    The process does not heed the signals that ask a job to stop. It ends by `close`, or the kernel kills it when the
    thread that started it ends.
    """

    def __init__(self) -> None:
        self._socket, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_GRACE_S)  # Commands are tiny, so sending one does not wait.
        self._stderr = new_memfd("checkpoint-engine-writer")
        self.started = False
        try:
            with other_end, _blocked(_WARNING_SIGNALS):  # It inherits the mask, and so is safe from its first moment.
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(other_end.fileno()), str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    pass_fds=[other_end.fileno()],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
        except OSError as error:
            self._free()
            raise ResourceError(f"cannot start the writer process: {error}") from error
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fileno(self) -> int:
        """A descriptor that is readable when the writer has replied."""
        return self._socket.fileno()

    def has_replied(self, within_s: float = 0) -> bool:
        """Whether the writer has sent a reply or has died."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(within_s * 1000)) or not self.alive

    def execute(self, wait: Wait, verb: Verb, blobs: Sequence[bytes] = (), fds: Sequence[int] = ()) -> None:
        """Send a command, and return when it has been carried out."""
        with ExitStack() as stack, suppress(ConnectionError):  # Then `finish` tells why.
            files = [stack.enter_context(open(new_memfd("checkpoint-engine-command"), "wb")) for _ in blobs]
            for file, blob in zip(files, blobs, strict=True):
                file.write(blob)
                file.flush()
            socket.send_fds(self._socket, [verb.encode()], [*(file.fileno() for file in files), *fds])
        self.finish(wait)

    def finish(self, wait: Wait) -> None:
        """Wait until the writer has finished its current command or, before the first command, has started."""
        while True:
            wait(self)
            try:
                data = self._socket.recv(MAX_REPLY_BYTES)
            except OSError:
                data = b""
            if not data:
                raise self._death()
            reply = wire.decode(Reply, data)
            if reply.failure is not None:
                raise reply.failure.as_error() from RemoteError(f"in the writer process:\n{reply.failure.traceback}")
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
        """Kill the writer. The folder is consistent at every moment, so no graceful shutdown is needed."""
        self._process.kill()
        self._wait()
        self._free()

    def _free(self) -> None:
        self._socket.close()
        os.close(self._stderr)


@contextmanager
def _blocked(signals: Sequence[int]) -> Iterator[None]:
    """Block these signals on this thread only. Other threads still receive them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
