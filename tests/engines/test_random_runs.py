"""Seeded runs of publishes, restarts, kills, rivals and interrupts.

Whatever happens, an engine that serves holds exactly the version that it reports, and a last update reaches all.
"""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from checkpoint_engine import errors
from tests.engines.support import MOMENTS, at, signaller
from tests.support.actors import ActorDied, wait_until
from tests.support.jobs import Job
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

FILES = model(0)
FLEETS = {"paired": [1, 1], "remote": [3, 1], "sglang": [None, None], "mixed": [None, 3]}  # vLLM's workers, or SGLang.
RANKS = 2


def give(state, how, label, tensors, engines, options):
    own = {name: tensor for n, (name, tensor) in enumerate(tensors.items()) if n % RANKS == state.rank}
    name = "latest" if int(label) % 3 else label
    if how == "publish":
        state.ps.publish(name, own, engines, version=label, **options)
    elif how == "publish_async":
        state.ps.publish_async(name, own, engines, version=label, **options).result()
    else:
        state.ps.register_checkpoint(label, named_tensors=own)
        state.ps.gather_metas(label)
        state.ps.update(label, engines, version=label, **{k: v for k, v in options.items() if k != "keep"})


class Run:
    """`trained` is the trainer's model. It is None for a new trainer, which begins by sending all tensors."""

    def __init__(self, seed, starters, actors, rival):
        self.random, self.starters, self.actors, self.rival = random.Random(seed), starters, actors, rival
        self.servers = [start(0) for start in starters]
        self.ever_started = list(self.servers)
        self.job, self.trained = Job(actors, RANKS, workers=[None] * RANKS), FILES
        self.versions = {"default": fingerprints(FILES)}
        self.successes = 0

    @property
    def engines(self):
        return [client_of(server) for server in self.servers]

    def new_version(self, only=None):
        tensors = model(len(self.versions))
        if only:
            tensors = self.trained | {name: tensors[name] for name in only}
        label = str(len(self.versions))
        self.versions[label] = fingerprints(tensors)
        return label, tensors

    def restart(self, number):
        self.servers[number].close()
        self.servers[number] = self.starters[number](urlsplit(self.servers[number].url).port)
        self.ever_started.append(self.servers[number])

    def publish_as_rival(self, label, tensors):
        with suppress(errors.CheckpointEngineError):
            self.rival.publish(label, tensors, self.engines[0], version=label, timeout=20)

    def step(self):
        choose = self.random.choice
        how, only = choose(["publish", "publish", "publish_async", "update"]), choose([None, ["w0"], ["w0", "w5"]])
        only = only if self.trained else None
        options = {"only": only, "keep": choose([0, 1, 2, 2]), "rolling": choose([None, 1])}
        options |= {"skip_after": choose([None, 0]), "timeout": 20}
        fault = choose([None, None, None, "loader", "restart", "rival", "interrupt", "kill", "down"])
        moment, number, rank = choose(["before", *MOMENTS]), choose(range(len(self.servers))), choose(self.job.ranks)
        if fault == "interrupt" and how == "publish_async":
            how = "publish"  # Ctrl-C while it waits for the future would leave the update running.
        print(len(self.versions), how, options, fault, moment, number, self.job.ranks.index(rank))
        label, tensors = self.new_version(only)
        killed = self.arm(fault, moment, number, rank, options)
        raised = self.job.errors(give, how, label, tensors, self.engines, options)
        print("   ", *(repr(error)[:700] for error in raised))
        for server in self.servers:
            server.before.clear()
            server.on_bucket = lambda worker, weights: None
        for error in filter(None, raised):
            assert isinstance(error, errors.CheckpointEngineError | KeyboardInterrupt | ActorDied)
            assert not isinstance(error, errors.PeerTimeoutError | errors.DisagreementError)
        self.successes += not any(raised)
        if killed:
            self.job, self.trained = Job(self.actors, RANKS, workers=[None] * RANKS), None
        elif how == "publish_async" or not all(map(is_refusal, raised)):
            self.trained = tensors

    def arm(self, fault, moment, number, rank, options):
        """Returns a list that has an item once the trainer has been killed."""
        server, killed, action = self.servers[number], [], None
        if fault == "loader":
            server.fail_on(self.random.choice(["w0", "w5"]), times=self.random.choice([1, 2]))
        elif fault == "down":
            server.before |= dict.fromkeys(["health", "is_sleeping", "describe"], lambda body: (503, {}))
            options["skip_after"] = 0
        elif fault == "restart":
            action = lambda: self.restart(number)  # noqa: E731
        elif fault == "rival":
            version = self.new_version()
            # An engine takes one call at a time, so a rival cannot reach it in the midst of a load.
            moment = "label" if moment == "bucket" else moment
            action = lambda: on_a_thread(self.publish_as_rival, *version)  # noqa: E731
        elif fault and moment != "before":
            send = signaller(rank, signal.SIGINT if fault == "interrupt" else signal.SIGKILL)
            action = lambda: (killed.extend([True] * (fault == "kill")), send())  # noqa: E731
        if action and moment == "before":
            action()
        elif action:
            at(server, moment, action)
        return killed

    def check(self):
        for server in self.ever_started:
            assert not server.written_while_serving
            for label, workers in list(zip(server.served_as, server.served, strict=False)):
                assert workers == [self.versions[label]] * len(workers), f"it resumed as {label}"
        for server in self.servers:
            if not server.paused:
                assert server.weights == [self.versions[server.version]] * len(server.weights)

    def finish(self):
        wait_until(lambda: not any(receiver.record.writer for server in self.servers for receiver in server.receivers))
        label, tensors = self.new_version()
        self.job.each(give, "publish", label, tensors, self.engines, {})
        assert [(server.version, server.paused) for server in self.servers] == [(label, False)] * len(self.servers)


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *args).result()


def is_refusal(error):
    """Whether the trainer is told that its call was wrong, and so that there has been no such version."""
    wrong = isinstance(error, errors.UsageError | errors.WorkerError)
    return wrong and set(error.workers.values()) <= {"untouched"}


@pytest.mark.slow
@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_serving_engine_holds_the_version_that_it_reports(ps, actors, vllm, sglang, fleet, seed):
    def starter(workers):
        if workers is None:
            return lambda port: sglang(files=FILES, port=port)
        return lambda port: vllm(workers, files=FILES, port=port)

    run = Run(f"{fleet}-{seed}", [starter(workers) for workers in FLEETS[fleet]], actors, ps)
    for _ in range(30 if seed else 12):
        run.step()
        run.check()
    run.finish()
    run.check()
    assert run.successes
