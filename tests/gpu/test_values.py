"""Values are looked at on the GPU where they lie."""

from math import inf, nan

import pytest
import torch

from checkpoint_engine.devices import for_rank
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.flaws import flaws_of_tensors
from tests import cuda_stub
from tests.gpu.support import DELAYED, on, publish
from tests.support.tensors import fingerprints, model, noise


def sound(count=12):
    large = {"large": noise((1100, 1000)), "fp8": noise((2100, 2100), torch.float8_e4m3fn)}
    return model(count=count) | large | {"small fp8": noise((4, 4), torch.float8_e4m3fn)}


@pytest.mark.parametrize("keep", [0, 2])
def test_flaws_are_refused_and_a_mask_is_not(rig, keep):
    device = rig.device

    def run(state):
        tensors = sound() | {"causal": torch.full((4, 4), -inf).triu(1)}
        assert publish(state, on(device, tensors), keep=keep) == fingerprints(tensors)
        for name in ("w7", "large", "fp8", "small fp8"):
            flawed = tensors[name].clone()
            flawed[-1, -1] = nan
            with pytest.raises(SourceError, match=rf": '{name}' has 1 NaN\."):
                publish(state, on(device, tensors | {name: flawed}), name="b", keep=keep)

    rig.job(1, DELAYED).each(run)


def test_waits_and_downloads_do_not_grow_with_the_tensors(rig):
    if not cuda_stub.ACTIVE:
        pytest.skip("only the stub counts")
    device = rig.device

    def run(state, count):
        source = TensorSource(Holdings(), Options(), Replicas(0, 1))
        source.place_all(on(device, sound(count)))
        cuda_stub.take_counts()
        assert flaws_of_tensors(source, (), for_rank(device, 0, None).callers_stream(), int) == ({}, set())
        counts = cuda_stub.take_counts()
        return counts["stream_syncs"] + counts["device_syncs"], counts["d2h_bytes"]

    job = rig.job(1)
    (few,), (many,) = job.each(run, 12), job.each(run, 600)
    assert few == many and many[1] < 100
