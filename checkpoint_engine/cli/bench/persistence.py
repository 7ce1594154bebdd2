"""Save and read, in the system's folder for temporary files: set TMPDIR to measure another disk."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, resident_bytes
from checkpoint_engine.cli.bench.workloads import qwen, total_bytes
from checkpoint_engine.cli.launch import run_ranks
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.saving.writer_process import WriterProcess
from checkpoint_engine.sources.files.read_checkpoint import read_checkpoint


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(1, _measure, options)[0]


def _measure(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is")
    # Random, since some disks skip or compress what is not.
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in qwen(options.scale).items()}
    for tensor in tensors.values():
        tensor.view(torch.int16).random_(1 << 14)
    with tempfile.TemporaryDirectory(prefix="checkpoint-engine-") as place, ParameterServer(device="cpu") as ps:
        ps.register_checkpoint("bench", named_tensors=tensors)
        ps.gather_metas("bench")
        folder = Path(place, "saved")
        return [
            *_saving(ps, tensors, folder, options),
            _memory(ps, tensors, folder),
            _reading(tensors, folder, options),
        ]


def _saving(ps: ParameterServer, tensors: dict[str, Tensor], folder: Path, options: Options) -> list[Row]:
    def plain(path: Path) -> Callable[[], object]:
        save_file(tensors, path)

        def sync() -> None:
            with path.open("rb") as file:
                os.fsync(file.fileno())

        return sync

    def with_dcp(path: Path) -> Callable[[], object]:
        future: Any = dcp.async_save(tensors, checkpoint_id=path)
        return lambda: future.result()

    # Each way returns when training could go on, with a function that waits until everything is on disk.
    ways: list[Callable[[Path], Callable[[], object]]] = [lambda path: ps.save("bench", path).result, plain, with_dcp]
    times: list[list[tuple[float, float]]] = [[] for _ in ways]
    for _ in range(options.repeats + 1):
        for way, taken in zip(ways, times, strict=True):
            with tempfile.TemporaryDirectory(dir=folder.parent) as place:
                start = time.perf_counter()
                finish = way(Path(place, "checkpoint"))
                free = time.perf_counter()
                finish()
                taken.append((free - start, time.perf_counter() - start))
    (held, done), (plain_held, plain_done), (dcp_held, _) = (map(min, zip(*taken[1:], strict=True)) for taken in times)
    return [
        Row("save holds the caller", held, "save_file", plain_held, 0.02),
        Row("save holds the caller", held, "dcp.async_save", dcp_held, 10, higher_is_better=True),
        Row("save, until it is on disk", done, "save_file and fsync", plain_done, 1.2),
    ]


def _memory(ps: ParameterServer, tensors: dict[str, Tensor], folder: Path) -> Row:
    """A save's extra memory: the writer's private pages and the rank's growth, but not the checkpoint itself."""
    private = ("RssAnon", "RssFile")
    with closing(WriterProcess()) as fresh:
        fresh.finish(lambda writer: None if writer.has_replied(60) else writer.close())
        start_up = resident_bytes(fresh.pid, private)
    writer = runtime_of(ps).saver.coordinator.writer
    assert writer is not None
    before, peak = resident_bytes(), 0
    future: Future[Path] = ps.save("bench", folder)
    while True:
        peak = max(peak, resident_bytes(writer.pid, private) + max(0, resident_bytes() - before))
        if wait([future], 0.002).done:
            break
    future.result()
    allowed = max(tensor.nbytes for tensor in tensors.values()) + start_up
    return Row("extra memory while saving", peak / 1e6, "the largest tensor and a new writer", allowed / 1e6, 1, "MB")


def _reading(tensors: dict[str, Tensor], folder: Path, options: Options) -> Row:
    """Time reading 1% of the tensors, chosen to hold about 1% of the bytes, against all, from the page cache."""
    count, left, few = max(1, round(len(tensors) / 100)), total_bytes(tensors) / 100, dict[str, None]()
    while len(few) < count:
        name = min((name for name in tensors if name not in few), key=lambda name: abs(tensors[name].nbytes - left))
        few[name], left = None, left - tensors[name].nbytes
    some, everything = best_of(options.repeats, lambda: read_checkpoint(folder, few), lambda: read_checkpoint(folder))
    state, _ = read_checkpoint(folder)
    if state.keys() != tensors.keys() or not all(torch.equal(state[name], tensors[name]) for name in tensors):
        raise VerificationError("the benchmark did not read what it saved")
    return Row("read 1% of the tensors", some, "reading all", everything, 0.05)
