"""Trainers' models for real engines to serve, and adapters that those must refuse."""

import torch

from tests.support import trainers


def build(label, **changes):
    """With norms around 1, so that every layer shows in the answer."""
    model = trainers.build(label, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name and name.endswith("weight"):
            parameter.data += 1
    return model


def other_size():
    return trainers.adapted(build("llama", num_key_value_heads=1), {})


def on_a_head():
    model = build("llama")
    model.v_head = torch.nn.Linear(128, 8)
    return trainers.adapted(model, {"target_modules": ["q_proj", "v_head"]})
