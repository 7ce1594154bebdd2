"""Sharded trainers give the same, with no weight gathered."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor.debug import CommDebugMode

from checkpoint_engine import ParameterServer, errors, model_tensors, receive_into
from checkpoint_engine.models import conversions
from checkpoint_engine.registry.registry import Registry
from tests.models.support import saved
from tests.support import trainers
from tests.support.tensors import fingerprints
from tests.support.trainers import ADAPTED, WRAPPERS, build


def arrives(state, source, like, **options):
    got = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    state.ps.publish("a", source, lambda paths: receive_into(got, paths[state.rank][1]), verify=True, **options)
    state.ps.unregister_checkpoint("a")
    return got


def check(state, label, wrapper):
    """Returns how many collectives it took, and their bytes."""
    model = build(label)
    expected, wrapped, sizes = saved(model), WRAPPERS[wrapper](model), [0]
    reduce = dist.all_reduce
    with patch.object(dist, "all_reduce", lambda t, **options: (sizes.append(t.nbytes), reduce(t, **options))):
        with CommDebugMode() as collectives:
            pairs = list(model_tensors(wrapped))
        assert collectives.get_total_counts() == len(sizes) - 1
    got = arrives(state, model_tensors(wrapped), expected, keep=0)
    assert fingerprints(arrives(state, pairs, expected)) == fingerprints(got)
    if label in ADAPTED:  # A norm that is summed in parts, or a product of fewer rows, may round otherwise.
        torch.testing.assert_close(got, expected, rtol=2**-7, atol=1e-6)
        assert sum((got[name] != expected[name]).sum() for name in got) < 50
    else:
        assert fingerprints(got) == fingerprints(expected)
    return len(sizes) - 1, sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_fused_experts_take_no_collective(two, wrapper):
    assert two.each(check, "mixtral", wrapper) == [(0, 0)] * 2


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_tied_head(two, wrapper):
    assert two.each(check, "qwen2", wrapper) == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("label", "wrapper"),
    [
        *[("lora", "fsdp1"), ("several", "fsdp2 by columns"), ("experts", "fsdp2"), ("dora", "fsdp2")],
        *[
            pytest.param(label, wrapper, marks=pytest.mark.slow)
            for label in ADAPTED
            for wrapper in ("ddp", "fsdp2, checkpointed and compiled", "fsdp2 by columns")
        ],
    ],
)
def test_of_an_adapted_model_only_the_factors_are_gathered(two, label, wrapper):
    (_, nbytes), _ = two.each(check, label, wrapper)
    assert nbytes < 150_000 or label in ("bias", "tokens", "vision")  # PEFT merges those itself.


def test_rules_of_every_kind(two):
    """Concatenations, transposes and interleavings need no gather."""

    def run(state):
        from transformers import core_model_loading as rules

        model = build("llama")
        model._weight_conversions = [
            rules.WeightConverter("qkv.weight", [f"{part}_proj.weight" for part in "qkv"], [rules.Chunk(0)]),
            rules.WeightConverter("down.weight", "down_proj.weight", [rules.Transpose(0, 1)]),
            rules.WeightConverter("mixed.weight", "up_proj.weight", [rules.Interleave(0)]),
        ]
        expected = saved(model)
        assert expected["model.layers.0.self_attn.qkv.weight"].shape == (256, 128)
        assert fingerprints(model_tensors(model)) == fingerprints(expected)
        trainers.fsdp2(model)
        with CommDebugMode() as collectives:
            list(model_tensors(model))
        assert fingerprints(arrives(state, model_tensors(model), expected)) == fingerprints(expected)
        return collectives.get_total_counts()

    assert two.each(run) == [0, 0]


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_only_a_tensor_that_cannot_be_traced_is_gathered_and_the_log_names_it_once(two, wrapper):
    def convert(tensors):
        query, head = tensors["model.layers.0.self_attn.q_proj.weight"], tensors["lm_head.weight"]
        rotary = query.view(4, 2, -1, query.shape[1]).transpose(1, 2).reshape(query.shape)
        return {"rotary": rotary, "centred": head - head.max(0).values, "norm": tensors["model.norm.weight"] + 1}

    def run(state):
        model = build("llama")
        expected, wrapped = convert(model.state_dict()), getattr(trainers, wrapper)(model)
        with patch.object(conversions.logger, "warning") as warning, CommDebugMode() as collectives:
            list(model_tensors(wrapped, convert=convert))
            list(model_tensors(wrapped, convert=convert))
        assert fingerprints(arrives(state, model_tensors(wrapped, convert=convert), expected)) == fingerprints(expected)
        return collectives.get_total_counts(), [call.args[1] for call in warning.call_args_list]

    assert two.each(run) == [(2, ["centred"]), (2, [])]


def test_sharded_tensors_are_a_source(two):
    def run(state):
        model = build("llama")
        expected, wrapped = saved(model), trainers.fsdp1(model)
        with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
            assert fingerprints(arrives(state, wrapped, expected)) == fingerprints(expected)
        with pytest.raises(errors.SourceError, match="pass the outermost FSDP module"):
            list(model_tensors(model))

    two.each(run)


def test_fsdp1_after_an_assignment_to_data_and_with_a_server_on_each_rank(two):
    def run(state):
        expected = {name: -tensor for name, tensor in saved(build("llama")).items()}
        model = trainers.fsdp1(build("llama"), use_orig_params=True)
        for parameter in model.parameters():
            parameter.data = -parameter.data
        assert fingerprints(arrives(state, model_tensors(model), expected)) == fingerprints(expected)
        with ParameterServer(rank=0, world_size=1, device="cpu") as alone:
            got = arrives(SimpleNamespace(ps=alone, rank=0), model_tensors(model), expected)
        assert fingerprints(got) == fingerprints(expected)

    two.each(run)


@pytest.mark.parametrize(("label", "source"), [("llama", lambda model: model.state_dict()), ("lora", model_tensors)])
@pytest.mark.parametrize("keep", [0, 1])
def test_an_optimisers_step_during_the_call_fails_it(two, label, source, keep):
    def run(state):
        like, model = saved(build(label)), trainers.fsdp2(build(label))
        optimiser, begin_gather = torch.optim.SGD(model.parameters()), Registry.begin_gather
        model(torch.tensor([[1, 2]])).logits.sum().backward()
        with patch.object(Registry, "begin_gather", lambda *args: (optimiser.step(), begin_gather(*args))[1]):
            arrives(state, source(model), like, keep=keep)

    assert all("was written to while publish was reading it" in str(error) for error in two.errors(run))


def test_a_refusal_on_one_rank_keeps_the_other_out_of_the_trainers_collectives(two):
    def run(state):
        model = trainers.fsdp2(build("lora"))
        with pytest.raises(errors.UsageError, match="keep must be"):
            state.ps.publish("a", model_tensors(model), print, keep=-state.rank)
        with pytest.raises(errors.UsageError, match="sharded over 2 ranks, which must all pass it alike, but 1 do"):
            state.ps.publish("a", None if state.rank else model_tensors(model), print)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert two.each(run) == [2, 2]
