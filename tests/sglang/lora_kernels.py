"""What SGLang's LoRA needs to run on the CPU: its backend in plain torch asks for pinned memory, which needs a GPU."""

from functools import wraps

import torch


def install():
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    for name in ("tensor", "zeros"):
        setattr(torch, name, _unpinned(getattr(torch, name)))


def _unpinned(make):
    @wraps(make)
    def unpinned(*args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    return unpinned
