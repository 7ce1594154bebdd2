"""The host time that it takes to keep owners and readers in step, measured with the real code and real sockets."""

import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
import zmq

from checkpoint_engine.base.sockets import Dealer, Router, free_port
from checkpoint_engine.cli.bench.measuring import best_of
from checkpoint_engine.cli.launch import run_ranks
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.cluster.identity import identify
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.nixl import Agent
from checkpoint_engine.transports.pull.messages import Progress, Ready
from checkpoint_engine.transports.pull.pacing import ALONE, _Counts
from checkpoint_engine.update.messages import Letter

_ROUNDS = 50
_UPKEEP_S = 3.0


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


class Rounds(NamedTuple):
    """The CPU time of rank 0 and of its referee's thread."""

    seconds: float  # For one round.
    upkeep: float  # The share of all time that goes to the ranks' heartbeats, however many rounds they take.


def rounds(ranks: int) -> Rounds:
    """The other ranks are threads of one process, which makes a round last far longer than a real one.

    Heartbeats go by the clock, so they are measured first by themselves, and then stopped for the rounds.
    """
    return Rounds(*run_ranks(2, _take_rounds_as_process, ranks, free_port())[0])


def _take_rounds_as_process(ranks: int, port: int) -> tuple[float, float]:
    own = [0] if os.environ["RANK"] == "0" else range(1, ranks)
    with ThreadPoolExecutor(len(own)) as pool:
        return max(pool.map(lambda rank: _take_rounds(rank, ranks, port), own))


def _take_rounds(rank: int, ranks: int, port: int) -> tuple[float, float]:
    cluster = Cluster(CpuDevice(), *identify(rank, ranks, "127.0.0.1", port), 60)
    with closing(cluster), cluster.call("rounds", None) as call:
        threads = [threading.current_thread(), *(t for t in threading.enumerate() if t.name.endswith("-hub"))]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]

        def cpu_s() -> float:
            return sum(map(time.clock_gettime, clocks))

        call.barrier()
        start, end = cpu_s(), time.monotonic() + _UPKEEP_S
        call.wait(lambda: time.monotonic() >= end)
        upkeep = (cpu_s() - start) / _UPKEEP_S
        call._next_tick = math.inf
        call.barrier()
        start = cpu_s()
        for step in range(_ROUNDS):
            call.exchange(_Counts(packed=step, groups={} if rank else {ALONE: (step, step)}, lost=[]))
        seconds = (cpu_s() - start) / _ROUNDS
        call.barrier()
    return seconds, upkeep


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
