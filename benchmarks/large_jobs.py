"""Jobs too large to run here, from their real plans, copy programs and vLLM's real loaders.

One rank and its worker run their programs on memory that is never touched, over a stream that copies nothing. That
counts their launches and measures their host time. Run it as `scripts/with_vllm.sh python benchmarks/large_jobs.py`.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import control_costs as control
from checkpoint_engine import ParameterServer, Piece
from checkpoint_engine.cli.bench import planning, print_rows
from checkpoint_engine.cli.bench.measuring import Row, best_of
from checkpoint_engine.cli.launch import run_ranks
from checkpoint_engine.devices.batching import launches
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.cuda_stream import Borders, rectangles
from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.nccl import Posted, in_turns
from checkpoint_engine.engines.tracing.trace import Trace, demands_of
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.layout import dtypes, pulling
from checkpoint_engine.layout.copies import RING, views
from checkpoint_engine.layout.demand import Demand, Wants, demand
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.layout.plan import Plan, packed_plan
from checkpoint_engine.layout.ring import STAGES
from checkpoint_engine.layout.steps import Merging, merged_steps, merging
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.models import rules
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.publishing.intake import PublishOptions, open_for, place
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas, Shards
from checkpoint_engine.store.snapshot import copy_tensors
from checkpoint_engine.transports.buckets import Views
from checkpoint_engine.transports.copy_in import from_tensors, read_program
from checkpoint_engine.update.rank.options import UpdateOptions
from tests.vllm import large

_LINK_GB_S = 50
_ROOM_BYTES = 20 * 10**9
_LAUNCH_S = 5e-6  # An assumption: what a launch adds to the host time that is measured here.
# One launch of `_foreach_copy_` in torch's CUDA 12 builds. Those for CUDA 13 take seven times as much.
_LIST_TENSORS, _LIST_CHUNKS, _CHUNK_ELEMENTS = 64, 320, 1 << 16


class Counting(Stream):
    """Does all that a CUDA stream does on the host, but counts each launch in place of making it."""

    launches = 0

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """From the GPU to the host."""
        self.launches += sum(1 for _ in rectangles(target, source, Borders()))

    def copy_all(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for targets, sources in launches(pairs):
            if len(targets) == 1:  # Torch halves a strided copy until its offsets fit 32 bits.
                self.launches += 1 << (max(map(_span_bytes, (*targets, *sources))) >> 31).bit_length()
            else:
                chunks = sum(-(-target.numel() // _CHUNK_ELEMENTS) for target in targets)
                self.launches += 1 + len(targets) // _LIST_TENSORS + chunks // _LIST_CHUNKS

    def stack(self, tensors: list[Tensor]) -> Tensor:
        self.launches += 1 + len(tensors) // _LIST_TENSORS
        return torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype)

    def finish(self) -> None:
        pass


def _span_bytes(view: Tensor) -> int:
    return sum((count - 1) * stride for count, stride in zip(view.shape, view.stride(), strict=True)) * view.itemsize


class Cost(NamedTuple):
    launches: int
    seconds: Any  # Of host time, for each step.


def _cost(steps: int, run: Callable[[int, Counting], None]) -> Cost:
    """The first round compiles, and the best of the others counts."""
    seconds = np.zeros((4, steps))
    for times in seconds:
        stream = Counting()
        with patch.object(torch, "stack", stream.stack):
            for step in range(steps):
                before, start = stream.launches, time.perf_counter()
                run(step, stream)
                times[step] = time.perf_counter() - start + (stream.launches - before) * _LAUNCH_S
    return Cost(stream.launches, seconds[1:].min(0))


def rank_costs(plan: Plan, source: TensorSource) -> tuple[Cost, Cost]:
    """Copying in, posting the transfers and assembling; and the snapshot."""
    ring = torch.empty(plan.ring_bytes, dtype=torch.uint8)
    copy_in = from_tensors(read_program(plan, source.forms), source, ring)

    def deliver(number: int, stream: Counting) -> None:
        step = plan.steps[number]
        copy_in(number, stream)
        for exchange in step.traffic.between_hosts, step.traffic.within_host:
            sides = vars(exchange).items()
            calls = [Posted(side, ring[at : at + nbytes], peer) for side, parts in sides for peer, at, nbytes in parts]
            stream.launches += len(in_turns(calls))
        stream.launches += bool([ring[at : at + nbytes] for _, at, nbytes in step.traffic.broadcasts])
        stream.copy_all(views(step.assemblies, {RING: ring}, {RING: ring}))

    arena = torch.empty(source.nbytes, dtype=torch.uint8, device="meta")
    return _cost(len(plan.steps), deliver), _cost(1, lambda _, stream: copy_tensors(source, arena, stream, int))


def worker_cost(layout: Layout, plan: Plan, trace: Trace) -> Cost:
    """With every layer loaded in place. What an engine does to repack a layer is its own."""
    ring = torch.empty(plan.ring_bytes, dtype=torch.uint8)
    bucket_at = Views(plan.table.key, layout.catalogue, plan.table).over({RING: ring}, CpuDevice())
    targets = {n: layer.tensors[name] for layer in trace.replayed.values() for name, n in layer.targets.items()}

    def load(number: int, stream: Counting) -> None:
        bucket = bucket_at(number)
        step = trace.program.step(bucket)
        stream.copy_all(trace.program.pairs(bucket, [c for copies in step.copies.values() for c in copies], targets))
        stream.launches += len(bucket.weights(step.handed))

    return _cost(len(plan.table.bounds) - 1, load)


def placed(pairs: Iterable[tuple[str, Any]]) -> TensorSource:
    source = TensorSource(Holdings(segments=1), Options(), Replicas(0, 1))
    source.place(pairs)
    return source


def meta_model(config: dict[str, Any]) -> Any:
    settings = {name: value for name, value in config.items() if name != "quantization_config"}
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))


class Traced(NamedTuple):
    wants: Wants
    trace: Trace  # Of the first worker.
    in_fragments: bytes


def traced(folder: Path, model: large.Large, layout: Layout, ranks: int, layers: int, **place: Any) -> Traced:
    """The first worker is traced whole, and the others on their first layers, which all later ones repeat."""
    catalogue, wants = layout.catalogue, {}
    kinds = dict(zip(catalogue.names, map(Kind.whole, catalogue.dtype.tolist(), catalogue.shapes), strict=True))
    model = model._replace(tensors=lambda: kinds)
    for rank in range(place["tp"]):
        regions = large.traced(folder, model, layers, rank=rank, **place)
        listed = ((catalogue.index[name], region) for name in regions for region in regions[name])
        wants[tuple(range(rank, ranks, place["tp"]))] = Want.of_regions(catalogue, listed).encoded
    trace, _ = large.trace_of(folder, model, **place)
    return Traced(wants, trace, demands_of(catalogue, [trace])[1])


def qwen(folder: Path) -> Iterator[Row]:
    """Qwen3-235B, from transformers' fused experts in FSDP2's shards on 64 ranks, into engines at TP=8."""
    ranks, model = 64, meta_model(large.config_of(large.QWEN, 94))
    state = model.state_dict()
    conversion = rules.conversion_of(model, state)

    def source_of(rank: int) -> TensorSource:
        def weight(name: str) -> Weight:
            shape, rows = state[name].shape, len(state[name]) // ranks
            shard = torch.empty(rows, *shape[1:], dtype=torch.bfloat16)
            piece = Piece(shard, (rank * rows, *[0] * len(shape[1:])), shape)
            return Weight(tuple(shape), shard.dtype, [piece], shard.device, replicas=Replicas(0, 1))

        return placed(conversion.pairs(lambda name: Shards(weight(name).pieces), weight))

    blobs = [source_of(rank).holdings.encode() for rank in range(ranks)]
    layout = planning.joined(blobs)
    wants, trace, in_fragments = traced(folder, large.QWEN, layout, ranks, 1, tp=8)
    _, wanted, plan = planning.planned(blobs, wants, in_fragments)
    (delivery, snapshot), worker = rank_costs(plan, source_of(0)), worker_cost(layout, plan, trace)
    label, regions = "Qwen3-235B, 64 ranks into TP=8", int(wanted.wanted.sum())
    yield Row(f"{label}: launches on a rank", delivery.launches + snapshot.launches, "a launch", 1, 1500, "")
    yield Row(f"{label}: those for its snapshot", snapshot.launches, "a launch", 1, unit="")
    yield Row(f"{label}: launches on a worker", worker.launches, "a launch", 1, 1500, "")
    yield Row(f"{label}: a worker's regions", regions, "its launches", worker.launches, unit="")
    yield from _to_other_gpus(layout, source_of(0), wants, trace, in_fragments)


def _to_other_gpus(
    layout: Layout, source: TensorSource, wants: Wants, trace: Trace, in_fragments: bytes
) -> Iterator[Row]:
    """Qwen3-235B over NIXL, to as many workers as there are ranks. Rank 0 has the sessions of them all."""
    ranks, blobs, replicas = 64, list(wants.values()), len(next(iter(wants)))
    owners = [pulling.pull_demand(layout, blobs, rank, None) for rank in range(ranks)]
    totals, start = owners[0].totals, time.perf_counter()
    reader = pulling.pull_demand(layout, blobs, pulling.FIRST_READER, None, in_fragments)
    planning_s, rooms = time.perf_counter() - start, [pulling.reader_room(totals, blob, in_fragments) for blob in blobs]
    bucket = pulling.bucket_bytes(reader.item_bytes.sum(), _ROOM_BYTES, None, on_gpu=True)
    merged = Merging.agreed([merging(owners[0], bucket, True, other_rooms=rooms)])
    step_of = merged_steps(totals, bucket, True, merged)
    packed = [packed_plan(owner, step_of, STAGES * bucket) for owner in owners]
    of_owners, start = pulling.join_parts([pulling.encode_parts(parts) for _, parts in packed]), time.perf_counter()
    whole_steps, own_parts = packed_plan(reader, step_of, STAGES * bucket)
    chunks = pulling.chunk_counts(of_owners, len(whole_steps.steps), bucket)
    packing, reading = pulling.in_chunks(*packed[0], chunks), pulling.in_chunks(whole_steps, own_parts, chunks)
    runs = pulling.runs_by_step(own_parts, of_owners, chunks)
    planning_s += time.perf_counter() - start

    readers = np.array([len(audience) * replicas for audience in reader.audiences])[of_owners.audience]
    sent = np.bincount(of_owners.step * ranks + of_owners.owner, of_owners.nbytes * readers, len(chunks) * ranks)
    sent = np.repeat(sent.reshape(-1, ranks).max(1) / chunks, chunks)
    link_s = np.maximum(sent, [of_step.nbytes.sum() for of_step in runs]) / (_LINK_GB_S * 1e9)
    pack_s, load_s = rank_costs(packing, source)[0].seconds, worker_cost(layout, reading, trace).seconds
    post_s = control.read_s() * np.array([len(np.unique(of_step.owner)) for of_step in runs])
    round_s, upkeep = control.rounds(ranks)
    control_s = (round_s + min(control.messages_s(ranks) for _ in range(4))) / (1 - upkeep)  # For each step.
    pack_s = pack_s / (1 - upkeep)

    # When each step has been packed, read and loaded. The round that frees a slot follows a read, and the one that
    # tells of the slot's new step follows the next read.
    packed_at, read_at, loaded_at = [0.0], [0.0], [0.0]
    for number, (own, theirs) in enumerate(zip(packing.steps, reading.steps, strict=True)):
        packed_at.append(max(packed_at[-1], read_at[own.slot.after] + control_s) + pack_s[number])
        told_at = max(packed_at[-1], read_at[min(own.slot.after + 1, number)]) + control_s
        posted_at = max(told_at, loaded_at[theirs.slot.after]) + post_s[number]
        read_at.append(max(read_at[-1], posted_at) + link_s[number])
        loaded_at.append(max(loaded_at[-1], read_at[-1]) + (0 if theirs.bucket is None else load_s[theirs.bucket]))
    rank_s, worker_s = pack_s.sum() + len(runs) * control_s, post_s.sum() + load_s.sum()
    opening_s = run_ranks(1, _opening_s, large.config_of(large.QWEN, 94), ranks)[0]
    label, modelled_s = "Qwen3-235B, 64 GPUs to 64 others", opening_s + max(loaded_at[-1], rank_s, worker_s)
    yield Row(f"{label}: steps", len(runs), "a step", 1, unit="")
    yield Row(f"{label}: a rank's ring", packing.ring_bytes / 1e9, "a worker's", reading.ring_bytes / 1e9, unit="GB")
    yield Row(f"{label}: a worker's first plan", planning_s, "a second", 1)
    yield Row(f"{label}: opening the module", opening_s, "a second", 1)
    yield Row(f"{label}: a step's round and messages", control_s, "a second", 1)
    yield Row(f"{label}: host time of rank 0", rank_s, "a second", 1)
    yield Row(f"{label}: host time of a worker", worker_s, "a second", 1)
    yield Row(f"{label}: MODEL of the links alone", link_s.sum(), "a second", 1)
    yield Row(f"{label}: MODEL of an update", modelled_s, "a second", 1, 2)


def _opening_s(config: dict[str, Any], ranks: int) -> float:
    """All that a steady `publish` does with a module before its tables are gathered, on one rank of an FSDP2 job."""
    with ParameterServer(world_size=1, device="cpu") as ps:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        model, mesh, runtime = meta_model(config), init_device_mesh("cpu", (ranks,)), ps._runtime
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu")
        asked = PublishOptions(0, None, {}, FleetOptions())

        def open_model() -> None:
            with runtime.cluster.call("publish", None) as call:
                opened = open_for(call, model, asked, [], background=False)
                part = runtime.registry.new_part(Options())
                place(call, runtime.registry, "step", part, opened, asked, UpdateOptions()).part.holdings.encode()

        (seconds,) = best_of(8, open_model)
        dist.destroy_process_group()
    return seconds


def _travel_s(layout: Layout, wants: Wants, in_fragments: bytes) -> Any:
    """For each step, the time of its busiest link. Replicas are on different hosts, and a broadcast is sent once."""
    demands: dict[tuple[int, ...], Demand] = {
        ranks: demand(layout, wants, ranks[0], None, in_fragments) for ranks in wants
    }
    first, owners = next(iter(demands.values())), int(layout.pieces.owner.max()) + 1
    tensor_step = planning.agreed_steps(list(demands.values()))
    steps = int(tensor_step.max()) + 1
    sent, received = np.zeros(steps * owners), []
    for ranks, of_rank in demands.items():
        step = tensor_step[np.searchsorted(first.totals.tensors, of_rank.items.tensor)]
        taken = of_rank.wanted[of_rank.item]
        fragments, item = of_rank.fragments.take(taken), of_rank.item[taken]
        to_all = np.array([audience == of_rank.targets for audience in of_rank.audiences])[of_rank.audience[item]]
        times = np.where(to_all, 1 / len(wants), len(ranks))
        sent += np.bincount(step[item] * owners + fragments.owner, fragments.nbytes * times, len(sent))
        received.append(np.bincount(step[item], fragments.nbytes, steps))
    return np.maximum(sent.reshape(steps, owners).max(1), np.max(received, 0)) / (_LINK_GB_S * 1e9)


def kimi(folder: Path) -> Iterator[Row]:
    """Kimi-K2 in FP8 on 256 GPUs, into engines of 16 with expert parallelism."""
    ranks, opening_s = 256, run_ranks(1, _opening_s, large.config_of(large.KIMI, 61), 256)[0]
    yield Row("Kimi-K2: opening the module on a rank", opening_s, "a second", 1)
    for label, shard in (("a sharded trainer", True), ("a folder", False)):
        blobs = planning.divided(large.KIMI.tensors(), ranks, shard)
        layout, label = planning.joined(blobs), f"Kimi-K2 from {label}"
        wants, trace, in_fragments = traced(folder, large.KIMI, layout, ranks, 2, tp=16, enable_expert_parallel=True)
        planning_s, _, plan = planning.planned(blobs, wants, in_fragments)
        own = Holdings.decode(blobs[0])
        kinds = map(list(own.kinds).__getitem__, own.kind)
        pieces = (Piece(torch.empty(k.size, dtype=dtypes.TORCH[k.dtype]), k.start, k.shape) for k in kinds)
        rank_s = rank_costs(plan, placed(zip(own.names, pieces, strict=True)))[0].seconds
        worker_s, travel_s = worker_cost(layout, plan, trace).seconds, _travel_s(layout, wants, in_fragments)
        # A step's three stages follow each other, and each stage takes its steps in order.
        done = np.zeros(3)
        for stages in zip(rank_s, travel_s, worker_s, strict=True):
            for stage, seconds in enumerate(stages):
                done[stage] = max(done[stage], done[stage - 1] if stage else 0) + seconds
        yield Row(f"{label}: first plan", planning_s, "a second", 1)
        yield Row(f"{label}: host time of a rank's steps", rank_s.sum(), "a second", 1)
        yield Row(f"{label}: host time of a worker", worker_s.sum(), "a second", 1)
        yield Row(f"{label}: MODEL of the links alone", travel_s.sum(), "a second", 1)
        yield Row(f"{label}: MODEL of an update", opening_s * shard + done[-1], "a second", 1, 1.5 if shard else None)


if __name__ == "__main__":
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    torch.set_num_threads(1)
    parts, rows = {part.__name__: part for part in (qwen, kimi)}, []
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            rows += parts[chosen](Path(scratch))
    print_rows(rows)
