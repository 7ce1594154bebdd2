"""Workers that start from a running job's metas hold one whole version, and its trainer can go on from that."""

import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from urllib.parse import urlsplit

import pytest
import torch
from torch.distributed import HashStore

from checkpoint_engine import ParameterServer, VllmEngine, errors
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.engines.starting import loading
from checkpoint_engine.engines.starting.meeting import Meeting
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.publishing import metas_file
from checkpoint_engine.replication.metas import Notice, write_metas, write_notice
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import Loader
from tests.engines.support import BEHIND, await_names, close_for_good, patched, signaller
from tests.support.actors import wait_until
from tests.support.jobs import Job, free_port, load
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

A, B, C = (model(seed) for seed in range(3))


@pytest.fixture(autouse=True)
def short_rests(monkeypatch):
    monkeypatch.setattr(loading, "_REST_S", 0.01)
    monkeypatch.setattr(metas_file, "_RENEW_S", 0.01)


def start(server, metas, timeout_s=60):
    """Start a stand-in's workers, each on a thread, as the plug-in does. Returns each one's error or None."""
    store = HashStore()

    def work(worker):
        def choose(catalogue, only):
            missing = tuple(sorted(A.keys() - catalogue.names)) if only is None else ()
            return Choice(
                None, Needs(missing=missing, tied=server.tied, float16=mask_of(catalogue.find(server.float16)))
            )

        def run(bucket):
            server.weights[worker].update(fingerprints(weights := bucket.weights()))
            server.on_bucket(worker, weights)

        meeting = Meeting(store, worker, len(server.weights), timeout_s)
        started = loading.load_newest(str(metas), meeting, CpuDevice(), lambda: nullcontext(Loader(choose, run, None)))
        server.receivers[worker].record.start_from(*started)
        server.version = started.label

    return server._on_all_workers(work)


def starts_empty(server, metas):
    return all(isinstance(error, loading.StaysEmptyError) for error in start(server, metas)) and not any(server.weights)


@pytest.mark.parametrize("keep", [0, 2])
def test_an_engine_starts_empty_for_a_publish_that_waits_for_it(trainer, path, vllm, keep):
    engine = VllmEngine(f"http://127.0.0.1:{(port := free_port())}")
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(trainer.publish, "a", A, engine, keep=keep)
        assert starts_empty(vllm(2), path)
        server = vllm(2, port=port)  # Only now does the engine answer.
        publishing.result()
    assert server.weights == [fingerprints(A)] * 2
    if keep:
        await_names(path, "a")
    assert starts_empty(vllm(), path) == (keep == 0)


def test_an_engine_starts_empty_for_a_req_func_and_after_it_was_skipped(trainer, path, vllm):
    with pytest.raises(errors.PeerTimeoutError, match="no engine was up"):
        trainer.publish("a", A, VllmEngine(f"http://127.0.0.1:{free_port()}"), skip_after=0)
    assert starts_empty(vllm(), path)

    def wait_and_update(paths):
        assert starts_empty(vllm(), path)
        load(paths[0][1])

    with ParameterServer(device="cpu", metas_file=path) as successor:
        successor.publish("a", A, wait_and_update)


def test_workers_that_have_loaded_part_of_a_version_never_count_as_empty(trainer, path, vllm):
    def lose_the_trainer(worker, weights):
        trainer.unregister_checkpoint("a")
        raise errors.PeerDiedError("the connection broke")

    trainer.publish("a", A, [])
    server = vllm()
    server.on_bucket = lose_the_trainer
    (error,) = start(server, path)
    assert (type(error), "only part of a version" in str(error)) == (errors.PeerDiedError, True)


def test_a_restarted_engine_takes_patches_and_is_rolled_back(trainer, path, vllm):
    engine = client_of(server := vllm(2))

    def restart(*names):
        close_for_good(trainer, server)
        await_names(path, *names)
        new = vllm(2, port=urlsplit(server.url).port)
        assert start(new, path) == [None, None]
        return new

    trainer.publish("a", A, engine)
    trainer.publish("b", B, [], version="B")
    server = restart("b")
    assert (server.weights, server.version) == ([fingerprints(B)] * 2, "B")
    server.fail_once_on("w5")
    with pytest.raises(errors.WorkerError, match="was restored to 'b'"):
        trainer.publish("c", C, engine)
    assert (server.weights, server.version) == ([fingerprints(B)] * 2, "B")
    server = restart("b")
    with pytest.raises(errors.UsageError, match=BEHIND):  # It has still missed the version that failed.
        trainer.publish("patch", C, engine, only=["w1"])

    trainer.publish("a again", A, [])
    server = restart("a again")
    for name, weights, only in [("first", B, "w1"), ("second", B, "w2"), ("third", C, "w1")]:
        trainer.publish(name, weights, engine, only=[only], version=name)
    expected = patched(A | {"w2": B["w2"]}, C, "w1")
    server = restart("a again", "second", "third")
    assert (server.weights, server.version) == ([expected] * 2, "third")
    trainer.publish("fourth", C, engine, only=["w2"])
    assert server.weights == [patched(A, C, "w1", "w2")] * 2


