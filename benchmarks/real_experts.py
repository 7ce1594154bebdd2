"""Whether a steady `publish` into a real vLLM server costs its bytes or its tensors.

It times a Qwen3-MoE of 48 layers with 128 tiny experts each, against the same bytes in 2 experts.
Run it as `scripts/with_vllm.sh python benchmarks/real_experts.py`.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.cli.bench import print_rows
from checkpoint_engine.cli.bench.measuring import Row
from checkpoint_engine.cli.launch import run_ranks
from tests.support import tiny
from tests.vllm.servers import DUMMY, WITH_EXTENSION, Server

_MANY, _FEW = 128, 2
_KEEP = {"with a snapshot": 2, "keep=0": 0}


class Case(NamedTuple):
    label: str
    ranks: int  # With several, the trainer uses FSDP2, and the engine as many tensor-parallel workers.
    fp8: bool
    target: float


_CASES = {
    "plain": Case("one rank", 1, False, 1.3),
    "fp8": Case("into FP8", 1, True, 1.5),
    "fsdp": Case("FSDP2 into TP=2", 2, False, 1.5),
}


def build(case: Case, experts: int) -> torch.nn.Module:
    width = 128 if case.fp8 else 64  # vLLM's FP8 kernels for the CPU take only whole blocks.
    sizes = {"hidden_size": width, "num_attention_heads": width // 32, "num_key_value_heads": width // 32}
    sizes |= {"num_hidden_layers": 48, "max_position_embeddings": 4096}
    model = tiny.build("qwen3_moe", **sizes, num_experts=experts, moe_intermediate_size=width * _MANY // experts)
    model.config.architectures = [type(model).__name__]
    return model


def measure(case: Case, urls: dict[int, str], repeats: int) -> dict[tuple[int, str], float]:
    """The first `publish` of each model, and the best steady one for each `keep`. The models take turns."""
    torch.set_num_threads(1)
    models, best = {experts: build(case, experts) for experts in urls}, {}
    with ExitStack() as stack:
        # Each model has a server of its own, so that neither evicts the other's snapshots.
        servers = {experts: stack.enter_context(ParameterServer(device="cpu")) for experts in urls}
        if case.ranks > 1:
            servers[_MANY].init_process_group()
            mesh = init_device_mesh("cpu", (case.ranks,))
            for model in models.values():
                for module in [*model.model.layers, model]:
                    fully_shard(module, mesh=mesh)
        steps = [("first", 2), *(step for step in _KEEP.items() for _ in range(repeats + 2))]
        for number, (label, keep) in enumerate(steps):
            for experts, model in models.items():
                with torch.no_grad():
                    torch._foreach_neg_(list(model.parameters()))
                servers[experts].store_based_barrier()
                report = servers[experts].publish(str(number), model, VllmEngine(urls[experts]), keep=keep, strict=True)
                best[experts, label] = min(report.seconds, best.get((experts, label), report.seconds))
    return best


def rows(case: Case, repeats: int) -> Iterator[Row]:
    with ExitStack() as stack:
        engines = {}
        for experts in (_MANY, _FEW):
            folder, config = Path(stack.enter_context(tempfile.TemporaryDirectory())), build(case, experts).config
            if case.fp8:
                config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
                config.quantization_config["weight_block_size"] = [128, 128]
                config.quantization_config["ignored_layers"] = [f"model.layers.{n}.mlp.gate" for n in range(48)]
            config.save_pretrained(folder)
            flags = (*DUMMY, *WITH_EXTENSION, "--tensor-parallel-size", str(case.ranks))
            engines[experts] = stack.enter_context(closing(Server(folder, folder, *flags)))
        best = run_ranks(case.ranks, measure, case, {n: engine.wait().url for n, engine in engines.items()}, repeats)[0]
    for label in ("first", *_KEEP):
        name, target = f"{_MANY} experts, {case.label}: {label}", None if label == "first" else case.target
        yield Row(name, best[_MANY, label], f"{_FEW} experts", best[_FEW, label], target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=_CASES, help="may be repeated (default: all)")
    parser.add_argument("--repeats", type=int, default=6)
    args = parser.parse_args()
    os.environ["KERNELS_REPACK"] = "0"  # The kernels use unquantised weights as they lie, as on a GPU.
    print_rows(row for name in args.case or _CASES for row in rows(_CASES[name], args.repeats))
