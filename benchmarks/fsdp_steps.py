"""A trainer under FSDP2 on two ranks, whose steps reach an engine in several ways that take turns."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from checkpoint_engine.cli.bench import trainers
from checkpoint_engine.cli.bench.measuring import Row

OURS = "publish"
MODELS = {"dense": True, "mixture of experts": False}

Way = Callable[[], float]
"""Gives the engine the trainer's weights, and returns the seconds for which the engine could not answer."""
Times = tuple[float, float]
"""Of a whole step, and of its pause."""


def keep_freed_memory() -> None:
    """In processes that start from now, as torch does on a GPU. Other ways would pay for new pages at each tensor."""
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40))


def meta_model(dense: bool) -> Any:
    model = trainers.meta_model(1, dense)
    model.config.architectures = [type(model).__name__]
    return model


class Trainer:
    """`before_step` is not timed."""

    def __init__(self, model: Any, before_step: Callable[[], object]) -> None:
        model.to_empty(device="cpu").tie_weights()
        mesh = init_device_mesh("cpu", (2,))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        self._shards = [parameter.to_local().detach().uniform_(-0.05, 0.05) for parameter in model.parameters()]
        self._before_step = before_step

    def step(self, way: Way) -> Times:
        """Every step has other weights."""
        for shard in self._shards:
            shard.neg_()
        self._before_step()
        dist.barrier()
        start, pause = time.perf_counter(), way()
        return time.perf_counter() - start, pause

    def best(self, ways: Mapping[str, Way], repeats: int) -> dict[str, Times]:
        turns = [{name: self.step(way) for name, way in ways.items()} for _ in range(repeats)]
        return {name: tuple(map(min, zip(*(turn[name] for turn in turns), strict=True))) for name in ways}

    def differing(self, ways: Mapping[str, Way], answer: Callable[[], object]) -> Iterator[str]:
        """The ways after which the engine answers otherwise than after ours."""
        self.step(ways[OURS])
        for name in [name for name in ways if name != OURS]:
            before, _, theirs, _ = answer(), self.step(ways[name]), answer(), ways[OURS]()
            ours = answer()
            assert ours != before
            if theirs != ours:
                yield name


def timed(work: Callable[[], object]) -> float:
    """From when all ranks begin until all have ended."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def comparisons(label: str, best: Mapping[str, Times]) -> Iterator[Row]:
    for index, span in enumerate(("whole step", "pause")):
        for other in [name for name in best if name != OURS]:
            yield Row(f"{label}: {span}", best[OURS][index], other, best[other][index], 2, higher_is_better=True)
