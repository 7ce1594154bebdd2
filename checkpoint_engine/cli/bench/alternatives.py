"""What users would do instead. Each way takes a model from a trainer's tensors into those of two workers."""

import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, empty_folder
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer


def rows(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield from run_ranks(2, _compare, options, Path(folder))[0]


def _compare(options: Options, folder: Path) -> list[Row]:
    """In the alternatives each rank stands in for its worker, which spares them a hop between processes."""
    torch.set_num_threads(1)
    shapes, steps = qwen(options.scale), count()
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        ps.init_process_group()
        trained, served = filled(shapes, 1), filled(shapes, 0)

        def publish() -> None:
            ps.publish(f"step-{next(steps)}", trained, asking(worker, ps.rank), keep=1, replicated=True)

        def save_and_reload() -> None:
            if ps.rank == 0:
                save_file(trained, folder / "model.safetensors")
            dist.barrier()
            for name, tensor in load_file(folder / "model.safetensors").items():
                served[name].copy_(tensor)
            dist.barrier()

        def broadcast_each() -> None:
            for name, tensor in served.items():
                dist.broadcast(tensor.copy_(trained[name]) if ps.rank == 0 else tensor, 0)
            dist.barrier()

        def save_and_load() -> None:
            dcp.save(trained, checkpoint_id=folder / "dcp")
            dcp.load(served, checkpoint_id=folder / "dcp")

        others = {
            "save to /dev/shm and reload": save_and_reload,
            "one dist.broadcast per tensor": broadcast_each,
            "dcp.save to /dev/shm and dcp.load": save_and_load,
        }
        ours, *theirs = best_of(options.repeats, publish, *others.values(), before=lambda: empty_folder(folder, ps))
        worker.call("check", 1)
    return [Row("publish, 2 ranks", ours, way, s, higher_is_better=True) for way, s in zip(others, theirs, strict=True)]
