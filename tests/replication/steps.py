"""Training steps in miniature, and the calls that the tests make again and again."""

import itertools
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.replication.transfer import Transfer
from checkpoint_engine.transports.choosing import Published
from checkpoint_engine.transports.needs import Choice
from tests.support.tensors import fingerprints, noise


def stepped(tensors, fraction=0.01, seed=0):
    """New tensors, in which about a fraction of the elements have other random bits."""
    generator, result = torch.Generator().manual_seed(seed), {}
    for index, (name, tensor) in enumerate(tensors.items()):
        result[name] = tensor.clone()
        if tensor.numel():
            raw = result[name].view(-1).view(torch.uint8).view(-1, tensor.itemsize)
            other = noise((len(raw), 1), tensor.dtype, seed * 1009 + index + 7)
            chosen = torch.rand(len(raw), generator=generator) < fraction
            raw[chosen] = other.view(torch.uint8)[chosen]
    return result


def offer(ps, name, tensors, **options):
    ps.register_checkpoint(name, named_tensors=tensors, **options)
    ps.gather_metas(name)
    return ps.get_metas()


def metas_of(job):
    return job.ranks[0].run(lambda state: state.ps.get_metas())


def fetch(state, *args, **kwargs):
    return state.ps.fetch(*args, **kwargs)


def leases(ps):
    return len(ps._runtime.replicator._server._leases)


@contextmanager
def midway(action, batch=2):
    """Within, a fetch in this process calls `action(transfer)` before it takes its nth batch. It must get that far."""
    original, calls = Transfer._take, itertools.count(1)

    def take(*args):
        if next(calls) == batch:
            action(args[0])
        return original(*args)

    with mock.patch.object(Transfer, "_take", take):
        try:
            yield
        finally:
            assert next(calls) > batch, "the fault did not fire"


def is_blank(ps):
    """Whether nothing is left of failed fetches."""
    return not ps._runtime.registry.entries


def opened(metas):
    return closing(Published(Metas.parse(metas), CpuDevice(), SimpleNamespace(timeout_s=60, progress=lambda: None)))


def loaded(published, want=None):
    weights = {}
    choice = Choice(want and Want.of(published.catalogue, want))
    published.load(choice, lambda bucket: weights.update(fingerprints(dict(bucket.weights()))))
    return weights
