"""`convert=`: a function is traced on stand-ins, and each rank's pieces must be those of its run on whole tensors."""

import copy
import gc
import random
from dataclasses import dataclass, field, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine import Piece, errors, model_tensors
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.models.conversions import Conversion
from checkpoint_engine.models.tensors import _evaluated
from checkpoint_engine.models.tracing import cuts
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory import computed
from checkpoint_engine.sources.memory.computed import Computed
from checkpoint_engine.sources.shards import Replicas
from tests.support.jobs import delivered, load
from tests.support.tensors import fingerprints
from tests.support.tilings import cut


def inputs(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(*shape, generator=generator)
        for name, shape in [("a", (8, 6)), ("b", (8, 6)), ("c", (4, 2, 6))]
    }


def by_rank(conversion, tensors, regions):
    """Each rank's pairs. `regions` has, for each rank, its regions of each tensor."""

    def pairs(own):
        def weight(name):
            whole = tensors[name]
            pieces = [Piece(whole[region.slices].clone(), region.start, whole.shape) for region in own[name]]
            return replace(Weight.of(name, whole), pieces=pieces, replicas=Replicas(0, 1))

        return list(_evaluated(conversion.pairs(lambda name: weight(name).value, weight)))

    return list(map(pairs, regions))


def require_exact(ranks, expected):
    covered = {name: torch.zeros(tensor.shape, dtype=torch.int32) for name, tensor in expected.items()}
    for name, piece in (pair for pairs in ranks for pair in pairs if pair[1].tensor.numel()):
        assert (piece.full_shape, piece.tensor.dtype) == (expected[name].shape, expected[name].dtype)
        assert torch.equal(piece.tensor, expected[name][piece.region.slices]), name
        covered[name][piece.region.slices] += 1
    assert all((count == 1).all() for count in covered.values())


def random_step(rng, pool):
    """Adds a tensor to the pool, or writes to one. It chooses by shapes alone."""
    x = rng.choice(pool)
    dim = rng.randrange(x.ndim)
    low, alike = rng.randrange(x.shape[dim]), [other for other in pool if other.shape == x.shape]
    part = (slice(None),) * dim + (slice(low, None, rng.choice([1, 2])),)
    divisor = rng.choice([n for n in (1, 2, 3, 4) if x.numel() % n == 0])

    def into_new():
        new = torch.empty(*x.shape[:dim], 2 * x.shape[dim], *x.shape[dim + 1 :], dtype=x.dtype)
        for first in range(2):
            new[(slice(None),) * dim + (slice(first, None, 2),)] = rng.choice(alike)
        return new

    def add_to_data():
        x.data += 1

    result = rng.choice(
        [
            lambda: x[part],
            lambda: x.transpose(0, dim),
            lambda: x.reshape(divisor, -1),
            lambda: x.reshape(-1, divisor).contiguous(),
            lambda: x.flatten()[low:],
            lambda: x.unsqueeze(dim),
            lambda: x.unsqueeze(dim).unbind(dim + 1)[low],
            lambda: x.flip(dim),
            lambda: x.index_select(dim, torch.tensor(rng.choices(range(x.shape[dim]), k=3))),
            lambda: x[(slice(None),) * dim + (torch.arange(x.shape[dim], device=x.device).roll(1),)],
            lambda: torch.cat([x, rng.choice(alike)], dim),
            lambda: torch.stack([x, rng.choice(alike)], dim + 1).flatten(dim, dim + 1),
            lambda: x * 0.5,
            lambda: x.to(torch.bfloat16),
            lambda: x[part].neg_(),
            lambda: x[part].copy_(rng.choice(alike)[part].clone()),
            add_to_data,
            into_new,
        ]
    )()
    pool += [] if result is None else [result]


