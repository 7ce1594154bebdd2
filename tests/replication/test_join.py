"""A second job gets the checkpoint of a running one, bit for bit."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, Piece
from checkpoint_engine.errors import DisagreementError, UsageError
from checkpoint_engine.replication.metas import write_metas
from tests.replication.steps import fetch, metas_of, offer
from tests.support.jobs import delivered
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise


def test_every_dtype_and_shape_is_fetched(source, ps):
    shapes = [(), (0, 3), (5,), (3, 7, 2)]
    tensors = {f"{dtype}{shape}": noise(shape, dtype) for dtype in ALL_DTYPES for shape in shapes}
    tensors["large"] = noise((2500, 2001), torch.bfloat16)
    metas = offer(source, "theirs", tensors)
    report = ps.fetch("ours", metas)
    assert delivered(ps, "ours", verify=True) == fingerprints(tensors)
    total = sum(tensor.nbytes for tensor in tensors.values())
    assert (report.name, report.version, report.route, report.fallback) == ("ours", metas["version"], "full", None)
    assert report.total_bytes == report.network_bytes == total
    assert report.version in str(report)


def test_an_empty_checkpoint_is_fetched(source, ps):
    assert ps.fetch("a", offer(source, "a", {})).total_bytes == 0
    assert delivered(ps, "a") == {}


def test_mapped_files_and_overlapping_pieces_are_served(source, ps, shm):
    save_file(model(), shm / "a.safetensors")
    whole = noise((8, 10))
    pieces = [("t", Piece(whole[:, :6], (0, 0), (8, 10))), ("t", Piece(whole[:, 4:], (0, 4), (8, 10)))]
    report = ps.fetch("a", offer(source, "a", pieces, files=[shm / "a.safetensors"]))
    assert delivered(ps, "a") == fingerprints({"t": whole, **model()})
    assert report.network_bytes == report.total_bytes


def test_ranks_split_the_work_and_a_fetched_job_is_fetched_from(job, ps, tmp_path):
    def part(rank):
        return model(rank, 30, prefix=f"r{rank}.") if rank != 1 else {}

    first, second = job(3), job(2)
    first.register("a", part)
    write_metas(tmp_path / "metas", metas_of(first))
    reports = second.each(fetch, "b", tmp_path / "metas")
    expected = fingerprints(part(0) | part(2))
    assert second.update("b") == [expected] * 2
    assert [report.network_bytes for report in reports] == [reports[0].total_bytes] * 2
    assert second.each(lambda state: len(state.ps._runtime.registry.entries["b"].part.holdings.names)) == [30, 30]

    first.each(lambda state: state.ps.close())
    assert ps.fetch("c", metas_of(second)).version == reports[0].version
    assert delivered(ps, "c") == expected


@pytest.mark.parametrize("carrier", [json, pickle])
def test_loaded_metas_apply_to_every_update_until_the_next_gather(source, ps, carrier):
    metas = carrier.loads(carrier.dumps(offer(source, "theirs", model(1))))
    offer(ps, "own", model(2))
    ps.load_metas(metas)
    assert ps.get_metas() == metas
    assert delivered(ps, "own") == fingerprints(model(1))
    source.close()
    assert delivered(ps, "any name") == fingerprints(model(1))
    ps.gather_metas("own")
    assert delivered(ps, "own") == fingerprints(model(2))
    assert list(ps._runtime.registry.entries) == ["own"]


def test_a_job_with_nothing_registered_updates_some_ranks_from_loaded_metas(source, job):
    metas, joiner = offer(source, "theirs", model()), job(2)

    def load(state):
        state.ps.gather_metas("a")
        state.ps.load_metas(metas)

    joiner.each(load)
    assert joiner.update("a", ranks=[1]) == [None, fingerprints(model())]
    report = joiner.reports[0]
    assert (report.name, report.version, report.network_bytes) == ("theirs", metas["version"], report.total_bytes)
    assert "fetch" in report.stages

    other = offer(source, "later", model(1))
    joiner.ranks[1].run(lambda state: state.ps.load_metas(other))
    for error in joiner.errors(lambda state: state.ps.update("a", print)):
        assert isinstance(error, DisagreementError)
        assert "the loaded metas" in str(error)


def test_a_job_loads_its_own_metas_without_a_copy(job):
    job = job(2)
    job.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    metas = metas_of(job)
    assert job.each(lambda state: state.ps.get_metas()) == [metas] * 2
    job.register("b", lambda rank: model(5))
    job.each(lambda state: state.ps.load_metas(metas))
    assert job.update("b") == [fingerprints(model(0, prefix="r0.") | model(1, prefix="r1."))] * 2
    assert job.each(lambda state: list(state.ps._runtime.registry.entries)) == [["a", "b"]] * 2


def test_the_source_is_fetched_from_in_the_middle_of_its_own_update(source, ps):
    metas = offer(source, "a", model())

    def req_func(paths):
        ps.fetch("a", metas)
        raise KeyError("enough")

    with pytest.raises(RuntimeError, match="enough"):
        source.update("a", req_func)
    assert delivered(ps, "a") == fingerprints(model())


def test_a_lone_rank_listens_only_once_asked_and_only_on_loopback(source):
    source.register_checkpoint("a", named_tensors=model())
    source.gather_metas("a")
    assert source._runtime.replicator._server is None
    assert source.get_metas()["ranks"][0].startswith("tcp://127.0.0.1:")


def test_the_serving_address_is_a_setting(ps, monkeypatch):
    with ParameterServer(device="cpu") as source:
        monkeypatch.setenv("PS_SERVE_ADDRESS", "0.0.0.0")
        with pytest.raises(UsageError, match="the address that joiners reach"):
            offer(source, "a", model())
        monkeypatch.setenv("PS_SERVE_ADDRESS", "127.0.0.2")
        metas = source.get_metas()
        assert metas["ranks"][0].startswith("tcp://127.0.0.2:")
        ps.fetch("a", metas)
    assert delivered(ps, "a") == fingerprints(model())


def test_calls_in_the_wrong_order_are_refused(source, ps):
    with pytest.raises(UsageError, match="call gather_metas first"):
        source.get_metas()
    metas = offer(source, "a", model(1))
    offer(ps, "a", model(2))
    with pytest.raises(UsageError, match="already registered"):
        ps.fetch("a", metas)
    assert delivered(ps, "a") == fingerprints(model(2))


def test_a_base_whose_file_was_truncated_is_passed_over(ps, shm):
    save_file(old := model(0, shape=(300, 300)), path := shm / "w.safetensors")
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["w3"][0, 0] = 1
    with ParameterServer(device="cpu") as theirs:
        theirs.register_checkpoint("a", files=[path])
        theirs.gather_metas("a")
        ps.fetch("a", theirs.get_metas())
        path.write_bytes(b"")
        theirs.register_checkpoint("b", named_tensors=new)
        theirs.gather_metas("b")
        assert ps.fetch("b", theirs.get_metas(), base="a").whole_bytes == new["w3"].nbytes
    assert delivered(ps, "b") == fingerprints(new)
