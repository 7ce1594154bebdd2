"""Exact bytes are not enough: ties, configs, dummies and unusual loaders must not leave vLLM with another model."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from checkpoint_engine import model_tensors
from checkpoint_engine.engines.vllm import contract
from tests.support import tiny
from tests.support.jobs import bucket_setting
from tests.vllm import shrinking
from tests.vllm.in_process import Worker
from tests.vllm.support import refusal, without

NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    for name, value in {**bucket_setting(100_000), "PS_ROUTE": "streamed"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return SimpleNamespace(folder=folder, tensors={name: -t for name, t in tiny.write(folder, "qwen3").items()})


def trained(kind, **changes):
    model = tiny.build(kind, **changes)
    for parameter in model.parameters():
        parameter.data.neg_()
    return model


@pytest.mark.parametrize(("kind", "place"), [("qwen2", {}), ("gpt2", {}), ("qwen2", {"rank": 1, "pp": 2})])
def test_a_head_that_the_engine_ties_must_equal_the_embedding(ps, tmp_path, kind, place):
    tiny.write(tmp_path, kind)
    worker, model = Worker(tmp_path, **place), trained(kind)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.clone())  # As `to_empty` leaves it.
    ps.publish("equal", model_tensors(model), worker.req_func, strict=True, verify=True)
    assert torch.equal(worker.model.lm_head.weight[:500], model.lm_head.weight)
    model.lm_head.weight.data[7] += 1
    assert "model.tie_weights()" in refusal(ps, worker, model_tensors(model))


def test_so_must_one_that_the_engine_has_no_layer_for(ps, tmp_path):
    tiny.write(tmp_path, "gemma2")
    untied = trained("gemma2", tie_word_embeddings=False)
    assert "model.tie_weights()" in refusal(ps, Worker(tmp_path), model_tensors(untied))


def test_a_stage_without_the_head_and_a_pooling_model_tie_nothing(ps, dense):
    for options in ({"pp": 2}, {"runner": "pooling"}):
        report = ps.publish(str(options), dense.tensors, Worker(dense.folder, **options).req_func, strict=True)
        assert "lm_head.weight" in report.ignored


@pytest.mark.parametrize("place", [{"rank": 1, "tp": 2}, {"rank": 1, "pp": 2}])
@pytest.mark.parametrize("source", ["module", "registered", "folder"])
def test_a_tied_trainer_fills_a_head_of_the_engines_own(ps, dense, tmp_path, source, place):
    tied, untied = trained("qwen3", tie_word_embeddings=True), trained("qwen3")
    untied.load_state_dict(tied.state_dict())
    tied.save_pretrained(tmp_path / "tied")
    untied.save_pretrained(tmp_path / "untied")
    worker = Worker(dense.folder, **place)
    if source == "registered":
        ps.register_checkpoint("a", named_tensors=model_tensors(tied))
        ps.gather_metas("a")
        ps.update("a", worker.req_func, strict=True)
    else:
        ps.publish("a", model_tensors(tied) if source == "module" else tmp_path / "tied", worker.req_func, strict=True)
    assert worker.weights() == Worker(tmp_path / "untied", **place).weights()


def test_another_config_is_told_once_and_refused_if_strict(ps, dense, caplog):
    worker, model = Worker(dense.folder), trained("qwen3", rope_theta=500_000.0)
    expected = "rope_theta (500000, but 10000 in the engine)"
    assert expected in refusal(ps, worker, model_tensors(model), strict=True)
    for step in range(2):
        ps.publish(f"step {step}", model_tensors(model), worker.req_func)
    assert sum(expected in record.message for record in caplog.records if record.levelname == "WARNING") == 1


def test_a_value_too_large_for_a_float16_engine_is_refused(ps, dense):
    tensors = {**dense.tensors, NORM: torch.full((128,), 70_000.0)}
    assert NORM in refusal(ps, Worker(dense.folder, dtype="float16"), tensors)
    assert ps.publish("fits", tensors, Worker(dense.folder).req_func).missing == ()


def with_own_norm(monkeypatch, dense, change, **options):
    """A worker whose final norm was changed as the model was made."""
    Worker(dense.folder, load="meta")
    from vllm.model_executor.models.qwen3 import Qwen3Model

    def make(model, *args, make=Qwen3Model.__init__, **kwargs):
        make(model, *args, **kwargs)
        change(model.norm)

    monkeypatch.setattr(Qwen3Model, "__init__", make)
    return Worker(dense.folder, **options)


@pytest.mark.parametrize("is_real", [lambda p: not p.is_meta, lambda p: p.device.type != "meta"])
def test_what_a_loader_does_only_off_the_meta_device_is_done(ps, dense, monkeypatch, is_real):
    """Kimi-K3's decode kernel reads such a float32 copy."""
    side_copy = torch.zeros(128)

    def load(param, loaded_weight):
        param.data.copy_(loaded_weight)
        if is_real(param):
            side_copy.copy_(param.data)

    worker = with_own_norm(monkeypatch, dense, lambda norm: setattr(norm.weight, "weight_loader", load), tp=2)
    for step in range(1, 4):
        report = ps.publish(f"step {step}", {**dense.tensors, NORM: dense.tensors[NORM] * step}, worker.req_func)
        assert torch.equal(side_copy, (dense.tensors[NORM] * step).float())
    assert report.delivered_bytes < 0.52 * report.total_bytes


