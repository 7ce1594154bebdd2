"""Windows for other GPUs of the same host, through CUDA IPC."""

import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress

from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Device, Stream
from checkpoint_engine.devices.nixl import ReadError
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.transports.pull.window import TRAILER_BYTES, Export, Window

_STREAMS = 4  # Reads take these in turn, so that several peers are read at once.


def _socket_name(stamp: int) -> str:
    return f"\0checkpoint-engine-window-{stamp:x}"


class IpcWindow(Window):
    """A window for CUDA IPC, which tracks its readers so that it is not freed while one has it open.

    CUDA does not tell who has the memory open. So a reader connects to the window's Unix socket before it opens the
    memory, and disconnects after closing it, or by dying.
    """

    is_kept = False  # The trainer and the engine want that memory back.
    is_read_by_replicas = False

    def __init__(self, device: Device, nbytes: int) -> None:
        with ExitStack() as cleanup:
            buffer = cleanup.enter_context(closing(device.allocate(TRAILER_BYTES + nbytes)))
            super().__init__(device, buffer.memory)
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(_socket_name(self.stamp))
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._streams = [device.new_stream() for _ in range(_STREAMS)]
            self._cleanup = cleanup.pop_all()
        self.export = Export(stamp=self.stamp, nbytes=len(buffer.memory), handle=buffer.handle)
        self._readers: list[socket.socket] = []
        self._opened: dict[int, tuple[Tensor, ExitStack]] = {}  # By stamp.
        self._prepared = 0

    def _open(self, source: Export) -> Tensor:
        if source.handle is None or source.handle.nbytes != source.nbytes:
            raise ProtocolError("the ring is not one for CUDA IPC")
        if source.stamp not in self._opened:
            with ExitStack() as cleanup:
                try:
                    cleanup.enter_context(socket.socket(socket.AF_UNIX)).connect(_socket_name(source.stamp))
                    memory = cleanup.enter_context(closing(self._device.open(source.handle))).memory
                except (OSError, ResourceError) as error:
                    raise ReadError(f"its ring cannot be opened: {error}") from None
                self._opened[source.stamp] = memory, cleanup.pop_all()
        return self._opened[source.stamp][0]

    def _prepare(self, source: Export, sources: Ints, targets: Ints, nbytes: Ints) -> "_Copies":
        theirs, rows = self._open(source), zip(sources.tolist(), targets.tolist(), nbytes.tolist(), strict=True)
        self._prepared += 1
        pairs = [(self._memory[to : to + length], theirs[at : at + length]) for at, to, length in rows]
        return _Copies(self._streams[self._prepared % _STREAMS], pairs)

    def forget(self, kept: Collection[Export] = ()) -> None:
        with ExitStack() as cleanup:  # Closing a mapping waits for the copies that read it.
            for stamp in self._opened.keys() - {export.stamp for export in kept}:
                cleanup.enter_context(self._opened.pop(stamp)[1])

    def withdraw(self) -> bool:
        self._listener.shutdown(socket.SHUT_RD)  # From now on connections are refused, and waiting ones stay.
        with suppress(OSError):
            while True:
                self._readers.append(self._cleanup.enter_context(self._listener.accept()[0]))
        self._readers = [reader for reader in self._readers if _is_connected(reader)]
        return not self._readers

    def close(self) -> None:
        with self._cleanup:
            self.forget()


def _is_connected(reader: socket.socket) -> bool:
    try:
        return bool(reader.recv(1, socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)


class _Copies:
    """A `Read` between GPUs."""

    def __init__(self, stream: Stream, pairs: list[tuple[Tensor, Tensor]]) -> None:
        self._stream, self._pairs = stream, pairs
        self._is_done: Callable[[], bool] = lambda: True

    def start(self) -> None:
        for target, source in self._pairs:  # A plain copy can use a copy engine, which a batched one cannot.
            self._stream.copy(target, source)
        self._is_done = self._stream.mark()

    def is_done(self) -> bool:
        return self._is_done()

    def release(self) -> None:
        self._pairs = []
