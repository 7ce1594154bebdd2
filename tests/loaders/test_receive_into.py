import pytest
import torch

from checkpoint_engine import Piece, errors, receive_into
from tests.loaders.support import network, publish
from tests.support.actors import causes
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints


@pytest.mark.parametrize("omitted", [None, "head.weight", "embed.weight"])
def test_a_module_is_filled_in_place_and_tied_weights_need_come_once(ps, route, omitted):
    source, target = network(1).state_dict(), network(2)
    weight = target.embed.weight
    received = publish(ps, {name: tensor for name, tensor in source.items() if name != omitted}, target)
    assert fingerprints(target.state_dict()) == fingerprints(source)
    assert target.head.weight is weight
    assert (received.missing, received.unexpected) == ([], [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("norm.bias"), "missing from the checkpoint: 'norm.bias'"),
        (lambda state: state.update(extra=torch.ones(1)), "unexpected in the checkpoint: 'extra'"),
        (
            lambda state: state.update({"norm.bias": torch.ones(1)}),
            "'norm.bias' (shape [1] in the checkpoint, [4] here)",
        ),
        (
            lambda state: state.update({"norm.bias": torch.ones(4).to(torch.float8_e5m2)}),
            "'norm.bias' (torch.float8_e5m2",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(ps, route, change, cause):
    source, target = network(1).state_dict(), network(2)
    change(source)
    with pytest.raises(errors.WorkerError) as raised:
        publish(ps, source, target)
    assert cause in str(raised.value)
    assert raised.value.workers == {0: "untouched"}
    assert fingerprints(target.state_dict()) == fingerprints(network(2).state_dict())


def test_without_strict_the_rest_is_loaded_and_cast(ps, route):
    target = {"a": torch.zeros(3, dtype=torch.bfloat16), "b": torch.zeros(1)}
    received = publish(ps, {"a": torch.ones(3), "c": torch.ones(2)}, target, strict=False)
    assert (target["a"].tolist(), received.missing, received.unexpected) == ([1, 1, 1], ["b"], ["c"])


def test_a_subset_leaves_nothing_missing(ps, route):
    target = {"a": torch.zeros(1), "b": torch.zeros(1)}
    publish(ps, {"a": torch.ones(1), "b": torch.ones(1), "c": torch.ones(1)}, target, only=["b"])
    assert (target["a"].item(), target["b"].item()) == (0, 1)


def test_pieces_get_their_regions(ps, route):
    whole = torch.arange(30.0).view(5, 6)
    target = {"w": Piece(torch.zeros(3, 2).T, (1, 2), (5, 6)), "none": Piece(torch.zeros(0), (2,), (2,))}
    publish(ps, {"w": whole, "none": torch.ones(2)}, target)
    assert torch.equal(target["w"].tensor, whole[1:3, 2:5])


@pytest.mark.parametrize(
    ("want", "cause"),
    [({"x": None}, "has no tensor 'x'"), ({"w": slice(0, 9)}, "reaches outside"), ({"w": slice(0, 2, 2)}, "step 1")],
)
def test_a_wrong_want_is_refused(ps, want, cause):
    ps.register_checkpoint("a", named_tensors={"w": torch.ones(4)})
    ps.gather_metas("a")
    with pytest.raises(errors.WorkerError) as raised:
        delivered(ps, "a", want)
    assert cause in str(causes(raised.value)[0])


def test_verifying_reads_back_all_that_was_written(ps, route):
    source = {"large": torch.randn(600, 512), "small": torch.randn(3), "empty": torch.empty(0)}
    target = {"large": torch.zeros(512, 600, dtype=torch.bfloat16).T, "small": torch.zeros(3), "empty": torch.empty(0)}
    report = ps.publish("a", source, lambda paths: receive_into(target, paths[0][1]), verify=True)
    assert report.proved_share == 1
    assert "100.0% of the delivered bytes" in str(report)
