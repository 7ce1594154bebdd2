"""Update one GPU's worker, against the bandwidth of copies from pinned memory."""

from collections.abc import Iterator

import torch

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer

_DEVICE = "cuda:0"
_CHUNK_BYTES = 1 << 30


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(1, _one_gpu, options)[0]


def _one_gpu(options: Options) -> list[Row]:
    shapes = qwen(options.scale, hidden=3584, inner=18944, kv=512, layers=16)  # 8.5 GB of Qwen2.5-7B.
    with ParameterServer(device=_DEVICE) as ps, Child(Worker, shapes, _DEVICE) as worker:
        tensors = filled(shapes, 1, _DEVICE)
        nbytes, largest = total_bytes(tensors), max(tensor.nbytes for tensor in tensors.values())
        ps.register_checkpoint("bench", named_tensors=tensors)
        ps.gather_metas("bench")
        del tensors
        pinned = torch.ones(min(nbytes, _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
        on_gpu = torch.empty_like(pinned, device=_DEVICE)
        reports = []

        def copy() -> None:
            for done in range(0, nbytes, _CHUNK_BYTES):
                on_gpu[: nbytes - done].copy_(pinned[: nbytes - done], non_blocking=True)
            torch.cuda.synchronize(_DEVICE)

        updating, copying = best_of(
            options.repeats, lambda: reports.append(ps.update("bench", asking(worker, 0))), copy
        )
        worker.call("check", 1)
    name, budget = f"update, one GPU, {nbytes / 1e9:.1f} GB", max(1 << 30, 3 * largest)
    return [
        Row(name, updating, "pinned host-to-device copies", copying, 0.9, higher_is_better=True),
        Row("GPU memory of the ring", reports[-1].ring_bytes / 1e6, "its budget", budget / 1e6, 1, "MB"),
    ]
