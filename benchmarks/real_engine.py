"""A weight sync from FSDP2 into a real vLLM at TP=2, in three ways. Run it with `scripts/with_vllm.sh python`.

The engine lies in the trainer's two processes, as TRL's does by default. So the other two ways pay for no transport.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.fsdp_steps import MODELS, OURS, Times, Trainer, comparisons, keep_freed_memory, meta_model, timed
from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.cli.bench import print_rows
from checkpoint_engine.cli.bench.measuring import Row
from checkpoint_engine.cli.launch import run_ranks
from tests.vllm.objects import OPTIONS, answer
from tests.vllm.servers import ENV

RELOAD, GATHER = "/dev/shm and reload_weights", "gather and load_weights"
CHECKED, UNCHECKED = "step with the check of values", "with check_finite=False"


def measure(dense: bool, folder: str, repeats: int) -> tuple[dict[str, Times], dict[str, Times]]:
    """The best times of each way, and of ours with and without the check of values. It tells if answers differ."""
    from vllm import LLM

    torch.set_num_threads(1)
    ps, steps = ParameterServer(device="cpu"), count()
    ps.init_process_group()
    model = meta_model(dense)
    if ps.rank == 0:
        model.config.save_pretrained(folder)
    dist.barrier()
    options = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2, "seed": 0}
    with redirect_stdout(sys.stderr):
        llm = LLM(folder, **OPTIONS, **options, load_format="dummy")
    file = Path(folder, f"model-{ps.rank}.safetensors")
    trainer = Trainer(model, partial(file.unlink, missing_ok=True))
    worker = llm.llm_engine.model_executor.driver_worker

    def gathered() -> Iterator[tuple[str, Tensor]]:
        """vLLM takes both models under their modules' names, so nothing is converted."""
        return ((name, parameter.detach().full_tensor()) for name, parameter in model.named_parameters())

    def publish(check_finite: bool = True) -> float:
        return ps.publish(f"step-{next(steps)}", model, VllmEngine(llm), check_finite=check_finite).pause_seconds

    def paused(reload: Callable[[], object]) -> float:
        return timed(lambda: (reload(), llm.reset_prefix_cache()))

    def save_and_reload() -> float:
        """Each rank writes every other tensor."""
        own = {name: tensor for number, (name, tensor) in enumerate(gathered()) if number % 2 == ps.rank}
        save_file(own, file)
        worker.vllm_config.load_config.load_format = "auto"
        return paused(lambda: llm.collective_rpc("reload_weights", kwargs={"weights_path": folder}))

    def gather_and_load() -> float:
        """This is `load_weights` within vLLM's layerwise reload, without which repacked weights cannot be loaded."""
        return paused(lambda: llm.collective_rpc("reload_weights", kwargs={"weights_iterator": gathered()}))

    ways = {OURS: publish, RELOAD: save_and_reload, GATHER: gather_and_load}
    for name in trainer.differing(ways, partial(answer, llm)):
        if ps.rank == 0:
            print(f"{model.config.model_type} answers otherwise after {name} than after {OURS}")
    # The check's cost is a small difference, so it gets more turns, with no other way's traces in the caches.
    checks = {CHECKED: publish, UNCHECKED: partial(publish, check_finite=False)}
    return trainer.best(ways, repeats), trainer.best(checks, 4 * repeats)


def rows(repeats: int) -> Iterator[Row]:
    for label, dense in MODELS.items():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            best, checks = run_ranks(2, measure, dense, folder, repeats)[0]
        yield from comparisons(label, best)
        yield Row(f"{label}: {CHECKED}", checks[CHECKED][0], UNCHECKED, checks[UNCHECKED][0], 1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--repack", action="store_true", help="use kernels that repack every weight, as a CPU's do")
    args = parser.parse_args()
    os.environ.update(ENV, VLLM_LOGGING_LEVEL="ERROR", KERNELS_REPACK=str(int(args.repack)))
    keep_freed_memory()
    print_rows(list(rows(args.repeats)))
