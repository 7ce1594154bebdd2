"""A steady `publish` of Megatron's chunks, against the bridge's gathered export; and the host's work for a large model.

Run it as `scripts/with_megatron.sh python -m benchmarks.megatron`. As a script, its name would hide Megatron's package.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from checkpoint_engine import ParameterServer, model_tensors
from checkpoint_engine.cli.bench import print_rows
from checkpoint_engine.cli.bench.measuring import Row, best_of, peak_private_bytes
from checkpoint_engine.cli.bench.workloads import Worker
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.models.source import open_source
from tests.megatron.checks import collectives
from tests.megatron.ranks import Ranks

_SMALL = {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64}
_SMALL |= {"num_hidden_layers": 8, "num_experts": 32, "moe_intermediate_size": 768, "vocab_size": 32_000}
_235B = {"hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
_235B |= {"num_hidden_layers": 94, "num_experts": 128, "moe_intermediate_size": 1536, "vocab_size": 151_936}


def build(shapes: dict[str, int], **sizes: int) -> tuple[Any, list[torch.nn.Module]]:
    """A Qwen3-MoE with no values. Megatron is imported here, since each worker's process imports this module."""
    from tests.megatron import models

    config = models.config_of("qwen3_moe", **shapes, architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
    bridge = models.AutoBridge.from_hf_config(config)
    return bridge, models.build(bridge, **sizes)


def steady(repeats: int) -> list[Row]:
    """Each of four workers keeps a quarter of every matrix, as those of a tensor-parallel engine do."""
    bridge, chunks = build(_SMALL, tp=2, pp=2, ep=2)
    parameters, steps, rank = list(chunks[0].parameters()), count(), dist.get_rank()
    for parameter in parameters:
        parameter.data.fill_(1)
    shapes = {name: tuple(tensor.shape) for name, tensor in bridge.export_hf_weights(chunks, show_progress=False)}
    rows = {name: slice(shape[0] * rank // 4, shape[0] * (rank + 1) // 4) for name, shape in shapes.items()}
    slices = {name: (rows[name] if len(shape) > 1 else slice(None),) for name, shape in shapes.items()}
    with Child(Worker, shapes, "cpu", None, slices) as worker, ParameterServer(device="cpu") as ps:

        def publish(source: Any, **options: bool) -> None:
            ps.publish(f"step-{next(steps)}", source, lambda paths: worker.call("answer", paths[rank][1]), **options)

        def traced() -> None:
            publish(model_tensors(chunks, convert=bridge))

        def exported_to_all() -> None:
            publish(bridge.export_hf_weights(chunks, show_progress=False), replicated=True)

        def exported_to_one() -> None:
            publish(pair for pair in bridge.export_hf_weights(chunks, show_progress=False) if rank == 0)

        extra, runs, counts = peak_private_bytes(traced), (traced, exported_to_all, exported_to_one), []
        for run in runs:
            with collectives() as made:
                run()
            counts.append(sum(made))
            worker.call("check", 1)
        ours, *theirs = best_of(repeats, *runs, before=dist.barrier)
    largest = max(parameter.nbytes for parameter in parameters)
    return [
        Row("publish at TP2 PP2 EP2", ours, "export_hf_weights, publish", min(theirs), 5, higher_is_better=True),
        Row("its collectives in Megatron's groups", counts[0], "export_hf_weights", counts[1], 0, ""),
        Row("its extra memory", extra / 1e6, "the largest shard", largest / 1e6, 2, "MB"),
    ]


def large(repeats: int) -> list[Row]:
    """The first of 16 ranks. A step is all that `publish` does to get the pieces from the chunks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=16, store=FakeStore())
    with torch.device("meta"):
        bridge, chunks = build(_235B, tp=4, pp=2, ep=8)

    def step() -> None:
        open_source(model_tensors(chunks, convert=bridge), True, False, None, 16).tensors()

    start = time.perf_counter()
    step()
    first, (later,) = time.perf_counter() - start, best_of(5 * repeats, step)
    return [
        Row("a rank of Qwen3-235B: the first step", first, "the limit", 15, 1),
        Row("each step after", later * 1e3, "the limit", 20, 1, "ms"),
    ]


def measured(cases: list[str], repeats: int) -> Iterator[Row]:
    import tests.megatron.models  # noqa: F401  The ranks are forked with Megatron imported.

    for case in cases:
        with closing(Ranks(4 if case == "steady" else 1)) as ranks:
            by_rank = ranks.each(steady if case == "steady" else large, repeats)
        yield from (max(rows, key=lambda row: row.value) for rows in zip(*by_rank, strict=True))  # The worst rank's.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=("steady", "large"), help="may be repeated (default: both)")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_rows(list(measured(args.case or ["steady", "large"], args.repeats)))
