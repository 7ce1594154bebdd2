"""The steps of one save, as one rank takes them. All of it runs on the saving thread."""

import json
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
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.saving.writer.job import Job, Names, Numbering, encode_path
from checkpoint_engine.saving.writer_process import Writer
from checkpoint_engine.sources import nesting
from checkpoint_engine.store.checkpoint import Checkpoint

SHARD_BYTES = 5_000_000_000


class Held(NamedTuple):
    manifest: Manifest
    checkpoint: Checkpoint | None
    until: ExitStack  # Ends the lease.


class SaveOrder(NamedTuple):
    folder: Path
    extra_files: list[Path]
    leases: "list[Future[Held]]"  # The checkpoint's, then its base's.


class _Terms(wire.Message):
    versions: list[str]
    registrations: str
    token: str
    outline_digest: str


class _Outline(wire.Message):
    text: str


class SaveCoordinator:
    def __init__(self) -> None:
        self.writer: Writer | None = None
        self._encoded: Recent[str, list[bytes]] = Recent()
        self._settings = Settings.model_validate({})
        self._closing: Deadline | None = None

    def hurry(self) -> None:
        """From any thread: saves that stop making progress are now given up sooner."""
        with suppress(CheckpointEngineError):
            self._settings = Settings.read()
        self._closing = Deadline(self._settings.writer_shutdown_seconds)

    def save(self, cluster: Cluster, request: SaveOrder | Exception, timeout_s: float | None) -> Path:
        job = None
        try:
            with cluster.call("save", timeout_s) as call:
                if isinstance(request, Exception):
                    raise request
                self._settings = call.settings
                call.watch(_Patience(self, call))
                call.step = "name"
                for lease in request.leases:
                    lease.add_done_callback(call.wake)
                    call.wait(lease.done, ("rank", "the future of the checkpoint's name did not resolve"))
                held = [lease.result() for lease in request.leases]
                call.step = "start the writer"
                writer = self._start(call)
                call.step = "agree"
                job, outline = _agree(call, request, held)
                with call.woken_by(writer.line.fileno()):
                    self._write(call, writer, job, held, outline)
        except BaseException:
            if job is not None or (self.writer and not self.writer.started):
                self.stop_writer()  # Before the leases end.
            if job is not None and job.rank == 0 and not self.out_of_time:
                self._clear(job)
            raise
        self.progressed()
        return request.folder

    def _write(self, call: Call, writer: Writer, job: Job, held: list[Held], outline: bytes) -> None:
        def wait(writer: Writer) -> None:
            call.wait(writer.news, ("rank", "its writer process made no progress"))
            call.progress()

        order = partial(writer.order, wait)
        call.step = "prepare"
        order("begin", [job.encode()])
        for manifest, checkpoint, _ in held:
            blobs = self._encoded.get(manifest.layout.key, partial(_encode, manifest, call.rank))
            order("hold", blobs, [segment.fd for segment in checkpoint.segments] if checkpoint else [])
        _check_files(held)
        if call.rank == 0:
            order("prepare")
        call.barrier()
        call.step = "write"
        order("write")
        _check_files(held)
        call.barrier()
        call.step = "commit"
        if call.rank == 0:
            order("commit", [outline])
        order("end")
        call.barrier()

    def _start(self, call: Call) -> Writer:
        if self.writer is not None and not self.writer.alive:
            self.stop_writer()
        if self.writer is None:
            self.writer = Writer()
            deadline = Deadline(self._settings.writer_startup_seconds)

            def wait(writer: Writer) -> None:
                while not deadline.expired:
                    call.progress()  # This wait has its own deadline, so the others are to wait too.
                    if writer.news(min(deadline.left_s, 0.05)):
                        return
                raise PeerTimeoutError(
                    f"the writer process did not start within {deadline.seconds:g} s "
                    "(to wait longer, raise PS_WRITER_STARTUP_SECONDS)"
                )

            self.writer.finish(wait)
        return self.writer

    def _clear(self, job: Job) -> None:
        """Give back the room that a failed save took, if that can be done."""

        def wait(writer: Writer) -> None:
            if not writer.news(min(self._settings.writer_startup_seconds, self._settings.writer_shutdown_seconds)):
                raise PeerTimeoutError

        with suppress(CheckpointEngineError, OSError), ExitStack() as stack:
            writer = Writer()
            stack.callback(writer.close)
            writer.finish(wait)
            writer.order(wait, "begin", [job.encode()])
            writer.order(wait, "clear")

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


class _Patience:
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


def _agree(call: Call, request: SaveOrder, held: list[Held]) -> tuple[Job, bytes]:
    """The job, and on rank 0 all ranks' nested state and values."""
    checkpoint, versions = held[0].checkpoint, [one.manifest.version for one in held]
    own = json.dumps(checkpoint.outline) if checkpoint and checkpoint.outline else ""
    registrations = wire.digest(repr([one.manifest.registrations for one in held]))
    terms = call.exchange(
        _Terms(
            versions=versions, registrations=registrations, token=secrets.token_hex(8), outline_digest=wire.digest(own)
        )
    )
    require_same("the versions of the checkpoint and its base", [reply.versions for reply in terms])
    require_same("the gathering to save", [reply.registrations for reply in terms])
    first = [reply.outline_digest for reply in terms].index(terms[call.rank].outline_digest)
    texts = [reply.text for reply in call.exchange(_Outline(text=own if first == call.rank else "")) if reply.text]
    outline = ""
    if texts and call.rank == 0:
        merged = nesting.merge_all(texts)
        outline = json.dumps({key: nesting.outline(value, key, lambda name, _: name) for key, value in merged.items()})
    job = Job(
        folder=encode_path(request.folder),
        extra_files=list(map(encode_path, request.extra_files)),
        token=terms[0].token,
        rank=call.rank,
        world_size=len(terms),
        version=versions[0],
        base=versions[1] if len(versions) > 1 else None,
        shard_bytes=SHARD_BYTES,
    )
    return job, outline.encode()


def _encode(manifest: Manifest, rank: int) -> list[bytes]:
    layout = manifest.layout
    catalogue, first = layout.catalogue, sum(segment.owner < rank for segment in manifest.segments)
    names = Names.model_construct(names=catalogue.names, dtypes=list(dtypes.NAMES))
    return [
        wire.pack(
            names, dtype=catalogue.dtype, itemsize=catalogue.itemsize, ndim=catalogue.ndim, shape=catalogue.shape
        ),
        wire.pack(Numbering(first_segment=first), **vars(layout.pieces)),
    ]


def _check_files(held: list[Held]) -> None:
    for one in held:
        for file in one.checkpoint.open_files if one.checkpoint else ():
            file.check_unchanged()
