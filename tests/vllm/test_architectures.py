"""From its slices alone, a worker of each architecture ends with the weights of a normal load, bit for bit."""

from unittest.mock import patch

import pytest
from safetensors.torch import save_file

from checkpoint_engine import model_tensors
from checkpoint_engine.devices import cpu
from tests.support import tiny
from tests.support.jobs import bucket_setting
from tests.support.tiny import as_released, vision_experts
from tests.vllm import large
from tests.vllm.in_process import Worker


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that layers lie in several buckets, and the ring is overwritten while they wait."""
    for name, value in {**bucket_setting(20_000), "PS_ROUTE": "streamed"}.items():
        monkeypatch.setenv(name, value)


def share_of_a_normal_load(ps, folder, tensors, **place):
    """Two updates: the second goes straight into the parameters where it can."""
    expected, worker = Worker(folder, **place).weights(), Worker(folder, load="dummy", **place)
    for step in range(2):
        ps.publish(f"other {step}", {name: (t.float() / 2).to(t.dtype) for name, t in tensors.items()}, worker.req_func)
        assert worker.weights() != expected
        report = ps.publish(f"step {step}", tensors, worker.req_func, verify=True, strict=True)
        assert worker.weights() == expected
    return report.delivered_bytes / report.total_bytes


# Some loaders rearrange fused tensors by copying them, and so get them whole. The rest is replicated.
MOST = {"falcon": 0.65, "gpt2": 0.6, "opt": 0.6, "deepseek_v3": 0.62, "idefics3": 0.62, "mamba": 0.6}


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_the_second_of_two_workers(ps, tmp_path, kind):
    tensors = tiny.write(tmp_path, kind)
    assert share_of_a_normal_load(ps, tmp_path, tensors, rank=1, tp=2) <= MOST.get(kind, 0.52)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_both_forms_of_experts(ps, tmp_path, fused, expert_parallel):
    tensors = tiny.write(tmp_path, "qwen3_moe", fused)
    assert fused == any(name.endswith("gate_up_proj") for name in tensors)
    assert share_of_a_normal_load(ps, tmp_path, tensors, tp=2, enable_expert_parallel=expert_parallel) <= 0.52


def test_experts_that_the_files_have_transposed(ps, tmp_path):
    (model := vision_experts(64)).save_pretrained(tmp_path)  # Some are square, so no shape would show a mistake.
    save_file(as_released(model), tmp_path / "model.safetensors")
    place = {"rank": 1, "tp": 2, "language_model_only": True}
    expected, worker = Worker(tmp_path, **place).weights(), Worker(tmp_path, load="dummy", **place)
    ps.publish("a", model_tensors(model), worker.req_func, verify=True)
    assert worker.weights() == expected


@pytest.mark.parametrize("count", [4, 32])
def test_a_trainers_fused_experts_are_loaded_in_a_few_copies(ps, tmp_path, monkeypatch, count):
    monkeypatch.delenv("PS_MAX_BUCKET_SIZE_GB")
    tiny.write(tmp_path, "qwen3_moe", num_experts=count)
    expected, worker = Worker(tmp_path, rank=1, tp=2).weights(), Worker(tmp_path, load="dummy", rank=1, tp=2)
    with patch.object(cpu._Immediate, "copy", autospec=True, side_effect=cpu._Immediate.copy) as copy:
        ps.publish("a", model_tensors(tiny.build("qwen3_moe", num_experts=count)), worker.req_func, keep=0)
    assert worker.weights() == expected
    # To check the values, to send and to load: one copy for each of the trainer's tensors and its halves.
    assert copy.call_count <= 3 * (3 + 2 * 12)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_block_fp8(ps, tmp_path, kind):
    tensors = tiny.in_fp8(tiny.write_fp8(tmp_path, kind))
    assert share_of_a_normal_load(ps, tmp_path, tensors, rank=1, tp=2) <= 0.52


@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipelines_stage_with_a_tied_head(ps, tmp_path, stage):
    tensors = tiny.write(tmp_path, "qwen2")
    assert share_of_a_normal_load(ps, tmp_path, tensors, rank=stage, pp=2) <= 0.6


@pytest.mark.parametrize(
    ("model", "place", "least", "most"),
    [
        (large.LLAMA, {"tp": 8}, 0.125, 0.13),
        (large.QWEN, {"tp": 8}, 0.125, 0.13),
        (large.DEEPSEEK, {"tp": 16, "enable_expert_parallel": True}, 0.0625, 0.065),
    ],
)
def test_a_workers_share_of_a_large_model(tmp_path, model, place, least, most):
    layers = model.config.get("first_k_dense_replace", 0) + 1
    assert least <= large.share(model, large.traced(tmp_path, model, layers, rank=3, **place)) <= most
