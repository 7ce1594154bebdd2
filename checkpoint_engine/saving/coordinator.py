"""The steps of one save, as one rank takes them. All of it runs on the saving thread."""

import json
import logging
import secrets
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.errors import CheckpointEngineError, Failure, Fault, PeerTimeoutError, require_same
from checkpoint_engine.layout import dtypes
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.outlines import gather_outline
from checkpoint_engine.saving.messages import MAX_FDS, CatalogueHeader, PiecesHeader, SaveSpec, encode_path
from checkpoint_engine.saving.writer_process import WriterProcess
from checkpoint_engine.sources import nesting

logger = logging.getLogger(__name__)

SHARD_BYTES = 5_000_000_000

_MEET = "meet to save "


class SaveRequest(NamedTuple):
    """The arguments of one call of `save`."""

    folder: Path
    extra_files: list[Path]
    checkpoints: "list[Future[Gathered]]"  # The one to save, then its base. Each is leased when its future resolves.


class _Terms(wire.Message):
    versions: list[str]
    registrations: str
    token: str


class SaveCoordinator:
    """Carries out one save at a time: agrees on it with the other ranks, and keeps their writers in step with its own.

    `writing` is true once a save needs nothing more from callers and waits only for writer processes. Any thread may
    read `writing` or call `hurry`.
    """

    def __init__(self) -> None:
        self.writer: WriterProcess | None = None
        self.writing = False
        self._encoded: Recent[str, list[bytes]] = Recent()
        self._settings = Settings.model_validate({})
        self._closing: Deadline | None = None

    def hurry(self) -> None:
        """The server is closing: saves that stop making progress are now given up sooner."""
        with suppress(CheckpointEngineError):
            self._settings = Settings.read()
        self._closing = Deadline(self._settings.writer_shutdown_seconds)

    def save(self, cluster: Cluster, request: SaveRequest | Exception, timeout_s: float | None) -> Path:
        """Carry out one save.

        If `request` is an exception, this rank refused the save, and the other ranks fail too.
        """
        while True:
            call = spec = None
            try:
                with cluster.call("save", timeout_s) as call:
                    if isinstance(request, Exception):
                        raise request
                    self._settings = call.settings
                    call.watch(_ShutdownWatcher(self, call))
                    checkpoints = _resolve(call, request)
                    agreed, outline = _agree(call, request, checkpoints)
                    self.writing, call.step = True, "start the writer"
                    writer = self._start(call)
                    spec = agreed
                    with call.woken_by(writer.fileno()):
                        self._write(call, writer, spec, checkpoints, outline)
            except BaseException as error:
                if call is not None and _met_another_save(call, error):
                    continue
                if spec is not None or (self.writer and not self.writer.started):
                    self.stop_writer()  # The writer maps the checkpoint, so it must stop before the leases end.
                if spec is not None and spec.rank == 0 and not self.out_of_time:
                    self._clear(spec)
                raise
            finally:
                self.writing = False
            self.progressed()
            return request.folder

    def _write(
        self, call: Call, writer: WriterProcess, spec: SaveSpec, checkpoints: list[Gathered], outline: bytes
    ) -> None:
        def wait(writer: WriterProcess) -> None:
            call.wait(writer.has_replied, ("rank", "its writer process made no progress"))
            call.progress()

        execute = partial(writer.execute, wait)
        call.step = "prepare"
        execute("begin", [spec.encode()])
        for manifest, part in checkpoints:
            execute("layout", self._encoded.get(manifest.layout.key, partial(encode_layout, manifest, call.rank)))
            fds = [segment.fd for segment in part.segments] if part else []
            for first in range(0, len(fds), MAX_FDS):
                execute("segments", fds=fds[first : first + MAX_FDS])
        _check_files(checkpoints)
        if call.rank == 0:
            execute("prepare")
        call.barrier()
        call.step = "write"
        execute("write")
        _check_files(checkpoints)
        call.barrier()
        call.step = "commit"
        if call.rank == 0:
            execute("commit", [outline])
        execute("end")
        call.barrier()

    def _start(self, call: Call) -> WriterProcess:
        if self.writer is not None and not self.writer.alive:
            self.stop_writer()
        if self.writer is None:
            self.writer = WriterProcess()
            deadline = Deadline(self._settings.writer_startup_seconds)

            def wait(writer: WriterProcess) -> None:
                while not deadline.expired:
                    call.progress()  # This wait has its own deadline, so the other ranks must not time out.
                    if writer.has_replied(min(deadline.left_s, 0.05)):
                        return
                raise PeerTimeoutError(
                    f"the writer process did not start within {deadline.seconds:g} s "
                    "(to wait longer, raise PS_WRITER_STARTUP_SECONDS)"
                )

            self.writer.finish(wait)
        return self.writer

    def _clear(self, spec: SaveSpec) -> None:
        """Try to remove the files that a failed save left, using a new writer process."""
        seconds = min(self._settings.writer_startup_seconds, self._settings.writer_shutdown_seconds)

        def wait(writer: WriterProcess) -> None:
            if not writer.has_replied(seconds):
                raise PeerTimeoutError

        with suppress(CheckpointEngineError, OSError), ExitStack() as stack:
            writer = WriterProcess()
            stack.callback(writer.close)
            writer.finish(wait)
            writer.execute(wait, "begin", [spec.encode()])
            writer.execute(wait, "clear")

    def stop_writer(self) -> None:
        writer, self.writer = self.writer, None
        if writer is not None:
            writer.close()

    @property
    def out_of_time(self) -> bool:
        return self._closing is not None and self._closing.expired

    def progressed(self) -> None:
        if self._closing is not None and not self._closing.expired:
            self._closing.renew()