def test_a_loader_may_be_a_partial(ps, dense, monkeypatch):
    """As MiniMax-M2's are."""

    def load(param, loaded_weight, factor):
        param.data.copy_(loaded_weight * factor)

    worker = with_own_norm(monkeypatch, dense, lambda n: setattr(n.weight, "weight_loader", partial(load, factor=2)))
    ps.publish("a", dense.tensors, worker.req_func)
    assert torch.equal(worker.model.model.norm.weight, 2 * dense.tensors[NORM])


def writes_by_itself(model, tensor):
    model.model.norm.weight.data.copy_(tensor * 2)


def assigns(model, tensor):
    model.model.norm.weight = torch.nn.Parameter((tensor * 2).to(model.model.norm.weight.device), requires_grad=False)


@pytest.mark.parametrize("newest_tested", [contract.NEWEST_TESTED, (0, 2)])
@pytest.mark.parametrize("load_norm", [writes_by_itself, assigns, None])
def test_a_loader_may_reach_into_its_layers(ps, dense, monkeypatch, load_norm, newest_tested):
    """Without `load_norm` it doubles the norm at the end of each call, so it must be called only once."""
    worker = Worker(dense.folder)
    model, load_weights = worker.model, worker.model.load_weights

    def load(weights):
        weights = dict(weights)
        if load_norm and NORM in weights:
            load_norm(model, weights.pop(NORM))
        loaded = load_weights(weights.items())
        if not load_norm:
            model.model.norm.weight.data.mul_(2)
        return loaded

    model.load_weights = load
    monkeypatch.setattr(contract, "NEWEST_TESTED", newest_tested)
    for step in range(2):
        ps.publish(f"step {step}", dense.tensors, worker.req_func, strict=True)
        assert torch.equal(worker.model.model.norm.weight, 2 * dense.tensors[NORM])


def test_a_cache_that_the_loader_drops_is_dropped(ps, dense):
    worker = Worker(dense.folder, tp=2)
    model, load_weights = worker.model, worker.model.load_weights

    def load(weights):
        model.cache = None
        return load_weights(weights)

    model.load_weights = load
    for step in range(2):
        worker.model.cache = "from the old weights"
        report = ps.publish(f"step {step}", dense.tensors, worker.req_func)
        assert worker.model.cache is None
    assert report.delivered_bytes < 0.52 * report.total_bytes


