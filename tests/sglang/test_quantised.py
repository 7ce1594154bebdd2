"""Models that SGLang quantises or repacks after loading them, judged against a normal load.

`kernels.py` stands for the GPU, so the log-probabilities come from its plain torch, on the forms that SGLang makes.
"""

import pytest
import torch

from checkpoint_engine import SglangEngine
from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.kernels import FP8, TOO_LARGE
from tests.sglang.quantised import BLOCKS, SIZES, Model, in_blocks, quantised
from tests.sglang.scene import DUMMY
from tests.sglang.servers import AUTHORISED
from tests.support.jobs import bucket_setting

PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static"}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    "config_groups": {
        "g": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32},
        }
    },
}
ATTENTION, EXPERT = "model.layers.1.self_attn", "model.layers.1.mlp.experts.0"


def per_tensor(name, weight):
    scale = weight.float().abs().max() / 448
    inputs = {name.replace("weight", "input_scale"): weight[0, 0].float().abs() / 10 + 0.01}
    return {name: (weight / scale).to(FP8), f"{name}_scale": scale, **inputs}


def in_int4(name, weight):
    if "experts" not in name:
        return {name: weight}
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 7
    values = ((groups / scales).round().int() + 8).view(len(weight), -1, 8)
    packed = (values << torch.arange(0, 32, 4)).sum(2).int()
    return {f"{name}_packed": packed, f"{name}_scale": scales[..., 0], f"{name}_shape": torch.tensor(weight.shape)}


def nbytes(tensors, *parts):
    return sum(tensor.nbytes for name, tensor in tensors.items() if any(part in name for part in parts))


@pytest.fixture
def model_of(launcher, tmp_path, ps, monkeypatch):
    for name, value in bucket_setting(100_000).items():  # Most layers then come in several buckets.
        monkeypatch.setenv(name, value)
    return lambda *args, **sizes: Model(launcher, tmp_path, ps, *args, **sizes)


def share_of(report):
    return max(worker.delivered_bytes for worker in report.workers) / report.total_bytes


def test_block_fp8_with_packed_scales_comes_in_slices_or_is_made_on_the_way(model_of):
    model = model_of("qwen3_moe", BLOCKS, in_blocks, **SIZES)
    with model.served("blackwell") as normal:
        assert share_of(model.leave_and_return(normal)) <= 0.52

        lacking = {name: tensor for name, tensor in model.other.items() if not name.startswith(EXPERT)}
        assert model.refuses(lacking, "fills only part of model.layers.1.mlp.experts")
        assert model.refuses(model.other, "nothing for.*weight_scale_inv", only=[f"{ATTENTION}.o_proj.weight"])
        assert model.refuses(iter(model.wide.items()), "cannot quantise it")

        model.publish("powers of two", quantised(model.wide, lambda *pair: in_blocks(*pair, powers_of_two=True)))
        rounded_once = model.observe()
        assert rounded_once != normal
        assert share_of(model.leave_and_return(rounded_once, model.wide)) <= 0.52


def test_block_fp8_with_derived_weights_replaces_dummies(model_of):
    model = model_of("deepseek_v3", BLOCKS, in_blocks, hidden_size=256, moe_intermediate_size=256, q_lora_rank=128)
    with model.served("hopper") as normal:
        pass
    with model.served("hopper", *DUMMY):
        report = model.leave_and_return(normal)
        replicated = nbytes(model.weights, "q_a_proj", "kv_a_proj", "norm", "mlp.gate.")
        assert share_of(report) <= 0.52 + replicated / 2 / report.total_bytes
        model.leave_and_return(normal, model.wide)

        for part in ("kv_b_proj", "o_proj"):
            only = [name for name in model.weights if name.startswith(f"{ATTENTION}.{part}")]
            model.publish("a part", model.other, only=only)
            assert model.observe()[1] != normal[1]
            model.publish("that part again", model.weights, only=only)
            assert model.observe() == normal


def test_experts_whose_shards_meet_within_a_block_come_in_slices(model_of):
    """SGLang's loader repeats their scales onto a finer grid, which is no plain copy."""
    model = model_of("qwen3_moe", BLOCKS, in_blocks, **SIZES | {"moe_intermediate_size": 384})
    lora = ("--enable-lora", "--lora-backend=torch_native", "--max-lora-rank=8", "--lora-target-modules=qkv_proj")
    with model.served("hopper", *lora) as normal:  # Its wrappers must not hide a layer's scales.
        assert share_of(model.leave_and_return(normal, model.wide)) <= 0.52


def test_a_failure_to_quantise_online_is_undone(model_of):
    model = model_of("qwen3_moe", attention_bias=True)
    with model.served("hopper", "--quantization", "fp8", workers=1) as normal:
        model.publish("no biases", model.weights, only=[f"{ATTENTION}.{part}_proj.weight" for part in "qkv"])
        assert model.observe() == normal

        version = model.leave_and_return(normal).version
        last = f"{ATTENTION}.o_proj.weight"
        with pytest.raises(CheckpointEngineError, match=r"(?s)run out of range.*was restored to 'own', and serves"):
            model.publish("bad", model.other | {last: torch.full_like(model.other[last], TOO_LARGE)})
        assert (model.observe(), model.server.version) == (normal, version)


def test_per_tensor_fp8_with_static_scales(model_of):
    model = model_of("qwen3_moe", PER_TENSOR, per_tensor, **SIZES)
    with model.served("hopper") as normal:
        assert share_of(model.leave_and_return(normal)) <= 0.52
        assert model.refuses(model.wide, "static scales for its inputs")
        only = [f"{ATTENTION}.o_proj.weight", f"{ATTENTION}.o_proj.weight_scale"]
        assert model.refuses(model.other, "nothing for.*input_scale", only=only)


@pytest.mark.parametrize(
    ("gpu", "form"), [("hopper", (INT4, in_int4)), ("blackwell", ())], ids=["INT4 on Marlin", "bfloat16 in blocks"]
)
def test_repacked_experts_come_in_slices(model_of, gpu, form):
    model = model_of("qwen3_moe", *form, **SIZES)
    with model.served(gpu) as normal:
        assert share_of(model.leave_and_return(normal)) <= 0.52


def test_the_scales_of_the_kv_cache_stay_as_at_the_start(model_of, ps):
    model = model_of("llama", PER_TENSOR, per_tensor)
    with model.served("hopper", "--enable-memory-saver", workers=1) as normal:
        model.server.post("/release_memory_occupation")
        ps.publish("own", model.weights, SglangEngine(model.server.url, headers=AUTHORISED, wake=True))
        assert model.observe() == normal

        def with_scales(value):
            return {f"{ATTENTION}.{part}_proj.{part}_scale": torch.tensor(value) for part in "kv"}

        with pytest.raises(CheckpointEngineError, match=r"(?s)change k_scale_float.*was restored to 'own', and serves"):
            model.publish("other scales", model.other | with_scales(0.5))
        assert model.observe() == normal
        model.publish("the same scales", model.weights | with_scales(1.0), strict=True)
        assert model.observe() == normal
