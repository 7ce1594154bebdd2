"""The host time that it takes to keep owners and readers in step, measured with the real code and real sockets."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch
import zmq

from checkpoint_engine import ParameterServer
from checkpoint_engine.base.sockets import Dealer, Router, free_port
from checkpoint_engine.cli.bench.measuring import best_of
from checkpoint_engine.devices.nixl import Agent
from checkpoint_engine.transports.pull.messages import Progress, Ready
from checkpoint_engine.transports.pull.pacing import ALONE, _Counts
from checkpoint_engine.update.messages import Letter

_ROUNDS = 50


def read_s() -> float:
    """Starting one small read through NIXL and seeing it done."""
    ours, theirs = torch.zeros(2, 64, dtype=torch.uint8)
    with closing(Agent([ours])) as reader, closing(Agent([theirs])) as owner:
        read = reader.prepare(owner.contact, *np.array([[theirs.data_ptr()], [ours.data_ptr()], [64]]))

        def read_many() -> None:
            for _ in range(1000):
                read.start()
                while not read.is_done():
                    pass

        return best_of(4, read_many)[0] / 1000


def round_s(ranks: int) -> float:
    """The CPU time of rank 0 and of its referee's thread for one round. The ranks are threads of this process."""
    port = free_port()

    def take_rounds(rank: int) -> float:
        with ParameterServer(rank=rank, world_size=ranks, master_port=port, device="cpu") as ps:
            (referee,) = (thread for thread in threading.enumerate() if thread.name.endswith("-hub"))
            clock = time.pthread_getcpuclockid(referee.ident)
            with ps._runtime.cluster.call("rounds", None) as call:
                call.barrier()
                start = time.thread_time() + time.clock_gettime(clock)
                for step in range(_ROUNDS):
                    call.exchange(_Counts(packed=step, groups={} if rank else {ALONE: (step, step)}, lost=[]))
                seconds = time.thread_time() + time.clock_gettime(clock) - start
                call.barrier()
        return seconds / _ROUNDS

    with ThreadPoolExecutor(ranks) as pool:
        return next(iter(list(pool.map(take_rounds, range(ranks)))))


def messages_s(workers: int) -> float:
    """A rank's CPU time for one step's messages with its workers: one to each, and two from each."""
    with zmq.Context() as context, closing(Router(context)) as router:
        endpoint = f"tcp://127.0.0.1:{router.socket.bind_to_random_port('tcp://127.0.0.1')}"
        with closing(Dealer(context, endpoint)) as worker:
            for _ in range(2 * workers):
                worker.send(Letter.frames_of(Progress(shares_read=1, read=1, idle_after=None)))
            start = time.thread_time()
            for number in range(2 * workers):
                identity, kind, body = router.socket.recv_multipart()
                Letter(kind, body, []).read(Progress)
                if number % 2:
                    router.send(identity, Letter.frames_of(Ready(packed=1, shares_read=1, read=1, lost=[])))
            return time.thread_time() - start
