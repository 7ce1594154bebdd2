"""Checkpoints with parts left out, and a worker's refusal of them."""

import pytest

from checkpoint_engine.errors import CheckpointEngineError


def refusal(ps, worker, tensors, **options):
    before = worker.weights()
    with pytest.raises(CheckpointEngineError) as caught:
        ps.publish("refused", tensors, worker.req_func, **options)
    assert set(caught.value.workers.values()) == {"untouched"}
    assert worker.weights() == before
    return str(caught.value)


def without(tensors, *parts):
    return {name: tensor for name, tensor in tensors.items() if not any(part in name for part in parts)}
