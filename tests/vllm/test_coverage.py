"""What would leave a real vLLM model wrong is refused with its weights unchanged, through a bare `req_func` too."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny
from tests.vllm.in_process import Worker
from tests.vllm.support import refusal, without

Q, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts.2.down_proj.weight"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return SimpleNamespace(folder=folder, tensors={name: -t for name, t in tiny.write(folder, "qwen3_moe").items()})


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


FAULTS = {
    "q and v only": (lambda t: without(t, "k_proj"), "only part of model.layers.0.self_attn.qkv_proj.weight"),
    "some experts": (lambda t: without(t, "layers.1.mlp.experts.3"), "only part of model.layers.1.mlp.experts"),
    "one expert's projection": (lambda t: without(t, DOWN), "only part of model.layers.1.mlp.experts"),
    "no down projections": (lambda t: without(t, "down_proj"), "has nothing for model.layers.0.mlp.experts"),
    "too small": (lambda t: {**t, Q: t[Q][:50]}, f"{Q!r} of shape [50, 128]"),
    "too large": (lambda t: {**t, Q: torch.cat([t[Q]] * 2)}, f"{Q!r} of shape [256, 128] is larger"),
    "too large an expert": (lambda t: {**t, DOWN: torch.cat([t[DOWN]] * 2, 1)}, f"{DOWN!r} of shape [128, 256]"),
    "nothing": (lambda t: {}, "nothing"),
    "a spent generator": (lambda t: iter(()), "nothing"),
    "only what is skipped": (lambda t: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, "nothing"),
    "other names for experts": (lambda t: renamed(t, "experts.", "experts.local_"), "experts.local_0"),
    "wrapped": (lambda t: {f"module.{name}": tensor for name, tensor in t.items()}, "DistributedDataParallel"),
    "a stray": (lambda t: {**t, "value_head.weight": torch.ones(3)}, "'value_head.weight' of shape [3]"),
}


@pytest.fixture(scope="module", params=[1, 2], ids="tp={}".format)
def refusing(request, moe):
    return Worker(moe.folder, tp=request.param)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_checkpoint_that_does_not_fit(ps, moe, refusing, fault):
    change, text = FAULTS[fault]
    assert text in refusal(ps, refusing, change(moe.tensors))


def test_whole_layers_may_be_left_out_unless_strict(ps, moe, caplog):
    worker, some = Worker(moe.folder), without(moe.tensors, "lm_head")
    assert "lm_head.weight" in refusal(ps, worker, some, strict=True)
    before = worker.weights()
    for step in range(2):
        assert ps.publish(f"step {step}", some, worker.req_func).missing == ("lm_head.weight",)
    assert {name.split(".")[0] for name, now in worker.weights().items() if now == before[name]} == {"lm_head"}
    assert sum("lm_head.weight" in record.message for record in caplog.records if record.levelname == "WARNING") == 1


def test_what_no_worker_takes_is_reported(ps, moe):
    skipped = "model.layers.0.self_attn.rotary_emb.inv_freq"
    report = ps.publish("a", {**moe.tensors, skipped: torch.ones(4)}, Worker(moe.folder).req_func, strict=True)
    assert (report.missing, report.ignored) == ((), (skipped,))


def test_dummy_weights_must_all_be_replaced(ps, moe):
    worker, some = Worker(moe.folder, load="dummy"), without(moe.tensors, "layers.1.")
    assert "--load-format dummy" in refusal(ps, worker, some)
    ps.publish("all", moe.tensors, worker.req_func)
    assert ps.publish("some", some, worker.req_func).missing


def test_so_must_those_that_a_sleep_discarded(ps, moe):
    worker, some = Worker(moe.folder), without(moe.tensors, "layers.1.")
    worker.sleep(level=1)
    assert "pass wake=True" in refusal(ps, worker, moe.tensors)
    worker.wake_up(tags=["weights"])
    assert ps.publish("some", some, worker.req_func).missing
    worker.sleep(level=2)
    worker.wake_up()
    assert "a sleep at level 2" in refusal(ps, worker, some)


def test_a_models_own_hook_runs_once_and_sees_whole_weights(ps, moe, monkeypatch):
    """DeepSeek-V4's `load_weights` ends by deriving a tensor from a parameter."""
    worker, seen = Worker(moe.folder), []
    kind, load_weights = type(worker.model), type(worker.model).load_weights

    def load_and_derive(model, weights):
        load_weights(model, weights)
        model.process_weights_after_loading()

    def derive(model):
        seen.append(model.model.norm.weight.tolist())

    monkeypatch.setattr(kind, "load_weights", load_and_derive)
    monkeypatch.setattr(kind, "process_weights_after_loading", derive, raising=False)
    ps.publish("a", moe.tensors, worker.req_func)
    assert seen == [moe.tensors["model.norm.weight"].tolist()]


def test_an_fp8_checkpoints_layers_need_fp8_and_scales(ps, tmp_path):
    tensors, worker = tiny.write_fp8(tmp_path, "qwen3"), Worker(tmp_path)
    assert "cannot quantise it" in refusal(ps, worker, tensors)
    assert "weight_scale_inv" in refusal(ps, worker, without(tiny.in_fp8(tensors), "scale_inv"))


def test_an_engine_that_quantises_for_itself_takes_bf16(ps, tmp_path):
    tensors = tiny.write(tmp_path, "qwen3", hidden_size=256, head_dim=128)
    worker = Worker(tmp_path, quantization="fp8_per_block")
    expected = worker.weights()
    assert "quantised otherwise" in refusal(ps, worker, tiny.in_fp8(tensors))
    ps.publish("b", {name: -tensor for name, tensor in tensors.items()}, worker.req_func)
    assert worker.weights() != expected
    ps.publish("a", tensors, worker.req_func, strict=True)
    assert worker.weights() == expected


def test_dummy_weights_that_vllm_itself_replaced_may_be_left_out(ps, moe):
    from vllm.model_executor.model_loader import reload

    worker = Worker(moe.folder, load="dummy")
    with worker.posing():
        reload.initialize_layerwise_reload(worker.model)
        worker.model.load_weights(moe.tensors.items())
        reload.finalize_layerwise_reload(worker.model, worker.vllm_config.model_config)
    assert ps.publish("some", without(moe.tensors, "layers.1."), worker.req_func).missing
