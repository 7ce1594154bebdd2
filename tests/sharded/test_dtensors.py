"""Any placement goes to any other, on four real gloo ranks, checked against `full_tensor()`."""

from itertools import accumulate, product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from checkpoint_engine import Piece, errors, receive_into
from tests.sharded.support import into, place, whole
from tests.support.jobs import load
from tests.support.tensors import fingerprints

ONE = [Shard(0), Shard(1), Replicate()]
PLACEMENTS = [*product(ONE), *product(ONE, ONE)]
SHAPES = [(8, 12), (14, 5), (1, 1), (3, 2, 5)]


@pytest.mark.slow
@pytest.mark.parametrize("source_placements", PLACEMENTS, ids=str)
def test_every_pair_of_placements(four, source_placements):
    def run(state):
        cases = {f"{shape} to {wanted}": (shape, wanted) for shape in SHAPES for wanted in PLACEMENTS}
        source = {name: place(state, whole(shape), source_placements) for name, (shape, _) in cases.items()}
        target = {name: place(state, torch.zeros(shape), wanted) for name, (shape, wanted) in cases.items()}
        with CommDebugMode() as collectives:
            state.ps.register_checkpoint("a", named_tensors=source)
        assert collectives.get_total_counts() == 0
        state.ps.gather_metas("a")
        report = state.ps.update("a", into(state, target), verify=True)
        for name, (shape, wanted) in cases.items():
            assert torch.equal(target[name].to_local(), place(state, whole(shape), wanted).to_local()), name
        assert torch.equal(target[name].full_tensor(), source[name].full_tensor())
        assert report.workers[state.rank].delivered_bytes == sum(t.to_local().nbytes for t in target.values())
        holdings = state.ps._runtime.registry.entries["a"].part.holdings
        return sum(list(holdings.kinds)[kind].nbytes for kind in holdings.kind), report.total_bytes

    held, totals = zip(*four.each(run), strict=True)
    assert sum(held) == totals[0]  # Replicas are stored once.
    if all(placement.is_replicate() for placement in source_placements):
        assert max(held) - min(held) <= 8 * 12 * 4


@pytest.mark.parametrize("keep", [0, 1])
def test_publish_takes_shards_as_they_lie(four, keep):
    def run(state):
        cases = {f"{shape} as {held}": (shape, held) for shape in SHAPES for held in PLACEMENTS}
        source = {name: place(state, whole(shape), held) for name, (shape, held) in cases.items()}
        target = {name: place(state, torch.zeros(shape), [Shard(1)]) for name, (shape, _) in cases.items()}
        with CommDebugMode() as collectives:
            state.ps.publish("a", source, into(state, target), keep=keep, dtype=torch.bfloat16, verify=True)
        for name, (shape, _) in cases.items():
            rounded = place(state, whole(shape).bfloat16().float(), [Shard(1)])
            assert torch.equal(target[name].to_local(), rounded.to_local()), name
        return collectives.get_total_counts()

    assert four.each(run) == [0] * 4


def test_rows_go_from_one_uneven_split_to_another_and_to_fewer_ranks(four):
    def rows(counts, rank):
        ends = list(accumulate(counts, initial=0))
        return slice(ends[rank], ends[rank + 1])

    def run(state, counts):
        mine, wanted = rows([4, 3, 4, 5], state.rank), rows(counts, state.rank)
        target = Piece(torch.zeros(counts[state.rank], 16), (wanted.start, 0), (16, 16))
        source = {"w": Piece(whole((16, 16))[mine], (mine.start, 0), (16, 16))}
        targets = [rank for rank, count in enumerate(counts) if count]
        report = state.ps.publish("a", source, into(state, {"w": target}), ranks=targets, keep=1)
        assert torch.equal(target.tensor, whole((16, 16))[wanted])
        return report.network_bytes if report.route == "streamed" else None

    assert four.each(run, [2, 4, 6, 4])[0] in (None, (2 + 1 + 1) * 64)  # Only the rows that change hands.
    assert four.each(run, [0, 9, 0, 7])[0] in (None, (4 + 4) * 64)


