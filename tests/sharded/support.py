"""What the tests of sharded tensors share."""

import torch
from torch.distributed.tensor import distribute_tensor

from checkpoint_engine import receive_into


def whole(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def place(state, tensor, placements):
    return distribute_tensor(tensor, state.meshes[len(placements)], placements, src_data_rank=None)


def into(state, target, **options):
    return lambda paths: receive_into(target, paths[state.rank][1], **options)
