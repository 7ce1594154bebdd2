"""Remote workers over TCP: the time of a step against a bare socket, and the bytes that cross between hosts."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.cli.bench import network
from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, in_own_process
from checkpoint_engine.cli.bench.piped_engine import Piped, PipedEngine
from checkpoint_engine.cli.bench.workloads import Shapes, Worker, digest, qwen, random_weights, total_bytes
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.devices.host import SharedMemory
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.ps import ParameterServer

logger = logging.getLogger(__name__)

_WAIT_S = 600
_TP, _HOSTS = 8, 4
_ENV = {"PS_TRANSPORT": "zmq", "PS_ROUTE": "streamed", "PS_SERVE_ADDRESS": ""}  # Workers map nothing of the trainer's.

Tensors = dict[str, Tensor]
Slices = Mapping[str, tuple[slice, ...]]


def rows(options: Options) -> Iterator[Row]:
    for measure in (_loopback, _slow_link, _between_hosts):
        yield from in_own_process(measure, options)


def _around_a_step(scale: float) -> tuple[list[Tensors], float]:
    """The bf16 weights before and after a step of AdamW on fp32 master weights, and the share of them that changed.

    The weights are those of a new model, and the gradients are random.
    """
    before, after, changed = {}, {}, 0
    torch.manual_seed(0)
    for name, shape in qwen(scale).items():
        master = torch.nn.Parameter(torch.empty(shape).normal_(0, 0.02))
        before[name], master.grad = master.detach().bfloat16(), torch.randn(shape)
        torch.optim.AdamW([master], lr=1e-6).step()
        after[name] = master.detach().bfloat16()
        changed += int((before[name] != after[name]).sum())
    return [before, after], 2 * changed / total_bytes(after)


class _Trainer:
    """It publishes two versions in turn."""

    def __init__(self, versions: list[Tensors], stack: ExitStack, **env: str) -> None:
        os.environ.update(_ENV | env)
        torch.set_num_threads(1)
        self.ps = stack.enter_context(ParameterServer(device="cpu"))
        self._versions, self._steps = versions, 0

    @property
    def weights(self) -> Tensors:
        return self._versions[self._steps % 2]

    def publish(self, *engines: PipedEngine) -> float:
        """Returns the time from the snapshot until the workers have all bytes, verified, on their own hosts."""
        self._steps += 1
        report = self.ps.publish_async(str(self._steps), self.weights, list(engines)).result()
        return report.stages["stage"] if engines else 0.0

    def check(self, worker: Piped, slices: Slices | None = None) -> None:
        due = {name: self.weights[name][where].contiguous() for name, where in slices.items()} if slices else None
        if worker.call("digest") != digest(due or self.weights):
            raise VerificationError("the benchmark's worker did not get the last version")


class _Receiver:
    """The other end of the baselines."""

    def __init__(self, network_of: int | None) -> None:
        if network_of is not None:
            network.enter(network_of)
        os.environ.update(_ENV)
        self._memory, self._ps, self._base = SharedMemory(), ParameterServer(device="cpu"), None

    def stream(self, port: int, nbytes: int) -> None:
        self._memory.grow(nbytes)
        left = self._memory.memory.numpy().data[:nbytes]
        with socket.create_connection(("127.0.0.1", port)) as connection:
            while left and (count := connection.recv_into(left)):
                left = left[count:]

    def follow(self, metas: dict[str, Any]) -> float:
        report = self._ps.fetch(metas["version"], metas, self._base)
        if self._base is not None:
            self._ps.unregister_checkpoint(self._base)
        self._base = metas["version"]
        return report.seconds


def _bare_socket(receiver: Child, memory: SharedMemory, nbytes: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(_WAIT_S)
        receiver.start("stream", listener.getsockname()[1], nbytes)
        with listener.accept()[0] as connection:
            connection.sendall(memory.memory.numpy().data[:nbytes])
        receiver.result()


def _loopback(options: Options) -> Iterator[Row]:
    versions, changed = _around_a_step(options.scale)
    with ExitStack() as stack:
        trainer, nbytes = _Trainer(versions, stack), total_bytes(versions[0])
        engine = PipedEngine([stack.enter_context(Child(Worker, qwen(options.scale)))])
        receiver, memory = stack.enter_context(Child(_Receiver, None)), stack.enter_context(closing(SharedMemory()))
        memory.grow(nbytes)
        memory.memory.fill_(1)
        steps = [trainer.publish(engine)]  # The pool's two arenas and the mirror are new in the first two steps.
        runs = lambda: steps.append(trainer.publish(engine)), lambda: _bare_socket(receiver, memory, nbytes)
        _, bare = best_of(options.repeats, *runs)
        trainer.check(engine.workers[0])
    yield Row(f"a step on loopback, AdamW, {changed:.1%} changed", min(steps[2:]), "a bare TCP stream", bare, 1)


def _slow_link(options: Options) -> Iterator[Row]:
    """`fetch` always takes a delta, so it shows what a worker would lose by choosing wrongly."""
    if not network.shape_own():
        logger.warning("leaving out the step at 1 Gbit/s: it needs a network namespace, ip and tc")
        return
    versions, changed = _around_a_step(options.scale)
    with ExitStack() as stack:
        trainer = _Trainer(versions, stack)
        engine = PipedEngine([stack.enter_context(Child(Worker, qwen(options.scale), "cpu", os.getpid()))])
        receiver = stack.enter_context(Child(_Receiver, os.getpid()))
        whole, *steps = (trainer.publish(engine) for _ in range(options.repeats + 2))
        trainer.check(engine.workers[0])
        fetches = []
        for _ in range(options.repeats + 2):  # Versions of their own, of which the source has encoded nothing.
            trainer.publish()
            fetches.append(receiver.call("follow", trainer.ps.get_metas()))
    name = f"a step at 1 Gbit/s, shaped, {changed:.1%} changed"
    yield Row(name, min(steps[1:]), "the checkpoint whole", whole, higher_is_better=True)
    yield Row(name, min(steps[1:]), "a fetch of the same delta", min(fetches[2:]), 1)


def _slices(shapes: Shapes, rank: int) -> Slices:
    """As tensor parallelism cuts Qwen: by columns where a layer's output is summed, and norms not at all."""
    found = {}
    for name, shape in shapes.items():
        dim = int("o_proj" in name or "down_proj" in name)
        where = slice(None) if "norm" in name else slice(shape[dim] * rank // _TP, shape[dim] * (rank + 1) // _TP)
        found[name] = (slice(None), where) if dim else (where,)
    return found


def _between_hosts(options: Options) -> Iterator[Row]:
    """Every step changes every weight. Bytes are counted on the hosts' interfaces, with the packets' headers."""
    with ExitStack() as stack:
        if (hosts := network.switched_hosts(_HOSTS, stack)) is None:
            logger.warning("leaving out the bytes between hosts: they need network namespaces and ip")
            return
        versions, shapes = [random_weights(options.scale, seed) for seed in range(2)], qwen(options.scale)
        trainer = _Trainer(versions, stack, PS_ROUTE="auto", PS_SERVE_ADDRESS=network.OWN_ADDRESS)

        with ExitStack() as workers:
            wants = [_slices(shapes, rank) for rank in range(_TP)]
            places = zip(wants, sorted(hosts * (_TP // _HOSTS)), strict=True)
            engine = PipedEngine([workers.enter_context(Child(Worker, shapes, "cpu", at, want)) for want, at in places])
            trainer.publish(engine)
            before = network.traffic("wire", hosts[0])
            trainer.publish(engine)
            received = network.traffic("wire", hosts[0]).received - before.received
            for worker, want in zip(engine.workers, wants, strict=True):
                trainer.check(worker, want)
        regions = {(name, repr(where)): where for want in wants[: _TP // _HOSTS] for name, where in want.items()}
        wanted = sum(trainer.weights[name][where].nbytes for (name, _), where in regions.items())
        yield Row("into a host with 2 workers of TP=8", received / 1e6, "what they want", wanted / 1e6, 1.05, "MB")

        replicas = [PipedEngine([stack.enter_context(Child(Worker, shapes, "cpu", host))]) for host in hosts]
        trainer.publish(*replicas)
        before = network.traffic("wire")
        trainer.publish(*replicas)
        sent, nbytes = network.traffic("wire").sent - before.sent, total_bytes(trainer.weights)
        for replica in replicas:
            trainer.check(replica.workers[0])
        yield Row("out of the trainer, to replicas on 4 hosts", sent / 1e6, "the checkpoint", nbytes / 1e6, 1.5, "MB")