def test_a_reward_head_with_a_bias(ps, tmp_path):
    """vLLM's loader makes the bias's parameter itself."""
    for seed in range(2):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_config(tiny.build("qwen3", num_labels=3).config)
        model.score = torch.nn.Linear(128, 3, bias=True, dtype=model.dtype)
        model.save_pretrained(tmp_path / str(seed))
    worker = Worker(tmp_path / "0", runner="pooling")
    ps.publish("a", model_tensors(model), worker.req_func, strict=True)
    assert torch.equal(worker.model.score.bias, model.score.bias)
    assert worker.weights() == Worker(tmp_path / "1", runner="pooling").weights()
    without_bias = Worker(tmp_path / "0", runner="pooling", load="dummy")
    assert "would add score.bias" in refusal(ps, without_bias, model_tensors(model))


def test_a_stored_buffer_may_not_keep_dummy_values(ps, dense, monkeypatch):
    """Gemma 4's `layer_scalar` is one, which `named_parameters` leaves out."""
    worker = with_own_norm(monkeypatch, dense, lambda n: n.register_buffer("scalar", torch.ones(1)), load="dummy")
    assert "model.norm.scalar would be left without real weights" in refusal(ps, worker, dense.tensors)
    ps.publish("a", {**dense.tensors, "model.norm.scalar": torch.tensor([0.5])}, worker.req_func)
    ps.publish("b", dense.tensors, worker.req_func, strict=True)
    assert worker.model.model.norm.scalar.item() == 0.5


@pytest.mark.parametrize("cause", ["--load-format dummy", "a sleep at level 2"])
def test_nor_may_a_draft_model(ps, dense, cause):
    load = "dummy" if "dummy" in cause else "auto"
    worker, draft = Worker(dense.folder, load=load), Worker(dense.folder, load=load)
    draft.model.lm_head = worker.model.lm_head
    draft.vllm_config.model_config.model = "a checkpoint of its own"
    worker.model_runner.drafter = draft
    worker.vllm_config.speculative_config = SimpleNamespace(draft_model_config=draft.vllm_config.model_config)
    if load == "auto":
        worker.sleep(level=2)
        worker.wake_up()
    drafts = {f"draft.{name}": tensor for name, tensor in without(dense.tensors, "lm_head").items()}
    for tensors in (dense.tensors, {**dense.tensors, **without(drafts, "embed_tokens")}):
        text = refusal(ps, worker, tensors)
        assert "the draft model's draft.model.embed_tokens.weight" in text
        assert cause in text
    ps.publish("both", {**dense.tensors, **drafts}, worker.req_func)
    ps.publish("the model alone", dense.tensors, worker.req_func)
    assert draft.weights() == worker.weights()


def test_what_lies_in_place_is_proved(ps, dense):
    """On the CPU, vLLM repacks linear layers, so only the embedding, the head and the norms lie as they came."""
    worker = Worker(dense.folder)
    in_place = sum(tensor.nbytes for name, tensor in dense.tensors.items() if "proj" not in name)
    for step in range(2):
        report = ps.publish(f"step {step}", dense.tensors, worker.req_func, verify=True)
        assert report.proved_share == in_place / report.total_bytes
    assert ps.publish("unverified", dense.tensors, worker.req_func).proved_share == 0


def test_a_drafts_own_head_is_not_tied_with_the_models(ps, tmp_path):
    tensors = tiny.write(tmp_path, "qwen2")
    drafts = {"draft.embed_tokens.weight": torch.zeros(500, 128), "draft.lm_head.weight": torch.ones(500, 128)}
    assert ps.publish("a", {**tensors, **drafts}, Worker(tmp_path).req_func, strict=True).ignored == tuple(drafts)


def test_minimax_m2_whose_norms_do_not_tell_how_they_are_split(ps, tmp_path):
    shrinking.save("minimax_m2", tmp_path, seed=1)
    worker = Worker(tmp_path, load="dummy", tp=2)
    ps.publish("a", tmp_path, worker.req_func, strict=True)
    assert worker.weights() == Worker(tmp_path, tp=2).weights()
