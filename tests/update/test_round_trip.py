"""Whatever is registered arrives, bit for bit."""

import json
import os
import random
from contextlib import closing
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine import Piece, receive_into, update_weights_from_ipc
from tests.support.actors import Actors
from tests.support.jobs import Job, bucket_setting, load
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise
from tests.support.tilings import SHAPES, cut, region


@pytest.fixture(scope="module", params=[1, 2, 3])
def lasting_job(request):
    with closing(Actors()) as actors:
        yield Job(actors, request.param)


@settings(max_examples=60)
@given(
    forms=st.lists(st.tuples(SHAPES, st.sampled_from(ALL_DTYPES)), max_size=12),
    bucket_bytes=st.sampled_from([1, 200, 5000, 1 << 20]),
    route=st.sampled_from(["direct", "streamed"]),
    seed=st.integers(0, 1 << 30),
)
def test_any_layout_goes_to_any_wants(lasting_job, forms, bucket_bytes, route, seed):
    job, rng, size = lasting_job, random.Random(seed), len(lasting_job.ranks)
    tensors = {
        f"t{index}": noise(shape, dtype, seed + index, finite=False) for index, (shape, dtype) in enumerate(forms)
    }
    held = [[] for _ in range(size)]
    for name, tensor in tensors.items():
        # A second tiling makes replicas, and pieces that overlap in part.
        for _ in range(rng.choice([1, 1, 2])):
            for box in cut(rng, tensor.shape, rng.choice([1, 1, 2, 4])):
                held[rng.randrange(size)].append((name, box))
    wants = [
        rng.choice(
            [None, {name: rng.choice(cut(rng, t.shape, 2)) for name, t in tensors.items() if rng.random() < 0.7}]
        )
        for _ in range(size)
    ]
    targets = rng.sample(range(size), rng.randint(1, size))

    def register(state):
        os.environ.update(bucket_setting(bucket_bytes), PS_ROUTE=route)
        whole = {
            f"t{index}": noise(shape, dtype, seed + index, finite=False) for index, (shape, dtype) in enumerate(forms)
        }
        pieces = [(name, Piece(region(whole[name], *box), box[0], whole[name].shape)) for name, box in held[state.rank]]
        state.ps.register_checkpoint("a", named_tensors=pieces, use_shared_memory_pool=seed % 2 == 0)
        state.ps.gather_metas("a")

    slices = [
        want and {name: tuple(slice(low, low + n) for low, n in zip(*box, strict=True)) for name, box in want.items()}
        for want in wants
    ]
    try:
        job.each(register)
        got = job.update("a", slices, ranks=targets, verify=seed % 3 == 0, check_finite=False)
    finally:
        job.each(lambda state: state.ps.unregister_checkpoint("a"))
    for rank, want in enumerate(wants):
        expected = tensors if want is None else {name: region(tensors[name], *box) for name, box in want.items()}
        assert got[rank] == (fingerprints(expected) if rank in targets else None)
    assert job.reports[0].route == route


def test_the_report_counts_what_moved(job, route):
    job = job(3, route, bucket_setting(10_000))
    job.register("a", lambda rank: model(rank, prefix=f"r{rank}.") if rank < 2 else {})
    job.update("a", ranks=[1, 2])
    report, part = job.reports[0], 12 * 64 * 33 * 2
    assert (report.name, report.route, report.total_bytes, report.delivered_bytes) == ("a", route, 2 * part, 4 * part)
    assert report.network_bytes == (3 * part if route == "streamed" else 0)
    assert [(w.rank, w.device_id, w.version, w.buckets) for w in report.workers] == [
        (rank, f"CPU-{rank}", report.version, 12) for rank in (1, 2)
    ]
    assert all(other.workers == report.workers and other.stages == report.stages for other in job.reports)
    assert report.version in str(report)