def test_an_unknown_engine_takes_a_patch_only_if_it_started_from_the_newest(trainer, path, vllm):
    trainer.publish("a", A, [])
    server = vllm()
    assert start(server, path) == [None]
    trainer.publish("b", B, [])
    with pytest.raises(errors.UsageError, match=BEHIND):
        trainer.publish("patch", C, client_of(server), only=["w1"])
    assert server.weights == [fingerprints(A)]
    server = vllm()
    await_names(path, "b")
    assert start(server, path) == [None]
    trainer.publish("patch", C, client_of(server), only=["w1"])
    assert server.weights == [patched(B, C, "w1")]


def test_workers_hold_one_version_whenever_the_trainer_evicts_it(trainer, path, vllm, monkeypatch):
    server, lease, leases, later = vllm(2), loading.Published, [], [("c", C)]

    def evict_before_the_second_lease(*args):
        with one_at_a_time:
            leases.append(args[0].name)
            if leases == ["a", "a"]:
                trainer.publish("b", B, [], keep=1)
            return lease(*args)

    def evict_during_the_load(worker, weights):
        if worker and later:
            trainer.publish(*later.pop(), [], keep=1)

    one_at_a_time, server.on_bucket = threading.Lock(), evict_during_the_load
    monkeypatch.setattr(loading, "Published", evict_before_the_second_lease)
    monkeypatch.setenv("PS_ROUTE", "streamed")
    trainer.publish("a", A, [], keep=1, version="a")
    assert start(server, path) == [None, None]
    assert (server.weights, leases[-2:], later) == ([fingerprints(B)] * 2, ["b", "b"], [])


def test_workers_wait_out_a_dead_job_and_then_give_up(actors, path, vllm, caplog):
    job, server = Job(actors, 1, workers=[None], metas_file=path), vllm(2)
    job.each(lambda state: state.ps.publish("a", A, []))
    await_names(path, "a")
    signaller(job.ranks[0], signal.SIGKILL)()
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.WARNING):
        starting = pool.submit(start, server, path)
        wait_until(lambda: "waiting for a version to start from" in caplog.text)
        with ParameterServer(device="cpu", metas_file=path) as successor:
            successor.publish("b", B, [])
            assert (starting.result(), server.weights) == ([None, None], [fingerprints(B)] * 2)
    write_notice(path, Notice(job="dead"))
    (error,) = start(vllm(), path, timeout_s=0.1)
    assert isinstance(error, errors.PeerTimeoutError)
    assert "there are no metas" in str(error)


@pytest.mark.parametrize(
    ("weights", "engine", "refusal"),
    [
        ({"w0": A["w0"]}, {}, "has nothing for w1"),
        ({"lora:policy:w0.lora_A.weight": A["w0"]}, {}, "is an adapter"),
        (A | {"w3": A["w3"] * torch.nan}, {}, "'w3' has 2,112 NaN"),
        (A | {"w3": A["w3"] + 1e5}, {"float16": ["w3"]}, "above 65504 in 'w3'"),
        (A, {"tied": (("w0", "w1"),)}, "are tied in the engine, but differ"),
        (A | {"w1": A["w0"].float(), "w3": A["w3"] + 1e5}, {"tied": (("w0", "w1"),), "float16": ["w2"]}, None),
    ],
)
def test_workers_refuse_what_an_update_would(ps, path, vllm, weights, engine, refusal):
    ps.register_checkpoint("unchecked", named_tensors=weights)
    ps.gather_metas("unchecked")
    write_metas(path, ps.get_metas())
    vars(server := vllm(2)).update(engine)
    for error in start(server, path):
        assert refusal in str(error) if refusal else error is None


def test_one_workers_error_is_that_of_all_and_nan_that_is_meant_passes(trainer, path, vllm):
    trainer.publish("a", weights := A | {"w3": A["w3"] * torch.nan}, [], check_finite=False)
    server = vllm(2)
    server.fail_once_on("w5", worker=1)
    assert ["ValueError: cannot load w5" in str(error) for error in start(server, path)] == [True, True]
    assert (start(server, path), server.weights) == ([None, None], [fingerprints(weights)] * 2)
