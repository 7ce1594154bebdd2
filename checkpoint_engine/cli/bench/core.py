"""Register and update on the CPU. Every process, the baselines' too, copies on one thread."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, resident_bytes
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, tiny_tensors, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer

_COPY = "one plain copy"


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(2, _large_model, options)[0]
    yield from run_ranks(2, _many_tensors, options)[0]


def plain_copy(targets: Iterable[Tensor], tensors: Mapping[str, Tensor]) -> Callable[[], None]:
    pairs = list(zip(targets, tensors.values(), strict=True))

    def copy() -> None:
        for target, source in pairs:
            target.copy_(source)

    return copy


def _large_model(options: Options) -> list[Row]:
    """Rank 0 is first a job of its own. The jobs and the baselines share their tensors, since new pages are slow."""
    torch.set_num_threads(1)
    shapes, found = qwen(options.scale), []
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as pair:
        tensors = filled(shapes, 1)
        flat = torch.zeros(total_bytes(tensors) // 2, dtype=torch.bfloat16)
        parts = flat.split([tensor.numel() for tensor in tensors.values()])
        copy_here = plain_copy(map(Tensor.view, parts, shapes.values()), tensors)
        copy = copy_here if pair.rank == 0 else lambda: None  # While all else is idle.

        def register(ps: ParameterServer) -> None:
            ps.register_checkpoint("bench", named_tensors=tensors, use_shared_memory_pool=True, replicated=True)

        def again(ps: ParameterServer) -> None:
            ps.unregister_checkpoint("bench")
            register(ps)

        def measure(ps: ParameterServer, route: str, *baselines: Callable[[], object]) -> list[float]:
            os.environ["PS_ROUTE"] = route
            ps.gather_metas("bench")
            update = partial(ps.update, "bench", asking(worker, ps.rank))
            times = best_of(options.repeats, update, copy, *baselines, before=ps.store_based_barrier)
            worker.call("check", 1)
            return times

        def copy_on_both() -> None:
            copy_here()
            pair.store_based_barrier()

        def row(name: str, times: list[float], target: float) -> Row:
            return Row(name, times[0], _COPY, times[1], target)

        worker.call("check", 0)
        pair.store_based_barrier()
        if pair.rank == 0:
            with ParameterServer(world_size=1, device="cpu") as alone:
                before = resident_bytes()
                register(alone)
                found.append(
                    row("register into a warm pool", best_of(options.repeats, partial(again, alone), copy), 1.5)
                )
                held, size = (resident_bytes() - before) / 1e6, total_bytes(tensors) / 1e6
                found.append(Row("host memory of the pool", held, "the checkpoint", size, 1.05, "MB"))
                found.append(row("update, direct, 1 rank", measure(alone, "direct"), 1.3))
                found.append(row("update, streamed, 1 rank", measure(alone, "streamed"), 2.3))
            found += _publish_rows(worker, tensors, copy, options)
        pair.init_process_group()
        register(pair)
        direct = measure(pair, "direct", copy_on_both)
        streamed, copying, broadcasting = measure(pair, "streamed", lambda: dist.broadcast(flat.view(torch.uint8), 0))
    return [
        *found,
        row("update, direct, 2 ranks", direct, 1.3),
        # Workers share the memory's bandwidth, which may not be enough for two.
        Row("update, direct, 2 ranks", direct[0], "a plain copy on each rank at once", direct[2]),
        Row("update, streamed, 2 ranks", streamed, "a gloo broadcast and a copy", broadcasting + copying, 1.3),
    ]


def _publish_rows(worker: Child, tensors: dict[str, Tensor], copy: Callable[[], None], options: Options) -> list[Row]:
    os.environ["PS_ROUTE"] = "auto"
    with ParameterServer(world_size=1, device="cpu") as ps:
        before = resident_bytes()
        publish = partial(ps.publish, "bench", tensors, asking(worker, 0))
        without = best_of(options.repeats, partial(publish, keep=0), copy)
        ring_mb, held_mb = publish(keep=0).ring_bytes / 1e6, (resident_bytes() - before) / 1e6
        worker.call("check", 1)
        with_snapshot = best_of(options.repeats, partial(publish, keep=1), copy)
        worker.call("check", 1)
    return [
        Row("publish with keep=0, 1 rank", without[0], _COPY, without[1], 1.5),
        Row("host memory of publish with keep=0", held_mb, "the ring", ring_mb, 1.05, "MB"),
        Row("publish with a snapshot, 1 rank", with_snapshot[0], _COPY, with_snapshot[1]),
    ]


def _many_tensors(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    os.environ["PS_ROUTE"] = "auto"
    shapes = tiny_tensors(options.scale)
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        tensors = filled(shapes, 1)
        mine = dict(list(tensors.items())[len(tensors) * ps.rank // 2 : len(tensors) * (ps.rank + 1) // 2])

        copy = plain_copy(map(torch.zeros_like, tensors.values()), tensors) if ps.rank == 0 else lambda: None

        def step() -> None:
            ps.register_checkpoint("bench", named_tensors=mine, use_shared_memory_pool=True)
            ps.gather_metas("bench")
            ps.update("bench", asking(worker, ps.rank))
            ps.unregister_checkpoint("bench")

        stepping, copying = best_of(options.repeats, step, copy, before=ps.store_based_barrier)
        worker.call("check", 1)
        loading = worker.call("least_loader_s")
    name = f"{len(shapes):,} tiny tensors, 2 ranks: register, gather, update"
    loop = "a Python loop of copy_"
    return [Row(name, stepping, loop, copying, 2), Row("  within the worker's own loader", loading, loop, copying)]
