"""Figures that need vLLM's real code. Run it as `scripts/with_vllm.sh python benchmarks/real_vllm.py`."""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, product
from pathlib import Path

from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.cli.bench import print_rows
from checkpoint_engine.cli.bench.measuring import Row
from checkpoint_engine.cli.bench.workloads import filled, qwen
from checkpoint_engine.fleet.engine import Status
from tests.vllm import large
from tests.vllm.servers import DUMMY, WITH_EXTENSION, Server


class _Timed(VllmEngine):
    """It notes when each of its pauses began and ended."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.times: list[float] = []

    def pause(self, status: Status, timeout_s: float) -> None:
        self.times.append(time.perf_counter())
        super().pause(status, timeout_s)

    def resume(self, status: Status, timeout_s: float) -> None:
        super().resume(status, timeout_s)
        self.times.append(time.perf_counter())


def rolling(folder: Path) -> Iterator[Row]:
    """Two servers of Qwen2.5-0.5B's shapes. A client of each asks for one token after another."""
    config = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "dtype": "bfloat16", "vocab_size": 151_936}
    config |= {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 14, "num_key_value_heads": 2}))
    tensors, stop, successes = filled(qwen(1), 0.01), threading.Event(), list[bool]()

    def ask(server: Server) -> None:
        while not stop.is_set():
            successes.append(server.http.post("/v1/completions", json=server.request(tokens=1)).is_success)

    with ExitStack() as stack, ParameterServer() as ps, ThreadPoolExecutor(2) as pool:
        servers = [
            stack.enter_context(closing(Server(Path(tempfile.mkdtemp(dir=folder)), folder, *DUMMY, *WITH_EXTENSION)))
            for _ in range(2)
        ]
        first, second = engines = [_Timed(server.wait().url) for server in servers]
        clients = [pool.submit(ask, server) for server in servers]
        try:
            for step in range(8):
                ps.publish(f"step {step}", tensors, engines, rolling=1)
        finally:
            stop.set()
        for client in clients:
            client.result()
    pauses = [list(zip(engine.times[::2], engine.times[1::2], strict=True)) for engine in (first, second)]
    both = sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a, b in product(*pauses))
    either = sum(end - start for start, end in chain(*pauses))
    yield Row("8 rolls of two engines: failed requests", successes.count(False), "all", len(successes), 0, "")
    yield Row("8 rolls of two engines: neither serves", both, "either is paused", either, 0)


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


if __name__ == "__main__":
    parts, rows = {part.__name__: part for part in (rolling, shares)}, []
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            rows += parts[chosen](Path(scratch))
    print_rows(rows)
