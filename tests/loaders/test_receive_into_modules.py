"""`receive_into` ends as `load_state_dict` would, also where a module's state is not just its tensors."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from checkpoint_engine import errors
from tests.loaders.support import network, publish
from tests.support.jobs import bucket_setting
from tests.support.tensors import Rounded, fingerprints


@pytest.fixture(autouse=True)
def _many_buckets(monkeypatch):
    for name, value in bucket_setting(600).items():
        monkeypatch.setenv(name, value)


class Layer(nn.Linear):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(16, 16)
        self.prepare(seed)

    def prepare(self, seed):
        pass

    def outcome(self):
        return fingerprints(dict(self.named_parameters())), repr(getattr(self, "kept", None))


class Extra(Layer):
    def prepare(self, seed):
        self.kept = torch.arange(seed + 1)

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


class NestedExtra(Extra):
    def prepare(self, seed):
        self.kept = {"scales": [torch.rand(2), torch.rand(seed)], "amax": torch.rand(())}


class ExtraAtFirstNone(Extra):
    def prepare(self, seed):
        self.kept = torch.ones(2) if seed == 1 else None


class SavesCopies(Layer):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update({prefix + name: tensor.detach().double() for name, tensor in self.named_parameters()})


class SavesTheLogarithm(Layer):
    def prepare(self, seed):
        self.kept = 2.0**seed

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "log"] = torch.tensor(self.kept).log2()

    def _load_from_state_dict(self, state, prefix, *args):
        self.kept = state.pop(prefix + "log").exp2().item()
        super()._load_from_state_dict(state, prefix, *args)


class CachesOnLoad(Layer):
    def prepare(self, seed):
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "kept", module.weight.sum().item()))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", [Extra, NestedExtra, ExtraAtFirstNone, SavesCopies, SavesTheLogarithm, CachesOnLoad])
def test_the_module_ends_as_after_load_state_dict(ps, route, kind, inference):
    with torch.inference_mode(inference):
        trained, served, reference = (nn.Sequential(Layer(seed), kind(seed)) for seed in (1, 2, 2))
        reference.load_state_dict(trained.state_dict())
    received = publish(ps, trained.state_dict(), served)
    assert [layer.outcome() for layer in served] == [layer.outcome() for layer in reference]
    assert (received.missing, received.unexpected) == ([], [])


def test_a_subset_goes_through_the_modules_own_loading(ps):
    served = SavesCopies(2)
    publish(ps, SavesCopies(1).state_dict(), served, only=["bias"])
    assert torch.equal(served.bias, Layer(1).bias)
    assert torch.equal(served.weight, Layer(2).weight)


def test_extra_state_that_is_no_tensor_is_refused_or_reported(ps):
    trained, served = Extra(1), Extra(2)
    trained.kept, served.kept = {"scale": 8.0}, {"scale": 1.0}
    with pytest.raises(errors.WorkerError, match=r"cannot set '_extra_state\.scale'") as raised:
        publish(ps, trained.state_dict(), served)
    assert raised.value.workers == {0: "untouched"}
    assert publish(ps, trained.state_dict(), served, strict=False).missing == ["_extra_state.scale"]
    assert torch.equal(served.weight, trained.weight)


class Packed(Layer):
    """Like a 4-bit layer of bitsandbytes: it saves its own scales, and settings that it never loads."""

    offset = 0

    def prepare(self, seed):
        self.kept = torch.rand(4)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.scales"] = self.kept.detach()
        destination[prefix + "weight.settings"] = torch.tensor([self.offset])


def test_what_the_module_cannot_load_must_not_change(ps, route):
    trained, served = (nn.Sequential(Layer(seed), Layer(seed), Packed(seed)) for seed in (1, 2))
    before = fingerprints(served.state_dict())
    trained[2].offset = 1
    with pytest.raises(errors.WorkerError, match=r"cannot take '2\.weight\.settings'"):
        publish(ps, trained.state_dict(), served)
    assert fingerprints(served.state_dict()) == before
    trained[2].offset = 0
    publish(ps, trained.state_dict(), served)
    assert fingerprints(served.state_dict()) == fingerprints(trained.state_dict())


def test_what_a_modules_own_loading_skips_is_an_error(ps):
    trained, served = checkpoint_wrapper(Packed(1)), checkpoint_wrapper(Packed(2))
    publish(ps, trained.state_dict(), served)
    assert fingerprints(served.state_dict()) == fingerprints(trained.state_dict())
    with pytest.raises(errors.WorkerError, match=r"did not take 'weight\.settings'"):
        publish(ps, {**trained.state_dict(), "weight.settings": torch.tensor([1])}, served)


def test_a_quantised_weight_takes_plain_values_or_is_refused(ps, monkeypatch):
    served = Layer(2)
    served.weight = nn.Parameter(Rounded(torch.zeros(16, 16, dtype=torch.int8)), requires_grad=False)
    publish(ps, Layer(1).state_dict(), served)
    assert torch.equal(served.weight.steps, (Layer(1).weight * 100).char())
    monkeypatch.setattr(Rounded, "takes_plain", False)
    with pytest.raises(errors.WorkerError, match=r"'weight' \(a Rounded here") as raised:
        publish(ps, Layer(3).state_dict(), served)
    assert raised.value.workers == {0: "untouched"}


def freed():
    (layer := Layer(2)).weight.untyped_storage().resize_(0)
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (freed, "its storage has been freed"),
        (lambda: nn.LazyLinear(16), "not initialised"),
        (lambda: {"weight": torch.eye(16).to_sparse(), "bias": torch.ones(16)}, "sparse"),
    ],
)
def test_a_weight_with_no_room_is_refused(ps, make, cause):
    with pytest.raises(errors.WorkerError, match=rf"'weight' \({cause}") as raised:
        publish(ps, Layer(1).state_dict(), make())
    assert raised.value.workers == {0: "untouched"}


VIEWS = {
    "the same": lambda whole: whole,
    "transposed": lambda whole: whole.T,
    "some rows": lambda whole: whole[3:9],
    "some columns": lambda whole: whole[:, 3:9],
}


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("view", VIEWS)
def test_tied_weights_must_come_equal(ps, route, view, names):
    def tied(whole):
        return dict(sorted(zip(names, (whole, VIEWS[view](whole)), strict=True)))

    whole, target = torch.rand(16, 16), tied(torch.zeros(16, 16, dtype=torch.bfloat16))
    whole[4, 4] = torch.nan
    publish(ps, tied(whole), target, check_finite=False)
    torch.testing.assert_close(target, tied(whole.bfloat16()), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(errors.CheckpointEngineError, match=r"'[ab]' and '[ab]' are tied .*, but differ"):
        publish(ps, tied(whole) | {names[0]: whole + 1}, target, check_finite=False)


def test_columns_of_one_matrix_are_not_tied(ps):
    whole = torch.zeros(2, 2)
    publish(ps, {"a": torch.ones(2), "b": torch.full((2,), 2.0)}, {"a": whole[:, 0], "b": whole[:, 1]})
    assert whole.tolist() == [[1, 2], [1, 2]]


def test_copies_of_tied_weights_are_tied(ps):
    source, served = network(1).state_dict(), network(2)
    served.register_state_dict_post_hook(lambda _, state, *args: state.update({k: state[k].clone() for k in state}))
    publish(ps, {name: tensor for name, tensor in source.items() if name != "embed.weight"}, served)
    assert fingerprints(served.state_dict()) == fingerprints(source)
    with pytest.raises(errors.CheckpointEngineError, match="are tied") as raised:
        publish(ps, network(3).state_dict() | {"head.weight": torch.ones(9, 4)}, served)
    assert raised.value.workers == {0: "untouched"}
    assert fingerprints(served.state_dict()) == fingerprints(source)


def test_stale_buffers_get_advice_and_misnamed_weights_do_not(ps):
    stale = Layer(1).state_dict() | {"position_ids": torch.arange(4)}
    with pytest.raises(errors.WorkerError, match=r"'position_ids'.*stale buffers.*pass strict=False"):
        publish(ps, stale, Layer(2))
    with pytest.raises(errors.WorkerError) as raised:
        publish(ps, stale, nn.Sequential(Layer(2)))
    assert "pass strict=False" not in str(raised.value)
