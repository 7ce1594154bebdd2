"""`publish(..., adapter=name)`, to a server at TP=2 with `--enable-lora`."""

from unittest.mock import patch

import pytest
import transformers

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.engines.vllm.contract import FREE_ADAPTERS, IN_MEMORY
from tests.support import trainers
from tests.support.served import build, on_a_head, other_size
from tests.vllm.servers import WITH_EXTENSION
from tests.vllm.trained import SMALL, distance, publish_from_two

CLOSE = 0.08
EVERYWHERE = {"target_modules": ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]}


def policy(seed=1, **options):
    return trainers.trained(trainers.adapted(build("llama"), options, autocast_adapter_dtype=False), seed)


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    build("llama").save_pretrained(folder)
    policy(9).save_pretrained(folder / "adapter")
    flags = ("-tp", "2", "--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"filed={folder}/adapter/a0")
    return serve(folder, (*SMALL, *flags, *WITH_EXTENSION), VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")[0]


def served(server):
    return {model["id"]: model["root"] for model in server.http.get("/v1/models").json()["data"]}


@pytest.mark.parametrize("options", [EVERYWHERE, {"use_rslora": True, "rank_pattern": {"v_proj": 2}}])
def test_requests_match_the_trainer_and_the_base_model_stays(two, server, options):
    filed, base = server.answer(model="filed"), server.answer()
    for seed, wrap in enumerate(
        [trainers.fsdp2, trainers.WRAPPERS["fsdp1 with its own parameters"], lambda model: model], 2
    ):
        report = publish_from_two(two, lambda s=seed, w=wrap: w(policy(s, **options)), server, adapter="a: b", keep=0)
        assert server.answer(model="filed") == filed  # With one slot, each evicts the other.
        answer = server.answer(model="a: b")
        assert distance(answer, policy(seed, **options)) < CLOSE < distance(answer, policy(seed + 1, **options)) / 2
        assert report.total_bytes < 100_000
    # In this order, since on the CPU vLLM lets the adapter in its last slot leak into the base model's answers.
    assert (server.answer(model="filed"), server.answer(), served(server)["a: b"]) == (filed, base, IN_MEMORY)


def test_an_adapter_from_a_file_is_replaced_and_a_file_replaces_it_again(two, server):
    filed = server.answer(model="filed")
    publish_from_two(two, policy, server, adapter="filed")
    assert distance(server.answer(model="filed"), policy()) < CLOSE < distance(filed, policy())
    path = served(server)["filed"]
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "filed"}).raise_for_status()
    server.http.post("/v1/load_lora_adapter", json={"lora_name": "filed", "lora_path": path}).raise_for_status()
    assert server.answer(model="filed") == filed


def test_one_rank_sends_an_adapter_in_the_background(ps, server, route):
    for seed in (2, 3):
        ps.publish_async(str(seed), policy(seed), VllmEngine(server.url), adapter="policy").result()
        assert distance(server.answer(model="policy"), policy(seed)) < CLOSE


@pytest.mark.parametrize("name", ["policy", "new"])
def test_a_failure_after_the_workers_have_it_is_undone(two, server, name):
    publish_from_two(two, policy, server, adapter="policy", keep=0)
    before, url = (server.answer(model="policy"), server.get("/weight_info"), served(server)), server.url

    def fail(state):
        with patch.object(VllmEngine, "serve_adapter", side_effect=OSError("lost")):
            state.ps.publish("failing", policy(5), VllmEngine(url), adapter=name)

    assert all(f"was restored to what it had as '{name}', and serves" in str(error) for error in two.errors(fail))
    assert (server.answer(model="policy"), server.get("/weight_info"), served(server)) == before


def test_it_is_not_added_to_weights_that_have_it_merged(two, server):
    publish_from_two(two, lambda: trainers.fsdp2(policy()), server)
    with pytest.raises(errors.UsageError, match="have an adapter merged into them"):
        publish_from_two(two, lambda: trainers.fsdp2(policy()), server, adapter="policy")
    publish_from_two(two, lambda: build("llama"), server)
    publish_from_two(two, lambda: trainers.fsdp2(policy()), server, adapter="policy")
    assert distance(server.answer(model="policy"), policy()) < CLOSE


@pytest.mark.parametrize("known", ["the files'", "the module's"])
def test_a_layer_is_found_by_either_of_its_names(two, server, known):
    def make():
        model = policy(4)
        inner, rule = model.base_model.model, ("model.odd", "model.layers")
        if known == "the files'":
            inner.model.odd, rule = inner.model._modules.pop("layers"), rule[::-1]
        inner._weight_conversions = [transformers.core_model_loading.WeightRenaming(*rule)]
        return model

    publish_from_two(two, policy, server, adapter="policy")
    publish_from_two(two, make, server, adapter="policy")
    assert distance(server.answer(model="policy"), policy(4)) < CLOSE


def test_an_adapter_that_was_unloaded_is_freed_by_the_next(two, server):
    def kept_though_unloaded():
        body = {"method": FREE_ADAPTERS, "args": [list(served(server)), False]}
        return server.http.post("/collective_rpc", json=body).json()["results"]

    publish_from_two(two, policy, server, adapter="old")
    before = server.answer(model="old")
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "old"}).raise_for_status()
    assert kept_though_unloaded() == [["old"]] * 2
    publish_from_two(two, policy, server, adapter="policy")
    assert (kept_though_unloaded(), server.answer(model="policy")) == ([[]] * 2, before)


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (lambda: policy(r=16), "policy", "--max-lora-rank is 8"),
        (other_size, "policy", "v_proj' is for a layer of another size"),
        (on_a_head, "policy", "applies no adapter to 'v_head'"),
        (lambda: policy(use_dora=True), "policy", "is a DoraLinearVariant"),
        (lambda: policy(modules_to_save=["norm"]), "policy", "norm' itself"),
        (lambda: build("several"), "policy", "a0, a1 are all active"),
        (lambda: build("llama"), "policy", "needs a PEFT model"),
        (policy, "model", "the name of its base model"),
    ],
)
def test_what_it_would_not_apply_is_refused_before_the_pause(two, server, make, name, reason):
    before = server.get("/weight_info"), served(server)
    with pytest.raises(errors.CheckpointEngineError, match=reason):
        publish_from_two(two, make, server, adapter=name)
    assert (server.get("/weight_info"), served(server), server.get("/is_paused")) == (*before, False)
