"""Rows, and how their times are taken."""

import ctypes
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from checkpoint_engine.cli.launch import Child
from checkpoint_engine.ps import ParameterServer


@dataclass(frozen=True)
class Options:
    scale: float
    repeats: int


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    baseline: str
    baseline_value: float
    target: float | None = None
    unit: str = "s"
    higher_is_better: bool = False  # Then the ratio says how many times larger the baseline is.

    @property
    def ratio(self) -> float:
        return self.baseline_value / self.value if self.higher_is_better else self.value / self.baseline_value

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio >= self.target if self.higher_is_better else self.ratio <= self.target


def best_of(repeats: int, *runs: Callable[[], object], before: Callable[[], object] = lambda: None) -> list[float]:
    """The shortest time of each, after a run to warm up. They take turns, so that noise hits all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, taken in zip(runs, times, strict=True):
            before()
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [min(taken[1:]) for taken in times]


def in_own_process(measure: Callable[..., Iterator[Row]], *args: object) -> Iterator[Row]:
    """The rows of `measure(*args)`, each as soon as a process of their own has measured it."""
    with Child(_Measuring, measure, args) as child:
        yield from iter(partial(child.call, "next_row"), None)


class _Measuring:
    def __init__(self, measure: Callable[..., Iterator[Row]], args: tuple[object, ...]) -> None:
        self._rows = measure(*args)

    def next_row(self) -> Row | None:
        return next(self._rows, None)


def empty_folder(folder: Path, ps: ParameterServer) -> None:
    """Empty the folder before a run, so that no baseline's time includes removing its previous files."""
    if ps.rank == 0:
        shutil.rmtree(folder)
        folder.mkdir()
    ps.store_based_barrier()


def resident_bytes(pid: int | str = "self", fields: tuple[str, ...] = ("RssAnon", "RssShmem")) -> int:
    lines = (line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(parts[1].split()[0]) << 10 for parts in lines if parts[0] in fields)


def peak_private_bytes(run: Callable[[], object]) -> int:
    """How far private memory rises during `run`, sampled each millisecond.

    Snapshots and the ring are shared memory, and so do not count.
    """
    ctypes.CDLL(None).malloc_trim(0)  # Memory that the allocator has kept would hide the rise.
    samples, done = [resident_bytes(fields=("RssAnon",))], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(resident_bytes(fields=("RssAnon",)))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]
