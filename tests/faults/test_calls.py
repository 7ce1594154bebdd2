"""Ranks that fail before an update, disagree, come late or never come; a `req_func` that does not do its job."""

import os
import resource
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch

from checkpoint_engine import ParameterServer, errors, read_checkpoint, update_weights_from_ipc
from checkpoint_engine.base import wire
from checkpoint_engine.devices import host
from checkpoint_engine.ps import runtime_of
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive
from tests.faults.support import EXPECTED, all_are
from tests.support.actors import wait_until
from tests.support.jobs import bucket_setting, load, update
from tests.support.tensors import fingerprints, model, part

UNTOUCHED = {0: "untouched", 1: "untouched"}


@pytest.fixture(params=["direct", pytest.param("streamed", marks=pytest.mark.slow)])
def route(request):
    """Most of these calls fail before the route matters."""
    return request.param


@pytest.fixture
def pair(job, route):
    pair = job(2, route)
    pair.register("a", part)
    return pair


def test_req_func_starts_no_worker(pair):
    raised = pair.errors(lambda s: update(s, "a", timeout=1) if s.rank == 0 else s.ps.update("a", lambda _: None, 1))
    all_are(raised, errors.PeerTimeoutError, "worker of rank 1, at step 'connect': none connected", "timeout=")
    assert raised[0].workers == UNTOUCHED
    assert pair.update("a") == EXPECTED


@pytest.mark.slow
def test_req_func_never_returns(pair):
    def hang(state):
        def req_func(paths):
            state.worker.run(lambda _, address: load(address), paths[state.rank][1])
            if state.rank == 1:
                threading.Event().wait()

        state.ps.update("a", req_func, timedelta(seconds=1))

    raised = pair.errors(hang)
    all_are(raised, errors.PeerTimeoutError, "req_func of rank 1, at step 'req_func': it did not return")
    assert raised[0].workers == {0: "complete", 1: "complete"}
    assert pair.update("a") == EXPECTED


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda s: update(s, "ab"[s.rank]), "name: 'a' on rank 0, 'b' on rank 1"),
        (lambda s: update(s, "a", ranks=[s.rank]), "target ranks: 'rank 0' on rank 0, 'rank 1' on rank 1"),
        (lambda s: update(s, "a", only=[f"r{s.rank}.0"]), "only="),
        (lambda s: update(s, "a", verify=s.rank), "verify="),
        (lambda s: s.ps.gather_metas("ab"[s.rank]), "name: 'a' on rank 0, 'b' on rank 1"),
        (lambda s: s.ps.gather_metas("a") if s.rank else update(s, "a"), "ranks made different calls"),
    ],
)
def test_ranks_disagree(pair, call, phrase):
    pair.register("b", part)
    all_are(pair.errors(call), errors.DisagreementError, phrase)
    assert pair.update("a") == EXPECTED


def test_a_worker_speaks_another_protocol(pair):
    pair.workers[1].run(lambda _: setattr(wire, "PROTOCOL", 99))
    all_are(pair.errors(update, "a"), errors.DisagreementError, "worker of rank 1", "protocol version 99")
    pair.workers[1].run(lambda _, version: setattr(wire, "PROTOCOL", version), wire.PROTOCOL)
    assert pair.update("a") == EXPECTED


