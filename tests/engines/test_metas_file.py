"""`ParameterServer(metas_file=...)` names the newest version that a new engine may start from, and no other."""

import errno
import stat
import threading

import pytest
import torch

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.publishing import metas_file
from checkpoint_engine.replication.metas import read_metas, write_metas
from tests.engines.support import await_names, names_in
from tests.support.jobs import Job, delivered, free_port
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

A, B, C = (model(seed) for seed in range(3))
ADAPTER = {"lora:policy:w0.lora_A.weight": torch.ones(2, 33)}


def weights_in(path, ps):
    ps.fetch("copy", path)
    try:
        return delivered(ps, "copy")
    finally:
        ps.unregister_checkpoint("copy")


def test_ranks_publish_to_no_engine_and_another_job_reads_each_version(actors, path, ps):
    job = Job(actors, 2, workers=[None] * 2, metas_file=path)

    def publish(state, name, weights, in_background):
        share = dict(list(weights.items())[state.rank :: 2])
        if in_background:
            return state.ps.publish_async(name, share, [], version=name.upper()).result()
        return state.ps.publish(name, share, [], version=name.upper())

    for name, weights, in_background in [("a", A, False), ("b", B, True), ("c", C, False)]:
        reports = job.each(publish, name, weights, in_background)
        assert {(report.version, report.workers) for report in reports} == {(name.upper(), ())}
        await_names(path, name)
        assert (read_metas(path)["label"], weights_in(path, ps)) == (name.upper(), fingerprints(weights))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert read_metas(path) == job.ranks[1].run(lambda state: state.ps.get_metas())
    job.each(lambda state: state.ps.close())
    assert list(path.parent.iterdir()) == []

    def create(state, port):
        wrong = path / "metas.json" if state.rank else None
        ParameterServer(rank=state.rank, world_size=2, master_port=port, device="cpu", timeout=60, metas_file=wrong)

    assert ["cannot write metas_file" in str(error) for error in job.errors(create, free_port())] == [True, True]


def test_a_version_that_is_refused_or_rolled_back_is_never_named(trainer, path, vllm, ps, monkeypatch):
    written, server = [], vllm()
    monkeypatch.setattr(metas_file, "write_metas", lambda *args: (written.append(args[1]["name"]), write_metas(*args)))
    trainer.publish("a", A, engine := client_of(server))
    with pytest.raises(errors.SourceError, match="NaN"):
        trainer.publish("nan", B | {"w0": B["w0"] * torch.nan}, [])
    with pytest.raises(errors.MismatchError, match="has no tensors"):
        trainer.publish("empty", {}, [])
    server.fail_once_on("w5")
    with pytest.raises(errors.WorkerError, match="was restored to 'a'"):
        trainer.publish("b", B, engine)
    await_names(path, "a")
    assert weights_in(path, ps) == fingerprints(A)

    server.fail_once_on("w5")
    with pytest.raises(errors.WorkerError, match="stays paused"):
        trainer.publish("b", B, engine, keep=1)
    await_names(path)
    trainer.publish("c", C, engine, keep=1)
    await_names(path, "c")
    assert written == ["a", "c"]


def test_an_older_version_is_not_named_when_the_newest_has_no_snapshot(trainer, path, vllm):
    trainer.publish("a", A, client_of(vllm()))  # Its engine goes on serving it, so it stays registered.
    await_names(path, "a")
    trainer.publish("b", B, client_of(vllm()), keep=0)
    await_names(path)
    trainer.publish("c", C, [])
    await_names(path, "c")
    trainer.unregister_checkpoint("c")
    await_names(path)


def test_an_update_names_its_checkpoint_and_a_gather_or_a_fetch_does_not(trainer, path, ps):
    trainer.publish("a", A, [])
    ps.publish("theirs", B, [])
    trainer.fetch("b", ps.get_metas())
    trainer.register_checkpoint("c", named_tensors=C)
    trainer.gather_metas("c")
    await_names(path, "a")
    delivered(trainer, "b")
    await_names(path, "b")
    trainer.update("a", [], version="back")
    await_names(path, "a")
    assert read_metas(path)["label"] == "back"


@pytest.mark.parametrize("keep", [1, 2])
def test_the_whole_checkpoint_outlives_adapters_and_patches(trainer, path, ps, keep):
    trainer.publish("a", A, [], keep=keep)
    for step in range(3):
        trainer.publish(f"adapter-{step}", ADAPTER, [])
    await_names(path, "a")
    for step in range(3):
        trainer.publish(f"patch-{step}", B, [], keep=keep, only=["w1"])
    await_names(path, "a", "patch-2")
    metas = read_metas(path)
    assert (metas["only"], weights_in(metas["base"], ps)) == (["w1"], fingerprints(A))
    trainer.publish("other", C, [], keep=keep, only=["w2"])
    await_names(path, *["a", "patch-2", "other"] * (keep == 2))


def test_a_patch_of_other_weights_is_not_named(trainer, path, vllm):
    engine = client_of(vllm(files=C))
    trainer.publish("a", A, [])
    await_names(path, "a")
    trainer.publish("patch", B, engine, only=["w1"])
    await_names(path)


def test_a_patch_of_a_version_that_failed_is_not_named(trainer, path, vllm):
    trainer.publish("a", A, engine := client_of(server := vllm()))
    await_names(path, "a")
    server.fail_once_on("w5")
    with pytest.raises(errors.WorkerError, match="was restored to 'a'"):
        trainer.publish("b", B, engine)
    trainer.publish("patch", C, [], only=["w1"])
    await_names(path)


def test_a_file_that_another_host_replaces_during_the_read_counts_as_absent(path, monkeypatch):
    def read_bytes(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(type(path), "read_bytes", read_bytes)
    assert names_in(path) == []


def test_a_stuck_file_system_holds_up_no_publish_and_a_full_one_leaves_no_old_version(trainer, path, monkeypatch):
    trainer.publish("a", A, [])
    await_names(path, "a")
    stuck, released, is_full = threading.Event(), threading.Event(), [True]

    def write(*args):
        stuck.set()
        assert released.wait(60)
        if is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_metas(*args)

    monkeypatch.setattr(metas_file, "write_metas", write)
    monkeypatch.setattr(metas_file, "_RETRY_S", 0.01)
    trainer.publish("b", B, [])
    assert stuck.wait(60)
    trainer.publish_async("c", C, []).result()
    released.set()
    await_names(path)
    is_full.clear()
    await_names(path, "c")


@pytest.mark.parametrize("has_version", [True, False])
def test_a_job_takes_the_file_over_from_an_earlier_one(trainer, path, has_version):
    trainer.publish("a", A, [])
    await_names(path, "a")
    if not has_version:
        trainer.unregister_checkpoint("a")
        await_names(path)
    with ParameterServer(device="cpu", metas_file=path) as successor:
        assert not path.exists()
        successor.publish("b", B, [])
        await_names(path, "b")
        trainer.close()
        assert names_in(path) == ["b"]


def test_a_bad_path_is_refused_at_once_and_a_users_file_is_left_alone(path):
    path.write_text('{"learning_rate": 1e-5}')
    cases = {path: "no file of metas", path.parent: "no file of metas", path.parent / "no/metas": "No such file"}
    for wrong, text in (cases | dict.fromkeys(["http://127.0.0.1/metas", 7], "must be the path")).items():
        with pytest.raises(errors.UsageError, match=text):
            ParameterServer(device="cpu", metas_file=wrong)
    assert [found.read_text() for found in path.parent.iterdir()] == ['{"learning_rate": 1e-5}']
