"""What must hold of every real engine. Each engine's tests subclass `Scenarios`, and give it the fixtures."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from unittest.mock import patch

import pytest

from checkpoint_engine.errors import RemoteError, UsageError, WorkerError
from tests.support.actors import ActorDied, Actors, wait_until
from tests.support.engines import A, B, losing_one_answer
from tests.support.jobs import Job, free_port

NORM = "model.norm.weight"


class Rig(NamedTuple):
    """Two servers of one model. Each has a `url`, a `version` and `answer(tokens=)`."""

    servers: list
    client: Callable  # From a URL and options to an engine.
    weights: Callable  # From a seed to a checkpoint's tensors.
    a: object  # The answer after a normal load of the weights of seed A.
    share: float = 0.52  # The most that a worker may get of a checkpoint's bytes.

    def engines(self, **options):
        return [self.client(server.url, **options) for server in self.servers]

    def answers(self):
        return [server.answer() for server in self.servers]

    def versions(self):
        return [server.version for server in self.servers]


class Scenarios:
    """The fixture `rig` gives a `Rig`, and `each_rig` one for each kind of model or parallelism.

    The trainer is one process, so all workers are remote.
    """

    def test_one_rank_needs_no_sidecar(self, each_rig, ps, route):
        rig, engines = each_rig, each_rig.engines()
        ps.publish("b", rig.weights(B), engines)
        before = rig.answers()
        with pytest.raises(WorkerError, match=r"(?s)model.norm.weight' of shape.*is unchanged, and serves"):
            ps.publish("short", rig.weights(A) | {NORM: rig.weights(A)[NORM][:-1]}, engines)
        assert rig.answers() == before
        assert rig.a not in before
        report = ps.publish("a", rig.weights(A), engines, verify=True)
        assert (rig.answers(), rig.versions(), report.route) == ([rig.a] * 2, [report.version] * 2, "remote")
        assert max(worker.delivered_bytes for worker in report.workers) <= rig.share * report.total_bytes

    def test_remote_workers_are_rolled_back(self, each_rig, ps, route):
        rig, engines = each_rig, each_rig.engines()
        version = ps.publish("a", rig.weights(A), engines).version
        with losing_one_answer(engines[1]), pytest.raises(RemoteError) as caught:
            ps.publish("b", rig.weights(B), engines)
        assert str(caught.value).count("was restored to 'a', and serves") == 2
        assert (rig.answers(), rig.versions()) == ([rig.a] * 2, [version] * 2)

    def test_workers_read_their_slices_through_nixl_and_are_rolled_back(self, each_rig, ps, monkeypatch):
        monkeypatch.setenv("PS_TRANSPORT", "nixl")
        rig, engines = each_rig, each_rig.engines()
        ps.publish("b", rig.weights(B), engines, keep=0)
        assert rig.a not in rig.answers()
        report = ps.publish_async("a", rig.weights(A), engines, verify=True).result()
        assert {worker.transport for worker in report.workers} == {"nixl"}
        assert report.network_bytes / len(report.workers) <= rig.share * report.total_bytes
        with losing_one_answer(engines[1]), pytest.raises(RemoteError, match="was restored to 'a', and serves"):
            ps.publish("c", rig.weights(B), engines)
        assert rig.answers() == [rig.a] * 2

    def test_a_trainer_goes_on_while_it_publishes(self, rig, ps, route):
        weights, futures = rig.weights(B), []
        for version, seed in enumerate([B, 2, A]):
            for name, tensor in rig.weights(seed).items():
                weights[name].copy_(tensor)
            futures.append(ps.publish_async(str(version), weights, rig.engines(), version=version))
        for tensor in weights.values():
            tensor.zero_()
        assert [future.result().version for future in futures] == ["0", "1", "2"]
        assert rig.answers() == [rig.a] * 2

    def test_in_a_roll_one_engine_answers_while_the_other_loads(self, rig, ps):
        engines, answers = rig.engines(), []
        absent = rig.client(f"http://127.0.0.1:{free_port()}")
        ps.publish("b", rig.weights(B), engines)
        b = rig.answers()[0]
        for engine, other in zip(engines, reversed(rig.servers), strict=True):
            engine.load = lambda *args, load=engine.load, other=other: (answers.append(other.answer()), load(*args))
        report = ps.publish("a", rig.weights(A), [*engines, absent], rolling=1, skip_after=2)
        assert (answers, rig.answers(), report.skipped) == ([b, rig.a], [rig.a] * 2, (repr(absent),))

    def test_every_request_is_answered_by_one_whole_version(self, each_rig, ps):
        rig, engines, known, stop = each_rig, each_rig.engines(pause="wait"), {}, threading.Event()
        for seed in (B, A):
            ps.publish(f"first {seed}", rig.weights(seed), engines)
            known[seed] = rig.servers[0].answer(tokens=8)
        answers = [[], []]

        def ask(server, seen):
            while not stop.is_set():
                seen.append(server.answer(tokens=8))

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(ask, *pair) for pair in zip(rig.servers, answers, strict=True)]
            try:
                for seed in (B, A):
                    ps.publish(f"second {seed}", rig.weights(seed), engines)
                    with losing_one_answer(engines[0]), pytest.raises(RemoteError):
                        ps.publish("undone", rig.weights(A + B - seed), engines)
                    for client, seen in zip(clients, answers, strict=True):
                        later = len(seen) + 1
                        wait_until(lambda: len(seen) > later or client.done())  # noqa: B023
                        assert seen[later] == known[seed]
            finally:
                stop.set()
            for client in clients:
                client.result()
        assert known[A] != known[B]
        assert all(answer in known.values() for seen in answers for answer in seen)

    def test_with_no_way_back_requests_wait_for_a_whole_update(self, rig, ps):
        server, engine = rig.servers[0], rig.engines()[0]
        with losing_one_answer(engine), pytest.raises(RemoteError, match="stays paused until an update succeeds"):
            ps.publish("b", rig.weights(B), engine)
        assert server.version == "incomplete"
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(server.answer)
            ps.publish("a", rig.weights(A), rig.client(server.url, wake=True))
            assert waiting.result() == rig.a

    def test_a_part_is_refused_after_another_jobs_update(self, rig, ps):
        ps.publish("b", rig.weights(B), rig.engines())
        with type(ps)(device="cpu") as other:
            other.publish("a", rig.weights(A), rig.engines(), version="other")
        with pytest.raises(UsageError, match="does not hold the weights"):
            ps.publish("part", rig.weights(B), rig.engines(), only=[NORM])
        assert (rig.answers(), rig.versions()) == ([rig.a] * 2, ["other"] * 2)

    def test_it_serves_again_if_its_trainer_dies_before_any_weight_changes(self, rig, ps):
        version = ps.publish("a", rig.weights(A), rig.engines()).version

        def die_in_the_pause(state, engines, tensors):
            with patch.object(type(engines[0]), "load", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
                state.ps.publish("b", tensors, engines)

        with closing(Actors()) as actors:
            (error,) = Job(actors, 1, workers=[None]).errors(die_in_the_pause, rig.engines(), rig.weights(B))
        assert isinstance(error, ActorDied)
        assert (rig.answers(), rig.versions()) == ([rig.a] * 2, [version] * 2)
