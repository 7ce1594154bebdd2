"""The parameter server: one for each rank of a job."""

import logging
import os
import runpy
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from checkpoint_engine import devices
from checkpoint_engine.api import request_inference_to_update
from checkpoint_engine.base.narration import narrated
from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.cluster.identity import identify
from checkpoint_engine.device_utils import DeviceManager, _get_physical_gpu_id
from checkpoint_engine.errors import UsageError, require_name
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.models.source import Source, files_and_tensors, for_registering
from checkpoint_engine.publishing.backlog import is_failure
from checkpoint_engine.publishing.intake import Destination, PublishOptions
from checkpoint_engine.replication.fetch import Origin
from checkpoint_engine.replication.report import FetchReport
from checkpoint_engine.runtime import Runtime
from checkpoint_engine.saving.saver import Name
from checkpoint_engine.sources.memory.tensors import NamedTensors
from checkpoint_engine.sources.options import Cast, Rename
from checkpoint_engine.store.checkpoint import Files
from checkpoint_engine.update.rank.coordinator import HEADLINE
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.report import Report, logged

__all__ = ["ParameterServer", "_get_physical_gpu_id", "request_inference_to_update"]

logger = logging.getLogger(__name__)


class ParameterServer:
    """Holds checkpoints in host memory and delivers them to workers.

    All ranks create theirs together, and make collective calls in the same order. Calls on one server are
    serialised, from any thread. A `timeout`, in seconds or as a timedelta, bounds each wait without progress;
    its default is the one given here, and otherwise `PS_TIMEOUT_SECONDS`, ten minutes.

    Args:
        rank, world_size: By default from `RANK` and `WORLD_SIZE`; if those are unset, rank 0 of 1.
        auto_pg: Accepted, and changes nothing.
        gpu_count: GPUs on this host, to choose one by `rank` when `LOCAL_RANK` is not set.
        mem_fraction: The share of free device memory for the ring of transfer buffers. By default `PS_MEM_FRACTION`.
        master_addr, master_port: Where ranks meet. By default `MASTER_ADDR` and `MASTER_PORT` + 1. Neither variable is
            needed if torch's default process group has `world_size` ranks: rank 0 then announces a free port in
            that group's store.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        metas_file: A file in which the server records the newest published version, so engines can start from it with
            `PS_METAS`. One rank writes it, in the background. Its folder must exist.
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
        metas_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if mem_fraction is not None and not (isinstance(mem_fraction, Real) and 0 < mem_fraction <= 1):
            raise UsageError(f"mem_fraction must be above 0 and at most 1, not {mem_fraction!r}")
        identity = identify(rank, world_size, master_addr, master_port)
        self.rank, self.world_size = identity.rank, identity.world_size
        chosen = devices.for_rank(device, self.rank, gpu_count)
        self.device_manager = DeviceManager(chosen.torch_device.type)
        if device is None and self.device_manager.device_type == "cuda":
            torch.cuda.set_device(chosen.torch_device)
        self._runtime = Runtime(identity, chosen, mem_fraction, timeout, metas_file)

    def register_checkpoint(
        self,
        checkpoint_name: str,
        files: Source = None,
        named_tensors: NamedTensors | torch.nn.Module | None = None,
        use_shared_memory_pool: bool = False,
        use_inplace_pin_memory: bool = True,
        *,
        replicated: bool = False,
        unlink_files: bool = False,
        dtype: Cast | None = None,
        rename: Rename | None = None,
        base: str | None = None,
    ) -> None:
        """Take this rank's part of a checkpoint. Local; the tensors may change as soon as it returns.

        Args:
            files: Safetensors and `torch.save` files, model and DCP folders, and folders of `checkpoint_{rank}.pt`
                files. Ranks that name the same model or DCP folder each read a share of it, in `gather_metas`.
                Or a base and the folders of its deltas, in any order, which count as one model folder. A module or
                a dict of tensors in this place counts as `named_tensors`.
            named_tensors: A dict, or an iterable of `(name, tensor)` that is consumed one at a time. A name
                here overrides the same name in `files`. Nested keys are joined by dots. Or a module, which is read as
                `publish` reads it for engines. All ranks of a sharded module must then register it together.
            use_shared_memory_pool: Reuse the memory of unregistered checkpoints. Files are then always copied.
            use_inplace_pin_memory: Map files on an in-memory file system, such as /dev/shm, instead of copying them.
            replicated: All ranks pass the same tensors, so each need keep only a share. Workers get rank 0's values:
                gathering fails if another rank's share differs from them.
            unlink_files: Delete the files that are on an in-memory file system once they are registered.
            dtype: Cast floating-point tensors of 16 bits or more to this. Or a function of a tensor's final name that
                gives its dtype, or None to leave it.
            rename: A function or a dict that gives a tensor's new name, or None to drop it.
            base: The gathered checkpoint to apply deltas to. `files` is then their folders, on every rank.
        """
        options = {
            "use_shared_memory_pool": use_shared_memory_pool,
            "use_inplace_pin_memory": use_inplace_pin_memory,
            "replicated": replicated,
            "unlink_files": unlink_files,
            "dtype": dtype,
            "rename": rename,
            "base": base,
        }
        paths, tensors = files_and_tensors(files, named_tensors)
        open_tensors = partial(for_registering, tensors, renamed=rename is not None, ranks=self.world_size)
        with narrated("register_checkpoint", checkpoint_name, self.rank), self._runtime.in_use(collective=False):
            self._runtime.registry.register(checkpoint_name, paths, open_tensors, options)

    def unregister_checkpoint(self, checkpoint_name: str, force: bool = False) -> None:
        """Drop this rank's part, and any older versions that were published under the name. Local.

        With `force`, also free the pool.
        """
        require_name(checkpoint_name)
        with self._runtime.in_use(collective=False):
            if not self._runtime.registry.unregister(checkpoint_name):
                reason = self._runtime.registry.why_absent(checkpoint_name) or "there is none of that name"
                logger.warning("cannot unregister checkpoint %r: %s", checkpoint_name, reason)
            if force:
                self._runtime.registry.pool.clear()

    def gather_metas(self, checkpoint_name: str, *, timeout: Timeout = None) -> None:
        """Learn what every rank has registered under a name. Collective; a rank may have registered nothing."""
        with narrated("gather_metas", checkpoint_name, self.rank):
            self._runtime.gather(checkpoint_name, timeout)

    def update(
        self,
        checkpoint_name: str,
        req_func: Destination,
        timeout: Timeout = None,
        ranks: Iterable[int] | None = None,
        *,
        only: Iterable[str] | None = None,
        verify: bool = False,
        strict: bool = False,
        check_finite: bool = True,
        version: str | None = None,
        rolling: int | None = None,
        skip_after: Timeout = None,
    ) -> Report:
        """Deliver a gathered checkpoint. Collective: ranks outside `ranks` call it too, and send their shards.

        Args:
            req_func: Runs on a thread of each target rank, and must get its worker to call
                `update_weights_from_ipc`. It is given `[(device_id, address), ...]` for all ranks, in order.
                An engine or a list of engines may stand in its place; a rank that has none then passes `[]`.
            ranks: The ranks that have a worker to update. None or empty for all. With engines, the ranks that may have
            one.
            only: Deliver just the tensors of these names.
            verify: Have each worker hash what it is given, against the owners' digests, before loading it.
            strict: Refuse the update if a worker has parameters that it leaves out, unless by `only`.
            check_finite: Refuse NaN, infinities other than constants such as a mask's, and values that are too large
                for a float16 engine.
            version: What engines then report as their weight version, in place of the checkpoint's own.
            rolling: Update this many engines at a time, while the others serve. A failure stops the rolling update.
            skip_after: Leave out the engines that are not up within this time, and list them in `report.skipped`.
        """
        options = UpdateOptions(timeout, ranks, only, verify, strict, check_finite)
        asked = FleetOptions(version, rolling, skip_after)
        with narrated("update", checkpoint_name, self.rank), self._runtime.in_use():
            if (metas := self._runtime.replicator.loaded) is None:
                report = self._runtime.publisher.update(checkpoint_name, req_func, options, asked)
            else:
                name, fetched = self._runtime.replicator.hold_loaded(timeout, HEADLINE)
                report = self._runtime.publisher.update(name, req_func, options, asked)
                report = _including(fetched, replace(report, name=metas.name))
        return logged(report, self.rank)

    def publish(
        self,
        checkpoint_name: str,
        source: Source,
        target: Destination,
        *,
        keep: int = 2,
        timeout: Timeout = None,
        ranks: Iterable[int] | None = None,
        only: Iterable[str] | None = None,
        verify: bool = False,
        strict: bool = False,
        check_finite: bool = True,
        version: str | None = None,
        rolling: int | None = None,
        skip_after: Timeout = None,
        adapter: str | None = None,
        **register_options: Any,
    ) -> Report:
        """Register, gather and update in one collective call.

        Args:
            checkpoint_name: A new name, or one that was published before, such as "latest". The name then means this
                version. The older one stays for rollbacks and for engines that join, until `keep` evicts it.
            source: A module, tensors, files or a folder; None on a rank that has nothing to give. Engines get a
                module's tensors as `model_tensors` gives them (unless `rename` is set), in FP8 where they need that.
            target: An engine, a list of engines, or a `req_func`. With `[]` on all ranks, it only takes the snapshot.
            keep: How many published checkpoints stay registered, this one included. With 0 no snapshot is taken,
                so nothing can be rolled back, saved or fetched.
            adapter: Send only a PEFT model's LoRA adapter, which vLLM then serves under this name.
            register_options: As for `register_checkpoint`. The pool is used unless `keep` is 0 or a file is in memory.

        The source must not change until the call returns. If the call fails, the name keeps its previous meaning.
        Checkpoints beyond `keep` are evicted after the dry run and before the new one is copied, so with `keep=1` a
        later failure leaves no checkpoint registered.
        """
        options = UpdateOptions(timeout, ranks, only, verify, strict, check_finite)
        asked = PublishOptions(keep, adapter, register_options, FleetOptions(version, rolling, skip_after))
        with narrated("publish", checkpoint_name, self.rank), self._runtime.in_use():
            report = self._runtime.publisher.publish(checkpoint_name, source, asked, target, options)
        return logged(report, self.rank)

    def publish_async(
        self,
        checkpoint_name: str,
        source: Source,
        target: Destination,
        *,
        keep: int = 2,
        timeout: Timeout = None,
        ranks: Iterable[int] | None = None,
        only: Iterable[str] | None = None,
        verify: bool = False,
        strict: bool = False,
        check_finite: bool = True,
        version: str | None = None,
        rolling: int | None = None,
        skip_after: Timeout = None,
        adapter: str | None = None,
        **register_options: Any,
    ) -> Future[Report]:
        """`publish`, in the background. Collective. It returns once it has a snapshot, and the source may then change.

        Versions reach the workers in the order of these calls. A bad source raises here; any later failure is logged,
        and raised by the future. With `PS_MAX_PENDING_PUBLISHES` versions waiting, it warns and waits for the oldest.
        The server's other methods, except `save`, wait until all queued versions are done.
        """
        options = UpdateOptions(timeout, ranks, only, verify, strict, check_finite)
        asked = PublishOptions(keep, adapter, register_options, FleetOptions(version, rolling, skip_after))
        self._runtime.require_outside_req_func()
        with narrated("publish_async", checkpoint_name, self.rank):
            return self._runtime.backlog.add(checkpoint_name, source, asked, target, options, self._runtime.in_use)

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
        future gives the folder when all ranks' files are synced. Until then the folder keeps its old content.
        Only if more than `PS_MAX_PENDING_SAVES` checkpoints are unwritten does it warn, and wait for the writer.

        Args:
            checkpoint_name: The checkpoint's name, a `Future` of the name, or the future that `publish_async` returned.
            folder: New, empty, or written by an earlier save. Across hosts, on a shared file system.
            base: Write only the changes from this checkpoint, in a folder other than that checkpoint's.
            extra_files: Copied into the folder, such as the model's config and tokenizer.
        """
        return self._runtime.saver.save(checkpoint_name, folder, base, extra_files, timeout)

    def get_metas(self) -> dict[str, Any]:
        """What another job needs to fetch the checkpoint gathered last: plain data, with a secret in it.

        Local: the metas of any one rank are enough. All ranks serve that checkpoint in the background until it is
        unregistered.
        """
        with self._runtime.in_use(collective=False):
            return self._runtime.replicator.get_metas()

    def load_metas(self, metas: Mapping[str, Any]) -> None:
        """Until the next gather, every `update` delivers the checkpoint of `metas`, whatever name it is given.

        Local, on all ranks. The first such `update` fetches the checkpoint, unless this job has it.
        """
        with self._runtime.in_use(collective=False):
            self._runtime.replicator.load_metas(metas)

    def fetch(
        self, checkpoint_name: str, metas_or_url: Origin, base: str | None = None, timeout: Timeout = None
    ) -> FetchReport:
        """Copy a checkpoint from another job, verify it, and register and gather it here. Collective.

        Args:
            metas_or_url: The result of that job's `get_metas`, or a file or a service from which rank 0 reads it.
            base: A checkpoint of this job. Where the source holds the same bytes, only changes are sent.

        If it fails, the name is free again.
        """
        with narrated("fetch", checkpoint_name, self.rank), self._runtime.in_use():
            return self._runtime.replicator.fetch(checkpoint_name, metas_or_url, base, timeout)

    def init_process_group(self, *, timeout: Timeout = None) -> None:
        """Create torch.distributed's default group, unless there is one. Collective. The server needs none."""
        with self._runtime.in_use(), self._runtime.cluster.call("init_process_group", timeout) as call:
            if self.device_manager.device_type == "cuda":
                torch.cuda.set_device(self._runtime.device.torch_device)
            self._runtime.default_group.ensure(call, self._runtime.cluster.groups, self._runtime.device.backend_name)

    def store_based_barrier(self, timeout: Timeout = None) -> None:
        """Wait for all ranks, with no process group."""
        with self._runtime.in_use(), self._runtime.cluster.call("store_based_barrier", timeout) as call:
            call.barrier()

    def close(self) -> None:
        """Finish pending publishes and saves, and free everything. Local. Other ranks' calls then fail."""
        self._runtime.close()

    def __enter__(self) -> "ParameterServer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an exception, the versions that `publish_async` has queued are dropped."""
        self._runtime.close(drop_backlog=is_failure(error))


def runtime_of(server: ParameterServer) -> Runtime:
    """The server's internals, for the DCP storage, the HTTP service and the CLI. This function is not public."""
    return server._runtime


def _including(fetched: FetchReport | None, report: Report) -> Report:
    if fetched is None:
        return report
    return replace(
        report,
        seconds=fetched.seconds + report.seconds,
        network_bytes=fetched.network_bytes + report.network_bytes,
        stages={"fetch": fetched.seconds, **report.stages},
    )


if __name__ == "__main__":
    runpy.run_module("checkpoint_engine", run_name="__main__")
