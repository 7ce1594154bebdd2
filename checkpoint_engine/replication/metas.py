"""Metas: all that another job needs to fetch a checkpoint. They hold a secret."""

import errno
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, ValidationError

from checkpoint_engine.base import http, wire
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.errors import ProtocolError, RemoteError, UsageError
from checkpoint_engine.layout.adapters import MergeMark

FORMAT = 1
ROUTE = "/v1/metas"

Location = str | os.PathLike[str]
"""A file, or a service's URL."""

_Endpoint = Annotated[str, Field(pattern=r"^tcp://([0-9.]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}$")]


class NoMetasError(RemoteError):
    """The file or the service has no metas yet."""


class Notice(wire.Message):
    """What a `metas_file` holds while its job has no version to start from, but would update an engine that was up."""

    checkpoint_engine_notice: str = "this job has no version to start from, so new engines start empty"
    job: str  # A random id.
    renewals: int = 0  # It grows while the job lives, which tells its notice from a dead job's.


class NoticeError(NoMetasError):
    """The file has a notice in place of metas."""

    def __init__(self, text: str, notice: Notice | None = None) -> None:
        super().__init__(text)
        self.notice = notice


class Metas(wire.Message):
    """Which checkpoint it is, where its ranks listen, and the secret that they ask for."""

    checkpoint_engine_metas: int = FORMAT
    name: str
    version: str
    label: str | None = None  # The `version=` under which it was published.
    mark: MergeMark | None = None
    layout: str
    total_bytes: NonNegativeInt
    ranks: list[_Endpoint | None] = Field(fail_fast=True)  # None where a rank has registered nothing.
    secret: str = Field(repr=False)
    # The rest is for an engine that starts from them, and only a `metas_file` has it.
    check_finite: bool | None = None  # False if it was published with `check_finite=False`.
    only: list[str] | None = None  # After an update with `only=`: the tensors that it delivered,
    base: "Metas | None" = None  # the weights that they go on top of,
    content: dict[str, Any] | None = None  # and the `Content` of a worker that has it all.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.version, self.layout

    @property
    def owners(self) -> list[int]:
        """The ranks that hold a part of the checkpoint."""
        return [rank for rank, endpoint in enumerate(self.ranks) if endpoint]

    @property
    def plain(self) -> dict[str, Any]:
        """The metas as the dict that users get, without the fields that do not apply to the checkpoint."""
        return self.model_dump(mode="json", exclude_none=True)

    @classmethod
    def parse(cls, data: object) -> "Metas":
        found = data.get("checkpoint_engine_metas") if isinstance(data, Mapping) else None
        if type(found) is not int:
            raise UsageError("these are not metas from this package's get_metas()")
        if found != FORMAT:
            raise UsageError(
                f"the metas have format {found}, and this release reads format {FORMAT}: upgrade checkpoint-engine"
            )
        try:
            metas = cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise UsageError(f"malformed metas: {first['loc'][0]}: {first['msg']}") from None
        if not any(metas.ranks):
            raise UsageError("malformed metas: they name no rank")
        return metas


def is_url(location: Location) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def write_metas(path: Location, metas: Mapping[str, Any]) -> None:
    """Write metas to a file atomically. Only the file's owner can read it, since metas hold a secret."""
    _write(path, Metas.parse(metas).plain)


def write_notice(path: Location, notice: Notice) -> None:
    _write(path, notice.model_dump())


def _write(path: Location, fields: Mapping[str, Any]) -> None:
    data, path = json.dumps(fields).encode(), Path(os.path.expanduser(path))
    try:
        fd, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)  # Its mode is 0600.
        try:
            with open(fd, "wb") as file:
                file.write(data + b"\n")
                file.flush()
                os.fsync(fd)
            os.replace(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise
    except OSError as error:
        raise UsageError(f"cannot write metas to {path}: {error.strerror}") from error


def read_metas(
    path_or_url: Location, headers: Mapping[str, str] | None = None, timeout_s: float = 30
) -> dict[str, Any]:
    """Read metas from a file, or from a service by its base URL or that of its `/v1/metas`.

    `PS_SERVICE_TOKEN` is sent as a bearer token, unless `headers` has an `Authorization` of its own.
    """
    if is_url(path_or_url):
        where, data = _download(str(path_or_url), headers or {}, timeout_s)
    else:
        where = str(path_or_url)
        try:
            data = Path(os.path.expanduser(path_or_url)).read_bytes()
        except FileNotFoundError:
            raise NoMetasError(f"there are no metas at {where}: no such file") from None
        except OSError as error:
            kind = NoMetasError if error.errno == errno.ESTALE else UsageError  # On NFS, it has just been replaced.
            raise kind(f"cannot read metas from {where}: {error.strerror}") from error
    try:
        parsed = json.loads(data)
        if isinstance(parsed, dict) and "checkpoint_engine_notice" in parsed:
            raise NoticeError(f"there are no metas at {where}: its job has no version", Notice.model_validate(parsed))
    except (ValueError, RecursionError):
        raise ProtocolError(f"{where} does not hold metas as JSON (a pickle is never opened)") from None
    return Metas.parse(parsed).plain


def of_newest(location: str) -> str:
    """Where the metas of the newest delivered version are. A service would otherwise give those gathered last."""
    if not is_url(location):
        return location
    return location + ("&" if "?" in location else "?") + "newest=true"


def _download(url: str, headers: Mapping[str, str], timeout_s: float) -> tuple[str, bytes]:
    """The URL as errors show it, and the body."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise UsageError("the URL of the metas is malformed") from None
    url = parts._replace(path=parts.path.rstrip("/").removesuffix(ROUTE) + ROUTE).geturl()
    token, shown = Settings.read().service_token, http.shown_url(url)
    if token and "authorization" not in map(str.lower, headers):
        headers = {**headers, "Authorization": f"Bearer {token}"}
    try:
        return shown, http.request("GET", url, timeout_s=timeout_s, headers=headers)
    except http.HttpError as error:
        if error.status == 404:
            raise NoMetasError(f"there are no metas at {shown}: it answered 404") from None
        if error.status in (401, 403):
            raise UsageError(
                f"GET {shown} answered {error.status}: set PS_SERVICE_TOKEN to the service's token"
            ) from None
        raise
