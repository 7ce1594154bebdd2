"""What the tests of trainers' models share."""

from unittest.mock import patch

import torch.distributed as dist

from tests.support import trainers


def saved(model):
    """transformers would let only the first rank write."""
    with patch.object(dist, "is_initialized", lambda: False):
        return trainers.saved(model)