class Striped:
    """Not a tensor at all, but it speaks DCP's protocol."""

    def __init__(self, wrapper, shape):
        self.wrapper, self.shape = wrapper, torch.Size(shape)

    def size(self):
        return self.shape

    def __create_write_items__(self, name, value):
        return self.wrapper.__create_write_items__(name, value)

    def __get_tensor_shard__(self, index):
        return self.wrapper.__get_tensor_shard__(index)


def test_several_local_shards_of_one_tensor(four):
    def striped(state, tensor, shift):
        starts = [2 * ((state.rank + shift) % 4), 8 + 2 * state.rank]
        return LocalShardsWrapper([tensor[start : start + 2].clone() for start in starts], [(s, 0) for s in starts])

    def run(state):
        tensor, mesh = whole((16, 3)), state.meshes[1]
        wrapped = DTensor.from_local(striped(state, tensor, 0), mesh, [Shard(0)], shape=tensor.shape, stride=(3, 1))
        source = {"in a DTensor": wrapped, "bare": Striped(striped(state, tensor, 2), tensor.shape)}
        target = {"in a DTensor": torch.zeros(16, 3), "bare": Striped(striped(state, 0 * tensor, 1), tensor.shape)}
        state.ps.publish("a", source, into(state, target))
        expected = striped(state, tensor, 1).local_shards()
        return torch.equal(target["in a DTensor"], tensor) and all(
            map(torch.equal, target["bare"].wrapper.local_shards(), expected)
        )

    assert four.each(run) == [True] * 4


def test_a_partial_sum_is_refused(four):
    def run(state):
        state.ps.publish("a", {"w": DTensor.from_local(torch.ones(3), state.meshes[1], [Partial()])}, print)

    for error in four.errors(run):
        assert isinstance(error, errors.SourceError)
        assert "tensor 'w' has placements (Partial(sum),)" in str(error)


def test_a_missing_replica_shows_as_a_gap(four):
    def run(state):
        source = {name: place(state, torch.ones(4, 2), [Replicate()]) for name in "abcd"}
        state.ps.publish("a", source if state.rank < 3 else None, print)

    assert all("no rank holds region [0:4, 0:2] of tensor 'd'" in str(error) for error in four.errors(run))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 7), nn.LayerNorm(7))


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "fsdp over tp"])
def test_a_trained_fsdp_model_reaches_plain_workers(four, layout):
    tokens = torch.arange(11)

    def serve(state, address):
        receive_into(served := network(5), address)
        return served(tokens).detach()

    def run(state):
        trained, mesh = network(0), state.meshes[1 if layout == "fsdp" else 2]
        if layout == "fsdp over tp":
            parallelize_module(trained, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
            mesh = mesh["dp"]
        fully_shard(trained, mesh=mesh)
        optimiser = torch.optim.SGD(trained.parameters(), 0.1, foreach=False)
        trained(tokens).sin().sum().backward()
        optimiser.step()
        logits, cast = [], []
        with patch.object(DTensor, "full_tensor", None):
            state.ps.publish("a", trained, lambda paths: logits.append(state.worker.run(serve, paths[state.rank][1])))
            options = {"dtype": torch.bfloat16, "rename": lambda name: None if "bias" in name else f"model.{name}"}
            state.ps.publish("b", trained.named_parameters(), lambda p: cast.append(load(p[state.rank][1])), **options)
        full = {name: tensor.full_tensor() for name, tensor in trained.state_dict().items()}
        (reference := network(1)).load_state_dict(full)
        assert torch.equal(logits[0], reference(tokens))
        assert torch.allclose(logits[0], trained(tokens), atol=1e-5)
        assert not torch.equal(logits[0], network(0)(tokens))
        assert cast[0] == fingerprints({f"model.{n}": t.bfloat16() for n, t in full.items() if "bias" not in n})
        dist.barrier()

    four.each(run)
