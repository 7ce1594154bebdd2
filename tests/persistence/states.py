"""Nested state, and its exact comparison."""

import torch

from checkpoint_engine.sources import nesting
from tests.support.tensors import fingerprints, model, noise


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
