"""What runs on each rank to compare a published model with a reference."""

from contextlib import contextmanager
from itertools import count

import torch.distributed as dist

from checkpoint_engine import ParameterServer
from tests.support.jobs import load
from tests.support.tensors import fingerprints

_steps = count()
_servers = []


def server():
    """This rank's, which lasts as long as its process."""
    if not _servers:
        _servers.append(ParameterServer(device="cpu", timeout=120))
    return _servers[0]


def next_name():
    return f"step-{next(_steps)}"


def worker(got):
    """A `req_func` whose worker, on a thread of this rank, notes the fingerprints of what it is given."""
    return lambda paths: got.update(load(paths[dist.get_rank()][1]))


def published(source, **options):
    got = {}
    server().publish(next_name(), source, worker(got), **options)
    return got


def assert_publishes(source, reference, **options):
    got, expected = published(source, **options), fingerprints(reference)
    assert got.keys() == expected.keys(), got.keys() ^ expected.keys()
    assert got == expected, [name for name in got if got[name] != expected[name]]


@contextmanager
def collectives():
    """Yields a list that at the end has the number of collectives in each of torch's groups that had any."""
    before, made = {group: group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map}, []
    yield made
    made += filter(None, (group._get_sequence_number_for_group() - number for group, number in before.items()))
