"""A weight sync from FSDP2 into a real SGLang at TP=2, in three ways. Run it with `scripts/with_sglang.sh python`.

For `update_weights_from_tensor`, each rank gathers straight into a bucket of shared memory that it keeps, and its
worker loads from there. So, as with CUDA IPC, that way pays for no copy but the gather and the load.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.fsdp_steps import MODELS, OURS, Times, Trainer, comparisons, keep_freed_memory, meta_model, timed
from checkpoint_engine import ParameterServer, SglangEngine
from checkpoint_engine.cli.bench import print_rows
from checkpoint_engine.cli.bench.measuring import Row
from checkpoint_engine.cli.launch import run_ranks
from tests.sglang.scene import DUMMY
from tests.sglang.servers import AUTHORISED, PROMPT, Server, launcher_in

DISK, TENSOR = "/dev/shm and update_weights_from_disk", "gather and update_weights_from_tensor"
_BUCKET_BYTES = 512 << 20  # As in slime and verl.


def as_in_a_checkpoint(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """SGLang takes each expert's projections apart. These are views."""
    prefix, _, fused = name.rpartition(".")
    if not prefix.endswith("experts"):
        yield name, tensor
        return
    parts = fused.split("_")[:-1]
    for number, expert in enumerate(tensor):
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{prefix}.{number}.{part}_proj.weight", rows


def buckets_of(model: Any, memory: Tensor) -> Iterator[list[tuple[str, Tensor]]]:
    """Gather the parameters into `memory`, as many at a time as it holds."""
    bucket, used = [], 0
    for name, parameter in model.named_parameters():
        if used + parameter.numel() > len(memory):
            yield bucket
            bucket, used = [], 0
        whole = memory[used : (used := used + parameter.numel())].view(parameter.shape)
        dist.all_gather_single(whole, parameter.detach().to_local())
        bucket += as_in_a_checkpoint(name, whole)
    yield bucket


def measure(dense: bool, folder: Path, url: str, repeats: int) -> dict[str, Times]:
    from sglang.srt.utils import MultiprocessingSerializer

    torch.set_num_threads(1)
    torch.multiprocessing.set_sharing_strategy("file_system")  # The other kind reaches only related processes.
    ps, steps, model = ParameterServer(device="cpu"), count(), meta_model(dense)
    ps.init_process_group()
    file = folder / f"model-{ps.rank}.safetensors"
    trainer = Trainer(model, partial(file.unlink, missing_ok=True))
    memory = torch.zeros(_BUCKET_BYTES // 2, dtype=torch.bfloat16).share_memory_()
    engine = SglangEngine(url, headers=AUTHORISED)
    http = httpx.Client(base_url=url, headers=AUTHORISED, timeout=600, trust_env=False)

    def post(route: str, **body: object) -> None:
        if ps.rank == 0:
            http.post(route, json=body).raise_for_status()

    def answer() -> object:
        post("/flush_cache?timeout=60")
        request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2, "temperature": 0}}
        found = [http.post("/generate", json=request | {"return_logprob": True}).json() if ps.rank == 0 else None]
        dist.broadcast_object_list(found)
        return found[0]["meta_info"]["output_token_logprobs"]

    def publish() -> float:
        return ps.publish(f"step-{next(steps)}", model, engine).pause_seconds

    def paused(reload: Callable[[], object]) -> float:
        return timed(lambda: (post("/pause_generation", mode="retract"), reload(), post("/continue_generation")))

    def from_disk() -> float:
        """Each rank writes every other parameter."""
        gathered = ((name, parameter.detach().full_tensor()) for name, parameter in model.named_parameters())
        own = [pair for number, pair in enumerate(gathered) if number % 2 == ps.rank]
        save_file({name: view for pair in own for name, view in as_in_a_checkpoint(*pair)}, file)
        return paused(partial(post, "/update_weights_from_disk", model_path=str(folder), load_format="safetensors"))

    def send_buckets() -> None:
        post("/begin_weight_update")
        for bucket in buckets_of(model, memory):
            payloads = [None, None]
            dist.all_gather_object(payloads, MultiprocessingSerializer.serialize(bucket, output_str=True))
            post("/update_weights_from_tensor", serialized_named_tensors=payloads, flush_cache=False)
            dist.barrier()
        post("/end_weight_update")
        post("/flush_cache")

    post("/freeze_gc")  # SGLang does this after its warm-up, which is skipped here.
    ways = {OURS: publish, DISK: from_disk, TENSOR: partial(paused, send_buckets)}
    assert not list(trainer.differing(ways, answer))
    return trainer.best(ways, repeats)


def rows(repeats: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch, closing(launcher_in(Path(scratch))) as launcher:
        for label, dense in MODELS.items():
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                meta_model(dense).config.save_pretrained(folder)
                with closing(Server(launcher, Path(scratch), folder, "--tp-size", "2", *DUMMY)) as server:
                    best = run_ranks(2, measure, dense, Path(folder), server.wait().url, repeats)[0]
            yield from comparisons(label, best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory()
    print_rows(list(rows(args.repeats)))
