"""Ranks and workers in processes of their own, and the same in one process."""

import socket
from contextlib import suppress
from functools import cache
from itertools import cycle

from checkpoint_engine import ParameterServer, update_weights_from_ipc
from tests.support.tensors import fingerprints

_BLOCK = 2000


@cache
def _ports():
    """A block of ports that no other run of the tests has, and the socket whose name says so."""
    claim = socket.socket(socket.AF_UNIX)
    for first in range(10_000, 32_000, _BLOCK):
        with suppress(OSError):
            claim.bind(f"\0checkpoint-engine-test-ports-{first}")
            return cycle(range(first, first + _BLOCK, 2)), claim
    raise AssertionError("too many runs of the tests at once")


def free_port(count=1):
    """The first of one or two free ports in a row, not used lately, and below those that the kernel hands out."""
    while True:
        first = next(_ports()[0])
        with suppress(OSError):
            for port in range(first, first + count):
                with socket.socket() as probe:  # Without SO_REUSEADDR, so that a lingering connection counts.
                    probe.bind(("127.0.0.1", port))
            return first


def bucket_setting(nbytes):
    return {"PS_MAX_BUCKET_SIZE_GB": repr(nbytes / 2**30)}


def load(address, **options):
    """Take an update. Returns the fingerprints of what came, and checks that nothing came twice."""
    got = {}

    def run(weights):
        assert len(dict(weights)) == len(weights)
        assert got.keys().isdisjoint(dict(weights))
        got.update(fingerprints(weights))

    update_weights_from_ipc(None, address, None, run=run, **options)
    return got


def delivered(ps, name, want=None, **options):
    """What a worker on a thread of this process gets from `ps`."""
    got = {}
    ps.update(name, lambda paths: got.update(load(paths[ps.rank][1], want=want)), **options)
    return got


def one_gpu_env(rank):
    """Lets several NCCL ranks share one GPU, by posing as different hosts."""
    return {
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
    }


class Job:
    """In each rank's `state` are `rank`, `ps` and `worker`, its worker's actor.

    `prepare(state)` runs first in every process, to put test devices in place.
    """

    def __init__(self, actors, size, route="auto", env=None, device="cpu", prepare=None, workers=None, **options):
        env = {"PS_ROUTE": route, **(env or {})}
        extra = one_gpu_env if device != "cpu" else lambda rank: {}
        self.ranks = [actors.start({**env, **extra(rank)}) for rank in range(size)]
        self.workers = workers or [actors.start(env) for _ in range(size)]
        for actor in self.ranks + self.workers if prepare else ():
            actor.run(prepare)
        port = free_port()

        def create(state, rank, worker):
            state.rank, state.worker = rank, worker
            state.ps = ParameterServer(
                rank=rank, world_size=size, master_port=port, device=device, timeout=60, **options
            )

        for reply in [actor.submit(create, rank, self.workers[rank]) for rank, actor in enumerate(self.ranks)]:
            reply.result()

    def outcomes(self, function, *args, **kwargs):
        """Run on all ranks at once. A (value, error) pair for each."""
        return [reply.outcome() for reply in [actor.submit(function, *args, **kwargs) for actor in self.ranks]]

    def each(self, function, *args, **kwargs):
        outcomes = self.outcomes(function, *args, **kwargs)
        for _, error in outcomes:
            if error is not None:
                raise error
        return [value for value, _ in outcomes]

    def errors(self, function, *args, **kwargs):
        return [error for _, error in self.outcomes(function, *args, **kwargs)]

    def register(self, name, tensors_of_rank, **options):
        """Register and gather."""

        def register(state):
            state.ps.register_checkpoint(name, named_tensors=tensors_of_rank(state.rank), **options)
            state.ps.gather_metas(name)

        self.each(register)

    def update(self, name, wants=None, **options):
        """The fingerprints that each rank's worker got, or None. The ranks' reports are left in `reports`."""
        results = self.each(update, name, wants, **options)
        self.reports = [report for _, report in results]
        return [got for got, _ in results]


def update(state, name, wants=None, **options):
    got = []

    def req_func(paths):
        want = wants[state.rank] if wants else None
        got.append(state.worker.run(lambda _, address: load(address, want=want), paths[state.rank][1]))

    report = state.ps.update(name, req_func, **options)
    return got[0] if got else None, report
