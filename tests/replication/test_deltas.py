"""With a base, only what changed is sent, and the result is the same bits."""

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import Piece
from checkpoint_engine.formats import patching
from tests.replication.steps import fetch, metas_of, offer, stepped
from tests.support.jobs import delivered
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


def nbytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("length", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_a_chain_of_deltas_ends_bit_exact(source, ps, length):
    tensors = {str(dtype): noise((90, 101), dtype) for dtype in ALL_DTYPES} | {"large": noise((700, 501))}
    ps.fetch("0", offer(source, "0", tensors))
    for step in range(1, length + 1):
        tensors = stepped(tensors, seed=step)
        report = ps.fetch(str(step), offer(source, str(step), tensors, use_shared_memory_pool=True), str(step - 1))
        assert (report.route, report.fallback, report.whole_bytes) == ("delta", None, 0)
        assert report.network_bytes < report.total_bytes / 40
        for server in (source, ps):
            server.unregister_checkpoint(str(step - 1))
    assert delivered(ps, str(length)) == fingerprints(tensors)
    assert len(ps._runtime.registry.pool._idle) == len(source._runtime.registry.pool._idle) == 1


def test_unchanged_tensors_cost_nothing_and_dense_new_and_reshaped_ones_go_whole(source, ps):
    old = model(count=6)
    whole = {"w1": noise((64, 33), torch.bfloat16, 77), "w2": old["w2"].view(33, 64), "w3": old["w3"].view(torch.int16)}
    whole["new"] = noise((5,))
    new = {**whole, "w4": old["w4"], "w5": old["w5"]}
    ps.fetch("old", offer(source, "old", old))
    report = ps.fetch("new", offer(source, "new", new), base="old")
    assert delivered(ps, "new") == fingerprints(new)
    assert delivered(ps, "old") == fingerprints(old)
    assert (report.route, report.fallback, report.unchanged_bytes) == ("delta", None, nbytes(old["w4"], old["w5"]))
    assert report.network_bytes == report.whole_bytes == nbytes(*whole.values())
    assert ps.fetch("again", source.get_metas(), base="new").network_bytes == 0


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.3, 0.35, 1])
def test_a_delta_is_never_larger_than_the_checkpoint(source, ps, fraction):
    old = model(dtype=torch.uint8) | model(shape=(7,), prefix="tiny")
    new = stepped(old, fraction)
    ps.fetch("old", offer(source, "old", old))
    report = ps.fetch("new", offer(source, "new", new), base="old")
    assert report.network_bytes <= report.total_bytes
    assert delivered(ps, "new") == fingerprints(new)


def test_a_base_from_a_file_is_matched_by_digest_whatever_its_name_and_order(source, ps, tmp_path):
    old = model(count=20)
    save_file(old, tmp_path / "start.safetensors")
    ps.register_checkpoint("from disk", files=[tmp_path / "start.safetensors"])
    offer(source, "step 0", dict(reversed(old.items())))
    offer(source, "another", model(9, 20))
    report = ps.fetch("new", offer(source, "step 1", stepped(old)), base="from disk")
    assert (report.fallback, report.patched_bytes) == (None, report.total_bytes)
    assert delivered(ps, "new") == fingerprints(stepped(old))


def _halves(tensors):
    return [(name, Piece(t[low : low + 32], (low, 0), t.shape)) for name, t in tensors.items() for low in (0, 32)]


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (None, model(), "this job holds no checkpoint 'old'"),
        (model(), None, "the source holds nothing with the digests of 'old'"),
        (stepped(model(), seed=5), model(), "the source holds nothing with the digests of 'old'"),
        (_halves(model()), model(), "'old' is sharded differently"),
        (model(3), model(3), "every tensor is new, reshaped or densely changed"),
    ],
)
def test_a_base_of_no_use_means_a_full_transfer_and_the_report_says_why(source, ps, ours, theirs, reason):
    for server, tensors in ((ps, ours), (source, theirs)):
        if tensors is not None:
            offer(server, "old", tensors)
    report = ps.fetch("new", offer(source, "new", stepped(model())), base="old")
    assert (report.route, report.fallback, report.network_bytes) == ("full", reason, report.total_bytes)
    assert reason in str(report)
    assert delivered(ps, "new") == fingerprints(stepped(model()))


def test_the_source_encodes_once_for_joiners_of_any_size(source, ps, job, monkeypatch):
    encoded, encode = [], patching.encode
    monkeypatch.setattr(patching, "encode", lambda spans: encoded.extend(len(s.new) for s in spans) or encode(spans))
    old, three = model(count=100) | {"large": noise((900, 1000))} | model(count=100, prefix="x"), job(3)
    metas = offer(source, "old", old)
    ps.fetch("old", metas)
    three.each(fetch, "old", metas)
    metas = offer(source, "new", stepped(old))
    reports = [ps.fetch("new", metas, "old"), *three.each(fetch, "new", metas, "old")]
    assert sum(encoded) == reports[0].total_bytes
    assert {(report.patched_bytes, report.network_bytes) for report in reports} == {
        (reports[0].total_bytes, reports[0].network_bytes)
    }
    assert three.update("new") == [fingerprints(stepped(old))] * 3


def test_a_job_that_follows_passes_deltas_on(source, ps, job):
    middle, tensors = job(2), model(count=40)
    for step in range(3):
        tensors, base = stepped(tensors, seed=step), str(step - 1) if step else None
        middle.each(fetch, str(step), offer(source, str(step), tensors), base)
        report = ps.fetch(str(step), metas_of(middle), base)
    assert report.patched_bytes == report.total_bytes
    assert delivered(ps, "2") == fingerprints(tensors)