class _ShutdownWatcher:
    """Ends the waits of a server that is closing, once no rank makes progress."""

    def __init__(self, coordinator: SaveCoordinator, call: Call) -> None:
        self._coordinator, self._call, self._progress = coordinator, call, call.job_progress

    def listen(self) -> None:
        if self._coordinator.out_of_time:
            cause = "it is closing, and the save made no progress (to wait longer, raise PS_WRITER_SHUTDOWN_SECONDS)"
            raise Fault(Failure(self._call.rank, "rank", "timeout", self._call.step, cause))

    def tick(self) -> None:
        if self._progress != self._call.job_progress:
            self._progress = self._call.job_progress
            self._coordinator.progressed()


def _resolve(call: Call, request: SaveRequest) -> list[Gathered]:
    call.step = "name"
    for future in request.checkpoints:
        future.add_done_callback(call.wake)
        call.wait(future.done, ("rank", "the future of the checkpoint's name did not resolve"))
    return [future.result() for future in request.checkpoints]


def _agree(call: Call, request: SaveRequest, checkpoints: list[Gathered]) -> tuple[SaveSpec, bytes]:
    """Agree with the other ranks on what to save. Returns the spec and, on rank 0, the merged outline as JSON."""
    versions = [manifest.version for manifest, _ in checkpoints]
    registrations = wire.digest(repr([manifest.registrations for manifest, _ in checkpoints]))
    call.step = f"{_MEET}version {versions[0]} in {request.folder.name!a}"
    terms = call.exchange(_Terms(versions=versions, registrations=registrations, token=secrets.token_hex(8)))
    call.step = "agree"
    require_same("the versions of the checkpoint and its base", [reply.versions for reply in terms])
    require_same("the gathering to save", [reply.registrations for reply in terms])
    if call.rank == 0:
        _warn_of_wrappers(checkpoints[0].manifest)
    state = gather_outline(call, checkpoints[0].checkpoint)
    spec = SaveSpec(
        folder=encode_path(request.folder),
        extra_files=list(map(encode_path, request.extra_files)),
        token=terms[0].token,
        rank=call.rank,
        world_size=len(terms),
        version=versions[0],
        base=versions[1] if len(versions) > 1 else None,
        shard_bytes=SHARD_BYTES,
    )
    outline = {key: nesting.unrestore(value) for key, value in state.items()} if call.rank == 0 else {}
    return spec, json.dumps(outline).encode() if outline else b""


def _warn_of_wrappers(manifest: Manifest) -> None:
    if found := manifest.layout.catalogue.wrapped:
        logger.warning(
            "%r is saved with names such as %r, in which %s. from_pretrained and engines will not find their weights "
            "in it: publish or register model_tensors(model)",
            manifest.name,
            *found,
        )


def _met_another_save(call: Call, error: BaseException) -> bool:
    """Whether the error belongs to an earlier save, which the other ranks called and this rank's caller skipped.

    Calls are paired by their order, so this save has received the skipped one's timeout and must be tried again. The
    name of the step at which the others waited tells which save they were in.
    """
    return call.step.startswith(_MEET) and any(
        failure.rank == call.rank and failure.step.startswith(_MEET) and failure.step != call.step
        for failure in getattr(error, "failures", ())
        if failure.kind == "timeout"
    )


def encode_layout(manifest: Manifest, rank: int) -> list[bytes]:
    layout = manifest.layout
    catalogue, first = layout.catalogue, sum(segment.owner < rank for segment in manifest.segments)
    header = CatalogueHeader.model_construct(names=catalogue.names, dtypes=list(dtypes.NAMES))
    return [
        wire.pack(
            header, dtype=catalogue.dtype, itemsize=catalogue.itemsize, ndim=catalogue.ndim, shape=catalogue.shape
        ),
        wire.pack(PiecesHeader(first_segment=first), **vars(layout.pieces)),
    ]


def _check_files(checkpoints: list[Gathered]) -> None:
    for _, part in checkpoints:
        if part is not None:
            part.check_files()
