"""The dry run and its replay, against what the same loader does for real. vLLM's loaders run in tests/vllm."""

import pytest
import torch

from checkpoint_engine.engines.tracing.dry_run import Offered, dry_run
from checkpoint_engine.engines.tracing.replay import Replay, Replayer
from checkpoint_engine.engines.tracing.trace import Trace
from checkpoint_engine.errors import MismatchError

CPU = torch.device("cpu")
SOURCE = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


class Model(torch.nn.Module):
    def __init__(self, loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4, 6), 7.0), requires_grad=False)
        self._loader = loader

    model = property(lambda self: self)

    def stand_ins(self, layer):
        return {"weight": torch.nn.Parameter(torch.empty(4, 6, device="meta"), requires_grad=False)}

    def load_weights(self, weights):
        for _, tensor in weights:
            self._loader(self.weight.data, tensor)


def traced(model):
    offered = [Offered(0, "w", tuple(SOURCE.shape), SOURCE.dtype)]
    return Trace.of(dry_run(model, offered), offered, lambda target: True, set())


def two_runs_of_rows(into, tensor):
    into[:2].copy_(tensor[:2])
    into[2:].copy_(tensor[4:6])


def padded(into, tensor):
    into[:3].copy_(tensor[5:])
    into[3:].fill_(0)


@pytest.mark.parametrize(
    ("loader", "elements"),
    [
        (lambda into, tensor: into.copy_(tensor.chunk(2)[1]), 24),
        (lambda into, tensor: into.copy_(tensor[1:7, 2:].T.contiguous()), 24),
        (lambda into, tensor: into.copy_(tensor[:4].bfloat16()), 24),
        (lambda into, tensor: into.copy_(tensor[3]), 6),
        (lambda into, tensor: into.copy_(tensor.flatten()[3:27].view(4, 6)), 30),
        (two_runs_of_rows, 24),
        (padded, 18),
    ],
)
def test_plain_copies_are_replayed_from_slices(loader, elements):
    model, expected = Model(loader), Model(loader)
    expected.load_weights([("w", SOURCE)])
    trace = traced(model)
    assert (model.weight == 7).all()
    replay, sent = Replay(trace, Replayer(CPU), {"": model}, None), 0
    for _, region in trace.regions:
        part = SOURCE[tuple(slice(start, start + size) for start, size in zip(*region, strict=True))].contiguous()
        replay.load(trace.moves["w", region], part)
        sent += part.numel()
    assert torch.equal(model.weight, expected.weight)
    assert (sent, replay.unfinished, trace.for_loader) == (elements, [], {})


@pytest.mark.parametrize(
    "loader",
    [
        lambda into, tensor: into.copy_(tensor[:4] + 1),
        lambda into, tensor: into.copy_(tensor[:4]).exp_(),
        lambda into, tensor: into.fill_(tensor[0, 0].item()),
        lambda into, tensor: into.copy_(tensor[torch.tensor([3, 1, 2, 0])]),
        lambda into, tensor: into.copy_(tensor[:4])[0].copy_(tensor[7]),
        lambda into, tensor: into.copy_(tensor[:4]).zero_(),
    ],
)
def test_anything_else_goes_whole_to_the_loader(loader):
    model = Model(loader)
    trace = traced(model)
    assert (list(trace.for_loader), trace.moves) == (["w"], {})
    assert [region.size for _, region in trace.regions] == [SOURCE.shape]
    assert (model.weight == 7).all()


@pytest.mark.parametrize("keeps", [False, True])
def test_staging_is_skipped_only_if_the_engine_keeps_none_of_it(keeps):
    """vLLM's expert kernels keep the very scales that they were last given."""
    model, replayer, kept, calls = Model(lambda into, tensor: into.copy_(tensor[:4])), Replayer(CPU), [], []

    def process(layer, tensors):
        tensors["weight"].copy_(tensors["weight"])  # As vLLM does to experts that need no padding.
        calls.append(layer.weight.copy_(tensors["weight"]))
        kept[:] = [tensors["weight"]] * keeps

    trace = traced(model)
    for step in range(3):
        Replay(trace, replayer, {"": model}, process).load(*trace.moves.values(), SOURCE[:4] + step)
        assert all(torch.equal(in_use, SOURCE[:4] + step) for in_use in (model.weight, *kept))
    assert len(calls) == (3 if keeps else 1)


def test_tensors_that_the_loader_combines_reach_it_together():
    def load_weights(weights):
        model.weight.copy_(torch.cat([-tensor for _, tensor in weights]))

    model = Model(None)
    model.load_weights = load_weights
    offered = [Offered(number, name, (2, 6), SOURCE.dtype) for number, name in enumerate(["old", "new"])]
    trace = Trace.of(dry_run(model, offered), offered, lambda target: True, set())
    replay, ring = Replay(trace, Replayer(CPU), {"": model}, None), SOURCE[:2].clone()
    assert (replay.for_loader([("old", ring)]), replay.unfinished) == ([], ["old"])
    model.load_weights(replay.for_loader([("new", ring.copy_(SOURCE[2:4]))]))
    assert torch.equal(model.weight, -SOURCE[:4])


def test_a_copy_that_would_fail_names_the_tensor():
    with pytest.raises(MismatchError, match=r"'w' of shape \[8, 6\].*shape probably does not fit"):
        traced(Model(lambda into, tensor: into.copy_(tensor)))
