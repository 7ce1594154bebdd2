"""A weight sync from FSDP2 into a real vLLM at TP=2, in three ways. Run it with `scripts/with_vllm.sh python`.

The engine lies in the trainer's two processes, as TRL's does by default. So the other two ways pay for no transport.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.cli.bench import print_rows, trainers
from checkpoint_engine.cli.bench.measuring import Row
from checkpoint_engine.cli.launch import run_ranks
from tests.vllm.objects import OPTIONS, answer
from tests.vllm.servers import ENV

OURS, RELOAD, GATHER = "publish", "/dev/shm and reload_weights", "gather and load_weights"
CHECKED, UNCHECKED = "step with the check of values", "with check_finite=False"


def measure(dense: bool, folder: str, repeats: int) -> dict[str, tuple[float, float]]:
    """The best whole step of each way, and its best pause. Every step has other weights. It tells if answers differ."""
    from vllm import LLM

    torch.set_num_threads(1)
    ps, steps = ParameterServer(device="cpu"), count()
    ps.init_process_group()
    model = trainers.meta_model(1, dense)
    model.config.architectures = [type(model).__name__]
    if ps.rank == 0:
        model.config.save_pretrained(folder)
    dist.barrier()
    options = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2, "seed": 0}
    with redirect_stdout(sys.stderr):
        llm = LLM(folder, **OPTIONS, **options, load_format="dummy")
    model.to_empty(device="cpu").tie_weights()
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    shards = [parameter.to_local().detach().uniform_(-0.05, 0.05) for parameter in model.parameters()]
    worker = llm.llm_engine.model_executor.driver_worker

    def gathered() -> Iterator[tuple[str, Tensor]]:
        """vLLM takes both models under their modules' names, so nothing is converted."""
        return ((name, parameter.detach().full_tensor()) for name, parameter in model.named_parameters())

    def publish(check_finite: bool = True) -> float:
        return ps.publish(f"step-{next(steps)}", model, VllmEngine(llm), check_finite=check_finite).pause_seconds

    def paused(reload: Callable[[], object]) -> float:
        dist.barrier()
        start = time.perf_counter()
        reload()
        llm.reset_prefix_cache()
        dist.barrier()
        return time.perf_counter() - start

    def save_and_reload() -> float:
        """Each rank writes every other tensor."""
        own = {name: tensor for number, (name, tensor) in enumerate(gathered()) if number % 2 == ps.rank}
        save_file(own, Path(folder, f"model-{ps.rank}.safetensors"))
        worker.vllm_config.load_config.load_format = "auto"
        return paused(lambda: llm.collective_rpc("reload_weights", kwargs={"weights_path": folder}))

    def gather_and_load() -> float:
        """This is `load_weights` within vLLM's layerwise reload, without which repacked weights cannot be loaded."""
        return paused(lambda: llm.collective_rpc("reload_weights", kwargs={"weights_iterator": gathered()}))

    ways = {OURS: publish, RELOAD: save_and_reload, GATHER: gather_and_load}

    def step(way: Callable[[], float]) -> tuple[float, float]:
        for shard in shards:
            shard.neg_()
        Path(folder, f"model-{ps.rank}.safetensors").unlink(missing_ok=True)
        dist.barrier()
        start, pause = time.perf_counter(), way()
        return time.perf_counter() - start, pause

    step(publish)
    for name in (RELOAD, GATHER):
        before, _, theirs, _ = answer(llm), step(ways[name]), answer(llm), publish()
        ours = answer(llm)
        assert ours != before
        if theirs != ours and ps.rank == 0:
            print(f"{model.config.model_type} answers otherwise after {name} than after {OURS}")
    turns = [{name: step(way) for name, way in ways.items()} for _ in range(repeats)]
    best = {name: tuple(map(min, zip(*(turn[name] for turn in turns), strict=True))) for name in ways}
    # The check's cost is a small difference, so it gets more turns, with no other way's traces in the caches.
    pairs = [(step(publish), step(partial(publish, check_finite=False))) for _ in range(4 * repeats)]
    return best | dict(zip((CHECKED, UNCHECKED), map(min, zip(*pairs, strict=True)), strict=True))


def rows(repeats: int) -> Iterator[Row]:
    for dense, label in ((True, "dense"), (False, "mixture of experts")):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            best = run_ranks(2, measure, dense, folder, repeats)[0]
        for index, span in enumerate(("whole step", "pause")):
            for other in (RELOAD, GATHER):
                yield Row(f"{label}: {span}", best[OURS][index], other, best[other][index], 2, higher_is_better=True)
        yield Row(f"{label}: {CHECKED}", best[CHECKED][0], UNCHECKED, best[UNCHECKED][0], 1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--repack", action="store_true", help="use kernels that repack every weight, as a CPU's do")
    args = parser.parse_args()
    os.environ.update(ENV, VLLM_LOGGING_LEVEL="ERROR", KERNELS_REPACK=str(int(args.repack)))
    # Freed memory is kept, as by torch on a GPU. Otherwise the other two ways would pay for new pages at each tensor.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40))
    print_rows(list(rows(args.repeats)))
