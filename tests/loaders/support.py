"""What the tests of `receive_into` share."""

import torch
from torch import nn

from checkpoint_engine import receive_into


def network(seed):
    torch.manual_seed(seed)
    module = nn.ModuleDict(
        {"embed": nn.Embedding(9, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 9, bias=False)}
    )
    module.head.weight = module.embed.weight
    module.norm(torch.randn(5, 4))
    return module


def publish(ps, source, target, only=None, check_finite=True, **options):
    received = []
    ps.publish(
        "a",
        source,
        lambda paths: received.append(receive_into(target, paths[0][1], **options)),
        keep=1,
        only=only,
        check_finite=check_finite,
    )
    return received[0]
