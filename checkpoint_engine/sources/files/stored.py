"""What indexing a checkpoint on disk gives, whatever its format: open files, and the pieces that lie in them."""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.descriptors import keep_spare_descriptors, out_of_descriptors
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.holdings import Kind
from checkpoint_engine.layout.regions import Region


class OpenFile:
    """A file held open, so that it stays the same file if its path is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO must not wait for a writer.
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise out_of_descriptors(f"cannot open {path}") from error
            # A file's extension is all letters, unlike the end of a model's name such as "Qwen/Qwen3-0.6B".
            may_be_a_models_name = error.errno == errno.ENOENT and not path.suffix.lstrip(".").isalpha()
            advice = (
                ". A source must be on disk: download a hub's model first, and pass its folder" * may_be_a_models_name
            )
            raise SourceError(f"{path}: {error.strerror}{advice}") from error
        keep_spare_descriptors(self.fd)
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            self.close()
            raise SourceError(f"{path}: not a regular file")
        self.stamp = self.current_stamp()

    @property
    def nbytes(self) -> int:
        return self.stamp[0]

    @property
    def alias(self) -> str:
        """A path that always names this open file, for libraries that take no descriptor."""
        return f"/proc/self/fd/{self.fd}"

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    def restamp(self) -> None:
        """Accept the file's new modification time. A new size still counts as a change."""
        if self.fd >= 0:
            self.stamp = self.nbytes, self.current_stamp()[1]

    @property
    def changed(self) -> bool:
        return self.current_stamp() != self.stamp

    def check_unchanged(self) -> None:
        if self.changed:
            raise SourceError(
                f"{self.path} was rewritten or truncated in place after it was registered. "
                "Register it again; to replace a file safely, write a new one and rename it"
            )

    def read_into(self, target: memoryview, offset_bytes: int) -> None:
        while len(target):
            try:
                count = os.preadv(self.fd, [target], offset_bytes)
            except OSError as error:
                raise SourceError(f"{self.path}: {error.strerror}") from error
            if not count:
                raise SourceError(f"{self.path} was truncated while it was being read")
            target, offset_bytes = target[count:], offset_bytes + count

    def read(self, offset_bytes: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self.read_into(memoryview(data), offset_bytes)
        return data

    def unlink(self) -> None:
        """Remove the path, unless it has come to name another file."""
        try:
            if os.path.samestat(self.path.stat(), os.fstat(self.fd)):
                self.path.unlink()
        except FileNotFoundError:
            pass  # Another rank was given the same file, and has removed it.
        except OSError as error:
            raise SourceError(f"cannot remove {self.path}: {error.strerror}") from error

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class SavedDigest(NamedTuple):
    """What `save` recorded of one region of a tensor: the xxh3-64 of its bytes in row-major order."""

    tensor: str  # Its name in the file.
    region: Region
    digest: str


class StoredPiece(NamedTuple):
    """A piece of a tensor in a file. Its bytes lie dense at `offset_bytes`, unless it has a `fill` or a `chain`."""

    name: str
    kind: Kind
    file: OpenFile
    offset_bytes: int
    nbytes: int
    # `fill(target, start)` copies the region at `start` in the piece into `target`.
    fill: Callable[[Tensor, tuple[int, ...]], object] | None = None
    # Set if `save` wrote the piece. The digests' regions tile it.
    digests: Callable[[], list[SavedDigest]] | None = None
    # For a piece that is rebuilt from a base and deltas: that chain, and the tensor's name in it.
    chain: "tuple[Rebuilder, str] | None" = None
    placed: bool = False  # Whether the file marks the piece as a shard, and gives its offset.

    @property
    def region(self) -> Region:
        return Region(self.kind.start, self.kind.size)

    @property
    def dense(self) -> bool:
        return self.fill is None and self.chain is None


class Read(NamedTuple):
    """A region of a stored piece, and where to put it.

    A tensor may have any dtype, strides and device. A memoryview takes the bytes of a dense piece as they are. With
    no target, the region is only checked against its digests.
    """

    stored: StoredPiece
    region: Region
    target: Tensor | memoryview | None


class Rebuilder(Protocol):
    def rebuild(self, reads: Mapping[str, list[Read]], progress: Progress, verify: bool) -> None:
        """Carry out these reads of its tensors. They come together, since one patch covers many tensors."""


class Index(NamedTuple):
    """The contents of one file, folder, or chain of deltas."""

    tensors: list[StoredPiece]  # In the file's order.
    outline: Mapping[str, Any] = {}
    version: str | None = None
    divisible: bool = False  # Whether ranks that name the same path each read only a share.
    complete_save: bool = False  # Whether `tensors` are all that `save` wrote of that version.
