"""The fixed cost of a steady update."""

import secrets
from collections.abc import Iterator

import torch
import torch.distributed as dist
import zmq

from checkpoint_engine.cli.bench.measuring import Options, Row, best_of
from checkpoint_engine.cli.bench.workloads import Worker, asking, filled
from checkpoint_engine.cli.launch import Child, run_ranks
from checkpoint_engine.ps import ParameterServer


def rows(options: Options) -> Iterator[Row]:
    yield from run_ranks(2, _fixed_cost, options)[0]


def _fixed_cost(options: Options) -> list[Row]:
    torch.set_num_threads(1)
    shapes, calls = {"weight": (4,)}, 50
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
