"""Write files so that they survive a crash."""

import ctypes
import errno
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkpoint_engine.formats.saved import FORMAT, KEY
from checkpoint_engine.saving.messages import SaveSpec

Heartbeat = Callable[[], None]
"""Tells the rank that the writer is making progress."""

_FLUSH_BYTES = 16 << 20
_BEHIND = 64  # Flushes that may be under way. Waiting for older ones keeps the last sync short.
_WAIT_BEFORE, _WRITE = 1, 2
_LOST = (errno.EIO, errno.ENOSPC, errno.EDQUOT)

_sync_file_range = ctypes.CDLL(None, use_errno=True).sync_file_range
_sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class FileWriter:
    """Writes at offsets in an open file, and has the disk start on the data meanwhile, so that fsync is short."""

    def __init__(self, fd: int, heartbeat: Heartbeat) -> None:
        self.fd = fd
        self._heartbeat = heartbeat
        self._unflushed = 0
        self._flushes = 0

    def write(self, data: Any, offset_bytes: int) -> None:
        left = memoryview(data)
        self._unflushed += max(len(left), 4096)
        while left:
            count = os.pwrite(self.fd, left, offset_bytes)
            left, offset_bytes = left[count:], offset_bytes + count
        if self._unflushed >= _FLUSH_BYTES:
            self._unflushed, self._flushes = 0, self._flushes + 1
            flags = _WRITE if self._flushes % _BEHIND else _WAIT_BEFORE | _WRITE
            # `sync_file_range` is only a hint, but a write error that it reports is not reported again by fsync.
            if _sync_file_range(self.fd, 0, 0, flags) and (code := ctypes.get_errno()) in _LOST:
                raise OSError(code, os.strerror(code))
            self._heartbeat()


@contextmanager
def writing(path: Path, heartbeat: Heartbeat = lambda: None, create: bool = True) -> Iterator[FileWriter]:
    """Open a file for writing, and fsync it when the block ends."""
    fd = os.open(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL if create else 0), 0o666)
    try:
        yield FileWriter(fd, heartbeat)
        os.fsync(fd)
        heartbeat()
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(fd)


def write_file(path: Path, data: bytes) -> None:
    with writing(path) as file:
        file.write(data, 0)


def sync_folders(*folders: Path) -> None:
    for folder in folders:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # File systems that do not sync folders return EINVAL.
                raise
        finally:
            os.close(fd)


def compact(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"))


def header(spec: SaveSpec, metadata: Mapping[str, str], entries: Mapping[str, Any], multiple_bytes: int) -> bytes:
    """What comes before the data in a safetensors file."""
    ours = {"format": str(FORMAT), "version": spec.version, **metadata}
    text = compact({"__metadata__": {"format": "pt", **{f"{KEY}.{k}": v for k, v in ours.items()}}, **entries}).encode()
    text += b" " * (-(8 + len(text)) % multiple_bytes)
    return len(text).to_bytes(8, "little") + text