@pytest.mark.slow
@settings(max_examples=120)
@given(seed=st.integers(0, 1 << 30), steps=st.integers(1, 9))
def test_any_chain_of_rearrangements_is_exact_on_any_shards(seed, steps):
    def convert(state):
        rng, pool = random.Random(seed), list(state.values())
        for _ in range(steps):
            random_step(rng, pool)
        return {f"t{number}": tensor for number, tensor in enumerate(pool)}

    rng, conversion = random.Random(seed), Conversion(convert, inputs())
    assert not conversion.gathers
    regions = [{name: [] for name in inputs()} for _ in range(3)]
    for name, tensor in inputs().items():
        for start, size in cut(rng, tuple(tensor.shape), rng.randint(1, 4)):
            rng.choice(regions)[name].append(Region(tuple(start), tuple(size)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(computed, "_CPU_TILE", rng.choice([13, 1000]))
        require_exact(by_rank(conversion, inputs(1), regions), convert(inputs(1)))
        whole = inputs(2)
        lazy = {name: Computed(tensor, lambda region, t=tensor: t[region.slices]) for name, tensor in whole.items()}

        def lazily(name):
            return Weight.of(name, whole[name]).map(lambda piece: lazy[name])

        assert fingerprints(_evaluated(conversion.pairs(lazy.get, lazily))) == fingerprints(convert(inputs(2)))


def test_an_interleaving_is_one_piece_and_a_transpose_is_a_view():
    def convert(state):
        a, b = state["a"], state["b"]
        rotary = a.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6)
        return {"rotary": rotary, "mixed": torch.stack([a, b], 1).view(16, 6), "turned": b.T}

    tensors, conversion = inputs(), Conversion(convert, inputs())
    weights = {
        k: replace(Weight.of(k, t), pieces=[Piece(t[4:], (4, 0), (8, 6))], replicas=Replicas(0, 1))
        for k, t in tensors.items()
        if k != "c"
    }
    found = {
        name: [(type(p.tensor), p.region) for p in part.pieces] for name, part in conversion.pairs(None, weights.get)
    }
    assert found == {
        "rotary": [(Computed, ((4, 0), (4, 6)))],
        "mixed": [(Computed, ((8, 0), (8, 6)))],
        "turned": [(torch.Tensor, ((0, 4), (6, 4)))],
    }


def reuses_a_buffer(state):
    buffer = torch.zeros(8, 6)
    for name in "ab":
        yield name, buffer.add_(state[name])


def writes_through_a_view(state):
    earlier = state["a"].T
    state["a"].view(torch.int32)[0].zero_()
    return {"a": earlier}


def assigns_to_data(state):
    state["a"].data = state["b"].T * 2
    return {"a": state["a"]}


def catches_errors(state):
    try:
        return {"a": state["a"] * state["b"][0, 0].item()}
    except Exception:
        return {"a": state["a"]}


UNTRACEABLE = [
    lambda state: {"sum": state["a"] + state["b"], "kept": state["c"]},
    lambda state: {"padded": torch.cat([state["a"], torch.zeros(2, 6)])},
    lambda state: {"sorted": state["a"][state["b"][:, 0].argsort()]},
    lambda state: {"chosen": state["a"] if state["b"][0, 0] > 0 else state["a"].T},
    lambda state: {"positive": state["a"][state["a"] > 0]},
    lambda state: {"listed": torch.tensor(state["a"].tolist()), "numpy": torch.tensor(state["b"].numpy() * 2)},
    lambda state: {"into plain": torch.arange(6.0).copy_(state["a"][0])},
    lambda state: {"scalars": torch.tensor([state["a"][0, 0], state["b"][1, 1]])},
    lambda state: {"copied": copy.deepcopy(state)["a"].mul_(2), "kept": state["a"]},
    lambda state: {"written": state["a"].unsafe_chunk(2)[1].mul_(2), "whole": state["a"]},
    lambda state: {"int": state["a"].int()[0] + 1, "float": state["a"].int()[1] + 1.0},
    lambda state: {"zero": state["a"][0] * 0.0, "negative zero": state["a"][1] * -0.0},
    lambda state: {"exp": state["a"].exp()},
    reuses_a_buffer,
    writes_through_a_view,
    assigns_to_data,
    catches_errors,
]


def module_of(tensors):
    return torch.nn.ParameterDict({name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()})


def run_plainly(convert, tensors):
    results = convert(tensors)
    return {name: t.clone() for name, t in (results.items() if isinstance(results, dict) else results)}


@pytest.mark.parametrize("convert", UNTRACEABLE)
def test_what_views_cannot_express_is_right_at_every_step_and_leaves_the_model_alone(convert):
    model = module_of(inputs())
    for seed in range(4):
        model.load_state_dict(inputs(seed))
        assert fingerprints(model_tensors(model, convert=convert)) == fingerprints(run_plainly(convert, inputs(seed)))
        assert fingerprints(model.state_dict()) == fingerprints(inputs(seed))


def test_a_function_is_traced_once_and_again_only_if_its_indices_change(ps):
    model, order, runs = module_of(inputs()), torch.arange(8), []

    def convert(state):
        runs.append(None)
        return {"rows": state["a"][order], "plus one": state["c"] + 1}

    for step in range(4):
        if step == 2:
            order.copy_(order.flip(0))
        ps.publish(str(step), model_tensors(model, convert=convert), lambda paths: load(paths[0][1]))
        expected = {"rows": inputs()["a"][order], "plus one": inputs()["c"] + 1}
        assert delivered(ps, str(step)) == fingerprints(expected)
    assert len(runs) == 2


class Stateful(torch.nn.Module):
    """Conversions that read or write tensors of their own."""

    def __init__(self):
        super().__init__()
        self.order, self.scale, self.buffer = torch.arange(8), torch.ones(6), torch.ones(16, 6)

    def advance(self, rebinds):
        for name, value in (("order", self.order.roll(1)), ("scale", self.scale * 3)):
            setattr(self, name, value) if rebinds else getattr(self, name).copy_(value)

    def by_operators(self, state):
        return {"a": state["a"][self.order] * self.scale, "scale": self.scale}

    def by_a_list(self, state):
        return {"a": state["a"][self.order.tolist()]}

    def by_numpy(self, state):
        return {"a": state["a"] * float(self.scale.numpy()[0])}

    def into_slices(self, state):
        self.buffer[:8], self.buffer.data[8:] = state["a"], state["b"]
        return {"both": self.buffer}

    def through_a_buffer(self, state):
        for name in "ab":
            yield name, self.buffer[:8].copy_(state[name])

    def averaging(self, state):
        return {"average": self.buffer[:8].mul_(0.5).add_(state["a"]) + state["b"]}


@pytest.mark.parametrize("rebinds", [False, True])
@pytest.mark.parametrize(
    "way", ["by_operators", "by_a_list", "by_numpy", "into_slices", "through_a_buffer", "averaging"]
)
def test_tensors_from_elsewhere_are_read_and_written_as_in_a_plain_run(way, rebinds):
    model, traced, plain = module_of(inputs()), Stateful(), Stateful()
    for seed in range(3):
        model.load_state_dict(inputs(seed))
        found = fingerprints(model_tensors(model, convert=getattr(traced, way)))
        assert found == fingerprints(run_plainly(getattr(plain, way), inputs(seed)))
        traced.advance(rebinds)
        plain.advance(rebinds)


def test_tied_weights_are_one_tensor_to_the_function():
    model = module_of(inputs())
    model["b"] = model["a"]

    def convert(state):
        state["a"][4:].neg_()
        return {"b": state["b"]} if state["a"].data_ptr() == state["b"].data_ptr() else {}

    expected = torch.cat([inputs()["a"][:4], -inputs()["a"][4:]])
    assert fingerprints(model_tensors(model, convert=convert)) == fingerprints({"b": expected})


def test_an_equal_function_is_traced_anew_and_the_old_trace_is_freed():
    @dataclass
    class Scaled:
        factor: float = field(compare=False)

        def __call__(self, state):
            return {"a": state["a"].T * self.factor}

    model, functions, counts = module_of(inputs()), [Scaled(2.0), Scaled(3.0), Scaled(4.0)], []
    for convert in functions:
        assert fingerprints(model_tensors(model, convert=convert)) == fingerprints(convert(inputs()))
        gc.collect()
        counts.append(len(cuts._known_cuts))
    assert len(set(counts)) == 1


def writes_after_numpy(state):
    array = state["a"].numpy()
    state["a"].mul_(2)
    return {"a": torch.tensor(array)}


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda state: None, "must return names and tensors"),
        (lambda state: {"a": 3}, "gave a int for 'a'"),
        (lambda state: {"a": state["a"].t_()}, "cannot be traced: it calls aten.t_"),
        (torch.inference_mode()(lambda state: {"a": state["a"].T.contiguous()}), "must use torch.no_grad"),
        (lambda state: {"a": torch.add(state["a"], 1, out=torch.empty(0))}, "an out= of another shape"),
        (lambda state: setattr(torch.ones(8, 6), "data", state["a"]), "to the .data of a tensor from elsewhere"),
        (writes_after_numpy, "after calling its numpy"),
    ],
)
def test_a_function_that_cannot_be_followed_is_refused(convert, message):
    with pytest.raises(errors.SourceError, match=message):
        list(model_tensors(module_of(inputs()), convert=convert))
