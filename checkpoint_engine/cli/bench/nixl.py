"""An engine's pause over NIXL, against a bare read of as many bytes.

Rank 0 is the trainer, and rank 1 the worker. Alone, the suite starts both on this host. Under torchrun with one
process on each of two hosts, it measures the link between those. It uses the GPUs if there are any.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine import devices
from checkpoint_engine.cli.bench.measuring import Options, Row
from checkpoint_engine.cli.bench.piped_engine import PipedEngine
from checkpoint_engine.cli.bench.workloads import digest, qwen, random_weights, total_bytes
from checkpoint_engine.cli.launch import run_ranks
from checkpoint_engine.devices import host, nixl
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError, VerificationError
from checkpoint_engine.layout.wants import Regions, Want
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver

_SLICES = 8


def rows(options: Options) -> Iterator[Row]:
    if os.environ.get("WORLD_SIZE", "2") != "2":
        raise UsageError("this suite takes two processes: the trainer's and the worker's")
    yield from _rank(options) if "RANK" in os.environ else run_ranks(2, _rank, options)[0]


def _rank(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    os.environ["PS_TRANSPORT"] = "nixl"
    index = int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count())
    device = devices.for_rank(f"cuda:{index}" if torch.cuda.is_available() else "cpu", 0, None)
    with ParameterServer(device="cpu") as both:
        dist.init_process_group("gloo")
        try:
            if both.rank == 1:
                _Worker(device, options).serve()
                return []
            os.environ.setdefault("PS_SERVE_ADDRESS", both._runtime.cluster.members[0].address)
            return _train(device, options)
        finally:
            dist.destroy_process_group()


def _receive(rank: int) -> Any:
    box = [None]
    dist.recv_object_list(box, rank)
    return box[0]


def _bare_memory(device: Device, nbytes: int) -> Tensor:
    """Allocate the same kind of memory as the transport uses for its rings."""
    on_cpu = device.torch_device.type == "cpu"
    memory = host.in_huge_pages(nbytes) if on_cpu else device.allocate(nbytes).memory
    memory.fill_(1)
    device.callers_stream().finish()
    return memory


class _Worker:
    """Rank 1. It runs the methods that rank 0 names."""

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self._shapes, self._receiver = device, qwen(options.scale), Receiver()
        on = device.torch_device
        self._weights = {k: torch.zeros(shape, dtype=torch.bfloat16, device=on) for k, shape in self._shapes.items()}
        self._memory = _bare_memory(device, total_bytes(self._weights))
        self._agent = nixl.Agent([self._memory])

    def serve(self) -> None:
        with closing(self._agent):
            while request := _receive(0):
                dist.send_object_list([getattr(self, request[0])(*request[1:])], 0)

    def read_bare(self, agent: nixl.Contact, address: int) -> float:
        read = self._agent.prepare(agent, *np.array([[address], [self._memory.data_ptr()], [len(self._memory)]]))
        start = time.perf_counter()
        read.start()
        while not read.is_done():
            pass
        return time.perf_counter() - start

    def choose(self, in_columns: bool, loads: bool) -> None:
        """With `in_columns`, it wants each matrix as the column slices of all workers of an engine."""
        self._loads, self._choices = loads, dict[str, Choice]()
        self._wanted: dict[str, Regions] = {
            name: [(slice(None), slice(shape[1] * n // _SLICES, shape[1] * (n + 1) // _SLICES)) for n in range(_SLICES)]
            if in_columns and len(shape) == 2
            else None
            for name, shape in self._shapes.items()
        }

    def answer(self, address: str) -> None:
        def choose(catalogue: Any, only: Any) -> Choice:
            if catalogue.key not in self._choices:
                self._choices[catalogue.key] = Choice(Want.of(catalogue, self._wanted))
            return self._choices[catalogue.key]

        self._receiver.receive(address, self._device.torch_device.index, Loader(choose, self._load, None))

    def _load(self, bucket: Bucket) -> None:
        if self._loads:
            for (name, tensor), start in zip(bucket.weights(), bucket.starts().tolist(), strict=True):
                region = tuple(slice(low, low + length) for low, length in zip(start, tensor.shape, strict=False))
                self._weights[name][region].copy_(tensor)

    def take_digest(self) -> int:
        """Return a digest of the weights, and clear them for the next updates."""
        found = digest({name: tensor.cpu() for name, tensor in self._weights.items()})
        torch._foreach_zero_(list(self._weights.values()))
        return found


class _Peer:
    """Rank 1, as a `PipedEngine` calls a worker."""

    def start(self, method: str, *args: object) -> None:
        dist.send_object_list([(method, *args)], 1)

    def result(self) -> Any:
        return _receive(1)

    def call(self, method: str, *args: object) -> Any:
        self.start(method, *args)
        return self.result()


def _train(device: Device, options: Options) -> list[Row]:
    weights, worker, found = random_weights(options.scale), _Peer(), []
    expected, weights = digest(weights), {name: tensor.to(device.torch_device) for name, tensor in weights.items()}
    memory, engine = _bare_memory(device, total_bytes(weights)), PipedEngine([worker], elsewhere=True)
    with (
        closing(nixl.Agent([memory])) as agent,
        ParameterServer(rank=0, world_size=1, device=device.torch_device) as ps,
    ):
        for loads in False, True:
            for in_columns in False, True:
                worker.call("choose", in_columns, loads)
                turns = [
                    (
                        ps.publish("step", weights, engine, keep=0).pause_seconds,
                        worker.call("read_bare", agent.contact, memory.data_ptr()),
                    )
                    for _ in range(options.repeats + 1)
                ]
                if loads and worker.call("take_digest") != expected:
                    raise VerificationError("the benchmark's worker did not get the weights")
                ours, bare = map(min, zip(*turns[1:], strict=True))
                what = f"{len(memory) / 1e9:.2g} GB over NIXL, {'in column slices' if in_columns else 'whole'}"
                name, target = (f"{what}, and loaded", None) if loads else (what, 0.8)
                found.append(Row(name, ours, "a bare NIXL read", bare, target, higher_is_better=True))
    dist.send_object_list([None], 1)
    return found
