"""Register and update on the CPU. Every process, the baselines' too, copies on one thread."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
import zmq
from torch import Tensor

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, resident_bytes
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled, qwen, tiny_tensors, total_bytes
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer

_COPY = "one plain copy"


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(1, _large_model, options)[0]
    yield from run_ranks(2, _large_model, options)[0]
    yield from run_ranks(2, _many_tensors, options)[0]
    yield from run_ranks(2, _fixed_cost, options)[0]


def plain_copy(tensors: Mapping[str, Tensor]) -> Callable[[], None]:
    pairs = [(torch.zeros_like(tensor), tensor) for tensor in tensors.values()]

    def copy() -> None:
        for target, source in pairs:
            target.copy_(source)

    return copy


def _large_model(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    shapes = qwen(options.scale)
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        tensors = filled(shapes, 1)
        copy_here, alone = plain_copy(tensors), ps.world_size == 1
        copy = copy_here if ps.rank == 0 else lambda: None  # While all else is idle.
        ranks = "1 rank" if alone else f"{ps.world_size} ranks"

        def register() -> None:
            ps.register_checkpoint("bench", named_tensors=tensors, use_shared_memory_pool=True, replicated=True)

        def again() -> None:
            ps.unregister_checkpoint("bench")
            register()

        def measure(route: str, *baselines: Callable[[], object]) -> list[float]:
            os.environ["PS_ROUTE"] = route
            update = lambda: ps.update("bench", asking(worker, ps.rank))  # noqa: E731
            times = best_of(options.repeats, update, copy, *baselines, before=ps.store_based_barrier)
            worker.call("check", 1)
            return times

        before, found = resident_bytes(), []
        register()
        if alone:
            registering, copying = best_of(options.repeats, again, copy)
            held = (resident_bytes() - before) / 1e6
            found.append(Row("register into a warm pool", registering, _COPY, copying, 1.5))
            found.append(Row("host memory of the pool", held, "the checkpoint", total_bytes(tensors) / 1e6, 1.05, "MB"))
        ps.gather_metas("bench")

        def copy_on_all() -> None:
            copy_here()
            ps.store_based_barrier()

        updating, copying, together = measure("direct", copy_on_all)
        found.append(Row(f"update, direct, {ranks}", updating, _COPY, copying, 1.3))
        if not alone:  # Workers share the memory's bandwidth, which may not be enough for two.
            found.append(Row(f"update, direct, {ranks}", updating, "a plain copy on each rank at once", together))
        else:
            updating, copying = measure("streamed")
            return [*found, Row(f"update, streamed, {ranks}", updating, _COPY, copying, 2.3)]

        ps.init_process_group()
        flat = torch.ones(total_bytes(tensors), dtype=torch.uint8)
        updating, copying, broadcasting = measure("streamed", lambda: dist.broadcast(flat, 0))
        baseline = "a gloo broadcast and a copy"
        return [*found, Row(f"update, streamed, {ranks}", updating, baseline, broadcasting + copying, 1.3)]


def _many_tensors(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    os.environ["PS_ROUTE"] = "auto"
    shapes = tiny_tensors(options.scale)
    with Child(Worker, shapes) as worker, ParameterServer(device="cpu") as ps:
        tensors = filled(shapes, 1)
        mine = dict(list(tensors.items())[len(tensors) * ps.rank // 2 : len(tensors) * (ps.rank + 1) // 2])

        def step() -> None:
            ps.register_checkpoint("bench", named_tensors=mine, use_shared_memory_pool=True)
            ps.gather_metas("bench")
            ps.update("bench", asking(worker, ps.rank))
            ps.unregister_checkpoint("bench")

        stepping, copying = best_of(
            options.repeats, step, plain_copy(tensors if ps.rank == 0 else {}), before=ps.store_based_barrier
        )
        worker.call("check", 1)
    name = f"{len(shapes):,} tiny tensors, 2 ranks: register, gather, update"
    return [Row(name, stepping, "a Python loop of copy_", copying, 6)]


def _fixed_cost(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    shapes, calls = {"weight": (4,)}, 20 * options.repeats
    with Child(Worker, shapes) as worker, Child(_Echo) as echo, ParameterServer(device="cpu") as ps:
        ps.init_process_group()
        ps.register_checkpoint("bench", named_tensors=filled(shapes, 1), replicated=True)
        ps.gather_metas("bench")
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(echo.call("bind"))
            echo.start("serve", calls * (options.repeats + 1))

            def updates() -> None:
                for _ in range(calls):
                    ps.update("bench", asking(worker, ps.rank))

            def bare() -> None:
                for _ in range(calls):
                    dist.barrier()
                    socket.send(b"")
                    socket.recv()

            updating, waiting = best_of(options.repeats, updates, bare, before=ps.store_based_barrier)
        echo.result()
        worker.call("check", 1)
    baseline = "a gloo barrier and a ZeroMQ round trip"
    return [
        Row("update of one tiny tensor, 2 ranks", 1e3 * updating / calls, baseline, 1e3 * waiting / calls, 20, "ms")
    ]


class _Echo:
    def bind(self) -> str:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        endpoint = f"ipc://@checkpoint-engine-bench-{secrets.token_hex(8)}"
        self._socket.bind(endpoint)
        return endpoint

    def serve(self, count: int) -> None:
        for _ in range(count):
            self._socket.send_multipart(self._socket.recv_multipart())
