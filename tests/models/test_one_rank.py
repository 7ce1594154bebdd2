"""`model_tensors` gives what PEFT would merge and transformers would save, bit for bit."""

import logging
from uuid import uuid4

import peft
import pytest
import torch
import transformers
from torch import nn

from checkpoint_engine import errors, model_tensors
from tests.support import tiny, trainers
from tests.support.jobs import load
from tests.support.tensors import Rounded, fingerprints
from tests.support.trainers import ADAPTED, adapted, build, saved


def published(ps, source, name=None, **options):
    got = {}
    ps.publish(name or str(uuid4()), source, lambda paths: got.update(load(paths[0][1])), **options)
    return got


@pytest.mark.parametrize("label", ["qwen2", "mixtral", "deepseek_v3", "idefics3", "gpt_neox", *ADAPTED])
def test_it_is_what_would_be_saved_and_the_model_stays_as_it_is(ps, label):
    model = build(label)
    before, expected = fingerprints(model.state_dict()), fingerprints(saved(model))
    assert fingerprints(model_tensors(model)) == expected
    assert published(ps, model_tensors(model), keep=0, verify=True) == expected
    assert published(ps, model_tensors(model)) == expected
    assert fingerprints(model.state_dict()) == before


def test_experts_are_views_and_follow_the_training():
    model = build("mixtral")
    tensors = dict(model_tensors(model))
    assert fingerprints(tensors) != fingerprints(saved(trainers.trained(build("mixtral"))))
    assert fingerprints(saved(trainers.trained(model))) == fingerprints(tensors)


@pytest.mark.parametrize("label", ["mixtral", "lora"])
def test_wrappers_at_any_depth_leave_no_trace(label):
    expected = fingerprints(saved(model := build(label)))
    wrapped = nn.DataParallel(trainers.checkpointed_and_compiled(model))
    assert any(name.count("_orig_mod") == 2 for name in wrapped.state_dict())
    assert fingerprints(model_tensors(wrapped)) == expected


def test_adapters_count_as_they_do_in_a_forward_pass():
    model, base = build("saved modules"), fingerprints(saved(tiny.build("llama")))
    with model.disable_adapter():
        assert fingerprints(model_tensors(model)) == base
    expected = fingerprints(saved(model))
    model.merge_adapter()
    assert fingerprints(model_tensors(model)) == expected != base


def test_adapters_in_bfloat16_and_of_another_kind():
    half = adapted(tiny.build("llama"), {"use_dora": True}, {}, autocast_adapter_dtype=False)
    config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    experts = adapted(tiny.build("mixtral"), trainers.EXPERTS, autocast_adapter_dtype=False)
    for model in (half, experts, trainers.trained(peft.get_peft_model(tiny.build("llama"), config))):
        assert fingerprints(model_tensors(model)) == fingerprints(saved(model))


def test_several_adapters_with_dora_among_them():
    """PEFT unmerges the earlier ones on the way, which rounds."""
    model = adapted(tiny.build("llama", torch.float32), {}, {"use_dora": True}, {"r": 2, "use_dora": True})
    torch.testing.assert_close(dict(model_tensors(model)), saved(model))


def test_a_merge_in_many_tiles_is_the_same_on_every_route(ps, monkeypatch):
    monkeypatch.setattr("checkpoint_engine.sources.memory.computed._CPU_TILE", 100)
    model = adapted(nn.Sequential(nn.Linear(150, 31)), {"target_modules": ["0"], "use_dora": True})
    tensors, want = dict(model_tensors(model)), {"0.weight": (slice(3, 20), slice(70, 140))}
    torch.testing.assert_close(tensors, trainers.merged(model).state_dict())
    got = {}
    with torch.autocast("cpu"):
        ps.publish("a", model_tensors(model), lambda paths: got.update(load(paths[0][1], want=want)), keep=0)
        assert published(ps, model_tensors(model)) == fingerprints(tensors)
    assert got == fingerprints({"0.weight": tensors["0.weight"][want["0.weight"]]})


def test_a_write_to_a_weight_that_is_being_merged_fails_the_call(ps):
    model = adapted(nn.Sequential(nn.Linear(8, 8)), {"target_modules": ["0"]})

    def req_func(paths):
        model.base_model.model[0].base_layer.weight.add_(1)
        load(paths[0][1])

    with pytest.raises(errors.SourceError, match="was written to"):
        ps.publish("a", model_tensors(model), req_func, keep=0)


def test_tied_weights_come_once_unless_an_adapter_parts_them():
    plain = nn.ModuleDict({"head": nn.Linear(4, 9, bias=False), "embed": nn.Embedding(9, 4)})
    plain["head"].weight = plain["embed"].weight
    assert list(dict(model_tensors(plain))) == ["embed.weight"]
    options = {"target_modules": ["embed_tokens"]}
    tied = dict(
        model_tensors(
            adapted(tiny.build("qwen2"), {**options, "ensure_weight_tying": True}, autocast_adapter_dtype=False)
        )
    )
    parted = dict(model_tensors(adapted(tiny.build("qwen2"), options)))
    assert "lm_head.weight" not in tied
    assert torch.equal(parted["lm_head.weight"], tiny.build("qwen2").lm_head.weight)
    assert not torch.equal(parted["lm_head.weight"], parted["model.embed_tokens.weight"])


