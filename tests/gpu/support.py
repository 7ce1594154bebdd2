"""What the tests of `publish` on a GPU share."""

import torch

from tests.support.jobs import load

DELAYED = {"CUDA_STUB_LAG_US": "2000"}


def publish(state, source, name="a", want=None, **options):
    """The fingerprints of what this rank's worker got."""
    got = {}

    def req_func(paths):
        got.update(state.worker.run(lambda _, address: load(address, want=want), paths[state.rank][1]))

    state.ps.publish(name, source, req_func, **options)
    return got


def on(device, tensors):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def numbers(*shape, seed=0):
    """No NaNs, whose bits a cast on a GPU need not keep as one on the CPU does."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
