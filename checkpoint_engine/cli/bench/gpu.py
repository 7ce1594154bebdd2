"""Publish to one GPU's worker and update it, against torch's own CUDA IPC and copies from pinned memory."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from checkpoint_engine.cli.bench import experts
from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, in_own_process
from checkpoint_engine.cli.bench.piped_engine import PipedEngine
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, total_bytes
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.devices.cuda import CudaDevice, gpu_id
from checkpoint_engine.layout import ring
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.update.report import Report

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
    yield from in_own_process(_dense_model, options)
    yield from in_own_process(experts.on_device, options, _DEVICE, 128 * max(1, round(8 * min(options.scale, 1))))
    yield from in_own_process(_launches, options)


def _dense_model(options: Options) -> Iterator[Row]:
    shapes = qwen(options.scale, hidden=3584, inner=18944, kv=512, layers=16)  # 8.5 GB of Qwen2.5-7B.
    with ParameterServer(world_size=1, device=_DEVICE) as ps, Child(_SharingWorker, shapes, _DEVICE) as worker:
        tensors = filled(shapes, 1, _DEVICE)
        nbytes, largest = total_bytes(tensors), max(tensor.nbytes for tensor in tensors.values())
        publish = partial(ps.publish, "bench", tensors, asking(worker, 0))
        update = partial(ps.update, "bench", asking(worker, 0))

        def fastest(deliver: Callable[..., Report], **arguments: object) -> Report:
            """The report of the fastest run, after one run to warm up."""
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
        size, (uploading, downloading) = f"{nbytes / 1e9:.3g} GB", _pinned_copies(nbytes, options.repeats)

        live = fastest(publish, keep=0)
        yield Row(f"publish with keep=0, {size}", live.seconds, "a second", 1)
        yield from _stages(live)

        first, kept = publish(keep=1), fastest(publish, keep=1)
        yield Row(f"publish with a snapshot, {size}", kept.seconds, "pinned device-to-host copies", downloading)
        yield from _stages(kept)
        yield Row("pause of publish with a snapshot", kept.pause_seconds, "with keep=0", live.pause_seconds)
        yield Row("first pin, with its allocation", first.stages["register"], "a steady publish", kept.seconds)

        stored, upload = fastest(update), "pinned host-to-device copies"
        yield Row(f"update from the host, {size}", stored.seconds, upload, uploading, 0.9, higher_is_better=True)
        yield from _stages(stored)
        bucket = ring.bucket_bytes(nbytes, ring.UNLIMITED, None, on_gpu=True)
        budget = ring.ring_budget_bytes(largest, bucket, ring.UNLIMITED)
        yield Row("GPU memory of the ring", stored.ring_bytes / 1e6, "its budget", budget / 1e6, 1, "MB")
        verified = fastest(update, verify=True)
        yield Row("update from the host with verify=True", verified.seconds, "without verify", stored.seconds)
        yield from sweep("update from the host", update, stored)

        verified = fastest(publish, keep=0, verify=True)
        yield Row("publish with keep=0 and verify=True", verified.seconds, "without verify", live.seconds)
        yield from sweep("publish with keep=0", partial(publish, keep=0), live)

        engine = PipedEngine([worker], device_ids=[gpu_id(0)], elsewhere=True)
        remote = fastest(partial(ps.publish, "bench", tensors, engine), keep=1)
        yield Row("publish to a remote worker on this host", remote.seconds, "to a paired one", kept.seconds)
        yield Row("pause of a remote worker", remote.pause_seconds, "of a paired one", kept.pause_seconds)
        held_s = []

        def in_background() -> Report:
            start, future = time.perf_counter(), ps.publish_async("bench", tensors, engine, keep=1)
            held_s.append(time.perf_counter() - start)
            return future.result()

        background = fastest(in_background)
        yield Row("publish_async holds the trainer", min(held_s[1:]), "pinned device-to-host copies", downloading)
        yield Row("pause of publish_async", background.pause_seconds, upload, uploading)

        # Torch's own sharing comes last, since it fails in some containers.
        (sharing,) = best_of(
            options.repeats, lambda: worker.call("load_shared", {n: reduce_tensor(t) for n, t in tensors.items()})
        )
        worker.call("check", 1)
        yield Row("publish with keep=0", live.seconds, "torch's IPC for each tensor, and a copy", sharing, 1)


def _launches(options: Options) -> Iterator[Row]:
    """What copy programs assume: that a list of copies saves launches, and that a strided copy is about as fast."""
    stream, count = CudaDevice(0).callers_stream(), max(32, round(4096 * min(options.scale, 1)))
    source, target = (torch.ones(count, 256, 512, dtype=torch.bfloat16, device=_DEVICE) for _ in range(2))
    small = list(zip(target[:, 0], source[:, 0], strict=True))

    def together(pairs: list[tuple[Tensor, Tensor]]) -> None:
        stream.copy_all(pairs)
        stream.finish()

    def one_by_one(pairs: list[tuple[Tensor, Tensor]]) -> None:
        for into, part in pairs:
            into.copy_(part)
        stream.finish()

    listed, looped = best_of(options.repeats, partial(together, small), partial(one_by_one, small))
    yield Row(f"{count:,} copies of 1 KiB, in lists", listed, "a copy_ for each", looped)
    columns, run = [(target[..., :192], source[..., 192:384])], count * 256 * 192
    dense = [(target.view(-1)[:run], source.view(-1)[:run])]
    strided, plain = best_of(options.repeats, partial(together, columns), partial(one_by_one, dense))
    yield Row("a strided copy with rows of 384 bytes", strided, "a dense one", plain)


def _stages(report: Report) -> Iterator[Row]:
    for stage, seconds in report.stages.items():
        yield Row(f"  {stage}", seconds, "the whole call", report.seconds)


def _pinned_copies(nbytes: int, repeats: int) -> list[float]:
    """The seconds that copying `nbytes` takes to the GPU, and from it."""
    pinned = torch.ones(min(nbytes, _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty_like(pinned, device=_DEVICE)

    def copy(target: Tensor, source: Tensor) -> None:
        for done in range(0, nbytes, _CHUNK_BYTES):
            target[: nbytes - done].copy_(source[: nbytes - done], non_blocking=True)
        torch.cuda.synchronize(_DEVICE)

    return best_of(repeats, partial(copy, on_gpu, pinned), partial(copy, pinned, on_gpu))
