"""Read regions of stored pieces, in parallel, and check them against the digests that `save` wrote."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from checkpoint_engine.base.deadline import TICK_S, Progress
from checkpoint_engine.errors import SourceError, VerificationError
from checkpoint_engine.layout import dtypes, regions
from checkpoint_engine.layout.regions import Region, RegionView
from checkpoint_engine.layout.tiling import tile
from checkpoint_engine.sources.files.stored import Read, Rebuilder, SavedDigest, StoredPiece

Task = Callable[[], int]
"""A task returns the number of bytes that it has dealt with."""

_THREADS = 16  # Disks and network file systems need many requests in flight, whatever the number of cores.
_QUEUED = 256
_BATCH_BYTES = 32 << 20
_STEP_BYTES = 512 << 10  # Small enough that bytes are still in the core's cache when they are hashed.


def plan_reads(pieces: list[StoredPiece], region: Region, target: Tensor, path: Path) -> list[Read]:
    """The reads that fill `target` with a region of the tensor that these are the pieces of."""
    found = [(stored, shared) for stored in pieces if (shared := stored.region.intersection(region))]
    if region.numel and not any(shared == region for _, shared in found):
        inside = [shared.relative_to(region) for _, shared in found]
        if gap := tile(region.size, inside).gap:
            where = Region(tuple(low + more for low, more in zip(region.start, gap.start, strict=True)), gap.size)
            raise SourceError(f"{path} lacks region {where} of tensor {pieces[0].name!r}")
    return [Read(stored, shared, _narrow(target, region, shared)) for stored, shared in found]


def read_all(reads: Iterable[Read], progress: Progress = lambda nbytes: None, verify: bool = True) -> None:
    """Carry out the reads. With `verify`, each saved region that a read touches is read whole and checked."""
    direct: list[Read] = []
    rebuilt: dict[Rebuilder, dict[str, list[Read]]] = {}
    for read in reads:
        if read.stored.chain is None:
            direct.append(read)
        elif read.stored.nbytes:
            rebuilder, name = read.stored.chain
            rebuilt.setdefault(rebuilder, {}).setdefault(name, []).append(read)
    run_in_parallel(_tasks(direct, verify), progress)
    for rebuilder, by_name in rebuilt.items():
        rebuilder.rebuild(by_name, progress, verify)


def run_in_parallel(tasks: Iterable[Task], progress: Progress) -> None:
    """Tasks start in their order, so one may wait for an earlier one. None is running when this returns or raises."""
    tasks = iter(tasks)
    first = list(islice(tasks, 2))
    if len(first) < 2:
        progress(sum(map(_run, first)))
        return
    executor, queued = ThreadPoolExecutor(_THREADS, "checkpoint-engine-read"), deque[Future[int]]()

    def finish(left: int) -> None:
        while len(queued) > left:
            if not queued[0].done():
                wait([queued[0]], TICK_S)
            progress(queued.popleft().result() if queued[0].done() else 0)

    try:
        for task in chain(first, tasks):
            queued.append(executor.submit(_run, task))
            finish(_QUEUED)
        finish(0)
    finally:
        executor.shutdown(cancel_futures=True)


def _run(task: Task) -> int:
    with torch.inference_mode():  # Inference mode may write to any tensor, and must be set on each thread.
        return task()


def _tasks(reads: list[Read], verify: bool) -> Iterator[Task]:
    """One task for each block of a large piece. Small pieces go in batches, sized so that every thread gets some."""
    even_share = sum(read.stored.nbytes for read in reads) // (4 * _THREADS)
    most, batch, batch_bytes = max(regions.BLOCK_BYTES, min(even_share, _BATCH_BYTES)), list[Read](), 0
    for read in reads:
        if read.stored.nbytes > most:
            yield from _split(read, verify)
            continue
        batch.append(read)
        batch_bytes += read.stored.nbytes + 1024
        if batch_bytes >= most:
            yield partial(_read_batch, batch, verify)
            batch, batch_bytes = [], 0
    if batch:
        yield partial(_read_batch, batch, verify)


def _read_batch(reads: list[Read], verify: bool) -> int:
    """Read small pieces. The fast path is a piece that is read whole, into memory of the same layout."""
    for read in reads:
        stored, _, target = read
        if isinstance(target, Tensor) and stored.fill is None and stored.nbytes:
            target = dense_memory(target, stored)
        whole = isinstance(target, memoryview) and len(target) == stored.nbytes
        digests = stored.digests() if whole and verify and stored.digests else []
        if not whole or len(digests) > 1:
            for task in _split(read, verify):
                task()
            continue
        assert isinstance(target, memoryview)
        if not digests:
            stored.file.read_into(target, stored.offset_bytes)
            continue
        state = xxhash.xxh3_64()
        for done in range(0, len(target), _STEP_BYTES):
            stored.file.read_into(step := target[done : done + _STEP_BYTES], stored.offset_bytes + done)
            state.update(step)
        _compare(stored, digests[0], state.hexdigest())
    return sum(read.stored.nbytes for read in reads)


def _split(read: Read, verify: bool) -> Iterator[Task]:
    stored, region, target = read
    if not region.numel:
        return
    if stored.fill is not None:
        yield partial(_fill, read)
        return
    dtype = dtypes.TORCH[stored.kind.dtype]
    if isinstance(target, memoryview):
        target = torch.frombuffer(target, dtype=torch.uint8).view(dtype).view(region.size)
    digests = [one for one in stored.digests() if one.region.intersection(region)] if verify and stored.digests else []
    checker, read = _DigestChecker(stored, digests) if digests else None, Read(stored, region, target)
    blocks = Region.around([region, *(one.region for one in digests)]).blocks(dtype.itemsize)
    for number, block in enumerate(blocks):
        yield partial(_read_block, read, block, number, checker)


def _fill(read: Read) -> int:
    stored, region, target = read
    assert stored.fill is not None and isinstance(target, Tensor)
    stored.fill(target, region.relative_to(stored.region).start)
    return target.nbytes


def _read_block(read: Read, block: Region, number: int, checker: "_DigestChecker | None") -> int:
    """Read one block: straight into the target if that has the stored layout, and otherwise through a buffer."""
    stored, region, target = read
    try:
        dtype, wanted = dtypes.TORCH[stored.kind.dtype], block.intersection(region)
        into = _narrow(target, region, wanted) if isinstance(target, Tensor) and wanted else None
        direct = dense_memory(into, stored) if into is not None and wanted == block else None
        memory = direct or np.empty(block.numel * dtype.itemsize, np.uint8).data
        offsets, length = block.relative_to(stored.region).runs(stored.kind.size, dtype.itemsize)
        for run, offset in enumerate(offsets):
            stored.file.read_into(memory[run * length : (run + 1) * length], stored.offset_bytes + offset)
        if checker is not None:
            checker.add(number, RegionView.of(block, memory))
    except BaseException:
        if checker is not None:
            checker.abandon()
        raise
    if into is not None and wanted and direct is None:
        copy(into, _narrow(torch.frombuffer(memory, dtype=dtype).view(block.size), block, wanted))
    return len(memory)


class _DigestChecker:
    """Hashes the blocks of one read as threads finish reading them. A digest needs its bytes in order, so they take
    turns; the hashing of one block overlaps with the reading of the next ones."""

    def __init__(self, stored: StoredPiece, digests: list[SavedDigest]) -> None:
        self._stored = stored
        self._unstarted = sorted(digests, key=lambda saved: saved.region, reverse=True)
        self._started: dict[SavedDigest, xxhash.xxh3_64] = {}
        self._next: int | None = 0
        self._turn = threading.Condition()

    def add(self, number: int, block: RegionView) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._next in (number, None))
            if self._next is None:
                return
        last = tuple(stop - 1 for stop in block.region.stop)  # Tuples compare in row-major order.
        while self._unstarted and self._unstarted[-1].region.start <= last:
            self._started[self._unstarted.pop()] = xxhash.xxh3_64()
        for saved, state in list(self._started.items()):
            if shared := saved.region.intersection(block.region):
                state.update(block.dense(shared).data)
                if shared.stop == saved.region.stop:
                    _compare(self._stored, saved, self._started.pop(saved).hexdigest())
        with self._turn:
            self._next = None if self._next is None else number + 1
            self._turn.notify_all()

    def abandon(self) -> None:
        """Wake the threads that wait for their turn: one block has failed, and with it the read."""
        with self._turn:
            self._next = None
            self._turn.notify_all()


def _compare(stored: StoredPiece, saved: SavedDigest, found: str) -> None:
    if found != saved.digest:
        region = "" if saved.region == stored.region else f", region {saved.region},"
        raise VerificationError(
            f"{stored.file.path} is damaged: tensor {saved.tensor!r}{region} differs from the digest that was saved"
        )


def _narrow(tensor: Tensor, held: Region, wanted: Region) -> Tensor:
    return tensor if wanted == held else tensor[wanted.relative_to(held).slices]


def dense_memory(target: Tensor, stored: StoredPiece) -> memoryview | None:
    """A non-empty tensor's memory, if a piece's bytes can be written there as they are stored."""
    plain = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
    if not plain or target.dtype is not dtypes.TORCH[stored.kind.dtype]:
        return None
    return target.as_strided((target.numel(),), (1,)).view(torch.uint8).numpy().data


def copy(target: Tensor, source: Tensor) -> None:
    if target.dtype is source.dtype and source.itemsize == 1:  # Some have no copy kernel.
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    target.copy_(source)
