"""What the real planner's order means for engines' loaders, on large models' layouts. All of it is counted."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from checkpoint_engine.cli.bench import architectures
from checkpoint_engine.cli.bench.architectures import Model, from_folder, held
from checkpoint_engine.cli.bench.measuring import Options, Row
from checkpoint_engine.layout import ring
from checkpoint_engine.layout.demand import demand
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import streamed_plan
from checkpoint_engine.layout.steps import streamed_steps

_ROOM_BYTES = int(0.9 * 20e9)  # A GPU with 20 GB free.


class Order(NamedTuple):
    """Figures of one update of all ranks' workers."""

    loader_calls: int
    layers_held_back: int  # The most that are begun and unfinished after any call.
    pairs: int  # Of tensors that a loader must see in one call.
    pairs_split: int
    owners_copying: float  # In a step, on average.


def order_of(model: Model, holders: Sequence[int | None], ranks: int, holds_layers: bool = False) -> Order:
    """Layers and pairs are found here by these models' own names, and not by the planner's rules."""
    layout = join("", held(model, holders, ranks))
    wanted = demand(layout, {tuple(range(ranks)): b""}, 0)
    bucket = ring.bucket_bytes(wanted.totals.total_bytes, _ROOM_BYTES, None, on_gpu=True)
    budget = ring.ring_budget_bytes(wanted.totals.largest_bytes, bucket, _ROOM_BYTES)
    plan = streamed_plan(
        wanted, architectures.cluster_of(ranks), streamed_steps(wanted.totals, bucket, holds_layers), budget
    )
    names = [layout.catalogue.names[tensor] for tensor in plan.table.tensor.tolist()]
    call = dict(zip(names, plan.table.bucket.tolist(), strict=True))

    calls_of_layer: dict[str, list[int]] = {}
    for name in names:
        if layer := re.match(r"model\.layers\.\d+", name):
            calls_of_layer.setdefault(layer[0], []).append(call[name])
    unfinished = np.zeros(len(plan.steps), np.int64)
    for calls in calls_of_layer.values():
        unfinished[min(calls) : max(calls)] += 1
    partners = ((name, name.removesuffix("_scale_inv").replace("kv_a_proj_with_mqa", "q_a_proj")) for name in names)
    together = [call[name] == call[partner] for name, partner in partners if name != partner]
    owners = np.mean([len(step.traffic.broadcasts) for step in plan.steps])
    return Order(len(plan.steps), int(unfinished.max()), len(together), together.count(False), float(owners))


def rows(options: Options) -> Iterator[Row]:
    models = {
        "Llama-70B": architectures.llama_70b(),
        "Qwen3-235B": architectures.qwen3_235b(),
        "DeepSeek-V3": architectures.deepseek_v3(),
    }
    for name, model in models.items():
        for ranks in (8, 16):
            for source, holders in (("a folder", from_folder(model, ranks)), ("FSDP", [None] * len(model))):
                order, at = order_of(model, holders, ranks), f"{name} from {source}, {ranks} ranks"
                yield Row(f"{at}: held back", order.layers_held_back, "one layer", 1, 2, "layers")
                if order.pairs:
                    yield Row(f"{at}: split", order.pairs_split, "all pairs", order.pairs, 0, "pairs")
                if (name, ranks) == ("Llama-70B", 8):
                    yield Row(f"{at}: idle in a step", ranks - order.owners_copying, "one owner", 1, 2, "owners")
    kimi = architectures.kimi_k2()
    calls = order_of(kimi, from_folder(kimi, 16), 16).loader_calls
    yield Row("Kimi-K2, 20 GB free: loader calls", calls, "one call", 1, 400, "calls")