def test_two_adapters_in_one_flat_storage_are_not_taken_for_tied():
    model = adapted(tiny.build("qwen2"), {"target_modules": ["embed_tokens", "lm_head"]})
    expected, factors = fingerprints(model_tensors(model)), [p for p in model.parameters() if p.requires_grad]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(factors), factors)
    assert "lm_head.weight" in expected
    assert fingerprints(model_tensors(model)) == expected


def test_views_that_a_state_dict_hook_takes_are_followed():
    def hook(module, state, prefix, metadata):
        state["top"], state["bottom"] = state.pop(f"{prefix}0.weight").T.chunk(2)

    (inner := nn.Sequential(nn.Linear(4, 4, bias=False))).register_state_dict_post_hook(hook)
    model = adapted(inner, {"target_modules": ["0"]})
    assert fingerprints(model_tensors(model)) == fingerprints(trainers.merged(model).state_dict())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_an_adapter_that_transformers_has_loaded(tmp_path, kind):
    (model := adapted(tiny.build(kind), {}, autocast_adapter_dtype=False)).save_pretrained(tmp_path)
    (resumed := tiny.build(kind)).load_adapter(str(tmp_path / "a0"))
    assert fingerprints(model_tensors(resumed)) == fingerprints(saved(model))


def test_a_value_head_is_left_out():
    model, holder = build("mixtral"), nn.Module()
    expected = fingerprints(saved(model))
    holder.pretrained_model, holder.v_head = model, nn.Linear(128, 1)
    assert fingerprints(model_tensors(holder, exclude="v_head")) == expected
    model.model.critic = nn.Linear(128, 1)
    assert fingerprints(model_tensors(model, exclude=["model.critic"])) == expected
    with pytest.raises(errors.UsageError, match="no 'v_head' there, only model, lm_head"):
        list(model_tensors(model, exclude="v_head"))


def test_what_cannot_be_merged_or_read_is_refused_by_name(ps):
    prompted = peft.get_peft_model(tiny.build("llama"), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(errors.SourceError, match="learns a prompt"):
        list(model_tensors(prompted))
    model = adapted(nn.Sequential(nn.Linear(8, 8)), {"target_modules": ["0"]})
    model.base_model.model[0].base_layer.to(torch.float8_e4m3fn)
    with pytest.raises(errors.SourceError, match=r"'0\.weight' is quantised.*adapter=name"):
        list(model_tensors(model))
    emptied = nn.Linear(2, 2)
    emptied.weight.data, emptied.weight.ds_id = torch.empty(0), 0
    for source in (emptied, model_tensors(emptied)):
        with pytest.raises(errors.SourceError, match="ZeRO-3 has emptied 'weight'"):
            published(ps, source)

    class Unreadable(Rounded):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    with pytest.raises(errors.SourceError, match=r"'w' is quantised, as a Unreadable.*dequantize"):
        published(ps, {"w": Unreadable(torch.ones(2, dtype=torch.int8))})


def test_a_req_func_gets_the_modules_own_names_and_saving_those_warns(ps, tmp_path, caplog):
    model = torch.compile(build("mixtral"), backend="eager")
    assert published(ps, model, "step-0") == fingerprints(model.state_dict())
    published(ps, model_tensors(model), "step-1")
    model.config.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING):
        ps.save("step-1", tmp_path / "right", extra_files=tmp_path / "config.json").result()
        assert not caplog.text
        ps.save("step-0", tmp_path / "wrong").result()
    assert "'_orig_mod' comes from torch.compile" in caplog.text
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "right", dtype=torch.bfloat16)
    assert fingerprints(opened.state_dict()) == fingerprints(model._orig_mod.state_dict())


def test_dtype_may_be_a_function_of_the_final_name(ps, tmp_path):
    tensors = {"w": torch.rand(5), "b": torch.rand(5), "count": torch.arange(3)}
    expected = fingerprints({"w": tensors["w"].bfloat16(), "bias": tensors["b"], "count": tensors["count"]})
    options = {"rename": {"b": "bias"}, "dtype": lambda name: None if "bias" in name else torch.bfloat16}
    published(ps, tensors, "step-0")
    folder = ps.save("step-0", tmp_path / "saved").result()
    assert published(ps, tensors, keep=0, **options) == expected
    assert published(ps, iter(tensors.items()), keep=9, **options) == expected
    assert published(ps, folder, keep=9, **options) == expected
    with pytest.raises(errors.UsageError, match="dtype= gave 'bf16' for 'w'"):
        published(ps, tensors, keep=9, dtype=lambda name: "bf16")
