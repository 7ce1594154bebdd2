"""`adapter=` sends a LoRA adapter only where the base model and that are all of the trainer's model."""

from dataclasses import dataclass
from itertools import count

import peft
import pytest
import torch
import transformers
from torch import nn

from checkpoint_engine import ParameterServer, errors, model_tensors
from checkpoint_engine.models.adapter import AdapterAlone
from checkpoint_engine.models.tensors import MergedModel
from tests.support import tiny, trainers
from tests.support.stand_ins import client_of
from tests.support.trainers import adapted

MERGED = "have an adapter merged into them"


def llama(*adapters):
    return adapted(tiny.build("llama", torch.float32), *adapters or [{}])


def names_of(model):
    return [name for name, _ in AdapterAlone(model, [], "p").tensors()]


def with_trained_norms():
    (model := llama()).base_model.model.model.norm.requires_grad_()
    return model


def with_a_trained_base_layer():
    (model := llama()).base_model.model.model.layers[0].self_attn.q_proj.base_layer.requires_grad_()
    return model


def with_a_trained_head_of_its_own():
    class Custom(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head = nn.Linear(128, 500)

    (model := adapted(Custom(tiny.build("llama").config), {})).base_model.model.lm_head.requires_grad_()
    return model


def with_config(config):
    return peft.get_peft_model(tiny.build("llama"), config)


def started_by(start):
    """These initialisations need passes over data, so only their mark on the config is made."""
    (model := llama()).peft_config["a0"].init_lora_weights = start
    return model


def beside_an_inactive(options):
    (model := llama({}, options)).set_adapter("a0")
    return model


def with_a_layer_of_its_own():
    class Doubling(peft.tuners.lora.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    (config := peft.LoraConfig(target_modules=["q_proj"]))._register_custom_module({nn.Linear: Doubling})
    return with_config(config)


def partly_merged():
    (model := llama()).base_model.model.model.layers[0].self_attn.q_proj.merge()
    return model


@dataclass
class LaterConfig(peft.LoraConfig):
    novelty: int = 0


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_trained_norms, "'model.norm.weight' can be trained.*freeze them"),
        (with_a_trained_base_layer, "q_proj.weight' can be trained"),
        (with_a_trained_head_of_its_own, "'lm_head.weight'.* can be trained"),
        (lambda: llama({"layer_replication": [(0, 2), (1, 2)]}), "has layer_replication="),
        (lambda: llama({"init_lora_weights": "pissa"}), "init_lora_weights='pissa'"),
        (lambda: started_by("lora_ga"), "init_lora_weights='lora_ga'"),
        (lambda: started_by("astra"), "init_lora_weights='astra'"),
        (lambda: beside_an_inactive({"init_lora_weights": "olora"}), "'a1' has init_lora_weights='olora'"),
        (lambda: llama({"bias": "all"}), "has bias='all'"),
        (lambda: with_config(LaterConfig(target_modules=["q_proj"], novelty=1)), "has novelty=1"),
        (lambda: with_config(peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)), "total_step=9"),
        (lambda: with_config(peft.LoHaConfig(target_modules=["q_proj"])), "not one of PEFT's LoRA layers"),
        (with_a_layer_of_its_own, "is a Doubling"),
        (partly_merged, "call unmerge_adapter"),
    ],
)
def test_what_is_not_known_to_be_safe_is_refused(make, reason):
    with pytest.raises(errors.SourceError, match=reason):
        names_of(make())


@pytest.mark.parametrize("start", [True, False, "Gaussian", "eva", "orthogonal", "nora"])
def test_the_initialisations_that_are_allowed_leave_the_base(start):
    model = llama({"init_lora_weights": start, "lora_dropout": 0.1})
    assert names_of(model) == names_of(llama())
    torch.testing.assert_close(model.unload().state_dict(), tiny.build("llama", torch.float32).state_dict())


def test_what_does_not_reach_the_engines_answers_may_differ():
    expected = names_of(llama())
    assert names_of(with_config(LaterConfig(target_modules=trainers.LINEAR))) == expected
    model = beside_an_inactive({"use_dora": True, "modules_to_save": ["norm"]})
    model.set_requires_grad("a1")
    model.base_model.model.v_head = nn.Linear(128, 1)
    assert names_of(model) == expected


