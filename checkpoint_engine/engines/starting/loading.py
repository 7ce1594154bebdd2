"""Load the newest published version into all workers of an engine, while the trainer goes on publishing.

The first worker reads the metas for all, and each leases that version before any writes. If one cannot, or loses the
trainer later, all start over from the metas that are there by then. A version always fills the whole model, so nothing
is left of an earlier attempt. If the trainer says that it has no version, they stay empty, and await its update.
"""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.engines.starting.meeting import Meeting
from checkpoint_engine.engines.starting.values import require_sound, require_tied_equal
from checkpoint_engine.errors import (
    CheckpointEngineError,
    MismatchError,
    PeerDiedError,
    PeerTimeoutError,
    ProtocolError,
    RemoteError,
    name_some,
)
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.adapters import MergeMark, adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.replication.metas import Metas, Notice, NoticeError, of_newest, read_metas
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.choosing import Published
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.record import Change, Content, Record
from checkpoint_engine.update.worker.loader import Loader

logger = logging.getLogger(__name__)

_REST_S = 0.5
_LOG_S = 10.0
_LEASE_S = 20.0  # A dead host answers nothing, and a successor may have written new metas meanwhile.

LoaderOf = Callable[[], AbstractContextManager[Loader]]
"""Makes a worker's loader for one checkpoint."""


class StaysEmptyError(CheckpointEngineError):
    """Only an update can bring the engine a version that it can use. No weight has been written."""


class Started(NamedTuple):
    content: Content
    label: str


def start_worker(location: str, meeting: Meeting, device: Device, loader_of: LoaderOf, record: Record) -> str | None:
    """Load the newest version and enter it in the record. Returns its label, or None if the worker stays empty."""
    try:
        content, label = load_newest(location, meeting, device, loader_of)
    except StaysEmptyError as error:
        logger.warning("the engine holds requests until its first update, since %s", error)
        return None
    record.start_from(content, label)
    return label


def load_newest(location: str, meeting: Meeting, device: Device, loader_of: LoaderOf) -> Started:
    """All workers of the engine call this, and all have the same outcome. `location` is a file or a URL of metas."""
    with meeting.attempt():
        pass  # The deadline for the metas runs from when the last worker is ready.
    deadline, next_log, trouble = Deadline(meeting.timeout_s), Deadline(0), None
    start = _Start(location, meeting, device, loader_of)
    while True:
        try:
            with meeting.attempt():
                if trouble and deadline.expired:
                    raise _GaveUpError(f"within {deadline.seconds:g} s (PS_TIMEOUT_SECONDS): {trouble}")
                metas = wire.decode(Metas, meeting.broadcast(start.read_metas))
                start.load_version(metas)
            return Started(_content_of(metas), metas.label or metas.version)
        except _GaveUpError as error:
            raise PeerTimeoutError(f"no version could be loaded from PS_METAS {error}") from None
        except StaysEmptyError as error:
            with meeting.attempt():
                if start.has_written:  # An update that left out these weights would take them for real ones.
                    raise PeerDiedError(f"it has loaded only part of a version, and now {error}") from None
            raise
        except (RemoteError, ProtocolError) as error:
            trouble = str(error)
        if meeting.position == 0 and next_log.expired:
            next_log = Deadline(_LOG_S)
            logger.warning(
                "waiting for a version to start from: %s. A trainer whose own code waits for this engine must first "
                "call publish(name, model, [])",
                trouble,
            )
        time.sleep(_REST_S)


class _GaveUpError(CheckpointEngineError):
    """One worker's deadline has passed, which ends the waiting of all."""


class _Leasing:
    """A meeting as a `Waiter` that has little patience until its lease is taken."""

    def __init__(self, meeting: Meeting) -> None:
        self.timeout_s, self._meeting = min(_LEASE_S, meeting.timeout_s), meeting

    def progress(self) -> None:
        self._meeting.progress()


class _Start:
    """One worker's steps, and what it remembers from one attempt to the next."""

    def __init__(self, location: str, meeting: Meeting, device: Device, loader_of: LoaderOf) -> None:
        self.has_written = False
        self._location, self._meeting, self._device, self._loader_of = location, meeting, device, loader_of
        self._notice: Notice | None = None

    def read_metas(self) -> bytes:
        timeout_s = min(_LEASE_S, self._meeting.timeout_s / 2)
        try:
            return Metas.parse(read_metas(of_newest(self._location), timeout_s=timeout_s)).encode()
        except NoticeError as error:
            earlier, self._notice = self._notice, error.notice
            if earlier not in (None, self._notice):  # A dead job's notice does not change.
                raise StaysEmptyError("the trainer has no version to start from") from None
            raise

    def load_version(self, newest: Metas) -> None:
        with ExitStack() as leases:
            checkpoints: list[tuple[Metas, Published]] = []  # The whole one, and then its patches.
            metas: Metas | None = newest
            while metas is not None:
                waiter = _Leasing(self._meeting)
                checkpoints.insert(0, (metas, leases.enter_context(closing(Published(metas, self._device, waiter)))))
                waiter.timeout_s, metas = self._meeting.timeout_s, metas.base
            self._meeting.barrier()
            for metas, published in checkpoints:
                with self._loader_of() as loader:
                    self._load(metas, published, loader)

    def _load(self, metas: Metas, published: Published, loader: Loader) -> None:
        meeting, device, catalogue = self._meeting, self._device, published.catalogue
        choice = _choose(metas, catalogue, None if metas.only is None else np.sort(catalogue.find(metas.only)), loader)
        if choice.needs.differences and meeting.position == 0:
            differences = name_some(list(choice.needs.differences))
            logger.warning("the engine's answers will differ from the model's, whose config has %s", differences)
        require_tied_equal(published, choice)
        meeting.barrier()

        def run(bucket: Bucket) -> None:
            if metas.check_finite is not False:
                require_sound(bucket, choice.needs)
            self.has_written = True
            loader.run(bucket._replace(waiter=meeting))
            device.callers_stream().finish()  # The bucket's memory is reused as soon as this returns.

        published.load(choice, run)
        meeting.barrier()  # Post-hooks may wait for each other, so none starts unless all will.
        if loader.post_hook is not None:
            loader.post_hook()
            device.callers_stream().finish()


def _choose(metas: Metas, catalogue: Catalogue, only: Ints | None, loader: Loader) -> Choice:
    if not len(catalogue) or adapter_in(catalogue.names) is not None:
        raise MismatchError(f"{metas.name!r} is an adapter or is empty, and an engine starts from a model's weights")
    try:
        choice = loader.choose(catalogue, only)
    except MismatchError as error:
        with suppress(MismatchError):  # The survey's own refusal would only hide this one.
            if not dtypes.any_fp8(catalogue.dtype) and loader.survey(catalogue, only).fp8:
                raise StaysEmptyError(f"it needs FP8, but {metas.name!r} was not published in that") from error
        raise
    if choice.needs.missing:
        raise MismatchError(f"{metas.name!r} has nothing for {name_some(list(choice.needs.missing))}")
    if only is not None and choice.want is None:
        return choice._replace(want=Want.everything(catalogue).take(only))
    return choice


def _content_of(metas: Metas) -> Content:
    if metas.content is not None:
        return Content.model_validate(metas.content)
    return Content().after(Change(version=metas.version, merged=(metas.mark or MergeMark()).left_by(None)))
