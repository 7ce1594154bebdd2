"""The file of `ParameterServer(metas_file=...)`. A thread writes it, since a shared file system can be slow."""

import logging
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.errors import CheckpointEngineError, UsageError
from checkpoint_engine.replication.metas import Location, Metas, is_url, read_metas, write_metas

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_CLOSE_S = 5.0


class MetasFile:
    """Holds the metas that it was last given, or is absent. Those that are replaced before their turn are skipped."""

    def __init__(self, path: Location) -> None:
        """Raises unless the file can be written. It removes the metas that an earlier job has left there."""
        if not isinstance(path, str | os.PathLike) or is_url(path):
            raise UsageError(f"metas_file must be the path of a file, not {path!r}")
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._take_over()
        self._changed = threading.Condition()
        self._wanted: Metas | None = None
        self._written: Metas | None = None
        self._is_closing = False
        self._thread = start_loop("metas-file", self._keep_current)

    def _take_over(self) -> None:
        path = self._path
        try:
            if path.exists() and not (path.is_file() and (not path.stat().st_size or self._read())):
                raise UsageError(f"metas_file={str(path)!r} exists, and is no file of metas: choose another path")
            tempfile.NamedTemporaryFile(prefix=f".{path.name}.", dir=path.parent).close()
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write metas_file={str(path)!r}: {error.strerror}") from error

    def _read(self) -> Metas | None:
        try:
            return Metas.parse(read_metas(self._path))
        except CheckpointEngineError:
            return None

    def name(self, metas: Metas | None) -> None:
        """Have the file hold these metas soon, or with None have it removed. It never waits for the file system."""
        with self._changed:
            self._wanted = metas
            self._changed.notify()

    def _keep_current(self) -> None:
        last_trouble = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted is not self._written or self._is_closing)
                wanted, is_closing = self._wanted, self._is_closing
            try:
                if wanted is None:
                    self._remove()
                else:
                    write_metas(self._path, wanted.plain)
                self._written, last_trouble = wanted, None
            except (OSError, UsageError) as error:
                if str(error) != last_trouble:
                    logger.error("new engines cannot start from the newest version, so this is tried again: %s", error)
                last_trouble = str(error)
                with suppress(OSError):  # On a full disk, the file must not go on naming an older version.
                    self._remove()
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closing, _RETRY_S)
            if is_closing:
                return

    def _remove(self) -> None:
        """A job that has succeeded this one may have written its own metas there, which stay."""
        if self._written is not None:
            if (found := self._read()) is None or found.secret == self._written.secret:
                self._path.unlink(missing_ok=True)
            self._written = None

    def close(self) -> None:
        """Remove the file, since metas are of no use without their job."""
        with self._changed:
            self._wanted, self._is_closing = None, True
            self._changed.notify()
        self._thread.join(_CLOSE_S)
