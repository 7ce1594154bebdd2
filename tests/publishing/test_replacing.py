"""Publishing under one name again and again, and what is said of a name that `keep` has evicted."""

import threading
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from checkpoint_engine import ParameterServer, VllmEngine, errors, read_checkpoint
from checkpoint_engine.ps import runtime_of
from checkpoint_engine.publishing.newest import Newest
from checkpoint_engine.replication.metas import NoMetasError, read_metas
from tests.support.actors import wait_until
from tests.support.jobs import Job, bucket_setting, delivered
from tests.support.stand_ins import Vllm, client_of
from tests.support.tensors import fingerprints, model

A, B, C, D = (model(seed) for seed in range(4))


@pytest.fixture
def server(monkeypatch):
    for name, value in bucket_setting(10_000).items():  # So that a failure comes in the middle of an update.
        monkeypatch.setenv(name, value)
    with closing(Vllm()) as server:
        yield server


@pytest.fixture(params=["publish", "publish_async"])
def publish(request, ps):
    """It publishes under the name "latest", and waits."""
    if request.param == "publish":
        return lambda *args, **options: ps.publish("latest", *args, **options)
    return lambda *args, **options: ps.publish_async("latest", *args, **options).result(60)


def held(ps):
    """The versions that are registered, oldest first."""
    return [entry.manifest.version for entry in runtime_of(ps).registry.entries.values()]


def fetched(joiner, metas, **options):
    joiner.fetch("copy", metas, **options)
    try:
        return delivered(joiner, "copy")
    finally:
        joiner.unregister_checkpoint("copy")


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_the_name_means_the_newest_version_and_keep_counts_the_older_ones(ps, publish, server, keep):
    versions = []
    for weights in A, B, C, D:
        versions.append(publish(weights, client_of(server), keep=keep).version)
        assert delivered(ps, "latest") == server.weights[0] == fingerprints(weights)
        assert held(ps) == versions[-keep:]
        assert (ps.get_metas()["name"], ps.get_metas()["version"]) == ("latest", versions[-1])
    ps.unregister_checkpoint("latest")
    assert held(ps) == []


def test_a_failed_update_is_rolled_back_to_the_previous_version(ps, publish, server, route):
    engine = client_of(server)
    publish(A, engine)
    version, metas = publish(B, engine).version, ps.get_metas()
    for _ in range(2):
        server.fail_once_on("w5")
        with pytest.raises(errors.WorkerError, match="was restored to the previous 'latest', and serves"):
            publish(C, engine)
        assert (server.served[-1], server.version, server.paused) == ([fingerprints(B)], version, False)
        assert (delivered(ps, "latest"), ps.get_metas(), held(ps)) == (fingerprints(B), metas, [version])
    publish(D, engine)
    assert delivered(ps, "latest") == server.weights[0] == fingerprints(D)


def test_a_refused_version_leaves_the_name_as_it_was(ps, publish, server):
    engine = client_of(server)
    version = publish(A, engine).version
    with pytest.raises(errors.SourceError, match="NaN"):
        publish({**B, "w0": torch.full((3,), torch.nan)}, engine)
    with pytest.raises(errors.MismatchError, match="no tensor 'absent'"):
        publish(B, engine, only=["absent"], keep=1)
    assert (delivered(ps, "latest"), held(ps), len(server.served)) == (fingerprints(A), [version], 1)


def test_a_replaced_version_stays_while_an_engine_serves_it(ps, server):
    with closing(Vllm()) as other:
        first = ps.publish("latest", A, [client_of(server), client_of(other)]).version
        versions = [ps.publish("latest", weights, client_of(other), keep=1).version for weights in (B, C)]
        assert held(ps) == [first, versions[-1]]
        server.fail_once_on("w5")
        with pytest.raises(errors.WorkerError, match="was restored to the previous 'latest'"):
            ps.publish("latest", D, client_of(server))
        assert (server.served[-1], delivered(ps, "latest")) == ([fingerprints(A)], fingerprints(C))
        ps.publish("latest", D, client_of(other), keep=0)
        with pytest.raises(errors.UsageError, match="'latest' was published with keep=0"):
            delivered(ps, "latest")
        assert held(ps) == [first]


def test_joiners_get_the_version_of_their_metas(ps):
    ps.publish("latest", A, [])
    old = ps.get_metas()
    with ParameterServer(device="cpu") as joiner:
        joiner.fetch("base", old)
        ps.publish("latest", {**A, "w0": B["w0"]}, [])
        report = joiner.fetch("next", ps.get_metas(), base="base")
        assert delivered(joiner, "next") == fingerprints({**A, "w0": B["w0"]})
        assert report.network_bytes < report.total_bytes / 2
        assert fetched(joiner, old) == fingerprints(A)
        ps.load_metas(old)
        assert delivered(ps, "any name") == fingerprints(A)
        ps.publish("latest", C, [])
        with pytest.raises(errors.CheckpointEngineError, match="the metas are stale"):
            joiner.fetch("copy", old)


