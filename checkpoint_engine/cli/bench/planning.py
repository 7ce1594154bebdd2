"""The real planner on Kimi-K2's layout, for simulated ranks. Planning is measured; the transfer is only a model."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from checkpoint_engine.cli.bench.architectures import Model, from_folder, held, kimi_k2
from checkpoint_engine.cli.bench.measuring import Options, Row
from checkpoint_engine.layout import ring
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Demand, Want, demand
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import Plan, streamed_plan

_RANKS = (16, 256, 1024)
_PUBLISHED_S = {16: 14.4, 256: 16.0}  # Moonshot AI's figures for this model on H20 GPUs.
_LINKS_GB_S = (50, 200)  # Into each GPU: one 400 Gbit/s card, or four.
_COPY_IN_GB_S = 50
_EXPERT = ".experts."

_Wants = dict[tuple[int, ...], Want]


def rows(options: Options) -> Iterator[Row]:
    kinds = kimi_k2(options.scale)
    fewest: tuple[float, float] | None = None
    for ranks in _RANKS:
        blobs = _divided(kinds, ranks, shard=False)
        first_s, wanted, steps = _planned(blobs, _everything)
        metadata_mb = sum(map(len, blobs)) / 1e6
        at, few = f"{len(kinds):,} tensors, {ranks} ranks", f"with {_RANKS[0]} ranks"
        fewest = fewest or (first_s, metadata_mb)
        total_gb, link_gb = wanted.total_bytes / 1e9, steps.network_bytes / 1e9
        yield Row(f"{at}: first plan", first_s, few, fewest[0])
        yield Row(f"{at}: metadata for a rank, once", metadata_mb, few, fewest[1], unit="MB")
        yield Row(f"{at}: the busiest link", link_gb, "the checkpoint", total_gb, unit="GB")
        published = min(_PUBLISHED_S, key=lambda other: abs(other - ranks))
        for link in _LINKS_GB_S:
            modelled = max(link_gb / link, (total_gb - link_gb) / _COPY_IN_GB_S)
            baseline = f"published by Moonshot AI, {published} H20"
            yield Row(f"{at}: MODEL of an update at {link} GB/s", modelled, baseline, _PUBLISHED_S[published])
        if ranks == 256:
            sharded_s = _planned(_divided(kinds, ranks, shard=True), _shares)[0]
            yield Row(f"{at}: first plan, sharded on both sides", sharded_s, "with whole tensors", first_s)


def _planned(blobs: list[bytes], wants: Callable[[Catalogue, int], _Wants]) -> tuple[float, Demand, Plan]:
    """All that rank 0 computes from the gathered holdings, and how long it takes."""
    start = time.perf_counter()
    layout = join("", [Holdings.decode(blob) for blob in blobs])
    wanted = demand(layout, wants(layout.catalogue, len(blobs)))
    bucket = ring.bucket_bytes(wanted.total_bytes, ring.UNLIMITED, None)
    steps = streamed_plan(wanted, 0, bucket, ring.ring_budget_bytes(wanted.largest_bytes, bucket, ring.UNLIMITED))
    return time.perf_counter() - start, wanted, steps


def _everything(catalogue: Catalogue, ranks: int) -> _Wants:
    return {tuple(range(ranks)): Want.everything(catalogue)}


def _shares(catalogue: Catalogue, ranks: int) -> _Wants:
    """Each worker wants its own experts, and an eighth of the rows of all else."""
    expert = np.array([int(name.split(".")[5]) if _EXPERT in name else -1 for name in catalogue.names])
    wants: _Wants = {}
    for rank in range(ranks):
        tensor = np.flatnonzero((expert < 0) | (expert % ranks == rank))
        size, dense = catalogue.shape[tensor], expert[tensor] < 0
        start = np.zeros_like(size)
        start[dense, 0] = size[dense, 0] * (rank % 8) // 8
        size[dense, 0] = size[dense, 0] * (rank % 8 + 1) // 8 - start[dense, 0]
        wants[rank,] = Want(tensor, start, size)
    return wants


def _divided(model: Model, ranks: int, shard: bool) -> list[bytes]:
    """Each rank's holdings, as when all name one folder. With `shard`, all but the experts are cut as FSDP does."""
    dealt = zip(model, from_folder(model, ranks), strict=True)
    holders = [None if shard and _EXPERT not in name else holder for name, holder in dealt]
    return [holdings.encode() for holdings in held(model, holders, ranks)]
