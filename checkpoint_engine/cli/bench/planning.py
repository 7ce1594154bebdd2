"""The real planner on Kimi-K2's layout, for simulated ranks. Planning is measured; the transfer is only a model."""

import time
from collections.abc import Iterator

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cli.bench.architectures import Model, cluster_of, from_folder, held, kimi_k2
from checkpoint_engine.cli.bench.measuring import Options, Row
from checkpoint_engine.layout import ring
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Demand, Wants, demand
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.layout.layout import Layout, join
from checkpoint_engine.layout.plan import Plan, streamed_plan
from checkpoint_engine.layout.steps import Merging, merged_steps, merging
from checkpoint_engine.layout.wants import Want

_RANKS = (16, 256, 1024)
_PUBLISHED_S = {16: 14.4, 256: 16.0}  # Moonshot AI's figures for this model on H20 GPUs.
_LINKS_GB_S = (50, 200)  # Into each GPU: one 400 Gbit/s card, or four.
_COPY_IN_GB_S = 50
_ROOM_BYTES = int(0.9 * 20e9)  # A GPU with 20 GB free.
_EXPERT = ".experts."


def rows(options: Options) -> Iterator[Row]:
    kinds = kimi_k2(options.scale)
    fewest: tuple[float, float] | None = None
    for ranks in _RANKS:
        blobs = divided(kinds, ranks, shard=False)
        first_s, wanted, steps = planned(blobs, {tuple(range(ranks)): b""})
        metadata_mb = sum(map(len, blobs)) / 1e6
        at, few = f"{len(kinds):,} tensors, {ranks} ranks", f"with {_RANKS[0]} ranks"
        fewest = fewest or (first_s, metadata_mb)
        total_gb, link_gb = wanted.totals.total_bytes / 1e9, steps.network_bytes / 1e9
        yield Row(f"{at}: first plan", first_s, few, fewest[0])
        yield Row(f"{at}: metadata for a rank, once", metadata_mb, few, fewest[1], unit="MB")
        yield Row(f"{at}: the busiest link", link_gb, "the checkpoint", total_gb, unit="GB")
        published = min(_PUBLISHED_S, key=lambda other: abs(other - ranks))
        for link in _LINKS_GB_S:
            modelled = max(link_gb / link, (total_gb - link_gb) / _COPY_IN_GB_S)
            baseline = f"published by Moonshot AI, {published} H20"
            yield Row(f"{at}: MODEL of an update at {link} GB/s", modelled, baseline, _PUBLISHED_S[published])
        if ranks == 256:
            blobs = divided(kinds, ranks, shard=True)
            wants = _shares(joined(blobs).catalogue, ranks)
            yield Row(f"{at}: first plan, sharded on both sides", planned(blobs, wants)[0], "whole tensors", first_s)
            wants_mb = sum(map(len, wants.values())) / 1e6
            yield Row(f"{at}: {len(wants)} different wants", wants_mb, "the metadata", metadata_mb, unit="MB")


def joined(blobs: list[bytes]) -> Layout:
    return join("", [Holdings.decode(blob) for blob in blobs])


def planned(blobs: list[bytes], wants: Wants, in_fragments: bytes = b"") -> tuple[float, Demand, Plan]:
    """All that rank 0 computes from the gathered holdings and wants, and how long it takes."""
    start = time.perf_counter()
    wanted = demand(joined(blobs), wants, 0, None, in_fragments)
    bucket = _bucket_bytes(wanted)
    budget = ring.ring_budget_bytes(wanted.totals.largest_bytes, bucket, _ROOM_BYTES)
    steps = streamed_plan(wanted, cluster_of(len(blobs)), agreed_steps([wanted]), budget)
    return time.perf_counter() - start, wanted, steps


def agreed_steps(demands: list[Demand]) -> Ints:
    """The step of each tensor, as the ranks with these demands would agree on it for vLLM's workers."""
    bucket, merged = _bucket_bytes(demands[0]), Merging(steps=1, layers=0)
    if len(demands[0].audiences) > 1:
        merged = Merging.agreed([merging(wanted, bucket, holds_layers=True) for wanted in demands])
    return merged_steps(demands[0].totals, bucket, True, merged)


def _bucket_bytes(wanted: Demand) -> int:
    return ring.bucket_bytes(wanted.totals.total_bytes, _ROOM_BYTES, None, on_gpu=True)


def _shares(catalogue: Catalogue, ranks: int) -> Wants:
    """Each worker wants its own experts, and an eighth of the rows of all else."""
    expert = np.array([int(name.split(".")[5]) if _EXPERT in name else -1 for name in catalogue.names])
    wants: dict[tuple[int, ...], bytes] = {}
    for rank in range(ranks):
        tensor = np.flatnonzero((expert < 0) | (expert % ranks == rank))
        size, dense = catalogue.shape[tensor], expert[tensor] < 0
        start = np.zeros_like(size)
        start[dense, 0] = size[dense, 0] * (rank % 8) // 8
        size[dense, 0] = size[dense, 0] * (rank % 8 + 1) // 8 - start[dense, 0]
        wants[rank,] = Want(tensor, start, size).encoded
    return wants


def divided(model: Model, ranks: int, shard: bool) -> list[bytes]:
    """Each rank's holdings, as when all name one folder. With `shard`, all but the experts are cut as FSDP does."""
    dealt = zip(model, from_folder(model, ranks), strict=True)
    holders = [None if shard and _EXPERT not in name else holder for name, holder in dealt]
    return [holdings.encode() for holdings in held(model, holders, ranks)]