@pytest.mark.parametrize("late", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rank_that_comes_too_late_fails_that_call_and_joins_the_next(job, late):
    pair = job(2)
    pair.register("a", part)
    error = pair.ranks[1 - late].submit(update, "a", timeout=0.3).outcome()[1]
    all_are([error], errors.PeerTimeoutError, f"rank {late}, at step 'begin'", "never reached", "timeout=")
    assert error.workers == UNTOUCHED
    all_are([pair.ranks[late].submit(update, "a").outcome()[1]], errors.PeerTimeoutError, "never reached")
    assert pair.update("a") == EXPECTED


def publish_step(state, step, timeout=60):
    """Under one name for all steps, so that only the order of the calls tells them apart."""
    got, tensors = {}, model(step, prefix=f"r{state.rank}.")
    state.ps.publish("policy", tensors, lambda paths: got.update(load(paths[state.rank][1])), timeout=timeout)
    return got


def test_a_late_call_is_never_paired_with_a_later_one_of_the_others(job):
    early, late = job(2, workers=[None] * 2).ranks
    all_are([early.submit(publish_step, 1, 0.3).outcome()[1]], errors.PeerTimeoutError, "rank 1")
    waiting = early.submit(publish_step, 2)
    all_are([late.submit(publish_step, 1).outcome()[1]], errors.PeerTimeoutError, "never reached")
    second = fingerprints({**model(2, prefix="r0."), **model(2, prefix="r1.")})
    assert [late.run(publish_step, 2), waiting.result()] == [second, second]


@pytest.mark.parametrize("frozen", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_frozen_rank_is_named_by_every_call_and_catches_up_when_it_thaws(job, frozen):
    pair = job(2, workers=[None] * 2)
    victim, other = pair.ranks[frozen], pair.ranks[1 - frozen]
    os.kill(victim.pid, signal.SIGSTOP)
    for step in (1, 2):
        all_are([other.submit(publish_step, step, 0.2).outcome()[1]], errors.PeerTimeoutError, f"rank {frozen}, at")
    os.kill(victim.pid, signal.SIGCONT)
    for step in (1, 2):
        assert isinstance(victim.submit(publish_step, step).outcome()[1], errors.PeerTimeoutError)
    assert pair.each(publish_step, 3) == [fingerprints({**model(3, prefix="r0."), **model(3, prefix="r1.")})] * 2


def test_after_an_absence_the_rest_of_a_sequence_does_not_wait_again(job):
    def two_calls(state):
        with runtime_of(state.ps).in_use():
            with pytest.raises(errors.PeerTimeoutError):
                state.ps.store_based_barrier(0.1)
            state.ps.store_based_barrier(3600)

    pair = job(2, workers=[None] * 2)
    all_are([rank.submit(two_calls).outcome()[1] for rank in pair.ranks], errors.PeerTimeoutError, "rank 1, at")
    assert pair.errors(lambda state: state.ps.store_based_barrier(60)) == [None, None]


@pytest.mark.slow
def test_the_save_after_one_that_a_rank_was_late_for_works(job, tmp_path):
    def save(state, folder, timeout=60):
        return state.ps.save("a", folder, timeout=timeout).result()

    pair = job(2, workers=[None] * 2)
    pair.register("a", part)
    pair.each(save, tmp_path / "first")
    raised = [pair.ranks[0].submit(save, tmp_path / "late", 0.3).outcome()[1]]
    raised.append(pair.ranks[1].submit(save, tmp_path / "late").outcome()[1])
    all_are(raised, errors.PeerTimeoutError, "rank 1", "never reached")
    pair.each(save, tmp_path / "next")
    assert fingerprints(read_checkpoint(tmp_path / "next")[0]) == EXPECTED[0]


@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_death_is_seen_through_a_forked_child_and_a_late_rank(job, victim):
    def fork(state):
        if not (pid := os.fork()):
            signal.pause()  # With all its parent's sockets open.
        return pid

    trio = job(3)
    child = trio.ranks[victim].run(fork)
    try:
        waiting = trio.ranks[1].submit(lambda state: state.ps.store_based_barrier(60))
        os.kill(trio.ranks[victim].pid, signal.SIGKILL)
        killed_at = time.monotonic()
        all_are([waiting.outcome()[1]], errors.PeerDiedError, f"rank {victim}")
        assert waiting.finished_at - killed_at < 2
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_failed_register_fails_the_gather_until_it_is_retried(pair):
    def register(state, tensors):
        state.ps.register_checkpoint("b", named_tensors=tensors)

    pair.ranks[0].run(register, part(0))
    with pytest.raises(errors.SourceError):
        pair.ranks[1].run(register, {**part(1), "bad": torch.empty(3, device="meta")})
    for _ in range(2):
        raised = pair.errors(lambda state: state.ps.gather_metas("b"))
        all_are(raised, errors.SourceError, "rank 1, at step 'register b'", "'bad' is on the meta device")
    pair.ranks[1].run(register, part(1))
    pair.each(lambda state: state.ps.gather_metas("b"))
    assert pair.update("b") == EXPECTED


def set_available(state, nbytes):
    state.real = getattr(state, "real", host.available_bytes)
    host.available_bytes = state.real if nbytes is None else lambda: nbytes


def test_memory_runs_out_while_registering(pair):
    pair.ranks[1].run(set_available, 1000)
    raised = pair.errors(lambda state: state.ps.publish("b", part(state.rank), print))
    assert [type(error) for error in raised] == [errors.ResourceError] * 2
    assert all("rank 1, at step 'register': ResourceError: out of host memory" in str(error) for error in raised)
    pair.ranks[1].run(set_available, None)
    pair.register("b", part)
    assert pair.update("b") == EXPECTED


def test_the_kernel_refuses_memory(actors):
    def register(state):

        with ParameterServer(device="cpu") as ps:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, -1))
            with pytest.raises(errors.ResourceError, match="cannot allocate"):
                ps.register_checkpoint("a", named_tensors={"w": torch.ones(1 << 20)})
            ps.register_checkpoint("a", named_tensors={"w": torch.ones(4)})

    actors.start().run(register)