@pytest.mark.slow
def test_trained_base_parameters_are_seen_in_flat_and_sharded_ones(two):
    def refusals(state):
        found = []
        for wrapper in ("fsdp1 with its own parameters", "fsdp2"):
            names_of(trainers.WRAPPERS[wrapper](llama()))
            with pytest.raises(errors.SourceError) as caught:
                names_of(trainers.WRAPPERS[wrapper](with_trained_norms()))
            found.append(str(caught.value))
        return found

    assert all("model's 'model.norm.weight' can be" in text for texts in two.each(refusals) for text in texts)


def test_layers_have_the_names_of_the_files():
    model = tiny.build("llama")
    model._weight_conversions = [transformers.core_model_loading.WeightRenaming("^text.layers", "model.layers")]
    assert names_of(adapted(model, {"target_modules": ["q_proj"], "layers_to_transform": 1})) == [
        "lora:p:text.layers.1.self_attn.q_proj.lora_A.weight",
        "lora:p:text.layers.1.self_attn.q_proj.lora_B.weight",
        "lora:p:text.layers.1.self_attn.q_proj.lora_scaling=model.layers.1.self_attn.q_proj",
    ]


def test_a_layer_that_the_files_have_permuted_is_refused():
    loading, model = transformers.core_model_loading, tiny.build("llama")
    model._weight_conversions = [loading.WeightConverter("q_proj", "q_proj", [loading.PermuteForRope()])]
    with pytest.raises(errors.SourceError, match=r"q_proj.weight' transposed or permuted"):
        names_of(adapted(model, {}))


@pytest.fixture
def publish(ps, vllm):
    server, steps = vllm(), count()
    server.before["v1/models"] = lambda body: (200, {"data": [{"id": "p", "parent": "base"}]})

    def publish(source, **options):
        return ps.publish(f"step-{next(steps)}", source, publish.engine, **options)

    publish.engine = client_of(server)
    return publish


def assert_refused(publish, model):
    with pytest.raises(errors.UsageError, match=f"{MERGED}.*disable_adapter"):
        publish(model, adapter="p")


def test_it_is_refused_until_the_base_replaces_the_merged_weights(publish):
    publish(model := llama())
    assert_refused(publish, model)
    publish(model, only=["model.norm.weight"])
    assert_refused(publish, model)
    with model.disable_adapter():
        publish(model)
    publish(model, adapter="p")
    publish(model, only=["model.norm.weight"])
    publish(model, adapter="p")
    publish(model, only=["model.layers.0.self_attn.q_proj.weight"])
    assert_refused(publish, model)
    with model.disable_adapter():
        publish(model, only=["model.layers.0.self_attn.q_proj.weight"])
    publish(model, adapter="p")


def test_an_adapter_that_has_learnt_nothing_yet_leaves_the_base(publish):
    model = with_config(peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]))
    publish(model)
    publish(model, adapter="p")
    model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data += 1  # Not the last layer.
    publish(model)
    assert_refused(publish, model)


@pytest.mark.parametrize("in_place", [False, True])
def test_merged_weights_that_have_become_the_trainers_base_take_its_next_adapter(publish, in_place):
    model = llama()
    if in_place:
        model.merge_adapter()
    publish(model)
    assert_refused(publish, llama())
    publish(adapted(model.merge_and_unload(), {}), adapter="p")


def test_merged_weights_are_known_by_whatever_way_they_came(ps, publish):
    def fetched():
        with ParameterServer(device="cpu") as other:
            other.register_checkpoint("theirs", named_tensors=model_tensors(model))
            other.gather_metas("theirs")
            ps.fetch("fetched", other.get_metas())
        ps.update("fetched", publish.engine)

    model = llama()
    for give in (lambda: ps.publish_async("later", model, publish.engine).result(), fetched):
        publish(tiny.build("llama"))
        publish(model, adapter="p")
        give()
        assert_refused(publish, model)


@pytest.mark.slow
def test_ranks_mark_their_shards_as_they_will_the_next_base(two):
    def marks(state):
        merged = MergedModel(trainers.fsdp2(llama()), []).mark()
        models = llama(), adapted(trainers.merged(llama()), {})
        return merged, [AdapterAlone(trainers.fsdp2(model), [], "p").tensors().mark.sample for model in models]

    for merged, (same_base, next_base) in two.each(marks):
        assert sorted(merged.merged) == ["o_proj.weight", "q_proj.weight", "v_proj.weight"]
        assert same_base != merged.sample == next_base
