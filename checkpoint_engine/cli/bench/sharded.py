"""Sharded trainers and workers, against gathering first and against going through DCP's files."""

import os
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, empty_folder, resident_bytes
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.models.source import Source
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.sources.shards import Piece
from checkpoint_engine.worker import receive_into

_KEPT = 2


def rows(options: Options) -> Iterator[Row]:
    yield max(run_ranks(4, _quarters, options), key=lambda row: row.ratio)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield from run_ranks(2, _fsdp, options, Path(folder))[0]


def _quarters(options: Options) -> Row:
    """Rank 0 holds the model, so that all which another rank is sent shows in its count."""
    torch.set_num_threads(1)
    os.environ["PS_ROUTE"] = "streamed"
    shapes = qwen(options.scale)
    with ParameterServer(device="cpu") as ps:
        target = {}
        for name, shape in shapes.items():
            low, high = shape[0] * ps.rank // 4, shape[0] * (ps.rank + 1) // 4
            quarter = torch.zeros(high - low, *shape[1:], dtype=torch.bfloat16)
            target[name] = Piece(quarter, (low, *[0] * len(shape[1:])), shape)
        source = None if ps.rank else filled(shapes, 1)
        report = ps.publish("bench", source, lambda paths: receive_into(target, paths[ps.rank][1]), verify=True)
    received = max(report.workers[ps.rank].delivered_bytes, report.network_bytes / 3)
    name = "4 workers that each want a quarter: bytes for one"
    return Row(name, received / 1e6, "a quarter", report.total_bytes / 4e6, 1.02, "MB")


def _fsdp(options: Options, folder: Path) -> list[Row]:
    torch.set_num_threads(1)
    shapes = {name.replace(".", "_"): shape for name, shape in qwen(options.scale).items()}
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        ps.init_process_group()
        model = torch.nn.Module()
        for name, tensor in filled(shapes, 1).items():
            model.register_parameter(name, torch.nn.Parameter(tensor))
        fully_shard(model, mesh=init_device_mesh("cpu", (ps.world_size,)))
        state, loaded, steps, reports = model.state_dict(), filled(shapes, 0), count(), []

        def publish(source: Source = state, replicated: bool = False) -> None:
            name, req_func = f"step-{next(steps)}", asking(worker, ps.rank)
            reports.append(ps.publish(name, source, req_func, keep=_KEPT, replicated=replicated))

        def gather_and_publish() -> None:
            publish(((name, tensor.full_tensor()) for name, tensor in state.items()), replicated=True)

        def through_files() -> None:
            dcp.save(state, checkpoint_id=folder / "step")
            dcp.load(loaded, checkpoint_id=folder / "step")

        before = _own_bytes()
        for _ in range(2 * _KEPT):
            publish()
        extra = _own_bytes() - before
        worker.call("check", 1)
        allowed = _KEPT * total_bytes(loaded) / ps.world_size + reports[-1].ring_bytes
        times = best_of(
            options.repeats, publish, gather_and_publish, through_files, before=lambda: empty_folder(folder, ps)
        )
    name = "publish from 2 FSDP ranks"
    return [
        Row(name, times[0], "full_tensor(), then publish", times[1], 2, higher_is_better=True),
        Row(name, times[0], "dcp.save to /dev/shm and dcp.load", times[2], 3, higher_is_better=True),
        Row(
            "a rank's extra memory",
            extra / 1e6,
            "its shards kept, and the ring",
            allowed / 1e6,
            1.05,
            "MB",
        ),
    ]


def _own_bytes() -> int:
    """Private memory, and the shared memory that this process made. What it maps of other ranks' is theirs."""
    blocks = {}
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and os.readlink(link).startswith("/memfd:") and link.lstat().st_mode & 0o200:
            blocks[link.stat().st_ino] = link.stat().st_blocks
    return resident_bytes(fields=("RssAnon",)) + 512 * sum(blocks.values())
