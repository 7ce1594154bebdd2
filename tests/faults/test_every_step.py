"""Every fault, at every step of the protocol, on each path, in real processes."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest

from checkpoint_engine import errors
from tests.faults.scripting import BUCKETS, STEPS, Trigger, in_rank, make_workers_remote, take_update
from tests.support.actors import ActorDied, Actors, resources, wait_until
from tests.support.jobs import Job, bucket_setting, load
from tests.support.tensors import fingerprints, model

SHORT_TIMEOUT_S = 2.0


class Path(NamedTuple):
    route: str
    keep: int | None = None  # That of a publish from the ranks' own tensors, or None for an update.
    transport: str | None = None  # Of remote workers.
    steps: tuple = tuple(STEPS)


PATHS = {
    "direct": Path("direct"),
    "streamed": Path("streamed"),
    "keep=2": Path("streamed", 2),
    "keep=0": Path("auto", 0),
    # Over TCP a rank only starts the load. NIXL is slow to start, so it has the steps at which it differs.
    "zmq": Path("streamed", None, "zmq", ("connect", "open", "first bucket", "post-hook")),
    "nixl": Path("auto", 0, "nixl", ("open", "middle bucket", "last bucket")),
}
PLANTED = "the planted fault"


def throw():
    raise ZeroDivisionError(PLANTED)


def send(number):
    return lambda: signal.raise_signal(number)


@dataclass(frozen=True)
class Fault:
    party: str
    rank: int
    action: object
    error: type
    cause: str

    @property
    def kills(self):
        return self.error is errors.PeerDiedError

    @property
    def freezes(self):
        return self.error is errors.PeerTimeoutError


FAULTS = {
    "worker raises": Fault("worker", 1, throw, errors.WorkerError, PLANTED),
    "worker is interrupted": Fault("worker", 0, send(signal.SIGINT), errors.WorkerError, "KeyboardInterrupt"),
    "worker is killed": Fault("worker", 1, send(signal.SIGKILL), errors.PeerDiedError, "exited"),
    "worker freezes": Fault("worker", 1, send(signal.SIGSTOP), errors.PeerTimeoutError, "raise timeout="),
    "req_func raises": Fault("req_func", 1, throw, errors.RemoteError, PLANTED),
    "rank is interrupted": Fault("rank", 0, send(signal.SIGINT), errors.RemoteError, "KeyboardInterrupt"),
    "rank 0 is killed": Fault("rank", 0, send(signal.SIGKILL), errors.PeerDiedError, "exited"),
    "rank 1 is killed": Fault("rank", 1, send(signal.SIGKILL), errors.PeerDiedError, "exited"),
    "rank 0 freezes": Fault("rank", 0, send(signal.SIGSTOP), errors.PeerTimeoutError, "raise timeout="),
    "rank 1 freezes": Fault("rank", 1, send(signal.SIGSTOP), errors.PeerTimeoutError, "raise timeout="),
}


class Ending(NamedTuple):
    errors: list
    at: float
    got: dict
    hooked: bool


def part(rank):
    return model(rank, BUCKETS // 2, prefix=f"r{rank}.")


def faulty_update(state, fault, trigger, timeout, keep):
    def idle(step):
        pass

    mine = fault.rank == state.rank
    released = trigger.marker.with_name("released")

    def req_func(paths):
        address = paths[state.rank][1]
        if mine and fault.party == "req_func":
            # The worker holds still at the step, so that this is where the error strikes.
            hold = Trigger(trigger.step, lambda: wait_until(released.exists), trigger.marker)
            state.worker.submit(take_update, address, hold).abandon()
            wait_until(trigger.marker.exists)
            fault.action()
        state.worker.submit(take_update, address, trigger if mine and fault.party == "worker" else idle).outcome()

    with in_rank(trigger if mine and fault.party == "rank" else idle):
        if keep is None:
            state.ps.update("a", req_func, timeout)
        else:
            state.ps.publish("b", part(state.rank), req_func, keep=keep, timeout=timeout)


def publish_and_drop(state, keep):
    got = []

    def req_func(paths):
        got.append(state.worker.run(lambda _, address: load(address), paths[state.rank][1]))

    state.ps.publish("b", part(state.rank), req_func, keep=keep)
    if keep:
        state.ps.unregister_checkpoint("b")
    return got[0]


def matrix(names):
    """The quick suite has each fault on two of the four paths of paired workers, at one step.

    CI has each fault at each step on two of those paths, and all cases of remote workers.
    """

    def marks(column, row, path, step):
        number = STEPS.index(step)
        if PATHS[path].transport:
            return [pytest.mark.slow]
        if (row + 2 * column) % len(STEPS) == number:
            return [pytest.mark.slow] * ((row + column) % 2)
        return [pytest.mark.slow, pytest.mark.exhaustive] if (column + row + number) % 2 else [pytest.mark.slow]

    return [
        pytest.param(path, name, step, marks=marks(column, row, path, step))
        for column, path in enumerate(PATHS)
        for row, name in enumerate(names)
        for step in PATHS[path].steps
    ]


@pytest.mark.parametrize(("path", "name", "step"), matrix([n for n in FAULTS if not FAULTS[n].freezes]))
def test_fault(actors, path, name, step, tmp_path):
    play(actors, path, name, step, tmp_path, lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "name"),
    [(path, name) for path in PATHS for name, fault in FAULTS.items() if fault.freezes],
)
def test_freeze(path, name, tmp_path):
    """All steps at once, each in a job of its own, since the time goes on waiting. None works while others wait."""
    steps = PATHS[path].steps
    together = threading.Barrier(len(steps))

    def at(step):
        (tmp_path / step).mkdir()
        with closing(Actors()) as actors:
            try:
                play(actors, path, name, step, tmp_path / step, together.wait)
            except BaseException as error:
                together.abort()
                return step, error

    with ThreadPoolExecutor(len(steps)) as pool:
        failed = [f for f in pool.map(at, steps) if f and not isinstance(f[1], threading.BrokenBarrierError)]
    for step, error in failed:
        raise AssertionError(f"at step {step!r}") from error
    assert not together.broken


def play(actors, path, name, step, tmp_path, pause):
    route, keep, transport, _ = PATHS[path]
    job = partial(Job, actors, prepare=transport and make_workers_remote)
    fault, env, expected = FAULTS[name], bucket_setting(64 * 33 * 2), fingerprints({**part(0), **part(1)})
    env["PS_TRANSPORT"] = transport or "auto"
    first = job(2, route, env)
    first.register("a", part)
    assert first.update("a") == [expected, expected]
    assert keep is None or first.each(publish_and_drop, keep) == [expected, expected]
    processes = first.ranks + first.workers
    held_before = [actor.run(resources) for actor in processes]
    victim = (first.workers if fault.party == "worker" else first.ranks)[fault.rank]
    lost = victim if fault.kills or fault.freezes else None

    pause()
    trigger = Trigger(step, fault.action, tmp_path / "fired")
    timeout = SHORT_TIMEOUT_S if fault.freezes else 60
    replies = {rank: a.submit(faulty_update, fault, trigger, timeout, keep) for rank, a in enumerate(first.ranks)}
    raised = {rank: reply.outcome()[1] for rank, reply in replies.items() if first.ranks[rank] is not lost}
    (tmp_path / "released").touch()
    endings = {
        rank: Ending(*worker.run(lambda s: (s.errors, s.ended_at, s.got, s.hooked)))
        for rank, worker in enumerate(first.workers)
        if worker is not lost and worker.run(lambda state: hasattr(state, "errors"))
    }
    fired_at = trigger.fired_at
    pause()

    if "interrupted" in name:
        own = raised.pop(fault.rank) if fault.party == "rank" else endings.pop(fault.rank).errors[0]
        assert isinstance(own, KeyboardInterrupt)
    for rank, error in raised.items():
        check_error(error, fault, step)
        assert str(error).startswith("Failed to update weights due to remote errors: ")
        assert set(error.workers) == {0, 1}
        for other, ending in endings.items():
            check_state(error.workers[other], ending, expected, step, may_be_unknown=lost is first.ranks[0])
        assert not fault.kills or replies[rank].finished_at - fired_at < 2
    for ending in endings.values():
        error = ending.errors[0]
        if (
            step == "connect"
            and isinstance(error, errors.ProtocolError | errors.PeerTimeoutError)
            and not error.failures
        ):
            assert not ending.got  # It called when the update was over, or its rank was.
            continue
        if fault.party == "worker":
            assert (type(error), str(error)) == (fault.error, "Some workers failed to update weights")
            error = ending.errors[1]
        check_error(error, fault, step)
        assert not fault.kills or ending.at - fired_at < 2

    if fault.freezes:
        os.kill(lost.pid, signal.SIGKILL)
    if lost in first.ranks:
        assert isinstance(replies[fault.rank].outcome()[1], ActorDied)
        survivor = first.ranks[1 - fault.rank]
        with pytest.raises(errors.RemoteError, match="lost a rank"):
            survivor.run(lambda state: state.ps.gather_metas("a"))
        survivor.run(lambda state: state.ps.close())
        assert holds_no_more(survivor, (*held_before[1 - fault.rank][:2], 0))
        second = job(2, route, env, workers=first.workers)
        second.register("a", part)
        assert second.update("a") == [expected, expected]
        return
    if lost is not None:
        first.ranks[fault.rank].run(lambda state, worker: setattr(state, "worker", worker), actors.start())
    assert first.update("a") == [expected, expected]
    assert keep is None or first.each(publish_and_drop, keep) == [expected, expected]
    for actor, before in zip(processes, held_before, strict=True):
        if actor is not lost:
            wait_until(lambda a=actor, b=before: holds_no_more(a, b), f"a return to {before}")


def holds_no_more(actor, before):
    def measure(state):
        state.errors = None
        gc.collect()
        return resources(state)

    return all(now <= then for now, then in zip(actor.run(measure), before, strict=True))


def check_error(error, fault, step):
    assert type(error) is fault.error, error
    failure = error.failures[0]
    assert (failure.party, failure.rank) == (fault.party, fault.rank), error
    assert fault.cause in failure.cause
    assert f"rank {fault.rank}, at step '{failure.step}': " in str(error)
    if fault.action is throw:
        assert "in throw" in str(error)  # The remote traceback.
        if fault.party == "worker" and step != "connect":
            buckets = {
                "first bucket": "bucket 1 of 12",
                "middle bucket": "bucket 7 of 12",
                "last bucket": "bucket 12 of 12",
            }
            assert failure.step == buckets.get(step, step) or (failure.step, step) == ("load", "first bucket")


def check_state(state, ending, expected, step, may_be_unknown):
    if step in ("connect", "open"):
        assert state == "untouched" or may_be_unknown
    if state == "untouched" or step in ("connect", "open"):
        assert not ending.got
        assert not ending.hooked
    if state == "complete":
        assert ending.got == expected
        assert ending.hooked
    assert step == "post-hook" or not ending.hooked
