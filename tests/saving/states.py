"""Nested state, and its exact comparison."""

import pytest
import torch

from checkpoint_engine import Piece, read_checkpoint
from checkpoint_engine.sources import nesting
from tests.support.actors import WAIT_S
from tests.support.tensors import fingerprints, model, noise


def slow(*values):
    """A case of a parametrised test that the quick suite leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def training_state(seed=0):
    return {
        "model": model(seed, 4),
        "optimizer": {
            "state": {"w0": {"step": torch.tensor(3.0), "moment": noise((64, 33), seed=seed)}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None}],
        },
        "history": [noise((2,), torch.int64, seed), {"loss": float("inf")}],
        "empty": torch.empty(0, 3),
        "epoch": 7 + seed,
    }


def flat(state):
    return fingerprints({name: value for name, value in nesting.walk(state) if isinstance(value, torch.Tensor)})


def exact(state):
    """Equal exactly if nesting, values and bits are."""
    return nesting.outline(state, "", lambda name, tensor: repr(fingerprints({"": tensor})))


def hold(ps, name, state, **options):
    ps.register_checkpoint(name, named_tensors=state, **options)
    ps.gather_metas(name)
    return name


def saved(ps, name, folder, **options):
    return ps.save(name, folder, **options).result(WAIT_S)


def on_disk(folder):
    return exact(read_checkpoint(folder)[0])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stepped(tensors, every=50):
    """With a few elements changed."""
    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in changed.values():
        if tensor.numel():
            tensor.reshape(-1).view(torch.uint8)[:: every * tensor.itemsize] ^= 1
    return changed


def pieces(tensors, dim, rank, world_size):
    def piece(tensor):
        low, high = (tensor.shape[dim] * r // world_size for r in (rank, rank + 1))
        return Piece(tensor.narrow(dim, low, high - low), [low * (d == dim) for d in range(tensor.ndim)], tensor.shape)

    return {name: piece(tensor) for name, tensor in tensors.items()}
