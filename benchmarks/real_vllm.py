"""Figures that need vLLM's real code. Run it as `scripts/with_vllm.sh python benchmarks/real_vllm.py`."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.cli.bench import planning, table
from checkpoint_engine.cli.bench.measuring import Row, best_of
from checkpoint_engine.layout.wants import Want
from tests.vllm import large, models, tiny
from tests.vllm.in_process import Worker
from tests.vllm.servers import WITH_EXTENSION, Server

_GPUS, _ENGINE, _LINK_GB_S = 256, 16, 50


def against_reloading(folder: Path) -> Iterator[Row]:
    """Both ways pause, load, reset the cache and resume, so each request is answered by one version."""
    model = models.smollm()
    tensors = models.weights(model, seed=1)
    with (
        closing(Server(folder, model, *WITH_EXTENSION)) as server,
        ParameterServer() as ps,
        tempfile.TemporaryDirectory(dir="/dev/shm") as shared,
    ):
        engine, steps = VllmEngine(server.wait().url), iter(range(100))

        def save_and_reload() -> None:
            save_file(tensors, Path(shared, "model.safetensors"))
            server.post("/pause?mode=wait")
            server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": shared})
            server.post("/reset_prefix_cache")
            server.post("/resume")

        ours, theirs = best_of(8, lambda: ps.publish(f"step {next(steps)}", tensors, engine), save_and_reload)
    yield Row("SmolLM2-135M: steady publish", ours, "/dev/shm and reload_weights", theirs, 2, higher_is_better=True)


def shares(folder: Path) -> Iterator[Row]:
    """Every layer is traced."""
    cases = {
        "Llama-70B at TP=8": (large.LLAMA, {"tp": 8}, 0.13),
        "Qwen3-235B at TP=8": (large.QWEN, {"tp": 8}, 0.13),
        "DeepSeek-V3 at EP=16": (large.DEEPSEEK, {"tp": 16, "enable_expert_parallel": True}, 0.07),
    }
    for name, (model, place, target) in cases.items():
        start = time.perf_counter()
        regions = large.traced(folder, model, **place)
        yield Row(f"{name}: building on meta and tracing", time.perf_counter() - start, "a second", 1)
        yield Row(f"{name}: a worker's bytes", 100 * large.share(model, regions), "all", 100, target, "%")


def _seconds_for_a_region(folder: Path) -> float:
    """A worker's whole time in a steady update of many tiny experts, over their number."""
    sizes = {"num_experts": 384, "hidden_size": 32, "moe_intermediate_size": 32}
    tensors, worker = tiny.write(folder, "qwen3_moe", **sizes), Worker(folder)
    with ParameterServer() as ps:
        reports = [ps.publish(f"step {step}", tensors, worker.req_func) for step in range(8)]
    return min(report.workers[0].load_seconds for report in reports) / len(tensors)


def kimi(folder: Path) -> Iterator[Row]:
    """Each worker is traced on the dense layer and one layer of experts, which all others repeat."""
    region_s = _seconds_for_a_region(folder)
    yield Row("A worker's time for one region", region_s * 1e6, "a microsecond", 1, unit="µs")
    traces = [
        large.traced(folder, large.KIMI, 2, rank=r, tp=_ENGINE, enable_expert_parallel=True) for r in range(_ENGINE)
    ]
    for source, shard in (("a sharded trainer", True), ("a folder", False)):
        blobs = planning.divided(large.KIMI.tensors(), _GPUS, shard)
        layout, wants = planning.joined(blobs), {}
        for rank, regions in enumerate(traces):
            listed = ((layout.catalogue.index[name], region) for name in regions for region in regions[name])
            wants[tuple(range(rank, _GPUS, _ENGINE))] = Want.of_regions(layout.catalogue, listed).encoded
        modelled = planning.modelled_s(layout, wants, _LINK_GB_S, region_s)
        yield Row(f"Kimi-K2 from {source}: first plan", planning.planned(blobs, wants)[0], "a second", 1)
        yield Row(f"Kimi-K2 from {source}: MODEL of an update", modelled, "a second", 1, 2)


if __name__ == "__main__":
    parts, rows = {part.__name__: part for part in (against_reloading, shares, kimi)}, []
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            rows += parts[chosen](Path(scratch))
    print(table(rows))
