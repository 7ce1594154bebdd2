"""A bfloat16 trainer, and an engine whose checkpoint is quantised."""

import json

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import VllmEngine, errors, model_tensors, read_checkpoint
from checkpoint_engine.engines.tracing.dry_run import Offered
from checkpoint_engine.engines.vllm.fp8 import survey
from checkpoint_engine.engines.vllm.releases.lifecycle import optional
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.layout.fp8 import Fp8Format, formats_by_name
from tests.support import tiny, trainers
from tests.support.fp8 import quantised as our_fp8
from tests.support.served import build
from tests.support.tensors import fingerprints
from tests.vllm.in_process import CPU, Worker
from tests.vllm.servers import WITH_EXTENSION
from tests.vllm.trained import SMALL, distance, publish, publish_from_two

SIZES = {"hidden_size": 384, "head_dim": 128, "intermediate_size": 384}  # So that two shards meet within a block.
KEPT = "model.layers.1.self_attn.o_proj"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(weights, activations=None, format="float-quantized"):
    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": {**eight, "strategy": "channel", **weights}}
    group["input_activations"] = {**eight, "strategy": "token", "dynamic": True, **(activations or {})}
    ignore = ["lm_head", KEPT]
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}, "ignore": ignore}


def reference(tensors, by_channel):
    """By vLLM's own function."""
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")) and KEPT not in name:
            with torch.compiler.set_stance("force_eager"):
                pair = per_block_cast_to_fp8(tensor, [1, tensor.shape[1]] if by_channel else [128, 128])
            result[name], result[name + ("_scale" if by_channel else "_scale_inv")] = pair
    return result


def write(folder, kind, scheme):
    tensors = tiny.write(folder, kind, **SIZES)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))
    return {name: tensor.clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("label", "kind", "scheme"),
    [
        (
            "experts",
            "mixtral",
            {**BLOCKS, "ignored_layers": [KEPT, *(f"model.layers.{n}.block_sparse_moe.gate" for n in "01")]},
        ),
        ("llama", "llama", compressed({})),
    ],
)
def test_it_is_quantised_on_the_way_as_vllm_would(ps, two, serve, tmp_path, label, kind, scheme):
    original, by_channel = write(tmp_path, kind, scheme), kind == "llama"
    model = build(label, **SIZES)
    plain = trainers.saved(model)
    quantised = reference(plain, by_channel)
    save_file(quantised, tmp_path / "model.safetensors")
    (server,) = serve(tmp_path, (*SMALL, *WITH_EXTENSION))
    expected = server.answer()
    assert distance(expected, model) < 0.6

    def other_weights():
        publish(ps, original, server)
        assert server.answer() != expected

    other_weights()
    report = publish(ps, model, server, strict=True, verify=True)
    assert server.answer() == expected
    assert fingerprints(read_checkpoint(ps.save(report.name, tmp_path / "saved").result())[0]) == fingerprints(
        quantised
    )
    kept = sum(tensor.nbytes for name, tensor in plain.items() if quantised[name] is tensor)
    assert report.total_bytes - kept <= 0.52 * (sum(tensor.nbytes for tensor in plain.values()) - kept)

    for wrapper in ("fsdp2", "fsdp2 by columns", *["fsdp1"] * by_channel):
        other_weights()
        report = publish_from_two(two, lambda w=wrapper: trainers.WRAPPERS[w](build(label, **SIZES)), server)
        assert server.answer() == expected
        folder = two.each(lambda state, *args: state.ps.save(*args).result(), report.name, tmp_path / wrapper)[0]
        assert fingerprints(read_checkpoint(folder)[0]) == fingerprints(quantised)

    other_weights()
    ps.publish_async("in the background", model, VllmEngine(server.url), verify=True).result()
    assert server.answer() == expected

    other_weights()
    server.http.post("/sleep?level=1").raise_for_status()
    wide = {name: tensor.float() for name, tensor in plain.items()}
    ps.publish("asleep", wide, VllmEngine(server.url, wake=True), dtype=torch.bfloat16, keep=0)
    assert server.answer() == expected
    with pytest.raises(errors.WorkerError, match=r"(?s)cannot quantise it.*is unchanged, and serves"):
        publish(ps, iter(plain.items()), server)
    assert publish(ps, plain, server, only=["model.layers.0.self_attn.o_proj.weight"]).delivered_bytes < 200_000
    assert server.answer() == expected
    server.close()


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (compressed({"strategy": "tensor"}), "one scale for the whole tensor"),
        (compressed({}, {"strategy": "tensor", "dynamic": False}), "static scales for its inputs"),
        (compressed({"type": "int"}, {"type": "int"}, "int-quantized"), "as torch.int8"),
    ],
)
def test_other_formats_are_refused(tmp_path, scheme, reason):
    tensors, worker = write(tmp_path, "llama", scheme), Worker(tmp_path, load="meta")
    offered = [Offered(n, name, tuple(t.shape), t.dtype) for n, (name, t) in enumerate(tensors.items())]
    reloader = Reloader(worker.model, worker.vllm_config.model_config, CPU)
    with worker.posing(), pytest.raises(errors.MismatchError, match=reason):
        survey(reloader, worker.vllm_config.model_config, offered)


@pytest.mark.parametrize("asker", ["DeepGEMM", "the config", None])
def test_scales_are_powers_of_two_where_vllm_would_quantise_again(tmp_path, monkeypatch, asker):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "1")  # Reading such a config would set it for good.
    tensors = write(tmp_path, "llama", BLOCKS | ({"scale_fmt": "ue8m0"} if asker == "the config" else {}))
    worker = Worker(tmp_path, load="meta")
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
    from vllm.utils import deep_gemm

    monkeypatch.setattr(deep_gemm, "is_deep_gemm_e8m0_used", lambda: asker == "DeepGEMM")
    monkeypatch.setattr("checkpoint_engine.engines.vllm.fp8.optional", optional.__wrapped__)  # Without its cache.
    offered = [Offered(n, name, tuple(t.shape), t.dtype) for n, (name, t) in enumerate(tensors.items())]
    config = worker.vllm_config.model_config
    with worker.posing():
        formats = formats_by_name(survey(Reloader(worker.model, config, CPU), config, offered), list(tensors))
    assert set(formats.values()) == {Fp8Format(128, 128, "_scale_inv", powers_of_two=asker is not None)}

    def values(weight, scales):
        return weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    tensors[KEPT + ".weight"][:128, :128] = 0
    made = {name: piece.tensor for name, piece in our_fp8(list(tensors.items()), formats)}
    for name in formats:
        weight, scales = made[name], made[name + "_scale_inv"]
        ours = values(weight, scales)
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(ours, values(*deep_gemm.per_block_cast_to_fp8(tensors[name], use_ue8m0=bool(asker))))
            requant_weight_ue8m0_inplace(weight, scales)
        assert torch.equal(values(weight, scales), ours) == bool(asker)


def test_a_float32_router_bias_arrives_unrounded(ps, tmp_path):
    tiny.write(tmp_path, "deepseek_v3")
    worker, model = Worker(tmp_path), tiny.build("deepseek_v3", torch.float32)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    for step, dtype in enumerate([None, lambda name: None if "bias" in name else torch.bfloat16]):
        bias.normal_()
        ps.publish(str(step), model_tensors(model), worker.req_func, dtype=dtype)
        assert torch.equal(worker.model.model.layers[1].mlp.gate.e_score_correction_bias, bias)
