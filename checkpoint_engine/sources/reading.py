"""Read tensors from files into an arena, in parallel."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from math import prod

import torch
from torch import Tensor

from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.layout import dtypes
from checkpoint_engine.sources.safetensors_file import OpenFile, Stored

Progress = Callable[[int], None]
"""Is told how many more bytes are done, also when none are. It stops the work by raising."""

_THREADS = 16  # Disks and network file systems need many requests in flight, whatever the number of cores.
_JOB_BYTES = 16 << 20


def read_all(placed: list[tuple[Stored, torch.dtype, int]], memory: Tensor, progress: Progress) -> None:
    """Read each tensor to its offset in `memory`, as the given dtype."""
    executor = ThreadPoolExecutor(_THREADS, "checkpoint-engine-read")
    try:
        futures = [executor.submit(job) for job in _jobs(placed, memory)]
        for first in range(0, len(futures), 256):
            waiting = set(futures[first : first + 256])
            while waiting:
                done, waiting = wait(waiting, TICK_S, FIRST_EXCEPTION)
                progress(sum(future.result() for future in done))
    finally:
        executor.shutdown(cancel_futures=True)


def _jobs(placed: list[tuple[Stored, torch.dtype, int]], memory: Tensor) -> Iterator[Callable[[], int]]:
    view = memory.numpy().data
    batch: list[tuple[OpenFile, int, memoryview]] = []
    batch_bytes = 0
    for stored, dtype, offset in placed:
        stored_dtype = dtypes.TORCH[stored.kind.dtype]
        if stored.fill is not None:
            target = memory[offset:][: prod(stored.kind.size) * dtype.itemsize].view(dtype)
            if stored.nbytes:
                yield partial(_fill, stored.fill, target.view(stored.kind.size))
            continue
        for done in range(0, stored.nbytes, _JOB_BYTES):
            nbytes = min(_JOB_BYTES, stored.nbytes - done)
            if dtype != stored_dtype:
                low, count = done // stored_dtype.itemsize, nbytes // stored_dtype.itemsize
                target = memory[offset + low * dtype.itemsize :][: count * dtype.itemsize].view(dtype)
                yield partial(_read_and_cast, stored.file, stored.offset_bytes + done, stored_dtype, target)
                continue
            batch.append((stored.file, stored.offset_bytes + done, view[offset + done : offset + done + nbytes]))
            batch_bytes += nbytes
            if batch_bytes >= _JOB_BYTES:
                yield partial(_read, batch)
                batch, batch_bytes = [], 0
    yield partial(_read, batch)


def _read(batch: list[tuple[OpenFile, int, memoryview]]) -> int:
    for file, offset, target in batch:
        file.read_into(target, offset)
    return sum(len(target) for _, _, target in batch)


def _fill(fill: Callable[[Tensor, tuple[int, ...]], object], target: Tensor) -> int:
    with torch.inference_mode():  # The caller's thread may have made the view in that mode.
        fill(target, (0,) * target.ndim)
    return target.nbytes


def _read_and_cast(file: OpenFile, offset_bytes: int, dtype: torch.dtype, target: Tensor) -> int:
    raw = torch.empty(len(target) * dtype.itemsize, dtype=torch.uint8)
    file.read_into(raw.numpy().data, offset_bytes)
    target.copy_(raw.view(dtype))
    return len(raw)
