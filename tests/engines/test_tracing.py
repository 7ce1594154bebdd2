"""The dry run and its replay, against what the same loader does for real. vLLM's loaders run in tests/vllm."""

from itertools import product

import pytest
import torch

from checkpoint_engine import ParameterServer, Piece
from checkpoint_engine.engines.tracing.dry_run import Offered, dry_run
from checkpoint_engine.engines.tracing.replay import Replay, Replayer, parameter_forms
from checkpoint_engine.engines.tracing.trace import Trace, demands_of
from checkpoint_engine.errors import CheckpointEngineError, MismatchError
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive

CPU = torch.device("cpu")
SOURCE = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


class Model(torch.nn.Module):
    def __init__(self, loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4, 6), 7.0), requires_grad=False)
        self._loader = loader

    model = property(lambda self: self)
    stock_loaders = ()

    def stand_ins(self, layer):
        return {"weight": torch.nn.Parameter(torch.empty(4, 6, device="meta"), requires_grad=False)}

    def load_weights(self, weights):
        for _, tensor in weights:
            self._loader(self.weight.data, tensor)


def delivered(trace, tensors, take, **options):
    """Publish tensors to a worker on a thread, which wants what the trace does and gives each bucket to `take`."""

    def choose(catalogue, selected):
        want, in_fragments = demands_of(catalogue, [trace])
        return Choice(want, in_fragments=in_fragments)

    with ParameterServer(device="cpu") as ps:
        loader = Loader(choose, take, None)
        return ps.publish("a", tensors, lambda paths: receive(paths[0][1], None, loader), **options)


def in_quarters(whole):
    corners = product((0, 3), (0, 4))
    return [
        ("w", Piece(whole[top : 8 if top else 3, left : 6 if left else 4], (top, left), whole.shape))
        for top, left in corners
    ]


def traced(model):
    offered = [Offered(0, "w", tuple(SOURCE.shape), SOURCE.dtype)]
    return Trace.of(dry_run(model, offered), offered, lambda target: True, set())


def two_runs_of_rows(into, tensor):
    into[:2].copy_(tensor[:2])
    into[2:].copy_(tensor[4:6])


def padded_by_a_copy(into, tensor):
    """As gpt-oss's loader fills a bias on all workers but the first."""
    into[:3].copy_(tensor[5:])
    into[3].copy_(torch.zeros_like(tensor[0]))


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
        (padded_by_a_copy, 18),
    ],
)
@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("source", [{"w": SOURCE}, in_quarters(SOURCE)], ids=["whole", "in pieces"])
def test_plain_copies_are_replayed_from_slices(loader, elements, source, keep):
    model, expected = Model(loader), Model(loader)
    expected.load_weights([("w", SOURCE)])
    trace = traced(model)
    assert (model.weight == 7).all()
    replay = Replay(trace, Replayer(CPU), {"": model}, None)
    report = delivered(trace, source, replay.load, keep=keep, verify=True)
    assert torch.equal(model.weight, expected.weight)
    assert (report.delivered_bytes, replay.unfinished, trace.for_loader) == (4 * elements, [], {})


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
    assert (list(trace.for_loader), trace.replayed) == ([0], {})
    assert [region.size for _, region in trace.regions] == [SOURCE.shape]
    assert (model.weight == 7).all()


@pytest.mark.parametrize("keeps", [False, True])
def test_staging_is_skipped_only_if_the_engine_keeps_none_of_it(keeps):
    """vLLM's expert kernels keep the very scales that they were last given."""
    model, replayer, kept, calls = Model(lambda into, tensor: into.copy_(tensor[:4])), Replayer(CPU), [], []

    def process(layer, tensors):
        tensors["weight"].copy_(tensors["weight"])  # As vLLM does to experts that need no padding.
        calls.append(model.weight.copy_(tensors["weight"]))
        kept[:] = [tensors["weight"]] * keeps

    trace = traced(model)
    for step in range(3):
        delivered(trace, {"w": SOURCE + step}, Replay(trace, replayer, {"": model}, process).load)
        assert all(torch.equal(in_use, SOURCE[:4] + step) for in_use in (model.weight, *kept))
    assert len(calls) == (3 if keeps else 1)


@pytest.mark.parametrize("change", [lambda t: t.double(), lambda t: t.T.contiguous().T], ids=["recast", "restrided"])
def test_a_parameter_that_the_engine_has_changed_is_not_written_in_place(change):
    model, replayer = Model(lambda into, tensor: into.copy_(tensor[:4])), Replayer(CPU)
    trace, forms = traced(model), {parameter_forms({"": model})}

    def process(layer, tensors):
        model.weight.copy_(tensors["weight"])

    for step, staged in enumerate([{""}, set(), {""}]):
        if step == 2:
            model.weight.data = change(model.weight.data)
        replay = Replay(trace, replayer, {"": model}, process)
        delivered(trace, {"w": SOURCE + step}, replay.load)
        assert replay.staged == staged
        assert torch.equal(model.weight.float(), SOURCE[:4] + step)
    assert parameter_forms({"": model}) not in forms


def test_tensors_that_the_loader_combines_reach_it_together(monkeypatch):
    def load_weights(weights):
        model.weight.copy_(torch.cat([-tensor for _, tensor in weights]))

    model = Model(None)
    model.load_weights = load_weights
    offered = [Offered(number, name, (2, 6), SOURCE.dtype) for number, name in enumerate(["old", "new"])]
    trace = Trace.of(dry_run(model, offered), offered, lambda target: True, set())
    replay, calls = Replay(trace, Replayer(CPU), {"": model}, None), []

    def take(bucket):
        calls.append(replay.for_loader(bucket))
        if calls[-1]:
            model.load_weights(calls[-1])
        else:
            assert "old" in replay.unfinished
            bucket.weights()[0][1].zero_()  # As the next bucket may overwrite it.

    monkeypatch.setenv("PS_MAX_BUCKET_SIZE_GB", "1e-8")
    delivered(trace, {"old": SOURCE[:2], "new": SOURCE[2:4]}, take, keep=0)
    assert list(map(len, calls)) == [0, 2]
    assert torch.equal(model.weight, -SOURCE[:4])


def test_a_copy_that_would_fail_names_the_tensor():
    with pytest.raises(MismatchError, match=r"'w' of shape \[8, 6\].*shape probably does not fit"):
        traced(Model(lambda into, tensor: into.copy_(tensor)))


def test_a_resized_embedding_is_refused_with_both_sizes():
    model = Model(lambda into, tensor: into.copy_(tensor))
    model.org_vocab_size, model.embedding_dim = 4, 6
    with pytest.raises(MismatchError, match="rows for 8 tokens, and the engine's vocabulary has 4"):
        dry_run(model, [Offered(0, "model.embed_tokens.weight", (8, 6), torch.float32)])


@pytest.mark.parametrize("overwritten", [False, True])
def test_verifying_reads_back_what_was_written_in_place(overwritten):
    model = Model(lambda into, tensor: into.copy_(tensor[2:6].bfloat16()))
    trace = traced(model)
    replay = Replay(trace, Replayer(CPU), {"": model}, None)

    def take(bucket):
        replay.load(bucket)
        model.weight[3, 5] += overwritten

    if overwritten:
        with pytest.raises(CheckpointEngineError, match="differ from those written"):
            delivered(trace, in_quarters(SOURCE), take, verify=True)
    else:
        assert delivered(trace, in_quarters(SOURCE), take, verify=True).proved_share == 1
