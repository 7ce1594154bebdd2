"""The file of `ParameterServer(metas_file=...)`. A thread writes it, since a shared file system can be slow."""

import logging
import os
import secrets
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.errors import CheckpointEngineError, UsageError
from checkpoint_engine.replication.metas import (
    Location,
    Metas,
    Notice,
    NoticeError,
    is_url,
    read_metas,
    write_metas,
    write_notice,
)

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_RENEW_S = 1.0
_CLOSE_S = 5.0


class MetasFile:
    """Keeps a file up to date with the newest metas, or with a notice that engines should start empty.

    With neither, the file is removed. Content that is replaced before the thread can write it is skipped.
    """

    def __init__(self, path: Location) -> None:
        """Raises unless the file can be written. It removes the metas that an earlier job has left there."""
        if not isinstance(path, str | os.PathLike) or is_url(path):
            raise UsageError(f"metas_file must be the path of a file, not {path!r}")
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._take_over()
        self._changed = threading.Condition()
        self._notice = Notice(job=secrets.token_hex(8))
        self._wanted: Metas | Notice | None = None
        self._written: Metas | Notice | None = None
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

    def _read(self) -> Metas | Notice | None:
        try:
            return Metas.parse(read_metas(self._path))
        except NoticeError as error:
            return error.notice
        except CheckpointEngineError:
            return None

    def name(self, metas: Metas | None, else_notice: bool) -> None:
        """Have the file hold these metas soon. With None it gets the notice, or is removed. This call never waits."""
        with self._changed:
            self._wanted = metas or (self._notice if else_notice else None)
            self._changed.notify()

    def _keep_current(self) -> None:
        last_trouble = None
        while True:
            with self._changed:
                renew_s = _RENEW_S if self._written is self._notice else None
                self._changed.wait_for(lambda: self._wanted is not self._written or self._is_closing, renew_s)
                wanted, is_closing = self._wanted, self._is_closing
            try:
                if wanted is None:
                    self._remove()
                elif isinstance(wanted, Metas):
                    write_metas(self._path, wanted.plain)
                else:
                    self._renew_notice()
                self._written, last_trouble = wanted, None
            except (OSError, UsageError) as error:
                if str(error) != last_trouble:
                    logger.error("cannot write metas_file, from which new engines start. Retrying: %s", error)
                last_trouble = str(error)
                with suppress(OSError):  # On a full disk, the file must not go on naming an older version.
                    self._remove()
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closing, _RETRY_S)
            if is_closing:
                return

    def _renew_notice(self) -> None:
        if self._written is not self._notice:
            write_notice(self._path, self._notice)
        elif isinstance(found := self._read(), Notice) and self._is_own(found):
            write_notice(self._path, found.model_copy(update={"renewals": found.renewals + 1}))

    def _remove(self) -> None:
        if self._written is not None:
            if (found := self._read()) is None or self._is_own(found):
                self._path.unlink(missing_ok=True)
            self._written = None

    def _is_own(self, found: Metas | Notice) -> bool:
        """Whether this job wrote the file's content. What a later job has written must not be removed."""
        if isinstance(found, Notice):
            return found.job == self._notice.job
        return isinstance(self._written, Metas) and found.secret == self._written.secret

    def close(self) -> None:
        """Remove the file, since metas are of no use without their job."""
        with self._changed:
            self._wanted, self._is_closing = None, True
            self._changed.notify()
        self._thread.join(_CLOSE_S)
