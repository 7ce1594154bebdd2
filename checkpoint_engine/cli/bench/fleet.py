"""Engines with no rank beside them, and publishing in the background. Every step changes every weight."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from checkpoint_engine.cli.bench import network
from checkpoint_engine.cli.bench.core import plain_copy
from checkpoint_engine.cli.bench.measuring import Options, Row, best_of
from checkpoint_engine.cli.bench.piped_engine import PipedEngine
from checkpoint_engine.cli.bench.workloads import Worker, digest, qwen, random_weights, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.update.report import Report


def rows(options: Options) -> Iterator[Row]:
    for ranks, measure in ((1, _stalled), (1, _slow_link), (3, _against_sidecars)):
        yield from run_ranks(ranks, measure, options)[0]


@contextmanager
def _engine(options: Options, workers: int = 1, network_of: int | None = None) -> Iterator[PipedEngine]:
    with ExitStack() as stack:
        arguments = Worker, qwen(options.scale), "cpu", network_of
        yield PipedEngine([stack.enter_context(Child(*arguments, env={"PS_ROUTE": "auto"})) for _ in range(workers)])


class _Steps:
    """One server's versions: two sets of random weights, in turn."""

    def __init__(self, sets: list[dict[str, torch.Tensor]]) -> None:
        self._sets, self._step = sets, 0

    def next(self) -> tuple[str, dict[str, torch.Tensor] | None]:
        self._step += 1
        return str(self._step), self._sets[self._step % 2] if self._sets else None

    def check(self, held: list[int]) -> None:
        """Fails the benchmark unless these are digests of the last version."""
        if set(held) != {digest(self._sets[self._step % 2])}:
            raise VerificationError("the benchmark's workers did not get the last version")


def _two_sets(options: Options) -> list[dict[str, torch.Tensor]]:
    return [random_weights(options.scale, seed) for seed in range(2)]


def _held(*engines: PipedEngine) -> list[int]:
    return [worker.call("digest") for engine in engines for worker in engine.workers]


def _stalled(options: Options) -> list[Row]:
    """Time `publish_async` while the previous version is still waiting for the engine."""
    torch.set_num_threads(1)
    sets = _two_sets(options)
    steps, copy = _Steps(sets), plain_copy(map(torch.zeros_like, sets[0].values()), sets[0])
    with _engine(options) as engine, ParameterServer(device="cpu") as ps:
        futures = [ps.publish_async(*steps.next(), engine)]

        def publish() -> None:
            futures.append(ps.publish_async(*steps.next(), engine))

        def drain() -> None:
            engine.may_pause.set()
            while futures:
                futures.pop().result()

        def stall() -> None:
            drain()
            engine.may_pause.clear()
            publish()
            futures[0].add_done_callback(lambda future: engine.pausing.set() if future.exception() else None)
            engine.pausing.wait()

        holding, copying = best_of(options.repeats, publish, copy, before=stall)
        drain()
        steps.check(_held(engine))
    return [Row("publish_async holds the trainer, with an engine stalled", holding, "one plain copy", copying, 1.3)]


def _slow_link(options: Options) -> list[Row]:
    """With `PS_ROUTE=streamed`, remote workers map nothing of the trainer's, as on another host."""
    torch.set_num_threads(1)
    shaped, sets = network.shape_own(), _two_sets(options)
    network_of, near_steps, far_steps = None if shaped is None else os.getpid(), _Steps(sets), _Steps(sets)
    with ExitStack() as stack:
        near, *replicas = (stack.enter_context(_engine(options, 1, network_of)) for _ in range(5))
        beside, ps = (stack.enter_context(ParameterServer(device="cpu")) for _ in range(2))

        def publish_near() -> Report:
            os.environ["PS_ROUTE"] = "auto"
            return beside.publish(*near_steps.next(), near, keep=1)

        def publish_far(engines: list[PipedEngine]) -> Report:
            os.environ["PS_ROUTE"] = "streamed"
            return ps.publish_async(*far_steps.next(), engines).result()

        turns = [(publish_far(replicas[:1]), publish_near()) for _ in range(options.repeats + 1)][1:]
        far_pause, near_pause = (min(report.pause_seconds for report in side) for side in zip(*turns, strict=True))
        before, report = network.loopback_bytes(), publish_far(replicas)
        sent = report.network_bytes if shaped is None else network.loopback_bytes() - before
        near_steps.check(_held(near))
        far_steps.check(_held(*replicas))
    link = "at 1 Gbit/s, shaped" if shaped else "over loopback, NOT shaped"
    return [
        Row(f"an engine's pause {link}, asynchronous", far_pause, "its pause beside a rank", near_pause, 1.5),
        Row("sent to 4 replicas on one host", sent / 1e6, "the checkpoint", total_bytes(sets[0]) / 1e6, 1.1, "MB"),
    ]


def _against_sidecars(options: Options) -> list[Row]:
    """Rank 0 trains, and is also a job of its own. The other two are sidecars, of which the first has their engine."""
    torch.set_num_threads(1)
    found = []
    with ExitStack() as stack:
        job = stack.enter_context(ParameterServer(device="cpu"))
        alone = stack.enter_context(ParameterServer(rank=0, world_size=1, device="cpu"))
        engines = [stack.enter_context(_engine(options, 2))] if job.rank < 2 else []
        sets = [] if job.rank else _two_sets(options)
        own_steps, job_steps = _Steps(sets), _Steps(sets)

        def without() -> None:
            if job.rank == 0:
                alone.publish(*own_steps.next(), engines)

        def with_sidecars() -> None:
            job.publish(*job_steps.next(), engines if job.rank else [])

        for route, where in (("auto", "on one host"), ("streamed", "as across hosts")):
            os.environ["PS_ROUTE"] = route
            for _ in range(2):  # Until the pools have all their arenas.
                without()
                with_sidecars()
            ours, theirs = best_of(options.repeats, without, with_sidecars, before=job.store_based_barrier)
            found.append(Row(f"one rank to two workers, {where}", ours, "with two sidecars", theirs, 1))
        job.init_process_group()
        held: list[list[int]] = [[]] * 3
        torch.distributed.all_gather_object(held, _held(*engines))
        if job.rank == 0:
            own_steps.check(held[0] + held[1])
    return found