def test_a_lease_outlasts_the_name_and_the_eviction(ps):
    ps.publish("latest", A, [], keep=1)
    with runtime_of(ps).registry.find("latest").lease() as (_, part):
        memory = part.segments[0].memory
        before = memory.clone()
        for weights in B, C:
            ps.publish("latest", weights, [], keep=1)
        assert torch.equal(memory, before)


def test_a_save_takes_the_version_that_its_caller_meant(ps, server, tmp_path):
    go, engine = threading.Event(), client_of(server)
    first = ps.publish_async("latest", A, engine, keep=3, version="same")
    first.result(60)
    server.before["pause"] = lambda body: go.wait(60) and None
    ps.publish_async("latest", B, engine, keep=3, version="same")
    saves = [ps.save("latest", tmp_path / "b")]
    ps.publish_async("latest", C, engine, keep=3, version="same")
    go.set()
    assert delivered(ps, "latest") == fingerprints(C)
    saves.append(ps.save(first, tmp_path / "a"))
    assert [fingerprints(read_checkpoint(save.result(60))[0]) for save in saves] == [fingerprints(B), fingerprints(A)]
    ps.publish("latest", D, engine)
    with pytest.raises(errors.UsageError, match="that version of 'latest' is gone"):
        ps.save(first, tmp_path / "late").result(60)

    # Both readings of this folder have its saved version, so the engine's hold on one must not spare the other.
    for _ in range(3):
        ps.publish("latest", tmp_path / "a", engine)
    assert len(held(ps)) == 2


def test_the_metas_file_names_the_newest_version_and_the_whole_one_beneath_it(ps, server, tmp_path):
    def in_file():
        try:
            metas = read_metas(tmp_path / "metas.json")
        except NoMetasError:
            return None
        return [one["version"] for one in (metas.get("base"), metas) if one]

    with ParameterServer(device="cpu", timeout=60, metas_file=tmp_path / "metas.json") as trainer:
        engine = client_of(server)
        whole = [trainer.publish("latest", weights, engine).version for weights in (A, B)][-1]
        server.fail_once_on("w5")
        with pytest.raises(errors.WorkerError):
            trainer.publish("latest", C, engine)
        wait_until(lambda: in_file() == [whole])
        assert fetched(ps, tmp_path / "metas.json") == fingerprints(B)
        whole = trainer.publish("latest", C, engine).version
        patch = [trainer.publish("latest", weights, engine, only=["w0"]).version for weights in (A, B, D)][-1]
        wait_until(lambda: in_file() == [whole, patch])
        assert fetched(ps, read_metas(tmp_path / "metas.json")["base"]) == fingerprints(C)
        assert server.weights[0] == fingerprints({**C, "w0": D["w0"]})


@pytest.mark.slow
def test_ranks_replace_together_and_never_mix_two_versions(actors, server):
    pair, url = Job(actors, 2, env=bucket_setting(10_000), workers=[None] * 2), server.url

    def publish(state, weights, interrupted=None):
        share = dict(list(weights.items())[state.rank :: 2])
        at_the_end = {"side_effect": KeyboardInterrupt} if state.rank == interrupted else {}
        try:
            with patch.object(Newest, "delivered", **at_the_end):
                state.ps.publish("latest", share, [VllmEngine(url)] * (state.rank == 0))
        except KeyboardInterrupt:
            pass
        return held(state.ps)

    pair.each(publish, A)
    before = pair.each(publish, B)
    assert (len(before[0]), before[0]) == (2, before[1])
    server.fail_once_on("w5")
    assert all("restored to the previous 'latest'" in str(error) for error in pair.errors(publish, C))
    assert server.served[-1] == [fingerprints(B)]
    pair.each(publish, C, interrupted=1)
    for error in pair.errors(lambda state: state.ps.gather_metas("latest")):
        assert "ranks hold different versions of 'latest'" in str(error)
    pair.each(publish, D)
    pair.each(lambda state: state.ps.gather_metas("latest"))
    assert server.served[-1] == [fingerprints(D)]


def test_an_evicted_name_says_that_keep_evicted_it(ps, tmp_path):
    for name in "abc":
        ps.publish(name, A, [])
    for use in (lambda: delivered(ps, "a"), lambda: ps.save("a", tmp_path)):
        with pytest.raises(errors.UsageError, match="'a' was evicted by keep=2, to make room for 'c'"):
            use()
    ps.publish("a", B, [])
    assert delivered(ps, "a") == fingerprints(B)
    ps.unregister_checkpoint("a")
    with pytest.raises(errors.UsageError, match="has not been gathered"):
        delivered(ps, "a")
