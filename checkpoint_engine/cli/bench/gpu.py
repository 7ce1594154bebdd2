"""Publish to one GPU's worker and update it, against torch's own CUDA IPC and copies from pinned memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.layout import ring
from checkpoint_engine.ps import ParameterServer

_DEVICE = "cuda:0"
_CHUNK_BYTES = 1 << 30
_BUCKETS_MIB = (64, 256, 1024, 2048)  # At a scale of 1 or more.


class _SharingWorker(Worker):
    """A worker that can also take weights as vLLM's IPC path does."""

    def load_shared(self, exports: Mapping[str, tuple[Callable[..., Tensor], tuple[Any, ...]]]) -> None:
        weights = {name: rebuild(*arguments) for name, (rebuild, arguments) in exports.items()}
        for name, tensor in weights.items():
            self._weights[name].copy_(tensor)
        torch.cuda.synchronize(_DEVICE)


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(1, _one_gpu, options)[0]


def _one_gpu(options: Options) -> list[Row]:
    shapes = qwen(options.scale, hidden=3584, inner=18944, kv=512, layers=16)  # 8.5 GB of Qwen2.5-7B.
    with ParameterServer(device=_DEVICE) as ps, Child(_SharingWorker, shapes, _DEVICE) as worker:
        tensors = filled(shapes, 1, _DEVICE)
        nbytes, largest = total_bytes(tensors), max(tensor.nbytes for tensor in tensors.values())
        publish = partial(ps.publish, "bench", tensors, asking(worker, 0))
        update = partial(ps.update, "bench", asking(worker, 0))

        def fastest(deliver: Callable[..., Report], **arguments: object) -> Report:
            """After a run to warm up."""
            reports = [deliver(**arguments) for _ in range(1 + options.repeats)]
            worker.call("check", 1)
            return min(reports[1:], key=lambda report: report.seconds)

        def sweep(name: str, deliver: Callable[[], Report], usual: Report) -> Iterator[Row]:
            for mib in (mib * min(options.scale, 1) for mib in _BUCKETS_MIB):
                os.environ["PS_MAX_BUCKET_SIZE_GB"] = repr(mib / 1024)
                seconds = fastest(deliver).seconds
                del os.environ["PS_MAX_BUCKET_SIZE_GB"]
                yield Row(f"{name}, buckets of {mib:g} MiB", seconds, "the default size", usual.seconds)

        os.environ.pop("PS_MAX_BUCKET_SIZE_GB", None)
        uploading, downloading = _pinned_copies(nbytes, options.repeats)
        live, live_verified = fastest(publish, keep=0), fastest(publish, keep=0, verify=True)
        sweeps = list(sweep("publish with keep=0", partial(publish, keep=0), live))
        first, kept = publish(keep=1), fastest(publish, keep=1)
        stored, stored_verified = fastest(update), fastest(update, verify=True)
        sweeps += sweep("update from the host", update, stored)
        (sharing,) = best_of(
            options.repeats, lambda: worker.call("load_shared", {n: reduce_tensor(t) for n, t in tensors.items()})
        )
        worker.call("check", 1)

    size, bucket = f"{nbytes / 1e9:.3g} GB", ring.bucket_bytes(nbytes, ring.UNLIMITED, None, on_gpu=True)
    budget = ring.ring_budget_bytes(largest, bucket, ring.UNLIMITED)
    upload = "pinned host-to-device copies"
    return [
        Row(f"publish with keep=0, {size}", live.seconds, "torch's IPC for each tensor, and a copy", sharing, 1),
        *_stages(live),
        Row(f"publish with a snapshot, {size}", kept.seconds, "pinned device-to-host copies", downloading),
        *_stages(kept),
        Row("pause of publish with a snapshot", kept.pause_seconds, "with keep=0", live.pause_seconds),
        Row("first pin, with its allocation", first.stages["register"], "a steady publish", kept.seconds),
        Row(f"update from the host, {size}", stored.seconds, upload, uploading, 0.9, higher_is_better=True),
        *_stages(stored),
        Row("publish with keep=0 and verify=True", live_verified.seconds, "without verify", live.seconds),
        Row("update from the host with verify=True", stored_verified.seconds, "without verify", stored.seconds),
        *sweeps,
        Row("GPU memory of the ring", stored.ring_bytes / 1e6, "its budget", budget / 1e6, 1, "MB"),
    ]


def _stages(report: Report) -> Iterator[Row]:
    for stage, seconds in report.stages.items():
        yield Row(f"  {stage}", seconds, "the whole call", report.seconds)


def _pinned_copies(nbytes: int, repeats: int) -> list[float]:
    """The seconds that so many bytes take to the GPU, and from it."""
    pinned = torch.ones(min(nbytes, _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty_like(pinned, device=_DEVICE)

    def copy(target: Tensor, source: Tensor) -> None:
        for done in range(0, nbytes, _CHUNK_BYTES):
            target[: nbytes - done].copy_(source[: nbytes - done], non_blocking=True)
        torch.cuda.synchronize(_DEVICE)

    return best_of(repeats, partial(copy, on_gpu, pinned), partial(copy, pinned, on_gpu))
