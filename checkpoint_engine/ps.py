"""The parameter server: one for each rank of a job."""

import logging
import os
import runpy
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from checkpoint_engine import devices
from checkpoint_engine.api import request_inference_to_update
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.threads import in_background
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.default_group import DefaultGroup
from checkpoint_engine.cluster.identity import identify
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import HEADLINE
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.device_utils import DeviceManager, _get_physical_gpu_id
from checkpoint_engine.errors import UsageError
from checkpoint_engine.publishing import Publisher, Source, Target, UpdateOptions
from checkpoint_engine.registry.applying import apply_delta
from checkpoint_engine.registry.gather import Gatherer
from checkpoint_engine.replication.fetch import Origin
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.replication.report import FetchReport
from checkpoint_engine.saving.saver import Name, Saver
from checkpoint_engine.sources.options import Options, Rename
from checkpoint_engine.store.checkpoint import Files, as_paths
from checkpoint_engine.store.snapshot import NamedTensors
from checkpoint_engine.store.store import Store

__all__ = ["ParameterServer", "_get_physical_gpu_id", "request_inference_to_update"]

logger = logging.getLogger(__name__)


class ParameterServer:
    """Holds checkpoints in host memory and delivers them to workers.

    All ranks create theirs together, and make collective calls in the same order. Calls on one server are
    serialised, from any thread. A `timeout`, in seconds or as a timedelta, bounds each wait without progress;
    the default is `PS_TIMEOUT_SECONDS`, ten minutes.

    Args:
        rank, world_size: By default from `RANK` and `WORLD_SIZE`; without those, a rank alone.
        auto_pg: Accepted, and changes nothing.
        gpu_count: GPUs on this host, to choose one by `rank` when `LOCAL_RANK` is not set.
        mem_fraction: The share of free device memory that the ring may take. By default `PS_MEM_FRACTION`.
        master_addr, master_port: Where ranks meet. By default `MASTER_ADDR` and `MASTER_PORT` + 1.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
    """

    def __init__(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        auto_pg: bool = True,
        gpu_count: int | None = None,
        mem_fraction: float | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        device: str | torch.device | None = None,
        timeout: Timeout = None,
    ) -> None:
        timeout_s = Settings.read().seconds(timeout)
        if mem_fraction is not None and not 0 < mem_fraction <= 1:
            raise UsageError(f"mem_fraction must be above 0 and at most 1, not {mem_fraction!r}")
        self.rank, self.world_size, master = identify(rank, world_size, master_addr, master_port)
        self._device = devices.for_rank(device, self.rank, gpu_count)
        self.device_manager = DeviceManager(self._device.torch_device.type)
        if device is None and self.device_manager.device_type == "cuda":
            torch.cuda.set_device(self._device.torch_device)
        self._lock = threading.RLock()
        parts = ExitStack()
        self._finalizer = weakref.finalize(self, _close, parts, os.getpid())
        self._store = parts.enter_context(closing(Store(self._device, self.rank, self.world_size)))
        self._default_group = parts.enter_context(closing(DefaultGroup()))
        cluster = Cluster(self._device, self.rank, self.world_size, master, timeout_s)
        self._resources = parts.enter_context(closing(Resources(cluster, self._device, mem_fraction)))
        self._cluster = parts.enter_context(closing(cluster))
        self._gatherer = Gatherer(cluster, self._store, self._device)
        self._publisher = Publisher(self._resources, self._store, self._gatherer)
        replicator = Replicator(cluster, self._device, self._store, self._gatherer, self._publisher.unregister)
        self._replicator = parts.enter_context(closing(replicator))
        if self.world_size > 1:
            replicator.open(timeout_s)
        self._store.apply_delta = partial(apply_delta, self._gatherer)
        self._saver = parts.enter_context(closing(Saver(cluster, self._device, self._gatherer, timeout_s)))

    def register_checkpoint(
        self,
        checkpoint_name: str,
        files: Files = None,
        named_tensors: NamedTensors | None = None,
        use_shared_memory_pool: bool = False,
        use_inplace_pin_memory: bool = True,
        *,
        replicated: bool = False,
        unlink_files: bool = False,
        dtype: torch.dtype | None = None,
        rename: Rename | None = None,
        base: str | None = None,
    ) -> None:
        """Take this rank's part of a checkpoint. Local; the tensors may change as soon as it returns.

        Args:
            files: Safetensors and `torch.save` files, model and DCP folders, and folders of `checkpoint_{rank}.pt`
                files. Ranks that name the same model or DCP folder each read a share of it, in `gather_metas`.
            named_tensors: A dict, or an iterable of `(name, tensor)` that is consumed one at a time. A name
                here overrides the same name in `files`. Nested keys are joined by dots.
            use_shared_memory_pool: Reuse the memory of unregistered checkpoints. Files are then always copied.
            use_inplace_pin_memory: Map files that lie in memory, as under /dev/shm, instead of copying them.
            replicated: All ranks pass the same tensors, so each need keep only a share.
            unlink_files: Remove the files that lie in memory once they are taken.
            dtype: Cast floating-point tensors of 16 bits or more to this.
            rename: A function or a dict that gives a tensor's new name, or None to drop it.
            base: The gathered checkpoint to apply a delta to. `files` is then the delta's folder, on every rank.
        """
        with self._in_use(), self._store.registering(checkpoint_name):
            options = Options(
                use_shared_memory_pool, use_inplace_pin_memory, unlink_files, replicated, dtype, rename, base
            )
            self._store.register(
                checkpoint_name, as_paths(files), {} if named_tensors is None else named_tensors, options
            )

    def unregister_checkpoint(self, checkpoint_name: str, force: bool = False) -> None:
        """Drop this rank's part. Local. With `force`, also free the pool."""
        with self._in_use():
            if not self._publisher.unregister(checkpoint_name):
                logger.warning("cannot unregister checkpoint %r: there is none of that name", checkpoint_name)
            if force:
                self._store.pool.clear()

    def gather_metas(self, checkpoint_name: str, *, timeout: Timeout = None) -> None:
        """Learn what every rank has registered under a name. Collective; a rank may have registered nothing."""
        with self._in_use(), self._cluster.call("gather_metas", timeout) as call:
            self._replicator.forget_loaded()
            self._gatherer.gather(call, checkpoint_name)

    def update(
        self,
        checkpoint_name: str,
        req_func: Target,
        timeout: Timeout = None,
        ranks: Iterable[int] | None = None,
        *,
        only: Iterable[str] | None = None,
        verify: bool = False,
    ) -> Report:
        """Deliver a gathered checkpoint. Collective: ranks outside `ranks` call it too, and feed the others.

        Args:
            req_func: Runs on a thread of each target rank, and must get its worker to call
                `update_weights_from_ipc`. It is given `[(device_id, address), ...]` for all ranks, in order.
                An engine or a list of engines may stand in its place; a rank that has none then passes `[]`.
            ranks: The ranks that have a worker to update. None or empty for all. With engines, those that may.
            only: Deliver just the tensors of these names.
            verify: Have each worker hash what it is given, against the owners' digests, before loading it.
        """
        delivery = UpdateOptions(timeout, ranks, only, verify)
        with self._in_use():
            if (metas := self._replicator.loaded) is None:
                return self._publisher.update(checkpoint_name, req_func, delivery)
            name, fetched = self._replicator.hold_loaded(timeout, HEADLINE)
            return _including(fetched, replace(self._publisher.update(name, req_func, delivery), name=metas.name))

    def publish(
        self,
        checkpoint_name: str,
        source: Source,
        target: Target,
        *,
        keep: int = 2,
        timeout: Timeout = None,
        ranks: Iterable[int] | None = None,
        only: Iterable[str] | None = None,
        verify: bool = False,
        **register_options: Any,
    ) -> Report:
        """Register, gather and update in one collective call.

        Args:
            source: A module, tensors, files or a folder; None on a rank that has nothing to give.
            target: An engine, a list of engines, or a `req_func`.
            keep: How many published checkpoints stay registered, this one included.
            register_options: As for `register_checkpoint`. The pool is used unless a file lies in memory.

        If it fails, the name is free again. Old checkpoints are dropped first, so with `keep=1` none is left.
        """
        delivery = UpdateOptions(timeout, ranks, only, verify)
        with self._in_use():
            self._replicator.forget_loaded()
            return self._publisher.publish(checkpoint_name, source, register_options, keep, target, delivery)

    def save(
        self,
        checkpoint_name: Name,
        folder: str | os.PathLike[str],
        base: Name | None = None,
        *,
        extra_files: Files = None,
        timeout: Timeout = None,
    ) -> Future[Path]:
        """Write a gathered checkpoint as a Hugging Face folder, in the background. Every rank calls it.

        It returns at once, even during another call, and the checkpoint may be unregistered straight away. The
        future gives the folder when all ranks' files are synced. Until then the folder holds what it held.

        Args:
            checkpoint_name: Or a `Future` of it, or of the report of a `publish`.
            folder: New, empty, or written by an earlier save. Across hosts, on a shared file system.
            base: Write only the changes from this checkpoint, for `register_checkpoint(files=, base=)`.
            extra_files: Copied into the folder, such as the model's config and tokenizer.
        """
        return self._saver.save(checkpoint_name, folder, base, extra_files, timeout)

    def get_metas(self) -> dict[str, Any]:
        """What another job needs to fetch the checkpoint gathered last: plain data, with a secret in it.

        Local, and one rank's suffice. All ranks serve that checkpoint, unprompted, until it is unregistered.
        """
        with self._in_use():
            return self._replicator.get_metas()

    def load_metas(self, metas: Mapping[str, Any]) -> None:
        """Until the next gather, every `update` delivers the checkpoint of `metas`, whatever name it is given.

        Local, on all ranks. The first such `update` fetches the checkpoint, unless this job has it.
        """
        with self._in_use():
            self._replicator.load_metas(metas)

    def fetch(
        self, checkpoint_name: str, metas_or_url: Origin, base: str | None = None, timeout: Timeout = None
    ) -> FetchReport:
        """Copy a checkpoint from another job, verify it, and register and gather it here. Collective.

        Args:
            metas_or_url: From that job's `get_metas`; or a file or a service that has them, which rank 0 reads.
            base: A checkpoint of this job. Where the source holds the same bytes, only changes are sent.

        If it fails, the name is free again.
        """
        with self._in_use():
            self._replicator.forget_loaded()
            return self._replicator.fetch(checkpoint_name, metas_or_url, base, timeout)

    def init_process_group(self, *, timeout: Timeout = None) -> None:
        """Create torch.distributed's default group, unless there is one. Collective. The server needs none."""
        with self._in_use(), self._cluster.call("init_process_group", timeout) as call:
            if self.device_manager.device_type == "cuda":
                torch.cuda.set_device(self._device.torch_device)
            self._default_group.ensure(call, self._cluster.groups, self._device.backend_name)

    def store_based_barrier(self, timeout: Timeout = None) -> None:
        """Wait for all ranks, with no process group."""
        with self._in_use(), self._cluster.call("store_based_barrier", timeout) as call:
            call.barrier()

    def close(self) -> None:
        """Finish pending saves, and free everything. Local. Other ranks' collective calls fail from then on."""
        self._saver.close()  # Without the lock: a save may be waiting for a call on another thread.
        with self._lock:
            self._finalizer()

    def __enter__(self) -> "ParameterServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        if threading.current_thread().name == self._resources.request_thread_name:
            raise UsageError("req_func cannot call its own server, which is busy until req_func has returned")
        with self._lock:
            if not self._finalizer.alive:
                raise UsageError("this ParameterServer has been closed")
            with self._cluster.sequence():
                yield


def _including(fetched: FetchReport | None, report: Report) -> Report:
    if fetched is None:
        return report
    return replace(
        report,
        seconds=fetched.seconds + report.seconds,
        network_bytes=fetched.network_bytes + report.network_bytes,
        stages={"fetch": fetched.seconds, **report.stages},
    )


def _close(parts: ExitStack, pid: int) -> None:
    if os.getpid() != pid:
        return  # A forked child must not free its parent's memory.
    if in_background():
        threading.Thread(target=parts.close).start()  # The garbage collector ran on a thread that closing joins.
    else:
        parts.close()


if __name__ == "__main__":
    runpy.run_module("checkpoint_engine", run_name="__main__")