def test_several_regions_of_one_tensor(ps, route):
    whole, got = torch.arange(64.0).view(8, 8), []
    regions = [(slice(0, 2),), (slice(4, 6), slice(1, 3))]

    def take(paths):
        def run(weights):
            got.extend((tuple(piece.offset), piece.tensor.tolist()) for _, piece in weights)

        update_weights_from_ipc(None, paths[0][1], run=run, want={"w": regions})

    assert ps.publish("a", {"w": whole}, take).delivered_bytes == (16 + 4) * 4
    assert sorted(got) == [((0, 0), whole[:2].tolist()), ((4, 1), whole[4:6, 1:3].tolist())]
    pieces = [Piece(torch.zeros(2, 8), (0, 0), (8, 8)), Piece(torch.zeros(1, 8), (7, 0), (8, 8))]
    assert ps.update("a", lambda paths: receive_into({"w": pieces}, paths[0][1])).delivered_bytes == 24 * 4
    assert torch.equal(torch.cat([piece.tensor for piece in pieces]), whole[[0, 1, 7]])


def test_only_sends_a_subset(job, route):
    job = job(2, route)
    job.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    expected = fingerprints({"r0.3": model(0)["w3"], "r1.5": model(1)["w5"]})
    assert job.update("a", only=["r1.5", "r0.3"]) == [expected, expected]
    assert job.update("a", only=[]) == [{}, {}]


@pytest.mark.parametrize("lazy", [False, True])
def test_replicated_tensors_are_stored_once_and_evenly(job, route, lazy):
    job = job(3, route)
    job.register(
        "a",
        lambda rank: iter(model().items()) if lazy else dict(list(model().items())[:: (-1) ** rank]),
        replicated=True,
    )
    assert job.update("a") == [fingerprints(model())] * 3
    assert job.each(lambda state: len(state.ps._runtime.registry.entries["a"].part.holdings.names)) == [4, 4, 4]


def test_a_large_tensor_goes_whole_through_small_buckets(job, route):
    job = job(2, route, bucket_setting(4096))
    job.register("a", lambda rank: {f"big{rank}": noise((1000, 999), torch.float16, rank), **model(prefix=f"{rank}")})
    got = job.update("a")
    assert got[0] == got[1]
    assert len(got[0]) == 26
    assert got[0]["big1"] == fingerprints({"big1": noise((1000, 999), torch.float16, 1)})["big1"]
    assert job.reports[0].ring_bytes <= 3 * (1000 * 999 * 2 + 64)


def test_the_trace_shows_every_stage_of_every_bucket_in_order(job, tmp_path):
    job = job(2, "streamed", bucket_setting(10_000))
    job.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    job.update("a")
    job.reports[1].write_trace(tmp_path / "trace.json")
    events = {(e["pid"], e["name"]): e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    for rank, bucket in product((0, 1), range(1, 13)):
        for earlier, later in pairwise(events[rank, f"{stage} {bucket}"] for stage in ("copy in", "broadcast", "load")):
            assert earlier["ts"] + earlier["dur"] <= later["ts"] + 1


def test_stages_show_in_torchs_profiler(ps):
    with torch.profiler.profile() as profile:
        ps.publish("a", model(), lambda paths: load(paths[0][1]))
    assert {"checkpoint_engine.open", "checkpoint_engine.post-hook"} <= {event.name for event in profile.events()}


def test_many_tensors_of_a_few_forms_keep_their_order_and_may_be_written(ps, route):
    forms = [((3, 5), torch.bfloat16), ((), torch.float32), ((0, 2), torch.int8), ((2,), torch.float8_e4m3fn)]
    tensors = {f"t{index}": noise(*forms[index % 4], seed=index) for index in range(400)}
    got = {}

    def run(weights):
        got.update(fingerprints(weights))
        weights[0][1].zero_().t_()

    ps.publish("a", tensors, lambda paths: update_weights_from_ipc(None, paths[0][1], run=run))
    assert list(got.items()) == list(fingerprints(tensors).items())
