"""Weights that are merged and quantised on the GPU as they are copied."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_engine import Piece
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.layout.holdings import Holdings
from checkpoint_engine.models import lora
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory import computed, fp8
from checkpoint_engine.sources.memory.tensors import TensorSource
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from tests.gpu.support import DELAYED, publish
from tests.support.tensors import fingerprints


def whole_numbers(*shape):
    """Their products and sums are exact, on any device and in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def pairs(device):
    """A weight with an adapter, in two pieces that meet within a block; merged, and also in FP8."""
    weight = whole_numbers(50, 40).bfloat16().to(device)
    delta = lora.Delta(whole_numbers(50, 4).to(device), whole_numbers(4, 40).to(device), 0.5, torch.float32)
    pieces = [Piece(weight[:21], (0, 0), weight.shape), Piece(weight[21:], (21, 0), weight.shape)]
    merged = Weight((50, 40), weight.dtype, pieces, weight.device).map(partial(lora.merged_piece, delta, None)).pieces
    wide, formats = TensorSource(Holdings(), Options(), Replicas(0, 1)), {"q": Fp8Format(16, 16, "_scale", True)}
    wide.place(("q", piece) for piece in merged)
    _, quantised = fp8.quantise(fp8.LocalTensor.all_of(wide), formats, lambda blob: [blob], lambda done: None)
    return [*(("w", piece) for piece in merged), *quantised]


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("trainer_on_gpu", [True, False])
def test_the_worker_and_the_snapshot_get_the_same_values(rig, tmp_path, keep, trainer_on_gpu):
    device, job = rig.device if trainer_on_gpu else "cpu", rig.job(1, DELAYED)

    def run(state):
        computed._GPU_TILE = computed._CPU_TILE = 300
        source, expected = pairs(device), {}
        for name, piece in source:
            whole = expected.setdefault(name, torch.zeros(piece.full_shape, dtype=piece.tensor.dtype))
            whole[piece.region.slices] = computed.evaluated(piece.tensor).cpu()
        assert publish(state, source, keep=keep, verify=True) == fingerprints(expected)
        if keep:
            (path,) = state.ps.save("a", tmp_path / "saved").result().glob("*.safetensors")
            assert fingerprints(load_file(path)) == fingerprints(expected)
        return {name: tensor.float() for name, tensor in expected.items()}

    (got,) = job.each(run)
    exact = whole_numbers(50, 40) + whole_numbers(50, 4) @ whole_numbers(4, 40) / 2
    scales = got["q_scale"].repeat_interleave(16, 0).repeat_interleave(16, 1)[:50, :40]
    assert torch.equal(got["w"], exact)
    assert (scales.frexp().mantissa == 0.5).all()
    torch.testing.assert_close(got["q"] * scales, exact, rtol=2**-4, atol=0)
