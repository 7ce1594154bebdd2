"""`publish` from the caller's own tensors, with the snapshot beside the delivery or with none."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch

from checkpoint_engine import ParameterServer, Piece, errors, read_checkpoint, update_weights_from_ipc
from checkpoint_engine.store.checkpoint import Checkpoint
from tests.support.actors import wait_until
from tests.support.jobs import bucket_setting, delivered, load
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise

STREAMED = {"PS_ROUTE": "streamed", **bucket_setting(10_000)}


@pytest.fixture(autouse=True)
def streamed(monkeypatch):
    for name, value in STREAMED.items():
        monkeypatch.setenv(name, value)


def publish(ps, name, source, want=None, **options):
    got = {}
    report = ps.publish(name, source, lambda paths: got.update(load(paths[ps.rank][1], want=want)), **options)
    return got, report


def holding_the_snapshot(until, then=Checkpoint.copy_borrowed):
    def held(part, stream, progress):
        assert until.wait(60)
        then(part, stream, progress)

    return patch.object(Checkpoint, "copy_borrowed", held)


def odd_tensors():
    tensors = {f"{dtype} dense": noise((5, 7), dtype) for dtype in ALL_DTYPES}
    tensors |= {f"{dtype} strided": noise((6, 10), dtype, 1)[::2, 1:].T for dtype in ALL_DTYPES}
    with torch.inference_mode():
        tensors["inference"] = torch.ones(3, 3)
    return tensors | {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "expanded": torch.arange(4.0).expand(3, 4),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "parameter": torch.nn.Parameter(torch.randn(4, 4)),
    }


@pytest.mark.parametrize("keep", [0, 2])
@pytest.mark.parametrize("verify", [False, True])
def test_any_dtype_and_strides_arrive_exactly(ps, keep, verify):
    tensors = odd_tensors()
    assert publish(ps, "a", tensors, keep=keep, verify=verify)[0] == fingerprints(tensors)
    assert not keep or delivered(ps, "a") == fingerprints(tensors)


@pytest.mark.parametrize("keep", [0, 2])
def test_a_module_is_cast_and_cut_on_the_way(ps, keep):
    module = torch.nn.Sequential(torch.nn.Linear(30, 20), torch.nn.BatchNorm1d(20))
    cast = {name: t.bfloat16() if t.is_floating_point() else t for name, t in module.state_dict().items()}
    want = {"0.weight": (slice(3, 9), slice(10, 30)), "1.num_batches_tracked": None}
    got, _ = publish(ps, "a", module, want, keep=keep, dtype=torch.bfloat16, verify=True)
    assert got == fingerprints({name: cast[name][region or ()] for name, region in want.items()})
    assert not keep or delivered(ps, "a") == fingerprints(cast)


def test_the_snapshot_does_not_hold_up_the_workers_and_is_whole_at_the_end(ps, tmp_path):
    loaded, tensors, saves = threading.Event(), model(), []

    def req_func(paths):
        saves.append(ps.save("a", tmp_path / "saved"))  # It must not write an arena that is still empty.
        assert load(paths[0][1]) == fingerprints(model())
        loaded.set()

    with holding_the_snapshot(loaded):
        report = ps.publish("a", tensors, req_func)
    for tensor in tensors.values():
        tensor.zero_()
    assert report.pause_seconds + report.stages["snapshot"] < report.seconds
    assert delivered(ps, "a") == fingerprints(read_checkpoint(saves[0].result())[0]) == fingerprints(model())
    with ParameterServer(device="cpu") as joiner:
        joiner.fetch("copy", ps.get_metas())
        assert delivered(joiner, "copy") == fingerprints(model())


@pytest.mark.parametrize("route", ["direct", "streamed"])
def test_keep_0_takes_no_memory_but_the_ring_and_leaves_nothing(ps, monkeypatch, route):
    monkeypatch.setenv("PS_ROUTE", route)
    tensors = model(count=60)
    with patch.object(os, "posix_fallocate", wraps=os.posix_fallocate) as allocate:
        got, report = publish(ps, "a", tensors, keep=0)
    assert got == fingerprints(tensors)
    assert sum(call.args[2] for call in allocate.call_args_list) < report.ring_bytes + 4096 < report.total_bytes / 4

    publish(ps, "older", model(1))
    held = weakref.ref(tensors["w0"].untyped_storage())
    assert publish(ps, "a", tensors, keep=0)[0] == got
    del tensors
    wait_until(lambda: held() is None, "the last thread that copied to let go")
    for name in ("a", "older"):
        with pytest.raises(errors.UsageError, match=r"(was published with|was evicted by) keep=0"):
            delivered(ps, name)


def test_keep_0_takes_iterators_and_files_too(ps, tmp_path):
    def through_one_buffer():
        buffer = torch.empty(64, 33, dtype=torch.bfloat16)
        for name, tensor in model().items():
            yield name, buffer.copy_(tensor)

    torch.save(model(), tmp_path / "a.pt")
    for source in (through_one_buffer(), tmp_path / "a.pt"):
        assert publish(ps, "a", source, keep=0)[0] == fingerprints(model())
        assert not ps._runtime.registry.entries


@pytest.mark.parametrize("keep", [0, 2])
def test_ranks_may_mix_tensors_iterators_and_nothing(job, keep):
    whole = noise((40, 30))

    def run(state):
        half = {"split": Piece(whole[:, 15 * state.rank :][:, :15], (0, 15 * state.rank % 30), whole.shape)}
        tensors = {**model(state.rank, prefix=f"r{state.rank}."), **half} if state.rank < 2 else None
        source = iter(tensors.items()) if state.rank == 1 else tensors
        got = publish(state.ps, "a", source, keep=keep, verify=True)[0]
        return got, delivered(state.ps, "a") if keep else got

    expected = fingerprints({**model(0, prefix="r0."), **model(1, prefix="r1."), "split": whole})
    assert job(3, "streamed", STREAMED).each(run) == [(expected, expected)] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda tensor: tensor.add_(1), "was written to"), (lambda t: t.untyped_storage().resize_(0), "has been freed")],
)
def test_a_source_that_changes_meanwhile_fails_before_any_post_hook(ps, change, cause):
    tensors, hooked = model(), []

    def req_func(paths):
        change(tensors["w7"])
        update_weights_from_ipc(None, paths[0][1], run=len, post_hook=lambda: hooked.append(True))

    with pytest.raises(errors.SourceError, match=f"'w7' .*{cause}"):
        ps.publish("a", tensors, req_func, keep=0)
    assert not hooked


def test_a_model_may_be_moved_away_meanwhile(ps):
    parameters, got = {name: torch.nn.Parameter(tensor) for name, tensor in model().items()}, {}

    def req_func(paths):
        for parameter in parameters.values():
            parameter.data = torch.empty(0, dtype=parameter.dtype)
        gc.collect()
        got.update(load(paths[0][1]))

    ps.publish("a", parameters, req_func)
    assert got == delivered(ps, "a") == fingerprints(model())


def test_a_snapshot_that_fails_frees_the_name_on_all_ranks_and_says_what_workers_hold(job):
    def run(state, failing):
        def fail(*args):
            raise OSError("the planted fault")

        (now := threading.Event()).set()
        with holding_the_snapshot(now, fail if state.rank == failing else Checkpoint.copy_borrowed):
            return publish(state.ps, "a", model(state.rank, prefix=f"r{state.rank}."))[0]

    pair = job(2, "streamed")
    for error in pair.errors(run, 1):
        assert str(error).startswith("The workers hold all of 'a', but its snapshot failed: rank 1, at step 'snapshot'")
    assert pair.each(run, None) == [fingerprints({**model(0, prefix="r0."), **model(1, prefix="r1.")})] * 2


def test_a_failed_publish_returns_only_when_its_snapshot_has_stopped(ps):
    failed, copying, ended = threading.Event(), threading.Event(), []

    def copy_for_ever(part, stream, progress):
        try:
            copying.set()
            while True:
                progress(0)
        finally:
            ended.append(True)

    def req_func(paths):
        failed.set()
        assert copying.wait(60)  # A snapshot that has not begun is simply dropped.
        raise ZeroDivisionError

    with holding_the_snapshot(failed, copy_for_ever), pytest.raises(errors.RemoteError, match="ZeroDivisionError"):
        ps.publish("a", model(), req_func)
    assert ended
    assert publish(ps, "a", model(1))[0] == delivered(ps, "a") == fingerprints(model(1))


def test_other_threads_find_a_checkpoint_only_when_it_is_whole(ps):
    loaded, go_on = threading.Event(), threading.Event()

    def req_func(paths):
        load(paths[0][1])
        loaded.set()

    with holding_the_snapshot(go_on), ThreadPoolExecutor() as pool:
        publishing = pool.submit(ps.publish, "a", model(), req_func)
        assert loaded.wait(60)
        seen = ps._runtime.registry.gathered()
        go_on.set()
        publishing.result()
    assert (seen, len(ps._runtime.registry.gathered())) == ({}, 1)