def test_a_tensor_that_cannot_fit_is_refused_before_any_weight_changes(job):
    pair = job(2, "streamed")
    pair.register("a", lambda rank: {**part(rank), f"huge{rank}": torch.ones(100_000 * rank)})
    pair.ranks[0].run(set_available, 300_000)
    raised = pair.errors(update, "a")
    assert [type(error) for error in raised] == [errors.ResourceError] * 2
    assert all("tensor 'huge1' needs a ring" in str(error) and error.workers == UNTOUCHED for error in raised)

    pair.ranks[0].run(set_available, 500_000)  # Room for that tensor alone: no overlap, and still right.
    got = pair.update("a")
    assert got[0] == got[1]
    assert got[0].items() > EXPECTED[0].items()


def test_a_bad_setting_on_one_rank_fails_the_call_on_all(pair):
    pair.ranks[1].run(lambda _: os.environ.update(PS_MEM_FRACTION="most"))
    assert all("PS_MEM_FRACTION='most'" in str(error) for error in pair.errors(update, "a"))
    pair.ranks[1].run(lambda _: os.environ.update(PS_MEM_FRACTION=""))
    assert pair.update("a") == EXPECTED


@pytest.mark.slow
def test_slow_progress_is_no_timeout(job, route):
    """One worker takes longer than the timeout in all, but never for one bucket."""

    def take(state, address, slow):
        names = []

        def run(weights):
            names.extend(name for name, _ in weights)
            due = time.monotonic() + 0.12 * slow
            wait_until(lambda: time.monotonic() >= due)

        update_weights_from_ipc(None, address, run=run)
        assert len(names) == 24

    pair = job(2, route, bucket_setting(1))
    pair.register("a", part)
    reports = pair.each(lambda s: s.ps.update("a", lambda paths: s.worker.run(take, paths[s.rank][1], s.rank), 1.5))
    assert reports[0].seconds > 1.5


@pytest.mark.slow
def test_slow_steps_of_a_worker_do_not_add_up_to_a_timeout(pair):
    def take(state, address, slow):
        def dawdle(*args):
            due = time.monotonic() + 1.2 * slow
            wait_until(lambda: time.monotonic() >= due)
            return Choice()

        dawdle()
        receive(address, None, Loader(dawdle, lambda *_: None, None))

    reports = pair.each(lambda s: s.ps.update("a", lambda paths: s.worker.run(take, paths[s.rank][1], s.rank), 2))
    assert reports[0].seconds > 2


@pytest.mark.parametrize("container", [dict, pytest.param(list, marks=pytest.mark.slow)])
def test_a_slow_snapshot_is_no_timeout(job, container):
    def publish(state):
        class Slow(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                due = time.monotonic() + 0.15 * state.rank * (function is torch.Tensor.copy_)
                wait_until(lambda: time.monotonic() >= due)
                return super().__torch_function__(function, types, args, kwargs)

        def req_func(paths):
            got.update(load(paths[state.rank][1]))

        got, tensors = {}, container((name, tensor.as_subclass(Slow)) for name, tensor in part(state.rank).items())
        return state.ps.publish("a", tensors, req_func, timeout=1.2).stages["register"], got

    seconds, got = zip(*job(2, workers=[None] * 2).each(publish), strict=True)
    assert seconds[1] > 1.2
    assert list(got) == EXPECTED


def test_a_worker_that_fails_in_a_second_pass_is_not_complete(ps):
    def req_func(paths):
        load(paths[0][1])
        load(paths[0][1], want={"absent": None})

    with pytest.raises(errors.WorkerError, match="'absent'") as raised:
        ps.publish("a", model(), req_func)
    assert raised.value.workers == {0: "partly written"}


def test_req_func_cannot_call_its_own_server(ps):
    with pytest.raises(errors.RemoteError, match="req_func cannot call"):
        ps.publish("a", model(), lambda paths: ps.get_metas())
