"""Ten times the job must cost no more than ten times the time and the memory."""

from collections.abc import Callable, Iterator
from itertools import count

import torch

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, resident_bytes
from checkpoint_engine.cli.bench.workloads import Shapes, Worker, asking, filled, tiny_tensors
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer


def rows(options: Options) -> Iterator[Row]:
    for what, shapes, scale in (("tensors", tiny_tensors, options.scale), ("bytes", _layers, options.scale / 2)):
        (small_s, small_mb), (large_s, large_mb) = (run_ranks(1, _cost, shapes, scale * n, options)[0] for n in (1, 10))
        yield Row(f"publish, ten times the {what}", large_s, "ten times that of a tenth", 10 * small_s, 1)
        yield Row(
            f"a rank's memory, ten times the {what}", large_mb, "ten times that of a tenth", 10 * small_mb, 1, "MB"
        )


def _layers(scale: float) -> Shapes:
    """1 GB at scale 1."""
    return {f"layers.{index}": (2048, 2048) for index in range(max(1, round(120 * scale)))}


def _cost(make_shapes: Callable[[float], Shapes], scale: float, options: Options) -> tuple[float, float]:
    torch.set_num_threads(1)
    shapes, steps = make_shapes(scale), count()
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        tensors = filled(shapes, 1)
        before = resident_bytes()
        (seconds,) = best_of(options.repeats, lambda: ps.publish(str(next(steps)), tensors, asking(worker, 0), keep=1))
        worker.call("check", 1)
        return seconds, (resident_bytes() - before) / 1e6
